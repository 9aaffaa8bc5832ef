"""The path of a scan: where the source and the detector are in each view."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

# A term of a matrix that is this small against its neighbours is a rounded zero.
_ROUNDING = 1e-13


@dataclass(frozen=True)
class ScanPath:
    """Four vectors for each view, as arrays of (views, 3), in the x, y and z of the sample."""

    # The source's position, or for a parallel beam the direction of the rays.
    beam: np.ndarray
    # The centre of the pixel in row 0 and column 0, and the steps to the next column and row.
    corner: np.ndarray
    across: np.ndarray
    down: np.ndarray
    is_parallel: bool

    def __len__(self) -> int:
        return len(self.beam)

    @cached_property
    def matrices(self) -> np.ndarray:
        """(views, 3, 4), taking a point's (x, y, z, 1) to w (column, row, 1).

        w is the point's distance from the source over the detector's, or 1 for a parallel beam.
        """
        start = self.corner if self.is_parallel else self.beam
        ray = self.beam if self.is_parallel else self.corner - self.beam
        inverse = np.cross([self.down, ray, self.across], [ray, self.across, self.down])
        inverse /= (inverse[2] * ray).sum(axis=1, keepdims=True)
        # Kernels are chosen by which terms are exactly zero.
        inverse[np.abs(inverse) < _ROUNDING * np.abs(inverse).max(axis=2, keepdims=True)] = 0
        matrices = np.concatenate([inverse, -(inverse * start).sum(axis=2, keepdims=True)], axis=2)
        if self.is_parallel:
            matrices[2] = 0, 0, 0, 1
        return np.ascontiguousarray(matrices.swapaxes(0, 1))

    def landing(self, points: np.ndarray) -> np.ndarray:
        """The column, row and w of one point, or of one for each view, as (3, views)."""
        spots = (self.matrices[:, :, :3] * points[..., None, :]).sum(axis=2) + self.matrices[..., 3]
        spots[:, :2] /= spots[:, 2:]
        return spots.T

    def shifted(self, shifts: np.ndarray) -> "ScanPath":
        """The path whose images lie this many (columns, rows) further on, as (views, 2)."""
        moves = shifts[:, :1] * self.across + shifts[:, 1:] * self.down
        return replace(self, corner=self.corner - moves)

    def unrolled(self, pivot: tuple[float, float], roll: float) -> "ScanPath":
        """The path once the images are turned back by `roll` radians about (column, row)."""
        cos, sin = math.cos(roll), math.sin(roll)
        across, down = cos * self.across + sin * self.down, cos * self.down - sin * self.across
        corner = self.corner + pivot[0] * (self.across - across) + pivot[1] * (self.down - down)
        return replace(self, corner=corner, across=across, down=down)

    def binned(self, first_column: int, factor: int, row_factor: int) -> "ScanPath":
        """The path of a cropped and binned detector, in units of `factor` pixels."""
        corner = self.corner + (first_column + (factor - 1) / 2) * self.across
        corner += (row_factor - 1) / 2 * self.down
        beam = self.beam if self.is_parallel else self.beam / factor
        return replace(self, beam=beam, corner=corner / factor)

    def with_detector_through(self, points: np.ndarray) -> "ScanPath":
        """The same rays, with each view's detector moved along them to pass through a point."""
        if self.is_parallel:
            return self
        scale = self.landing(points)[2, :, None]
        corner = self.beam + scale * (self.corner - self.beam)
        return replace(self, corner=corner, across=scale * self.across, down=scale * self.down)

    def in_units_of(self, length: float) -> "ScanPath":
        beam = self.beam if self.is_parallel else self.beam / length
        corner, across, down = (each / length for each in (self.corner, self.across, self.down))
        return ScanPath(beam, corner, across, down, self.is_parallel)
