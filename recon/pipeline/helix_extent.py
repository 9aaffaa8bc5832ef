"""The slices of a helical scan: those that were seen through enough arc."""

import math
from dataclasses import replace

import numpy as np

from gdsbatch import InputError
from recon.geometry.geometry import Geometry
from recon.geometry.helix import Helix
from recon.geometry.passes import typical_step
from recon.scans.trajectory import Trajectory
from recon.settings.messages import Messages, listed

_MOST_SLICES = 1 << 22
_LARGEST_STEP = np.radians(30)


def seen_slices(
    helix: Helix, top: float, voxel: float, unit: tuple[float, str]
) -> tuple[Helix, range]:
    """The helix with its span, and its slices on the lattice whose slice 0 begins at `top`.

    `unit` is one of the helix's lengths in the user's unit, and that unit's name.
    """
    if typical_step(helix.angles) > _LARGEST_STEP:
        raise InputError(
            "a helix needs its views in the order of their angles, and at most 30 degrees apart, "
            f"but these are {np.degrees(typical_step(helix.angles)):.0f} apart"
        )
    low, high = helix.reach(0)
    first, stop = math.floor((low.min() - top) / voxel), math.ceil((high.max() - top) / voxel)
    lattice = np.arange(first, stop) if stop - first <= _MOST_SLICES else np.zeros(0, int)
    seen = lattice[helix.is_seen(top + (lattice + 0.5) * voxel)]
    if not len(seen) or np.ptp(seen) >= len(seen):
        _check_pitch(helix, unit, "")
    if stop - first > _MOST_SLICES:
        raise InputError(f"`heights=` span over {_MOST_SLICES} slices; check their unit")
    if not len(seen):
        raise InputError(
            f"no slice is seen through enough arc, as the sample travels "
            f"{np.ptp(helix.heights) * unit[0]:.4g} {unit[1]} in "
            f"{np.degrees(helix.passes.arcs.sum()):.0f} degrees; check `angles=`, `views=`, and "
            "`pitch=` or `heights=`"
        )
    span = top + (seen[0] + 0.5) * voxel, top + (seen[-1] + 0.5) * voxel
    return replace(helix, span=span), range(int(seen[0]), int(seen[-1]) + 1)


def unit_of(trajectory: Trajectory, factor: int) -> tuple[float, str]:
    """A pixel that is binned by `factor`, as users write its length."""
    return trajectory.pixel * factor, "mm" if trajectory.is_in_millimetres else "pixels"


def check_coverage(
    geometry: Geometry, slices: range, unit: tuple[float, str], messages: Messages
) -> None:
    """An offset scan needs more arc than the slices were chosen for, and views may be missing."""
    helix, grid, numbers = geometry.helix, geometry.grid, np.array(slices)
    assert helix
    lacking = numbers[~helix.is_seen(grid.top + (numbers + 0.5) * grid.voxel)]
    if len(lacking) and geometry.is_offset:
        _check_pitch(
            helix, unit, ' for an offset scan (`offset_scan="off"` takes it as an ordinary one)'
        )
    first, stop = (np.sort(each) for each in geometry.slices_seen)
    if len(
        unseen := numbers[
            first.searchsorted(numbers, "right") == stop.searchsorted(numbers, "right")
        ]
    ):
        raise InputError(
            f"no view sees slices {listed(unseen)}; check `heights=` and `views=`, or choose "
            "other `slices=`"
        )
    if len(lacking):
        messages.warn(
            f"slices {listed(lacking)} are not seen through enough arc, so their values are "
            "wrong; `slices=` can leave them out"
        )
    lone = np.mean(helix.passes.steps == 0)
    if helix.source and helix.has_opposites and lone > 0.1:
        messages.warn(
            f"{lone:.0%} of the views have no neighbour at another angle, which a helix needs for "
            "exact values; if each view is repeated, average the repeats first"
        )


def _check_pitch(helix: Helix, unit: tuple[float, str], condition: str) -> None:
    turns, rises = np.diff(np.unwrap(helix.angles)) / (2 * np.pi), np.diff(helix.heights)
    is_turning = np.abs(turns) * 2 * np.pi > 0.05 * typical_step(helix.angles)
    pitches = rises[is_turning] / turns[is_turning]
    pitch = float(np.median(np.abs(pitches)))
    # A little is taken off, so that the number that is shown is accepted.
    largest = 0.995 * helix.largest_pitch(1 if np.median(pitches) > 0 else -1)
    if pitch > largest > 0:
        raise InputError(
            f"the pitch is {pitch * unit[0]:.4g} {unit[1]} a turn, so some lines through the "
            f"sample were never measured. The largest pitch that this detector allows is "
            f"{largest * unit[0]:.4g} {unit[1]}{condition}; check `pitch=` or `heights=`"
        )
