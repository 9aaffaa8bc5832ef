"""Movement that a scan's files state. Instruments differ in axes and signs, so the views decide."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np

from gdsbatch import InputError
from recon.prepare.alignment.common_lines import common_line_equations, pairs_at
from recon.prepare.alignment.fit import rough_center
from recon.prepare.alignment.reading import read_whole_views, stated_pose
from recon.prepare.alignment.sinograms import USUAL_EXTENT, SinogramFit
from recon.prepare.alignment.views import Pose, Views, straightened, turning
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection
from recon.settings.messages import Messages

_MOST_VIEWS, _LEAST_VIEWS, _LEAST_COLUMNS = 240, 16, 24
# A reading is confirmed if it leaves less than this share of the misfit that any other does.
_CLEARLY = 0.5
_BLUR = 2.0
# The option that takes the place of each of a scanner's settings.
_OPTIONS = {"ObjectTilt": "axis_tilt", "DetectorOffsetY": "center_row"}
_MOVING = '; give `shifts=` (a file, or "auto"), or for a helix `pitch=` or `heights=`'
_ADVICE = {"ObjectTilt": '; the views do not confirm its sign, so give `axis_tilt=` (or "auto")'}


def stated_movement(
    selection: ScanSelection, loader: FrameLoader, messages: Messages
) -> dict[str, Any]:
    """Options for the movements that the views confirm. The others get a warning or a refusal."""
    contents, given = selection.scan._source, selection.scan._given
    said = [*filter(None, [contents.refusal]), *selection.scan._messages.warnings]
    doubts = [(name, text) for text in said if (name := contents.is_for_views(text))]
    doubts = [(name, text) for name, text in doubts if _OPTIONS.get(name) not in given]
    if not doubts or selection.options.vectors is not None:
        return {}
    trials = _Trials(selection, loader)
    if len(selection.views) >= _LEAST_VIEWS and len(selection.columns) >= _LEAST_COLUMNS:
        stated = {name: contents.unapplied[name] for name, _ in doubts}
        trials.try_settings(stated)
        trials.try_translations({name: each for name, each in stated.items() if np.ndim(each)})
    for name, meaning in trials.confirmed.items():
        messages.note(f"{name} is applied as {meaning}, which the views confirm")
    for name, text in doubts:
        if name not in trials.confirmed:
            advice = _MOVING if np.ndim(contents.unapplied[name]) else _ADVICE.get(name, "")
            if text == contents.refusal:
                raise InputError(text + advice)
            messages.warn(text + advice)
    shifts = trials.options.get("shifts")
    rows = 0 if shifts is None else np.ptp(shifts[selection.views, 1])
    if rows > selection.scan.rows / 10:
        messages.warn(
            f"the sample moves by {rows:.0f} rows, so about {rows / 2:.0f} slices at each end are "
            "out of sight in some views; `heights=` leaves such slices out"
        )
    return trials.options


class _Trials:
    """Tries each reading of what is stated. `options` collects those that are confirmed."""

    def __init__(self, selection: ScanSelection, loader: FrameLoader) -> None:
        self._selection, self._loader = selection, loader
        count, columns = len(selection.views), selection.columns
        self._chosen = np.linspace(0, count - 1, min(count, _MOST_VIEWS)).round().astype(int)
        pose = stated_pose(selection, columns[len(columns) // 2])
        self._pose = pose._replace(shifts=pose.shifts[self._chosen])
        self.options: dict[str, Any] = {}
        # What each confirmed name stands for, in words.
        self.confirmed: dict[str, str] = {}

    @cached_property
    def _views(self) -> Views:
        with closing(read_whole_views(self._selection, self._loader, [self._chosen])) as read:
            return next(read)

    def _centred(self, pose: Pose) -> Pose:
        given = self._selection.options.center
        return pose._replace(center=rough_center(self._views, pose) if given is None else given)

    def _line_misfits(self, pose: Pose) -> list[float]:
        """For views near and far apart. Which of them tell most depends on the movement."""
        views, straight = self._views, straightened(self._views, pose, _BLUR)
        numbers = np.arange(len(views))
        pairs = [np.stack([numbers, np.minimum(numbers + n, numbers[-1])])[:, None] for n in (1, 4)]
        pairs += [pairs_at(views.angles, [gap]) for gap in np.radians([20, 80])]
        return [common_line_equations(straight, pose, each).misfit for each in pairs]

    def _sinogram_misfits(self, pose: Pose) -> list[float]:
        pose = self._centred(pose)
        straight = straightened(self._views, pose, _BLUR)
        return [SinogramFit(straight, pose, 14, USUAL_EXTENT).misfit(straight)]

    def _best(self, poses: list[Pose], misfits_of: Callable[[Pose], list[float]]) -> int | None:
        """The pose that is clearly better than the others and than the present one, if any is."""
        misfits = np.array([misfits_of(pose) for pose in (*poses, self._pose)])
        least, next_least = np.sort(misfits, axis=0)[:2]
        winners = set(misfits.argmin(axis=0)[least < _CLEARLY * next_least].tolist())
        if len(winners) != 1 or (best := winners.pop()) == len(poses):
            return None
        self._pose = poses[best]
        return best

    def try_settings(self, stated: Mapping[str, Any]) -> None:
        if not stated.keys() & _OPTIONS.keys():
            return
        self._pose = pose = self._centred(self._pose)
        if tilt := stated.get("ObjectTilt"):
            poses = [pose._replace(tilt=math.radians(sign * tilt)) for sign in (1, -1)]
            if abs(tilt) < 89 and (best := self._best(poses, self._line_misfits)) is not None:
                self._set("ObjectTilt", (tilt, -tilt)[best])
        if (offset := stated.get("DetectorOffsetY")) and (pixel := self._selection.scan.pixel_size):
            rows = [pose.center_row + sign * offset / pixel for sign in (1, -1)]
            poses = [self._pose._replace(center_row=row) for row in rows]
            if (best := self._best(poses, self._line_misfits)) is not None:
                self._set("DetectorOffsetY", rows[best])

    def _set(self, name: str, value: float) -> None:
        self.options[_OPTIONS[name]] = value
        self.confirmed[name] = f"`{_OPTIONS[name]}={value:g}`"

    def try_translations(self, stated: Mapping[str, np.ndarray]) -> None:
        """Each may be along the axis or across the beam, in either sense."""
        selection, views = self._selection, self._selection.views
        moves = {
            name: np.nan_to_num(each - each[views].mean()) / selection.pixel
            for name, each in stated.items()
            if selection.pixel and np.isfinite(each[views]).all()
        }
        shifts = np.zeros((selection.scan.views, 2))
        for axis, misfits_of in ((1, self._line_misfits), (0, self._sinogram_misfits)):
            readings = [(name, s) for name in moves if name not in self.confirmed for s in (1, -1)]
            direction, pose = turning(self._pose.roll)[:, axis], self._pose
            tables = [np.outer(sign * moves[name], direction) for name, sign in readings]
            poses = [pose._replace(shifts=pose.shifts + t[views[self._chosen]]) for t in tables]
            if not poses or (best := self._best(poses, misfits_of)) is None:
                continue
            name, sign = readings[best]
            is_long = np.ptp(moves[name][views]) > selection.scan.rows / 2
            if axis and is_long:
                self.options["heights"] = sign * moves[name] * selection.pixel
            else:
                shifts[views] += tables[best][views]
                self.options["shifts"] = shifts
            way = ("across the beam", "along the axis")[axis]
            self.confirmed[name] = f"a movement {way}" + ", with its sign reversed" * (sign < 0)
