"""Parallel-beam reconstruction by Fourier gridding, in O(N^2 log N) a slice.

It evaluates the same sum as direct back-projection. Each filtered row is a Fourier series, so the
image is a sum of plane waves, which a non-uniform FFT adds up.
"""

import math
from functools import cached_property

import numpy as np

from gdsbatch.toolkit import Array, Kernel, cpu_count, in_threads, lazy_module
from recon.algorithms.base import Algorithm, Sizes
from recon.algorithms.fft import fast_length
from recon.algorithms.grids import Grids

_GRID_SPECTRA = Kernel(__file__, "fourier.cu", "grid_spectra")
_cpu = lazy_module("recon.algorithms.fourier_cpu")

# The gridding window's radius in grid points, as in fourier.cu, and its shape parameter.
_RADIUS, _OVERSAMPLING = 3, 1.5
_BETA = np.float32(0.97 * np.pi * 2 * _RADIUS * (1 - 0.5 / _OVERSAMPLING))
# Within this many points of the origin, where all views cross, the kernel uses more threads.
_CORE = 64
# One view's line through the frequency grid: `Line` in fourier.cu.
_LINE = np.dtype(
    [
        ("step_x", "f8"),
        ("step_y", "f8"),
        ("inverse_x", "f4"),
        ("inverse_y", "f4"),
        ("phase", "f4"),
        ("number", "i4"),
    ]
)


class Fourier(Algorithm):
    name = "fourier"
    largest_block = tile_depth = 16

    @cached_property
    def _size(self) -> int:
        return fast_length(math.ceil(_OVERSAMPLING * self.geometry.grid.size), 32)

    def memory(self, sizes: Sizes) -> int:
        grids = Grids.memory(
            self.device, sizes.block, self._size, self.geometry.grid.slice_shape[1]
        )
        tables = 4 * sum(self.geometry.grid.slice_shape) + 128 * sizes.views
        # Each CPU thread spreads into a strip of 16 rows of 16 floats.
        threads = 0 if self.device.is_gpu else min(cpu_count(), self._size // 16)
        strips = threads * 1024 * (self._size + 12)
        return self.filter.memory(sizes.views, sizes.block) + grids + tables + strips

    def allocate(self, sizes: Sizes) -> None:
        super().allocate(sizes)
        geometry, put = self.geometry, self.device.put
        frequency = np.fft.fftfreq(self.filter.length)
        # sinc^2 is the response of the linear interpolation that back-projection would do.
        shift = np.exp(2j * np.pi * frequency * (geometry.orbit.center - self.filter.columns[0]))
        response = self.filter.response() * np.sinc(frequency) ** 2 * shift
        self._response = put(response.astype(np.complex64))
        lines, before = self._lines_by_direction()
        self._lines = put(lines.view(np.uint8)) if self.device.is_gpu else lines
        self._before = put(before)
        offsets = [np.array(part) - geometry.grid.size // 2 for part in geometry.grid.region]
        gains = 1 / self._kernel_transform(np.arange(geometry.grid.size // 2 + 1))
        corner = [int(each[0]) + self._size // 2 for each in offsets]
        on_device = [put(gains[np.abs(each)]) for each in offsets]
        self._grids = Grids(self.device, sizes.block, self._size, corner, on_device)

    def _lines_by_direction(self) -> tuple[np.ndarray, np.ndarray]:
        """The views' lines by direction, and how many come before each bin of directions."""
        angles, size = self.geometry.orbit.angles, self.geometry.grid.size
        # A slice's rows run down, against y.
        direction = np.mod(-angles, np.pi)
        order = np.argsort(direction, kind="stable")
        steps = np.stack([np.cos(angles), -np.sin(angles)])[:, order]
        lines = np.zeros(len(order), _LINE)
        lines["number"] = order
        # With an even size, voxel centres lie half a voxel from whole numbers.
        half = size // 2 - (size - 1) / 2
        # A view's shift along its rows is a phase too, so it needs no resampling.
        shifts = np.broadcast_to(
            self.geometry.orbit.centers - self.geometry.orbit.center, len(order)
        )
        lines["phase"] = 2 * np.pi * (half * steps.sum(axis=0) + shifts[order]) / self.filter.length
        steps *= self._size / self.filter.length
        lines["step_x"], lines["step_y"] = steps
        lines["inverse_x"], lines["inverse_y"] = 1 / np.where(np.abs(steps) < 1e-12, 1e-12, steps)
        around = np.concatenate([direction[order] + turn * np.pi for turn in range(3)])
        edges = np.linspace(0, 3 * np.pi, 3 * self._bins + 1)
        return lines, around.searchsorted(edges).astype(np.int32)

    @property
    def _bins(self) -> int:
        return 4 * len(self.geometry.path)

    def _kernel_transform(self, offsets: np.ndarray) -> np.ndarray:
        """The factor by which gridding has multiplied the image this far from its middle."""
        nodes = (np.arange(48) + 0.5) / 48
        kernel = np.exp(float(_BETA) * (np.sqrt(1 - nodes**2) - 1))
        waves = np.cos(2 * np.pi * _RADIUS / self._size * offsets[:, None] * nodes)
        return ((waves * kernel).mean(axis=1) * 2 * _RADIUS).astype(np.float32)

    def add(self, block: Array, views: slice, rows: range) -> None:
        self._spectra = self.filter.spectra(block, views)

    def project(self, slices: range, views: slice, out: Array) -> None:
        pairs, count, length = self._spectra.shape
        grids, size = self._grids.array[:pairs], self._size
        if self.device.is_gpu:
            core = min(_CORE, size // 2)
            _GRID_SPECTRA.launch(
                ((2 * core) ** 2 // 32 + size**2 // 128,), (128,), spectra=self._spectra,
                grids=grids, response=self._response, lines=self._lines, before=self._before,
                pairs=pairs, views=count, length=length, bins=self._bins, grid_size=size,
                core_size=core, beta=_BETA,
            )  # fmt: skip
        else:
            arrays = self._spectra, grids, self._response, self._lines
            in_threads(_cpu.grid_spectra, size // _cpu.STRIP, *arrays, _BETA)
        self._grids.to_slices(out)
