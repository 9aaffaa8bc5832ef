"""Where each voxel lands on the detector, and so which rows a slab needs.

Lengths here are in binned detector pixels, as seen at the rotation axis; columns and rows are
those of the cropped and binned detector. docs/conventions.md has the formulas in users' units.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from recon.geometry.weights import Coverage, coverage, is_full_turn, offset_weights, parker_weights


@dataclass(frozen=True)
class Geometry:
    # Radians, for the selected views.
    angles: np.ndarray
    rows: int
    columns: int
    center: float
    center_row: float
    # From the source to the axis, or None for parallel beam.
    source: float | None
    is_offset: bool
    # A whole slice is `size` voxels across, each of `voxel` pixels; only the region is computed.
    size: int
    voxel: float
    region: tuple[range, range]
    # One pixel in the output's unit of length.
    pixel: float

    @property
    def slice_shape(self) -> tuple[int, int]:
        return len(self.region[0]), len(self.region[1])

    @cached_property
    def matrices(self) -> np.ndarray:
        """(views, 3, 4), taking a voxel's (column, row, slice, 1) to w (column, row, 1).

        w is the voxel's depth from the source, as a fraction of the axis's.
        """
        middle = (self.size - 1) / 2 * self.voxel
        x = np.array([self.voxel, 0, 0, -middle])
        y = np.array([0, -self.voxel, 0, middle])
        z = np.array([0, 0, self.voxel, 0.5 * self.voxel - (self.center_row + 0.5)])
        cos, sin = np.cos(self.angles)[:, None], np.sin(self.angles)[:, None]
        depth = np.array([0, 0, 0, 1]) + (y * cos - x * sin) / (self.source or math.inf)
        # A single row is reconstructed in its own plane.
        row = z + self.center_row * depth if self.rows > 1 else np.zeros_like(depth)
        return np.stack([x * cos + y * sin + self.center * depth, row, depth], axis=1)

    @cached_property
    def _corner_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """For each view and corner of the region: slice 0's row, and the rows per slice."""
        ys, xs = self.region
        corners = np.array([(x, y, 0, 1) for x in (xs[0], xs[-1]) for y in (ys[0], ys[-1])]).T
        depth = self.matrices[:, 2] @ corners
        return (self.matrices[:, 1] @ corners) / depth, self.matrices[:, 1, 2:3] / depth

    def rows_for(self, slices: range) -> range:
        """The detector rows from which these slices are back-projected."""
        if self.source is None:
            return slices
        first, slope = self._corner_rows
        # The allowance covers the kernels' rounding.
        low = math.floor((first + slope * slices[0]).min() - 0.01)
        high = math.floor((first + slope * slices[-1]).max() + 0.01) + 1
        return range(min(max(low, 0), self.rows - 1), min(max(high, 0), self.rows - 1) + 1)

    @property
    def filtered_columns(self) -> range:
        """The columns, some beyond the detector, over which filtered rows are back-projected."""
        if self.source is None:
            reach = self.size / math.sqrt(2) + 2
        else:
            reach = max(self.center, self.columns - 1 - self.center)
        first, last = math.floor(self.center - reach + 1e-6), math.ceil(self.center + reach - 1e-6)
        return range(min(first, 0), max(last + 1, self.columns))

    @cached_property
    def is_full_turn(self) -> bool:
        return is_full_turn(self.angles)

    @cached_property
    def coverage(self) -> Coverage:
        # Opposite parallel views are one view, unless each sees a different half of the sample.
        return coverage(self.angles, 2 * np.pi if self.source or self.is_offset else np.pi)

    @property
    def fan_angles(self) -> np.ndarray:
        return np.arctan((np.arange(self.columns) - self.center) / (self.source or math.inf))

    @property
    def has_column_weights(self) -> bool:
        return self.is_offset or (self.source is not None and not self.is_full_turn)

    def ray_weights(self) -> np.ndarray:
        """Each ray's arc times its share of its line, as (views, columns) or (views, 1).

        They sum to pi for a column, so that a missing arc does not darken the image.
        """
        arcs = self.coverage.arcs[:, None]
        if self.is_offset:
            return arcs * (2 * np.pi / arcs.sum()) * offset_weights(self.columns, self.center)
        if not self.has_column_weights:
            return arcs * (np.pi / arcs.sum())
        weights = arcs * parker_weights(self.angles, self.fan_angles, self.coverage)
        return weights * (np.pi / weights.sum(axis=0).mean())

    def averaging_taps(self) -> np.ndarray:
        """A moving average one voxel wide, which keeps coarse voxels from aliasing."""
        reach = math.ceil(self.voxel / 2 - 0.5 - 1e-3)
        taps = np.clip(self.voxel / 2 + 0.5 - np.abs(np.arange(-reach, reach + 1)), 0, 1)
        return taps / taps.sum()
