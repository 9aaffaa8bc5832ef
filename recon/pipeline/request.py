"""The first phase of a reconstruction: what was asked for. Only metadata has been read.

A reconstruction passes through four frozen values: `JobRequest`, `Job`, `Plan` and `Result`.
Whatever accumulates on the way, such as warnings and timings, is in its `Context`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import Device, choose_device
from recon.pipeline.context import Clock, Context
from recon.pipeline.volume_geometry import Extent, choose_slices, extent_of
from recon.prepare.preparation import Preparation
from recon.prepare.steps import Step
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection, select
from recon.scans.trajectory import Trajectory, trajectory_of
from recon.settings.messages import Messages
from recon.settings.options import Options


class Export(NamedTuple):
    """Asks for the corrected views themselves: what their values are, and their outer axis."""

    stage: str
    order: str


@dataclass(frozen=True)
class JobRequest:
    selection: ScanSelection
    steps: tuple[Step, ...]
    trajectory: Trajectory
    # The whole volume, and the slices of it that are wanted.
    extent: Extent
    slices: range
    # The options that were found from the views; None until `aligned` has looked for them.
    found: Mapping[str, Any] | None = None
    export: Export | None = None

    @classmethod
    def of(cls, selection: ScanSelection, steps: Sequence[Step]) -> "JobRequest":
        trajectory = trajectory_of(selection)
        if selection.options.vectors is not None:
            orbit, pixel = (
                trajectory.orbit,
                trajectory.pixel if trajectory.is_in_millimetres else None,
            )
            selection = replace(selection, angles=orbit.angles, source=orbit.source, pixel=pixel)
        extent = extent_of(selection, trajectory)
        return cls(selection, tuple(steps), trajectory, extent, choose_slices(selection, extent))

    def with_found(self, other: "JobRequest") -> "JobRequest":
        """With the hardening that was found for some of its views."""
        options = replace(self.options, beam_hardening=other.options.beam_hardening)
        return replace(self, selection=replace(self.selection, options=options), found=other.found)

    @property
    def all_slices(self) -> int:
        return self.extent.slices

    @property
    def options(self) -> Options:
        return self.selection.options

    @property
    def tables(self) -> dict[str, np.ndarray]:
        """The values of the options that give numbers for each view, but for the angles."""
        return self.trajectory.tables

    @property
    def units(self) -> str:
        if self.export:
            return self.export.stage
        return "1/mm" if self.selection.pixel else "1/pixel"


def open_request(
    scan: Any,
    options: Mapping[str, Any],
    messages: Messages,
    steps: Sequence[Step] = (),
    device: Device | None = None,
    loader: type[FrameLoader] = FrameLoader,
) -> tuple[JobRequest, Context]:
    """Check a scan against parsed options. A `device` replaces theirs, and uses posix reads."""
    clock = Clock()
    if not isinstance(steps, list | tuple) or not all(isinstance(s, Step) for s in steps):
        raise InputError("steps must be a list of Step(function, stage=..., margin=...)")
    messages.strict = options.get("strict", False)
    selection = select(scan, options, messages)
    engine = "posix" if device else selection.options.engine
    device = device or choose_device(selection.options.device, messages.warn)
    limit = device.memory_limit(selection.options.memory_limit)
    request = JobRequest.of(selection, steps)
    # This checks the corrections' options, so that an error comes before the slow centre search.
    Preparation(request.selection, device, 0, steps)
    for warning in request.trajectory.warnings:
        messages.warn(warning)
    return request, Context(loader(device, engine, limit), messages, clock)
