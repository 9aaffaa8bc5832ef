"""Slices and their 2-D spectra. Two slices share a grid, as its real and its imaginary part."""

import math
from collections.abc import Iterator

import numpy as np

from gdsbatch.toolkit import MIB, Array, Device, Kernel, blocks_for, round_up
from recon.algorithms.fft import Workspace, cufft, has_work_area

_TURN = Kernel(__file__, "grids.cu", "turn")
_CROP = Kernel(__file__, "grids.cu", "crop")

# Grids of more than this many bytes are transformed in this many parts, to spare memory.
_LARGE, _PARTS = 96 * MIB, 4


def halves(packed: Array, planes: Array) -> tuple[tuple[Array, Array], ...]:
    """The real parts with the even planes, and the imaginary parts with the odd ones."""
    return (packed.real, planes[0::2]), (packed.imag[: len(planes) // 2], planes[1::2])


def _together(pairs: int, size: int) -> int:
    return math.ceil(pairs / _PARTS) if 8 * pairs * size**2 > _LARGE else pairs


class Grids:
    """Room for the spectra of this many `slices`, as `array`: (pairs, size, size), in FFT order.

    A slice is the part of a transformed grid from `corner` on, times `gains` for its y and its x.
    A GPU transforms rows far faster than columns. So there the wanted columns are turned into rows
    between the two passes, and the others are never transformed.
    """

    @staticmethod
    def memory(device: Device, slices: int, size: int, breadth: int) -> int:
        pairs = (slices + 1) // 2
        if not device.is_gpu:
            return Workspace.memory(device, pairs, (size, size))
        # cuFFT's work area can be as large as what one call transforms.
        together = _together(pairs, size)
        work = (size + breadth) * has_work_area(size)
        return 8 * size * (round_up(pairs, together) * size + together * (breadth + work))

    def __init__(
        self, device: Device, slices: int, size: int, corner: list[int], gains: list[Array]
    ) -> None:
        self._is_gpu, self._size, pairs = device.is_gpu, size, (slices + 1) // 2
        (self._top, self._left), (self._down, self._across) = corner, gains
        if not device.is_gpu:
            self._planes = Workspace(device, pairs, (size, size))
            self.array = self._planes.array
            return
        together, breadth = _together(pairs, size), len(self._across)
        self.array = device.xp.empty((round_up(pairs, together), size, size), np.complex64)
        self._turned = device.xp.empty((together, breadth, size), np.complex64)
        self._rows, self._columns = (
            cufft.Plan1d(size, cufft.CUFFT_C2C, together * lines) for lines in (size, breadth)
        )

    def to_slices(self, out: Array) -> None:
        """It overwrites the spectra."""
        if not self._is_gpu:
            self._planes.transform((len(out) + 1) // 2, inverse=True)
            for packed, slices in halves(self._images(out), out):
                np.multiply(packed, self._across, out=slices)
            out *= self._down[:, None]
            return
        for grids, slices in self._parts(out):
            self._rows.fft(grids, grids, cufft.CUFFT_INVERSE)
            self._turn(grids, slices, is_back=False)
            self._columns.fft(self._turned, self._turned, cufft.CUFFT_INVERSE)
            self._crop(slices, is_back=False)

    def from_slices(self, slab: Array) -> None:
        """The transpose of `to_slices`."""
        self.array[: (len(slab) + 1) // 2].fill(0)
        if not self._is_gpu:
            for packed, slices in halves(images := self._images(slab), slab):
                np.multiply(slices, self._across, out=packed)
            images *= self._down[:, None]
            self._planes.transform(len(images))
            return
        for grids, slices in self._parts(slab):
            self._turned.fill(0)
            self._crop(slices, is_back=True)
            self._columns.fft(self._turned, self._turned, cufft.CUFFT_FORWARD)
            self._turn(grids, slices, is_back=True)
            self._rows.fft(grids, grids, cufft.CUFFT_FORWARD)

    def _images(self, slab: Array) -> Array:
        (count, height, breadth), top, left = slab.shape, self._top, self._left
        return self.array[: (count + 1) // 2, top : top + height, left : left + breadth]

    def _parts(self, slab: Array) -> Iterator[tuple[Array, Array]]:
        step = len(self._turned)
        for first in range(0, (len(slab) + 1) // 2, step):
            yield self.array[first : first + step], slab[2 * first : 2 * (first + step)]

    def _turn(self, grids: Array, slices: Array, is_back: bool) -> None:
        count, _, breadth = slices.shape
        _TURN.launch(
            (blocks_for(breadth, 32), self._size // 32, (count + 1) // 2), (32, 8), grids=grids,
            turned=self._turned, size=self._size, left=self._left, breadth=breadth, is_back=is_back,
        )  # fmt: skip

    def _crop(self, slices: Array, is_back: bool) -> None:
        count, height, breadth = slices.shape
        _CROP.launch(
            (blocks_for(breadth, 32), blocks_for(height, 32), (count + 1) // 2), (32, 8),
            turned=self._turned, volume=slices, down=self._down, across=self._across,
            size=self._size, top=self._top, slices=count, height=height, breadth=breadth,
            is_back=is_back,
        )  # fmt: skip
