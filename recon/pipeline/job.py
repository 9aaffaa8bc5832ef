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
from recon.prepare.calibration import UsableFrames
from recon.prepare.damage import DamageLog
from recon.prepare.preparation import Preparation
from recon.prepare.unshifted import Unshifted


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
    def voxel_size(self) -> float | None:
        """In millimetres, if the pixel size is known."""
        return self.request.selection.pixel and self.geometry.grid.voxel * self.geometry.pixel

    @property
    def origin(self) -> tuple[float, float, float]:
        """The z, y and x of the first voxel's centre, in the volume's unit of length."""
        geometry, (ys, xs) = self.geometry, self.geometry.grid.region
        first = geometry.grid.placement @ (xs.start, ys.start, self.slices.start, 1)
        x, y, z, _ = (first * geometry.pixel).tolist()
        return z if geometry.rows > 1 else 0.0, y, x

    def for_slices(self, slices: range) -> "Job":
        return replace(self, request=replace(self.request, slices=slices))

    def clipped_fraction(self, damage: DamageLog) -> float:
        return damage.total("clipped") / math.prod(self.shape)

    def needs(self, slices: range) -> Needed:
        """The views and the binned rows that these slices are made from."""
        if not self.problem:
            return self.geometry.needs(slices)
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
