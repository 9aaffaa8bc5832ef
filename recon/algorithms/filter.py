"""Weighting and ramp-filtering detector rows, two to each complex transform."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gdsbatch.toolkit import Array, Device, Kernel, in_threads, lazy_module
from recon.algorithms.fft import Workspace, fast_length
from recon.algorithms.scaling import scale
from recon.geometry.geometry import Geometry

_PACK = Kernel(__file__, "pack.cu", "pack")
_cpu = lazy_module("recon.algorithms.pack_cpu")


def _parzen(frequency: np.ndarray) -> np.ndarray:
    q = 2 * np.abs(frequency)
    return np.where(q <= 0.5, 1 - 6 * q**2 * (1 - q), 2 * (1 - q) ** 3)


# Functions of frequency in cycles per pixel. All are 1 at zero, so none changes a region's mean.
WINDOWS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ramp": np.ones_like,
    "shepp-logan": np.sinc,
    "cosine": lambda f: np.cos(np.pi * f),
    "hamming": lambda f: 0.54 + 0.46 * np.cos(2 * np.pi * f),
    "hann": lambda f: 0.5 + 0.5 * np.cos(2 * np.pi * f),
    "parzen": _parzen,
}


class FilterSettings(NamedTuple):
    window: str
    # Rows are extended with their edge values by this fraction of their width on each side.
    pad: float


def _ramp_taps(lags: np.ndarray) -> np.ndarray:
    """The band-limited ramp. Sampling |f| instead would lose its small mean, and bias the image."""
    odd = -1 / (np.pi * np.maximum(np.abs(lags), 1)) ** 2
    return np.where(lags == 0, 0.25, np.where(lags % 2 == 1, odd, 0))


class RowFilter:
    """Filters rows over `geometry.filtered_columns`, exactly as a linear convolution would.

    The FFT is only as long as the largest distance between a measured and a wanted column requires,
    so the padding of a row does not fit in it. But padding is a constant at each edge. In its place
    we add, for each edge, a fixed periodic line that filters to the same values.
    """

    def __init__(self, geometry: Geometry, device: Device, settings: FilterSettings) -> None:
        self._geometry, self._device, self._settings = geometry, device, settings
        self.columns = geometry.filtered_columns
        longest_lag = max(self.columns[-1], geometry.columns - 1 - self.columns[0])
        self.length = fast_length(2 * longest_lag + 1, 64)

    def memory(self, views: int, rows: int) -> int:
        lines = Workspace.memory(self._device, (rows + 1) // 2 * views, (self.length,))
        return lines + 4 * math.prod(self._geometry.weights.shape) + 16 * self.length

    def allocate(self, views: int, rows: int) -> None:
        put = self._device.put
        self._weights = put(self._geometry.weights.array().astype(np.float32))
        self._pads = put(np.ascontiguousarray(self._pad_lines().T, np.float32))
        response = self.response()
        self._response = put(response.astype(np.complex64 if response.dtype == complex else "f4"))
        self._lines = Workspace(self._device, (rows + 1) // 2 * views, (self.length,))

    def _ramp(self) -> np.ndarray:
        lags = np.arange(self.length)
        return np.fft.fft(_ramp_taps(np.minimum(lags, self.length - lags))).real

    def _spectrum(self) -> np.ndarray:
        """That of the filter itself, without a window."""
        return self._ramp()

    def response(self) -> np.ndarray:
        """What to multiply spectra by, with the output's unit and the transform's scale."""
        frequency, taps = np.fft.fftfreq(self.length), self._geometry.grid.averaging_taps()
        lags = np.arange(len(taps)) - len(taps) // 2
        average = np.cos(2 * np.pi * frequency[:, None] * lags) @ taps
        window = WINDOWS[self._settings.window](frequency)
        return self._spectrum() * window * average / (self.length * self._geometry.pixel)

    def _pad_lines(self) -> np.ndarray:
        width = self._geometry.columns
        pad, spare = round(self._settings.pad * width), (self.length - len(self.columns)) // 2
        # The column of each index of a line, with the jump half way through the unused part.
        column = (np.arange(self.length) + spare) % self.length - spare + self.columns[0]
        reach = self.length + width + pad
        running = np.cumsum(_ramp_taps(np.arange(-reach, reach + 1)))
        # A step of ones filters to a difference of the taps' running sum.
        filtered = [
            running[reach + column - start] - running[reach + column - start - pad]
            for start in (-pad, width)
        ]
        return np.fft.ifft(np.fft.fft(filtered) / self._ramp()).real

    def spectra(self, block: Array, views: slice) -> Array:
        """The weighted, padded rows' spectra as (pairs, views, length), not yet filtered."""
        count, rows, columns = block.shape
        pairs, lead, weights = (rows + 1) // 2, -self.columns[0], self._weights[views]
        packed = self._lines.array[: pairs * count].reshape(pairs, count, self.length)
        if self._device.is_gpu:
            _PACK.launch(
                (count, pairs), (256,), block=block, packed=packed, weights=weights,
                pads=self._pads, rows=rows, columns=columns, weight_columns=weights.shape[1],
                length=self.length, lead=lead,
            )  # fmt: skip
        else:
            parts = packed.view(np.float32).reshape(*packed.shape, 2)
            in_threads(_cpu.pack, count, block, parts, weights, self._pads, lead)
        self._lines.transform(pairs * count)
        return packed

    def filtered_spectra(self, block: Array, views: slice) -> Array:
        lines = self.spectra(block, views)
        scale(lines.reshape(-1, self.length), self._response)
        return lines

    def filtered_lines(self, block: Array, views: slice, plus: Array | None = None) -> Array:
        """The filtered rows, packed as `spectra` are. `plus` is other spectra, to add to theirs."""
        lines = self.filtered_spectra(block, views)
        if plus is not None:
            lines += plus
        self._lines.transform(lines.shape[0] * lines.shape[1], inverse=True)
        return lines

    def filtered(self, block: Array, views: slice) -> Array:
        """The filtered rows as (pairs, views, columns, 2): row r is [r // 2, :, :, r % 2]."""
        lines = self.filtered_lines(block, views)
        return lines.view(np.float32).reshape(*lines.shape, 2)[:, :, : len(self.columns)]


class HilbertFilter(RowFilter):
    """The filter that is the ramp when it follows a derivative. It pads rows with zeros."""

    def __init__(self, geometry: Geometry, device: Device, settings: FilterSettings) -> None:
        super().__init__(geometry, device, settings._replace(pad=0))

    def _spectrum(self) -> np.ndarray:
        lags = np.fft.fftfreq(self.length, 1 / self.length).round()
        return np.fft.fft(lags % 2 / (np.pi**2 * np.where(lags, lags, 1)))
