"""How much each measured ray counts, so that every line through the sample counts once."""

import math
from typing import NamedTuple

import numpy as np

from recon.geometry.helix import Helix
from recon.geometry.orbit import Orbit

# A gap is capped at this many local steps, so that the views at its edges do not streak.
_MOST_STEPS = 3
_NEIGHBOURS = 16
# A few dropped frames do not make a short scan.
_FULL_TURN = np.radians(355)


class Coverage(NamedTuple):
    """How a set of angles covers a circle. All in radians."""

    # The arc that each view stands for.
    arcs: np.ndarray
    # The scan runs from `start` over `length`: all but the largest gap, if that is a real gap.
    start: float
    length: float
    is_complete: bool
    # The total arc that no view covers, including the largest gap.
    missing: float


def coverage(angles: np.ndarray, period: float) -> Coverage:
    folded = np.mod(angles, period)
    order = np.argsort(folded, kind="stable")
    ahead = np.diff(folded[order], append=folded[order[0]] + period)
    # Repeated views form a group, which shares one arc. The last group may wrap round to the first.
    is_last = ahead > 0.05 * period / len(angles)
    gaps = ahead[is_last]
    group = (np.cumsum(is_last) - is_last) % len(gaps)

    reach = min(_NEIGHBOURS, max((len(gaps) - 1) // 2, 1))
    around = np.sort([np.roll(gaps, n) for n in range(-reach, reach + 1) if n], axis=0)
    # The third largest, so that neither jitter nor a second gap nearby sets the step.
    step = around[max(len(around) - 3, 0)]
    kept = np.minimum(gaps, _MOST_STEPS * step)
    widest = int(np.argmax(gaps - kept))
    is_complete = bool(gaps[widest] <= kept[widest] * 1.001)
    lost = gaps > kept * 1.001
    missing = float((gaps - step)[lost].sum())

    inside = np.bincount(group, ahead * ~is_last, len(gaps))
    arcs = np.empty(len(angles))
    arcs[order] = (((kept + np.roll(kept, 1)) / 2 + inside) / np.bincount(group))[group]
    if is_complete:
        return Coverage(arcs, 0.0, period, True, 0.0)
    start = folded[order][is_last][widest] + gaps[widest] - step[widest] / 2
    return Coverage(arcs, start % period, period - gaps[widest] + step[widest], False, missing)


def is_full_turn(angles: np.ndarray) -> bool:
    """Whether the views go all the way round."""
    return coverage(angles, 2 * np.pi).length >= _FULL_TURN


class RayWeights:
    """The weights, before filtering, of an orbit with a detector of `columns` pixels."""

    def __init__(self, orbit: Orbit, columns: int, is_offset: bool, helix: Helix | None) -> None:
        self._orbit, self._columns, self._is_offset, self._helix = orbit, columns, is_offset, helix
        # Opposite parallel views are one view, unless each sees another half of the sample, or
        # sees it from above and not below.
        is_mirrored = not (orbit.source or is_offset or (orbit.tilt and is_full_turn(orbit.angles)))
        self.coverage = coverage(orbit.angles, np.pi if is_mirrored else 2 * np.pi)
        self.is_short_scan = bool(orbit.source) and not helix and self.coverage.length < _FULL_TURN
        self.shape = len(orbit.angles), columns if is_offset or self.is_short_scan else 1

    @property
    def fan_angles(self) -> np.ndarray:
        """Each column's angle to the central ray, as (views, columns) or (1, columns)."""
        orbit = self._orbit
        sideways = (np.arange(self._columns) - orbit.centers[:, None]) / orbit.scale[0]
        return np.arctan(sideways / (orbit.source or math.inf))

    def array(self) -> np.ndarray:
        """Each ray's arc times its share of its line, as (views, columns) or (views, 1).

        They sum to pi for a column, so that a missing arc does not darken the image. A helix's
        share also depends on the voxel, and that part is left to the back-projection.
        """
        arcs, orbit = self.coverage.arcs[:, None], self._orbit
        if self._helix:
            arcs = self._helix.passes.arcs[:, None]
            if self._is_offset:
                return arcs * _offset_weights(self._columns, orbit.centers)
            return arcs if self._helix.has_opposites else arcs / 2
        if self._is_offset:
            return arcs * (2 * np.pi / arcs.sum()) * _offset_weights(self._columns, orbit.centers)
        if not self.is_short_scan:
            return arcs * (np.pi / arcs.sum())
        weights = arcs * _parker_weights(orbit.angles, self.fan_angles, self.coverage)
        return weights * (np.pi / weights.sum(axis=0).mean())


def _offset_weights(columns: int, centers: np.ndarray) -> np.ndarray:
    """Rise from 0 to 1 across the columns that both half turns see (Wang 2002)."""
    side = 1 if centers.mean() < (columns - 1) / 2 else -1
    toward_long_side = (np.arange(columns) - centers[:, None]) * side
    overlap = max(min(centers.min(), columns - 1 - centers.max()), 0.5)
    return np.sin(np.pi / 4 * (1 + np.clip(toward_long_side / overlap, -1, 1))) ** 2


def _parker_weights(angles: np.ndarray, fan: np.ndarray, covered: Coverage) -> np.ndarray:
    """Short-scan weights for (views, columns), over all the arc there is (Parker 1982).

    The ray at fan angle g of view b is measured again at -g of view b + pi - 2 g.
    """
    along = np.mod(angles - covered.start, 2 * np.pi)[:, None].astype(np.float32)
    spare, fan = covered.length - np.pi, fan.astype(np.float32)

    def rise(distance: np.ndarray, width: np.ndarray) -> np.ndarray:
        return np.sin(np.pi / 2 * np.clip(distance / np.maximum(width, 1e-9), 0, 1)) ** 2

    return rise(along, spare + 2 * fan) * rise(covered.length - along, spare - 2 * fan)
