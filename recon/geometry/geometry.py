"""A path and a grid together: where each voxel lands on the detector.

Lengths here are in binned detector pixels, as seen at the rotation axis; columns and rows are
those of the cropped and binned detector. docs/conventions.md has the formulas in users' units.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from recon.geometry.grid import Grid
from recon.geometry.helix import Helix
from recon.geometry.orbit import Orbit
from recon.geometry.passes import VIEW_GROUP
from recon.geometry.paths import ScanPath
from recon.geometry.weights import RayWeights

# A view's share of a voxel falls to zero this many rows beyond the detector's edge.
SHARE_MARGIN = 0.5


class Needed(NamedTuple):
    """The measurements that some voxels are reconstructed from."""

    views: range
    rows: range


@dataclass(frozen=True)
class Geometry:
    """`path` alone places the rays. `orbit` and `helix` are for the weights of their sum."""

    path: ScanPath
    grid: Grid
    # The size of the detector.
    rows: int
    columns: int
    orbit: Orbit
    helix: Helix | None = None
    # Whether each half turn sees a different half of the sample.
    is_offset: bool = False
    # One pixel in the output's unit of length.
    pixel: float = 1.0

    @property
    def open_side(self) -> int | None:
        """The detector's edge, 0 or 1, that an offset scan's sample is meant to cross."""
        return int(self.orbit.center > (self.columns - 1) / 2) if self.is_offset else None

    @cached_property
    def weights(self) -> RayWeights:
        return RayWeights(self.orbit, self.columns, self.is_offset, self.helix)

    @cached_property
    def matrices(self) -> np.ndarray:
        """As the path's, but from a voxel's (column, row, slice, 1)."""
        matrices = self.path.matrices @ self.grid.placement
        # A single row is reconstructed in its own plane.
        matrices[:, 1] *= self.rows > 1
        return matrices

    @cached_property
    def _has_level_rays(self) -> bool:
        """Whether each slice is seen edge on, with voxels as large as pixels."""
        if not self.path.is_parallel or self.helix:
            return False
        by_column, by_row = self.path.matrices[:, 0, :3], self.path.matrices[:, 1, :3]
        errors = by_row - (0, 0, 1), by_column[:, 2], np.hypot(*by_column[:, :2].T) - 1
        return all(np.abs(each).max() < 1e-8 for each in errors)

    @cached_property
    def _row_shifts(self) -> np.ndarray:
        return self.matrices[:, 1, 3] * (np.abs(self.matrices[:, 1, 3]) > 1e-6)

    @cached_property
    def slices_are_rows(self) -> bool:
        """Whether each slice needs only the row of the same number, as in a parallel beam."""
        return self._has_level_rays and not self._row_shifts.any()

    def levelled(self) -> tuple["Geometry", np.ndarray | None]:
        """If moving each view by some rows makes slices rows: that geometry, and those shifts.

        Back-projection would interpolate between the rows too, so nothing is lost by it.
        """
        if self.slices_are_rows or not self._has_level_rays:
            return self, None
        path = self.path.shifted(np.outer(self._row_shifts, (0, -1)))
        return replace(self, path=path), self._row_shifts

    @cached_property
    def slices_seen(self) -> tuple[np.ndarray, np.ndarray]:
        """For each view of a helix, the first slice that it adds to, and the one after the last."""
        assert self.helix
        step, reach = self.helix.spacing(self.grid.voxel)[1], self.helix.reach(SHARE_MARGIN + 0.01)
        low, high = (((z - self.grid.top) / self.grid.voxel - 0.5) / step for z in reach)
        # Shares are interpolated, so they reach as far as the next slices where they are computed.
        return (np.ceil(low).astype(int) - 1) * step + 1, (np.floor(high).astype(int) + 1) * step

    @cached_property
    def _corners(self) -> np.ndarray:
        """w (row, 1) for each view and corner of the region in slice 0, as (views, 2, 4)."""
        ys, xs = self.grid.region
        corners = [(x, y, 0, 1) for x in (xs[0], xs[-1]) for y in (ys[0], ys[-1])]
        return self.matrices[:, 1:] @ np.transpose(corners)

    def needs(self, slices: range, among: range | None = None) -> Needed:
        """The views and rows that the region needs in these slices, perhaps among some views."""
        views = range(len(self.path)) if among is None else among
        if self.slices_are_rows:
            return Needed(views, slices)
        if self.helix and not (views := self._views_that_see(slices, views)):
            return Needed(views, range(0))
        # A box projects to within the outline of its eight corners.
        part = slice(views.start, views.stop)
        corners, rise = self._corners[part], self.matrices[part, 1:, 2:3]
        ends = np.stack([corners + rise * slices[n] for n in (0, -1)])
        if ends[:, :, 1].min() <= 0:
            return Needed(views, range(self.rows))
        rows = ends[:, :, 0] / ends[:, :, 1]
        # The allowance covers the kernels' rounding.
        low, high = math.floor(rows.min() - 0.01), math.floor(rows.max() + 0.01) + 1
        first, last = (min(max(row, 0), self.rows - 1) for row in (low, high))
        return Needed(views, range(first, last + 1))

    def _views_that_see(self, slices: range, among: range) -> range:
        first, stop = (each[among.start : among.stop] for each in self.slices_seen)
        found = np.flatnonzero((first < slices.stop) & (stop > slices.start)) // VIEW_GROUP
        return (
            among[found[0] * VIEW_GROUP : (found[-1] + 1) * VIEW_GROUP] if len(found) else range(0)
        )

    @property
    def filtered_columns(self) -> range:
        """The columns, some beyond the detector, over which filtered rows are back-projected."""
        centers = self.orbit.centers
        if self.path.is_parallel:
            reach = self.grid.size / math.sqrt(2) + 2
        else:
            reach = max(self.orbit.center, self.columns - 1 - self.orbit.center)
        first, last = (
            math.floor(centers.min() - reach + 1e-6),
            math.ceil(centers.max() + reach - 1e-6),
        )
        return range(min(first, 0), max(last + 1, self.columns))
