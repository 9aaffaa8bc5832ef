"""Turning float32 slices into the output's type."""

from dataclasses import dataclass

import numpy as np

from gdsbatch import to_numpy
from gdsbatch.toolkit import Array, Kernel, blocks_for, device_of
from recon.prepare.damage import DamageLog

_ENCODE = Kernel(__file__, "encoding.cu", "encode")

# An automatic range leaves out this fraction of its samples at each end, and is then widened.
_TAIL, _WIDENING = 1e-5, 0.05


@dataclass(frozen=True)
class Encoding:
    """For an integer type, 0 stands for the lower end of `span`, and the largest for the upper."""

    dtype: np.dtype
    span: tuple[float, float] | None = None

    def encode_and_note(self, first: int, slices: Array, damage: DamageLog) -> Array:
        """Contiguous slices in `dtype`, which may overwrite them. Lost values go in `damage`."""
        encode = self._on_gpu if device_of(slices).is_gpu else self._on_cpu
        encoded, counts = encode(slices)
        for kind, numbers in zip(("clipped", "not finite"), counts, strict=True):
            damage.note(kind, range(first, first + len(slices)), numbers)
        return encoded

    def _limits(self) -> tuple[float, float, float]:
        """The least and the greatest value that is kept, and an integer type's greatest number."""
        largest = np.inf if self.dtype == np.float32 else float(np.finfo(np.float16).max)
        low, high = self.span or (-largest, largest)
        return low, high, np.iinfo(self.dtype).max if self.span else 0

    def _on_gpu(self, slices: Array) -> tuple[Array, np.ndarray]:
        xp, (low, high, top), pixels = device_of(slices).xp, self._limits(), slices[0].size
        encoded = slices if self.dtype == np.float32 else xp.empty(slices.shape, self.dtype)
        counts = xp.zeros((2, len(slices)), np.uint32)
        _ENCODE.launch(
            (len(slices), min(blocks_for(pixels, 4096), 1024)), (256,), slices=slices,
            encoded=encoded, counts=counts, pixels=pixels, low=low, high=high, top=top,
            scale=top / (high - low), size=self.dtype.itemsize,
        )  # fmt: skip
        return encoded, to_numpy(counts)

    def _on_cpu(self, slices: Array) -> tuple[Array, np.ndarray]:
        counts, (low, high, top) = np.zeros((2, len(slices)), int), self._limits()
        counts[1] = slices[0].size - np.count_nonzero(np.isfinite(slices), axis=(1, 2))
        if self.dtype == np.float32:
            return slices, counts
        counts[0] = np.count_nonzero((slices < low) | (slices > high), axis=(1, 2))
        np.clip(slices, low, high, out=slices)
        if top:
            slices -= low
            slices *= top / (high - low)
            np.clip(np.rint(slices, out=slices), 0, top, out=slices)
        with np.errstate(invalid="ignore"):
            return slices.astype(self.dtype), counts


def _low_tail(values: np.ndarray) -> float:
    """`np.quantile(values, _TAIL)`, without partitioning millions of values to find a few."""
    place, values = _TAIL * (values.size - 1), values.reshape(-1, values.shape[-1])
    count, lows = int(place) + 2, values.min(axis=1)
    if np.isnan(lows).any():
        return np.nan
    # The least values are all in the rows with the least minima.
    least = np.sort(values[np.argsort(lows)[:count]], axis=None)[:count]
    return float(np.interp(place, np.arange(len(least)), least))


def span_of(samples: list[np.ndarray]) -> tuple[float, float]:
    """A range for these sample slices, in few digits, so that it can be typed again."""
    ends = np.array([(_low_tail(each), -_low_tail(-each)) for each in samples])
    low, high = ends.min(), ends.max()
    room = _WIDENING * max(high - low, 1e-2 * abs(high)) or 1.0
    return float(f"{low - room:.4g}"), float(f"{high + room:.4g}")
