"""A scan's shifts, roll and tilt, found from its views."""

import math
from collections.abc import Collection
from contextlib import closing
from typing import NamedTuple

import numpy as np

from gdsbatch import InputError
from recon.prepare.alignment.aligning import align_views, with_other_views
from recon.prepare.alignment.between import key_views
from recon.prepare.alignment.fit import rough_center
from recon.prepare.alignment.reading import read_whole_views, stated_pose
from recon.prepare.alignment.views import Pose, stripes_of
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection
from recon.settings.messages import Messages

# The options that can be found, and their names in the fit.
FINDABLE = {"shifts": "shifts", "detector_roll": "roll", "axis_tilt": "tilt"}
# The fit takes at most this many views. The others are then matched to those, as many at a time.
_KEY_VIEWS = 360
_LEAST_VIEWS, _LEAST_COLUMNS = 16, 24
_SURE = 0.5


class Findings(NamedTuple):
    """In degrees and the file's pixels; rounded, so that they can be printed and passed back."""

    detector_roll: float
    axis_tilt: float
    # For all of the file's views. Those that were not selected have none.
    shifts: np.ndarray
    # The centre that goes with the shifts, if any were found.
    center: float | None
    # For column_shifts, row_shifts, detector_roll and axis_tilt, if they were sought.
    confidence: dict[str, float]


def find_alignment(
    selection: ScanSelection, wanted: Collection[str], loader: FrameLoader, messages: Messages
) -> Findings:
    """Find the `wanted` options, with the others as they are. It warns of what it is unsure of."""
    _check(selection, wanted)
    with loader.device.nvtx_range("aligning"):
        pose, confidences = _fit(selection, [FINDABLE[name] for name in wanted], loader)
    loader.device.trim()
    names = "column_shifts", "row_shifts", "detector_roll", "axis_tilt"
    confidence = {
        name: round(float(value), 3)
        for name, value in zip(names, confidences, strict=True)
        if name.endswith(tuple(wanted))
    }
    shifts = np.zeros((selection.scan.views, 2))
    shifts[selection.views] = pose.shifts.round(4) + 0.0
    is_moved = "shifts" in wanted and shifts.any()
    roll, tilt = (round(math.degrees(angle), 4) + 0.0 for angle in (pose.roll, pose.tilt))
    found = Findings(roll, tilt, shifts, round(pose.center, 2) if is_moved else None, confidence)
    _warn(selection, found, messages)
    return found


def _check(selection: ScanSelection, wanted: Collection[str]) -> None:
    options, task = selection.options, " and ".join(f"`{name}=`" for name in wanted)
    for name in ("vectors", "heights", "pitch"):
        if getattr(options, name) is not None and (name != "pitch" or options.pitch):
            raise InputError(f"{task} can be found only for a circular scan, not with `{name}=`")
    if len(selection.views) < _LEAST_VIEWS or len(selection.columns) < _LEAST_COLUMNS:
        raise InputError(
            f"finding {task} needs {_LEAST_VIEWS} views of {_LEAST_COLUMNS} columns, but there are "
            f"{len(selection.views)} of {len(selection.columns)}"
        )


def _fit(selection: ScanSelection, free: list[str], loader: FrameLoader) -> tuple[Pose, np.ndarray]:
    given, columns = selection.options.center, selection.columns
    stated = stated_pose(selection, columns[len(columns) // 2] if given is None else given)
    if "shifts" in free:
        stated = stated._replace(shifts=np.zeros_like(stated.shifts))
    numbers = key_views(selection.angles, _KEY_VIEWS)
    others = np.setdiff1d(np.arange(len(selection.views) * ("shifts" in free)), numbers)
    batches = np.array_split(others, math.ceil(len(others) / _KEY_VIEWS)) if len(others) else []
    with closing(read_whole_views(selection, loader, [numbers, *batches])) as read:
        keys, start = next(read), stated._replace(shifts=stated.shifts[numbers])
        stripes = stripes_of(keys)
        keys = keys.less(stripes)
        if given is None:
            start = start._replace(center=rough_center(keys, start))
        pose, confidences = align_views(keys, start, free)
        if "shifts" not in free or not pose.shifts.any():
            return pose._replace(shifts=stated.shifts), confidences
        rest = zip(batches, (each.less(stripes) for each in read), strict=True)
        return with_other_views(keys, pose, numbers, rest), confidences


def _warn(selection: ScanSelection, found: Findings, messages: Messages) -> None:
    # A single row has no movement along the axis to find.
    ignored = ["row_shifts"] * (selection.scan.rows == 1)
    unsure = [
        f"{name.replace('_', ' ')} (confidence {value:.2f})"
        for name, value in found.confidence.items()
        if value < _SURE and name not in ignored
    ]
    if unsure:
        messages.warn(
            f"the views show too little, or agree too badly, to be sure of the "
            f"{' or the '.join(unsure)}; only what they show clearly is corrected, so look at the "
            "image"
        )
    given = selection.options.center
    if given is not None and found.center is not None and abs(given - found.center) > 1:
        messages.warn(
            f"the shifts that were found go with a centre of {found.center}, not {given:g}; "
            "leave out `center=`"
        )
