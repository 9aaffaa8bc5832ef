"""Turning float32 slices into the output's type."""

from dataclasses import dataclass

import numpy as np

from gdsbatch import to_numpy
from gdsbatch.toolkit import Array, device_of

# An automatic range leaves out this fraction of its samples at each end, and is then widened.
_TAIL, _WIDENING = 1e-5, 0.05


@dataclass(frozen=True)
class Encoding:
    """For an integer type, 0 stands for the lower end of `span`, and the largest for the upper."""

    dtype: np.dtype
    span: tuple[float, float] | None = None

    def encode(self, slices: Array) -> tuple[Array, np.ndarray]:
        """The slices in `dtype`, and how many values of each were clipped. It overwrites them."""
        if self.dtype == np.float32:
            return slices, np.zeros(len(slices), int)
        xp, largest = device_of(slices).xp, float(np.finfo(np.float16).max)
        low, high = self.span or (-largest, largest)
        clipped = sum(each.sum(axis=(1, 2)) for each in (slices < low, slices > high))
        xp.clip(slices, low, high, out=slices)
        if self.span:
            top = np.iinfo(self.dtype).max
            slices -= low
            slices *= top / (high - low)
            xp.clip(xp.rint(slices, out=slices), 0, top, out=slices)
        return slices.astype(self.dtype), to_numpy(clipped)


def span_of(samples: list[np.ndarray]) -> tuple[float, float]:
    """A range for these sample slices, in few digits, so that it can be typed again."""
    ends = np.array([np.quantile(each, [_TAIL, 1 - _TAIL]) for each in samples], float)
    low, high = ends.min(), ends.max()
    room = _WIDENING * max(high - low, 1e-2 * abs(high)) or 1.0
    return float(f"{low - room:.4g}"), float(f"{high + room:.4g}")
