"""The path of a scan: where the source and the detector are in each view."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Circle(NamedTuple):
    """A path that turns about the z axis, with an upright detector that passes through the axis."""

    # Radians, one for each view.
    angles: np.ndarray
    # The column and the row that the origin projects onto.
    center: float
    center_row: float
    # The distance from the source to the axis, or None for parallel beam.
    source: float | None

    def path(self) -> "ScanPath":
        cos, sin, zero = np.cos(self.angles), np.sin(self.angles), np.zeros_like(self.angles)
        across, ray = np.stack([cos, sin, zero], axis=1), np.stack([-sin, cos, zero], axis=1)
        down = np.stack([zero, zero, zero + 1], axis=1)
        corner = -self.center * across - self.center_row * down
        beam = -self.source * ray if self.source else ray
        return ScanPath(beam, corner, across, down, is_parallel=not self.source)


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
        # Cross products invert the basis, and unlike a solver they keep its zeros exact.
        inverse = np.cross([self.down, ray, self.across], [ray, self.across, self.down])
        inverse /= (inverse[2] * ray).sum(axis=1, keepdims=True)
        matrices = np.concatenate([inverse, -(inverse * start).sum(axis=2, keepdims=True)], axis=2)
        if self.is_parallel:
            matrices[2] = 0, 0, 0, 1
        return np.ascontiguousarray(matrices.swapaxes(0, 1))

    @cached_property
    def circle(self) -> Circle | None:
        """The circle that these vectors describe, if they describe one."""
        angles = np.arctan2(self.across[:, 1], self.across[:, 0])
        column, row, _ = self.matrices[0, :, 3].round(9).tolist()
        source = None if self.is_parallel else math.hypot(*self.beam[0])
        circle = Circle(angles, column, row, source)
        return (
            circle if np.allclose(circle.path()._vectors(), self._vectors(), 1e-9, 1e-7) else None
        )

    def _vectors(self) -> np.ndarray:
        return np.stack([self.beam, self.corner, self.across, self.down])
