"""Phase retrieval for one material (Paganin et al. 2002): division by 1 + (length k)^2.

Each row is Fourier-transformed once, when it is read. For each horizontal frequency, the filter is
then a convolution down the rows. That is cut off at a fixed margin, so a row's result does not
depend on how the rows were divided into blocks.
"""

import math

import numpy as np

from gdsbatch.toolkit import Array, Device, Kernel, blocks_for, in_threads, lazy_module, round_up
from recon.algorithms.fft import Workspace, fast_length

convolve_cpu = lazy_module("recon.prepare.corrections.convolve_cpu")

_CONVOLVE = Kernel(__file__, "convolve.cu", "convolve_rows")
# Planck's constant times the speed of light, in keV mm.
_HC = 1.239841984e-6
# The margin, in filter lengths.
_MARGIN_LENGTHS = 7
# The rows that one thread computes. It must equal RUN in convolve.cu.
_RUN = 16
# Rounding can leave the darkest pixels negative.
_LEAST_TRANSMISSION = np.float32(1e-7)


def filter_length(energy: float, distance: float, delta_beta: float) -> float:
    """The filter's length in mm, for an energy in keV and a propagation distance in mm."""
    return math.sqrt(_HC / energy * distance * delta_beta / (4 * math.pi))


class Paganin:
    """The filter for rows of `columns` pixels, with its `length` in pixels.

    Call `transform`, then `retrieve` on its result. Buffers are allocated on first use, so the
    planner can make one just to ask for its sizes.
    """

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

    def _workspace(self, pairs: int, rows: int) -> tuple[Workspace, Array]:
        """The FFT workspace, grown if need be, and its array as (pairs, rows, width)."""
        if self._lines is None or len(self._lines.array) < pairs * rows:
            # Free the old one first, so that both never count against the memory limit.
            self._lines = None
            self._lines = Workspace(self._device, pairs * rows, (self.width,))
        return self._lines, self._lines.array[: pairs * rows].reshape(pairs, rows, self.width)

    def transform(self, block: Array, rows: range, keep: range) -> Array:
        """The rows' spectra, as float32 (pairs of views, rows, 2 width).

        Two views share a transform, as its real and imaginary parts. Edge pixels fill the padding.
        """
        self._views, columns = len(block), self._columns
        workspace, lines = self._workspace((len(block) + 1) // 2, len(rows))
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
        workspace, lines = self._workspace(pairs, len(keep))
        out, taps = lines.view(np.float32), self._taps
        if device.is_gpu:
            grid = pairs, blocks_for(2 * self.width, 128), blocks_for(len(keep), _RUN)
            sizes = {"rows": len(rows), "columns": 2 * self.width, "kept": len(keep)}
            window = {"first": first, "margin": self.margin, "lags": len(taps)}
            _CONVOLVE.launch(grid, (128,), block=spectra, out=out, taps=taps, **sizes, **window)
        else:
            in_threads(convolve_cpu.convolve_rows, pairs, spectra, out, taps, first, self.margin)
        workspace.transform(pairs * len(keep), inverse=True)
        block = device.xp.empty((self._views, len(keep), self._columns), np.float32)
        for part, half in ((lines.real, block[0::2]), (lines.imag, block[1::2])):
            device.xp.maximum(part[: len(half), :, : self._columns], _LEAST_TRANSMISSION, out=half)
        return block
