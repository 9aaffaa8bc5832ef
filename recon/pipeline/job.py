"""The second phase of a reconstruction: the request, with every automatic choice made."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gdsbatch.toolkit import Device
from recon.algorithms.base import Algorithm
from recon.algorithms.choice import choose_algorithm
from recon.algorithms.filter import FilterSettings
from recon.geometry.geometry import Geometry, Needed
from recon.pipeline.context import Context
from recon.pipeline.encoding import Encoding
from recon.pipeline.iterative.problem import Problem
from recon.pipeline.request import JobRequest
from recon.pipeline.volume_geometry import build_geometry
from recon.prepare.calibration import UsableFrames
from recon.prepare.damage import DamageLog
from recon.prepare.preparation import Preparation
from recon.prepare.unshifted import Unshifted
from recon.settings.messages import Messages


@dataclass(frozen=True)
class Job:
    request: JobRequest
    # The rotation axis, as a column of the file.
    center: float
    # That of the prepared views, which are upright, and are moved back by any `row_shifts`.
    geometry: Geometry
    row_shifts: np.ndarray | None
    encoding: Encoding
    # Which flats and darks are good, if another process has already judged them.
    usable: UsableFrames | None = None
    # What an iterative method solves, or None for filtered back-projection.
    problem: Problem | None = None

    @property
    def slices(self) -> range:
        return self.request.slices

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.slices), *self.geometry.grid.slice_shape

    @property
    def time_points(self) -> int:
        """How many volumes the slices make up, or 0 if it is not a series."""
        return 0

    @property
    def stored_shape(self) -> tuple[int, ...]:
        times = (self.time_points, len(self.request.slices))
        return (*times, *self.shape[1:]) if self.time_points else self.shape

    @property
    def circle_mask(self) -> np.ndarray | None:
        return self.geometry.grid.circle_mask() if self.request.options.circle_mask else None

    @property
    def voxel_size(self) -> float | None:
        """In millimetres, if the pixel size is known."""
        return self.request.selection.pixel and self.geometry.grid.voxel * self.geometry.pixel

    @property
    def origin(self) -> tuple[float, float, float]:
        """The z, y and x of the first voxel's centre, in the volume's unit of length."""
        geometry, (ys, xs) = self.geometry, self.geometry.grid.region
        first = geometry.grid.placement @ (xs.start, ys.start, self.request.slices.start, 1)
        x, y, z, _ = (first * geometry.pixel).tolist()
        return z if geometry.rows > 1 else 0.0, y, x

    def for_slices(self, slices: range) -> "Job":
        return replace(self, request=replace(self.request, slices=slices))

    def clipped_fraction(self, damage: DamageLog) -> float:
        return damage.total("clipped") / math.prod(self.shape)

    def needs(self, slices: range, among: range | None = None) -> Needed:
        """The views and the binned rows that these slices are made from."""
        if not self.problem:
            return self.geometry.needs(slices, among)
        _, views, rows = self.problem.part(slices)
        return Needed(views, self.problem.measured_rows(rows))

    def algorithm_name(self, device: Device) -> str:
        return self.request.options.algorithm if self.problem else self.algorithm(device).name

    def rows_read(self, device: Device, slices: range) -> range:
        """The rows of the file that these slices are made from."""
        return self.preparation(device).rows_read(self.needs(slices).rows)

    def lines_read(self, device: Device, slices: range) -> int:
        """Those rows, counted once for each view that is read."""
        views, rows = self.needs(slices)
        preparation = self.preparation(device)
        read = preparation.views_read(slice(views.start, views.stop))
        return (read.stop - read.start) * len(preparation.rows_read(rows))

    # These two allocate the job's buffers once it runs, so each run makes its own.
    def algorithm(self, device: Device) -> Algorithm:
        options = self.request.options
        settings = FilterSettings(options.filter, options.pad)
        return choose_algorithm(options.algorithm, self.geometry, device, settings)

    def preparation(self, device: Device) -> Preparation:
        request = self.request
        selection, pivot = request.trajectory.upright(request.selection), request.trajectory.pivot
        # The column that a roll is undone about.
        column = self.geometry.orbit.center
        column += (pivot[0] - self.center) / request.options.bin if pivot else 0
        shifts = None if self.row_shifts is None else np.outer(self.row_shifts, (0, 1))
        # A projector knows the voxels' size, so it needs no averaged rows.
        taps = None if request.options.iterates else self.geometry.grid.averaging_taps()
        return Unshifted(shifts, selection, device, column, request.steps, taps)

    def calibrated(self, context: Context, rows: range | None = None) -> Preparation:
        """The preparation, with the flats and darks averaged for these rows, or for all."""
        preparation, rows = self.preparation(context.device), rows or self.needs(self.slices).rows
        with context.device.nvtx_range("averaging flats"):
            preparation.calibrate(rows, context.loader, context.messages, self.usable)
        return preparation


def plain_job(request: JobRequest, center: float, messages: Messages) -> Job:
    """The job with this centre, before any range is sampled or any problem is set up."""
    geometry = build_geometry(
        request.selection, request.trajectory, request.extent, center, messages
    )
    encoding = Encoding(np.dtype(request.options.dtype), request.options.output_range)
    return Job(request, center, *geometry.levelled(), encoding)
