"""A path that turns about an axis: a circle, tilted or not, or a helix."""

import math
from dataclasses import dataclass, replace

import numpy as np

from recon.geometry.paths import ScanPath


@dataclass(frozen=True)
class Orbit:
    """The terms of the formulas in docs/conventions.md, in radians and in pixels at the axis.

    The detector is upright, and passes through the axis.
    """

    angles: np.ndarray
    # The column and the row that the central ray meets.
    center: float
    center_row: float
    # The distance from the source to the axis, or None for parallel beam.
    source: float | None
    tilt: float = 0.0
    # The sample's travel along the axis, for each view.
    heights: np.ndarray | None = None
    # The columns and rows by which each view's image is displaced, as (views, 2).
    shifts: np.ndarray | None = None
    # The rest differs only for a path that was given as vectors. The detector may be mirrored, or
    # its pixels not square: these are the columns and rows in a unit of length.
    scale: tuple[float, float] = (1.0, 1.0)
    axis: tuple[float, float, float] = (0.0, 0.0, 1.0)
    # False for vectors that are near to no orbit. The other terms then only say how large they are.
    is_fitted: bool = True

    @property
    def is_circle(self) -> bool:
        """Whether it is an ordinary scan, though perhaps with shifts."""
        return not self.tilt and self.heights is None

    @property
    def centers(self) -> np.ndarray:
        """The axis's column in each view, or one column for all."""
        return self.center + (np.zeros(1) if self.shifts is None else self.shifts[:, 0])

    def path(self) -> ScanPath:
        """The vectors, for an axis along z."""
        cos, sin, zero = np.cos(self.angles), np.sin(self.angles), np.zeros_like(self.angles)
        across, level = np.stack([cos, sin, zero], axis=1), np.stack([-sin, cos, zero], axis=1)
        up = np.array([0, 0, 1.0])
        ray = math.cos(self.tilt) * level - math.sin(self.tilt) * up
        down = math.cos(self.tilt) * up + math.sin(self.tilt) * level
        across, down = across / self.scale[0], down / self.scale[1]
        # To raise the sample is to lower the source and the detector.
        middle = -np.outer(zero if self.heights is None else self.heights, up)
        corner = middle - self.center * across - self.center_row * down
        beam = middle - self.source * ray if self.source else ray
        path = ScanPath(beam, corner, across, down, is_parallel=not self.source)
        return path if self.shifts is None else path.shifted(self.shifts)

    def binned(self, first_column: int, factor: int, row_factor: int) -> "Orbit":
        """The orbit of a cropped and binned detector, in units of `factor` pixels."""
        return replace(
            self,
            center=(self.center - first_column + 0.5) / factor - 0.5,
            center_row=(self.center_row + 0.5) / row_factor - 0.5,
            source=self.source and self.source / factor,
            heights=None if self.heights is None else self.heights / factor,
            shifts=None if self.shifts is None else self.shifts / (factor, row_factor),
        )
