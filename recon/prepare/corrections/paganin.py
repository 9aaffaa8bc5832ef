"""Phase retrieval for one material (Paganin et al. 2002): division by 1 + (length k)^2.

Rows are transformed once, as they come. For each of their frequencies the filter is then a
convolution down the rows, cut off at the margin, so a row's result does not depend on its block.
"""

import math

import numpy as np

from gdsbatch.toolkit import Array, Device, blocks_for, in_threads, launch, round_up
from recon.algorithms.fft import Workspace, fast_length

# Planck's constant times the speed of light, in keV mm.
_HC = 1.239841984e-6
_MARGIN_LENGTHS = 7
# As in kernels/convolve.cu.
_RUN = 16
# Rounding can leave the darkest pixels negative.
_LEAST_TRANSMISSION = np.float32(1e-7)


def filter_length(energy: float, distance: float, delta_beta: float) -> float:
    """In millimetres, for keV and millimetres."""
    return math.sqrt(_HC / energy * distance * delta_beta / (4 * math.pi))


class Paganin:
    """For rows of `columns` pixels; `length` is in pixels. Making one allocates nothing."""

    def __init__(self, device: Device, columns: int, length: float) -> None:
        self.margin = math.ceil(_MARGIN_LENGTHS * length)
        self.width = fast_length(columns + 2 * self.margin, 32)
        self._device, self._columns, self._length = device, columns, length
        self._lines: Workspace | None = None
        self._taps: Array = None

    @property
    def table_bytes(self) -> int:
        return 8 * self.width * round_up(2 * self.margin + 1, _RUN)

    def _table(self) -> np.ndarray:
        """(lags, 2 width): the taps for the real and imaginary part of each frequency."""
        down = 2 * np.pi * np.fft.rfftfreq(fast_length(8 * self.margin + 32))[:, None]
        across = 2 * np.pi * np.fft.rfftfreq(self.width)
        response = 1 / (1 + self._length**2 * (down**2 + across**2))
        taps = np.fft.irfft(response, axis=0)[np.arange(-self.margin, self.margin + 1)]
        # What was cut off goes to the outermost taps, so that a uniform region keeps its value.
        taps[[0, -1]] += (response[0] - taps.sum(axis=0)) / 2
        frequency = np.minimum(np.arange(self.width), self.width - np.arange(self.width))
        taps = np.repeat(taps[:, frequency] / self.width, 2, axis=1)
        return np.pad(taps, ((0, -len(taps) % _RUN), (0, 0))).astype(np.float32, order="C")

    def _room(self, pairs: int, rows: int) -> tuple[Workspace, Array]:
        if self._lines is None or len(self._lines.array) < pairs * rows:
            self._lines = None
            self._lines = Workspace(self._device, pairs * rows, (self.width,))
        return self._lines, self._lines.array[: pairs * rows].reshape(pairs, rows, self.width)

    def transform(self, block: Array, rows: range, keep: range) -> Array:
        """Spectra as float32 (pairs of views, rows, 2 width). Edge pixels repeat outwards."""
        self._views, columns = len(block), self._columns
        workspace, lines = self._room((len(block) + 1) // 2, len(rows))
        lines.real[:, :, :columns] = block[0::2]
        lines.imag[len(block) // 2 :, :, :columns] = 0
        lines.imag[: len(block) // 2, :, :columns] = block[1::2]
        middle = (columns + self.width) // 2
        lines[:, :, columns:middle] = lines[:, :, columns - 1 : columns].copy()
        lines[:, :, middle:] = lines[:, :, :1].copy()
        workspace.transform(len(lines) * len(rows))
        return lines.view(np.float32).copy()

    def retrieve(self, spectra: Array, rows: range, keep: range) -> Array:
        """The transmission of rows `keep`, from `transform`'s spectra of `rows`."""
        device, pairs, first = self._device, len(spectra), keep.start - rows.start
        if self._taps is None:
            self._taps = device.put(self._table())
        workspace, lines = self._room(pairs, len(keep))
        arrays = spectra, lines.view(np.float32), self._taps
        if device.is_gpu:
            grid = pairs, blocks_for(2 * self.width, 128), blocks_for(len(keep), _RUN)
            sizes = len(rows), 2 * self.width, first, len(keep), self.margin, len(self._taps)
            launch(__package__, "convolve.cu:convolve_rows", grid, (128,), *arrays, *sizes)
        else:
            from recon.prepare.corrections.convolve_cpu import convolve_rows

            in_threads(convolve_rows, pairs, *arrays, first, self.margin)
        workspace.transform(pairs * len(keep), inverse=True)
        block = device.xp.empty((self._views, len(keep), self._columns), np.float32)
        for part, out in ((lines.real, block[0::2]), (lines.imag, block[1::2])):
            device.xp.maximum(part[: len(out), :, : self._columns], _LEAST_TRANSMISSION, out=out)
        return block
