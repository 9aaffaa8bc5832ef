"""A lens's radial distortion, in Discorpy's model."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import Polynomial

# The model is smooth, so its extremes are looked for at this many places along each side.
_SAMPLES = 129


@dataclass(frozen=True)
class Distortion:
    """A corrected pixel at offset o and radius r from `center` lies at center + o Σ factorᵢ rⁱ.

    `center` and the detector's `shape` are (row, column), in unbinned pixels.
    """

    center: tuple[float, float]
    factors: tuple[float, ...]
    shape: tuple[int, int]

    @property
    def is_centred_on_detector(self) -> bool:
        return all(-0.5 <= at <= n - 0.5 for at, n in zip(self.center, self.shape, strict=True))

    @property
    def folds(self) -> bool:
        """Whether two corrected pixels would come from one place, which no lens does."""
        *_, radii = self._offsets(range(self.shape[1]))
        with np.errstate(all="ignore"):
            slopes = Polynomial((0, *self.factors)).deriv()(radii)
        return not (np.isfinite(slopes) & (slopes > 0)).all()

    def row_margin(self, columns: range) -> int:
        """The most rows that lie between a corrected pixel and those that it is made from."""
        down, _, radii = self._offsets(columns)
        moved = self._sources(0, down, radii) - (self.center[0] + down)
        return math.ceil(np.abs(moved).max()) + 1

    def source_columns(self, columns: range) -> range:
        """These corrected columns, widened to include those that they are made from."""
        _, across, radii = self._offsets(columns)
        sources = self._sources(1, across, radii)
        start, stop = math.floor(sources.min()) - 1, math.ceil(sources.max()) + 2
        return range(max(min(start, columns.start), 0), min(max(stop, columns.stop), self.shape[1]))

    def _offsets(self, columns: range) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        down = np.linspace(0, self.shape[0] - 1, _SAMPLES)[:, None] - self.center[0]
        across = np.linspace(columns[0], columns[-1], _SAMPLES) - self.center[1]
        return down, across, np.hypot(down, across)

    def _sources(self, axis: int, offsets: np.ndarray, radii: np.ndarray) -> np.ndarray:
        places = self.center[axis] + offsets * Polynomial(self.factors)(radii)
        return places.clip(0, self.shape[axis] - 1)
