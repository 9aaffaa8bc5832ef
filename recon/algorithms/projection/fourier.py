"""Parallel-beam projection by the Fourier slice theorem, in O(N^2 log N) a slice.

The transpose is the gridding of `algorithms/fourier.py` without the ramp filter. The forward
projector takes the transposes of the same steps, in the opposite order. Its model is a smooth image
that passes through the voxels' values, seen by pixels that average over their width.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from gdsbatch.toolkit import Array, Device, Kernel, blocks_for, in_threads, lazy_module
from recon.algorithms.base import Sizes
from recon.algorithms.fft import Workspace, fast_length
from recon.algorithms.filter import RowFilter
from recon.algorithms.fourier import _BETA, Fourier
from recon.algorithms.grids import halves
from recon.algorithms.projection.base import Pair, Part
from recon.geometry.geometry import Geometry
from recon.geometry.paths import ScanPath

_SAMPLE_GRIDS = Kernel(__file__, "fourier.cu", "sample_grids")
_cpu = lazy_module("recon.algorithms.projection.fourier_cpu")

# A transform is periodic, so the slice's shadow repeats. The next one stays this many columns away.
_GAP = 16


class FourierPair(Pair):
    """For a geometry whose slices are rows."""

    tile_depth, least_sum = Fourier.largest_block, 1.0
    keeps_scratch = True

    def __init__(self, geometry: Geometry, device: Device) -> None:
        super().__init__(geometry, device)
        self._kept: dict[tuple[range, Sizes], _Gridding] = {}
        self._lock, self._wait_for_last = threading.Lock(), device.mark()

    def part(self, slices: range, among: range) -> Part:
        return Part(slices, among, slices)

    def scratch_bytes(self, part: Part) -> int:
        return _Gridding(self.geometry, self.device, part.views).memory(self._sizes(part))

    def forward(self, slab: Array, part: Part, out: Array) -> None:
        if part.rows != part.slices:
            out.fill(0)
        with self._gridding(part) as gridding:
            for slices, rows in self._tiles(part):
                gridding.forward(slab[slices], out[:, rows])

    def adjoint(self, block: Array, part: Part, out: Array) -> None:
        with self._gridding(part) as gridding:
            for slices, rows in self._tiles(part):
                gridding.add(block[:, rows], slice(None), part.rows[rows])
                gridding.project(part.slices[slices], slice(None), out[slices])

    def _sizes(self, part: Part) -> Sizes:
        depth = min(len(part.slices), self.tile_depth)
        return Sizes(len(part.views), depth, depth, depth)

    def _tiles(self, part: Part) -> Iterator[tuple[slice, slice]]:
        """The slices that are transformed together: their places in the slab and in the block."""
        lead = part.slices.start - part.rows.start
        for start in range(0, len(part.slices), self.tile_depth):
            stop = min(start + self.tile_depth, len(part.slices))
            yield slice(start, stop), slice(lead + start, lead + stop)

    @contextmanager
    def _gridding(self, part: Part) -> Iterator["_Gridding"]:
        """The scratch memory, once any other thread or stream has finished with it."""
        key = part.views, self._sizes(part)
        with self._lock:
            self._wait_for_last()
            if key not in self._kept:
                self._kept.clear()
                gridding = _Gridding(self.geometry, self.device, part.views)
                gridding.allocate(key[1])
                self._kept[key] = gridding
            try:
                yield self._kept[key]
            finally:
                self._wait_for_last = self.device.mark()


class _PlainRows(RowFilter):
    """Transforms rows, two to each complex line, with no weights, no ramp and zeros as padding."""

    def __init__(self, geometry: Geometry, device: Device) -> None:
        self._geometry, self._device = geometry, device
        self.columns, shadow = range(geometry.columns), geometry.filtered_columns
        self.length = fast_length(max(shadow.stop, geometry.columns - shadow.start) + _GAP, 32)

    def memory(self, views: int, rows: int) -> int:
        lines = Workspace.memory(self._device, (rows + 1) // 2 * views, (self.length,))
        return lines + 64 * self.length

    def allocate(self, views: int, rows: int) -> None:
        self._lines = Workspace(self._device, (rows + 1) // 2 * views, (self.length,))

    def response(self) -> np.ndarray:
        # Gridding multiplies this by sinc^2, which leaves the sinc of a pixel's width.
        return self._geometry.pixel / self.length / np.sinc(np.fft.fftfreq(self.length))

    def lines_for(self, block: Array) -> Array:
        """Room for the block's spectra, as (pairs, views, length)."""
        views, pairs = len(block), (block.shape[1] + 1) // 2
        return self._lines.array[: pairs * views].reshape(pairs, views, self.length)

    def spectra(self, block: Array, views: slice) -> Array:
        lines = self.lines_for(block)
        lines.fill(0)
        for packed, rows in halves(lines[:, :, : len(self.columns)], block.swapaxes(0, 1)):
            packed[...] = rows
        self._lines.transform(len(lines) * len(block))
        return lines

    def spectra_to_rows(self, out: Array) -> None:
        """The transpose of `spectra`, applied to what `lines_for(out)` holds."""
        lines = self.lines_for(out)
        self._lines.transform(len(lines) * len(out), inverse=True)
        for packed, rows in halves(lines[:, :, : len(self.columns)], out.swapaxes(0, 1)):
            rows[...] = packed


class _Gridding(Fourier):
    """Unfiltered back-projection of a range of views, and its transpose."""

    filter: _PlainRows

    def __init__(self, geometry: Geometry, device: Device, views: range) -> None:
        # The transforms' length comes from all views, so that it is the same for every range.
        self.device, self.filter = device, _PlainRows(geometry, device)
        some, path, orbit = slice(views.start, views.stop), geometry.path, geometry.orbit
        path = ScanPath(
            path.beam[some], path.corner[some], path.across[some], path.down[some], True
        )
        shifts = None if orbit.shifts is None else orbit.shifts[some]
        orbit = replace(orbit, angles=orbit.angles[some], shifts=shifts)
        self.geometry = replace(geometry, path=path, orbit=orbit)

    def forward(self, slab: Array, out: Array) -> None:
        spectra = self.filter.lines_for(out)
        pairs, views, length = spectra.shape
        grids = self._grids.array[:pairs]
        self._grids.from_slices(slab)
        if self.device.is_gpu:
            _SAMPLE_GRIDS.launch(
                (views, blocks_for(length, 128)), (128,), grids=grids, spectra=spectra,
                response=self._response, lines=self._lines, pairs=pairs, views=views,
                length=length, grid_size=self._size, beta=_BETA,
            )  # fmt: skip
        else:
            in_threads(_cpu.sample_grids, views, grids, spectra, self._response, self._lines, _BETA)
        self.filter.spectra_to_rows(out)
