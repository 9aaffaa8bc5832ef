"""A path and a grid together: where each voxel lands on the detector.

Lengths here are in binned detector pixels, as seen at the rotation axis; columns and rows are
those of the cropped and binned detector. docs/conventions.md has the formulas in users' units.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from recon.geometry.grid import Grid
from recon.geometry.paths import Circle, ScanPath
from recon.geometry.weights import RayWeights


class Needed(NamedTuple):
    """The measurements that some voxels are reconstructed from."""

    views: range
    rows: range


@dataclass(frozen=True)
class Geometry:
    path: ScanPath
    grid: Grid
    # The size of the detector.
    rows: int
    columns: int
    # Whether each half turn sees a different half of the sample.
    is_offset: bool = False
    # One pixel in the output's unit of length.
    pixel: float = 1.0

    @property
    def circle(self) -> Circle:
        """The path's parameters, for the methods that work only on a circle."""
        if self.path.circle is None:
            raise ValueError("the path is not a circle")
        return self.path.circle

    @cached_property
    def weights(self) -> RayWeights:
        return RayWeights(self.circle, self.columns, self.is_offset)

    @cached_property
    def matrices(self) -> np.ndarray:
        """As the path's, but from a voxel's (column, row, slice, 1)."""
        matrices = self.path.matrices @ self.grid.placement
        # A single row is reconstructed in its own plane.
        matrices[:, 1] *= self.rows > 1
        return matrices

    @cached_property
    def slices_are_rows(self) -> bool:
        """Whether each slice needs only the row of the same number, as in a parallel beam."""
        return self.path.is_parallel and self.path.circle is not None

    @cached_property
    def _corners(self) -> np.ndarray:
        """w (row, 1) for each view and corner of the region in slice 0, as (views, 2, 4)."""
        ys, xs = self.grid.region
        corners = [(x, y, 0, 1) for x in (xs[0], xs[-1]) for y in (ys[0], ys[-1])]
        return self.matrices[:, 1:] @ np.transpose(corners)

    def needs(self, slices: range) -> Needed:
        """The views and rows that the grid's region needs in these slices."""
        views = range(len(self.path))
        if self.slices_are_rows:
            return Needed(views, slices)
        # A box projects to within the outline of its eight corners.
        ends = np.stack([self._corners + self.matrices[:, 1:, 2:3] * slices[n] for n in (0, -1)])
        rows = ends[:, :, 0] / ends[:, :, 1]
        # The allowance covers the kernels' rounding.
        low, high = math.floor(rows.min() - 0.01), math.floor(rows.max() + 0.01) + 1
        first, last = (min(max(row, 0), self.rows - 1) for row in (low, high))
        return Needed(views, range(first, last + 1))

    @property
    def filtered_columns(self) -> range:
        """The columns, some beyond the detector, over which filtered rows are back-projected."""
        center = self.circle.center
        if self.path.is_parallel:
            reach = self.grid.size / math.sqrt(2) + 2
        else:
            reach = max(center, self.columns - 1 - center)
        first, last = math.floor(center - reach + 1e-6), math.ceil(center + reach - 1e-6)
        return range(min(first, 0), max(last + 1, self.columns))
