"""Reconstructing single slices of one scan again and again, for previews and the widget."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

from gdsbatch import InputError
from gdsbatch.toolkit import Array
from recon.app.entry_points import ScanOrPath
from recon.pipeline.aligning import aligned
from recon.pipeline.checks import check_finished
from recon.pipeline.exporting import ExportJob, planes_on_device
from recon.pipeline.job import Job
from recon.pipeline.request import JobRequest, open_request
from recon.pipeline.resolving import automatic_center, resolve
from recon.pipeline.streaming import to_device_array
from recon.prepare.damage import DamageLog
from recon.prepare.steps import Step
from recon.scans.loading import CachingLoader, FrameLoader
from recon.scans.selection import select
from recon.settings.messages import Messages
from recon.settings.options import ITERATING, SCAN_GROUPS, overridden, specs

_Result = TypeVar("_Result")


class Trial(NamedTuple):
    """The job for one slice, and the options in which it differs from the previewer's own."""

    job: Job
    changes: Mapping[str, Any]


class _TrialLoader(CachingLoader):
    """Shares a result, such as the averaged flats, only among trials that take the same frames.

    A result that is used again repeats the warnings that it was made with.
    """

    messages: Messages
    _scan_changes: Hashable = ()

    def begin(self, trial: Trial) -> None:
        # Arrays can only be told apart by identity. A sweep keeps its values alive.
        self._scan_changes = tuple(
            (name, value if isinstance(value, str | int | float) else id(value))
            for name, value in trial.changes.items()
            if name in specs(SCAN_GROUPS) and name != "center"
        )

    def cached(self, key: Hashable, make: Callable[[], _Result]) -> _Result:
        def with_warnings() -> tuple[_Result, list[str]]:
            before = len(self.messages.warnings)
            return make(), self.messages.warnings[before:]

        result, warnings = super().cached((self._scan_changes, key), with_warnings)
        for warning in warnings:
            self.messages.warn(warning)
        return result


class Previewer:
    """Reconstructs single slices of one scan under changing options, reading each row once."""

    def __init__(
        self,
        scan: ScanOrPath,
        options: Mapping[str, Any],
        messages: Messages,
        steps: Sequence[Step] = (),
    ) -> None:
        self.request, self.context = open_request(
            scan, options, messages, steps, None, _TrialLoader
        )
        self._loader = cast(_TrialLoader, self.context.loader)
        self._loader.messages = messages
        with self.context.device.computing():
            self.request = aligned(self.request, self.context)
        # The scan now holds its own options. Giving them again would reopen the files they name.
        own = self.request.selection.scan._given
        self._options = {name: value for name, value in options.items() if name not in own}

    @property
    def options(self) -> dict[str, Any]:
        """Every option that was given, to the previewer or to its scan."""
        return {**self.request.selection.scan._given, **self._options}

    @functools.cached_property
    def center(self) -> float:
        if (given := self.request.options.center) is not None:
            return given
        return automatic_center(self.request, self.context)

    def trial(self, place: float, changes: Mapping[str, Any]) -> Trial:
        """The slice at this fraction of those selected, with some options changed."""
        options = overridden(self._options, changes)
        selection = select(self.request.selection.scan, options, self.context.messages)
        # A sweep of centres must not pay for the search.
        center = None if "center" in changes else self.center
        request = JobRequest.of(selection, self.request.steps)
        job = resolve(request, self.context, center, found=self.request.found)
        first = min(int(place * len(job.slices)), len(job.slices) - 1)
        return Trial(job.for_slices(job.slices[first : first + 1]), changes)

    def raw_trial(self, show: str, place: float, changes: Mapping[str, Any]) -> Trial:
        """As `trial`, for the view, sinogram or flat that a slice is made from."""
        options = overridden(self._options, changes) | {"algorithm": "auto"}
        options = {name: options[name] for name in options if name not in ITERATING}
        selection = select(self.request.selection.scan, options, self.context.messages)
        request = JobRequest.of(selection, self.request.steps)
        # Only these corrections need to know the axis.
        needs_axis = options.get("rings", "none") != "none" or "beam_hardening" in options
        middle = request.trajectory.center or selection.columns[len(selection.columns) // 2]
        center = request.options.center or (self.center if needs_axis else middle)
        job = resolve(request, self.context, center, found=self.request.found)
        order = "rows" if show == "sinogram" else "views"
        views = ExportJob.of(job, self.context.device, "attenuation", order)
        first = min(int(place * len(views.slices)), len(views.slices) - 1)
        return Trial(views.for_slices(views.slices[first : first + 1]), changes)

    def raw_image_of(self, trial: Trial, show: str) -> Array:
        """The cache of rows is passed by, since it would read every view for the sake of one."""
        job, cached = cast(ExportJob, trial.job), self._loader
        loader = FrameLoader(cached.device, cached.engine, cached.limit)
        context = replace(self.context, loader=loader, damage=DamageLog())
        try:
            if show != "flat":
                return planes_on_device(job, context)[0]
            if not (calibration := job.calibrated(context).calibration):
                raise InputError("this scan is already corrected, so it has no flat to show")
            return context.device.xp.nan_to_num(calibration.gains.mean(axis=0))
        finally:
            cached.counts += loader.counts

    def read_ahead(self, trials: Sequence[Trial]) -> None:
        """Read all their rows in one pass, so that a compressed scan is decoded only once."""
        device = self.context.device
        rows = {row for job, _ in trials for row in job.rows_read(device, job.slices)}
        self._loader.keep(self.request.selection.projections, rows)

    def image_of(self, trial: Trial) -> Array:
        self._loader.begin(trial)
        context = replace(self.context, damage=DamageLog())
        image = to_device_array(trial.job, context)[0]
        check_finished(trial.job, context)
        return image
