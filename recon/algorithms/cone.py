"""Filtered back-projection from a rolling band of rows, for slices that each need many rows.

That is so in a cone beam (Feldkamp, Davis and Kress 1984), and in any beam about a tilted axis.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gdsbatch.toolkit import (
    MIB,
    Array,
    Device,
    Kernel,
    blocks_for,
    device_of,
    in_threads,
    lazy_module,
    round_down,
    round_up,
)
from recon.algorithms.base import Algorithm, Sizes
from recon.algorithms.filter import FilterSettings
from recon.algorithms.obliquity import Obliquity
from recon.geometry.geometry import Geometry
from recon.geometry.passes import VIEW_GROUP

_BACK_PROJECT = Kernel(__file__, "cone.cu", "back_project")
_STORE = Kernel(__file__, "cone.cu", "store")
_MAKE_TEXELS = Kernel(__file__, "cone_fast.cu", "make_texels")
_cpu = lazy_module("recon.algorithms.cone_cpu")

_TILE_DEPTH, _TILE_SIDE = 32, 16
# What cone_fast.cu keeps in shared memory for each view, and beside that for a helix.
_VIEW_BYTES, _SHARE_BYTES = 64, 80
# Voxels larger than this many pixels cast footprints that are too large for the usual tiles.
_COARSE = 1.5
# The voxel updates in one call of the CPU's kernel: a small part of a second.
_CPU_UPDATES = 1 << 26
# The voxel updates between two waits for the GPU: about a hundredth of a second.
_UPDATES_QUEUED = 1 << 34


class Tiles:
    """A kernel of cone_fast.cu, for tiles of this depth whose footprints have this many texels."""

    def __init__(
        self, name: str, depth: int = _TILE_DEPTH, rows: int = 56, pitch: int = 40
    ) -> None:
        macros = {"DEPTH": depth, "FOOT_ROWS": rows, "PITCH": pitch}
        self.kernel = Kernel(__file__, "cone_fast.cu", name, **macros)
        self.shape, self.stage_bytes = (_TILE_SIDE, _TILE_SIDE, depth), 3 * rows * pitch * 8


_USUAL, _TILTED = Tiles("back_project"), Tiles("back_project", pitch=38)
_FLAT = Tiles("back_project", depth=16, rows=44, pitch=56)


class Launch(NamedTuple):
    """Some views, to be added to a box of voxels. cone.cu describes the arrays."""

    # The ring buffer, the rows of it that are needed, and where in it the views begin.
    band: Array
    rows: range
    first_in_band: int
    views: range
    matrices: Array
    # The (column, row, slice) of the first voxel of `out`.
    corner: tuple[int, int, int]
    out: Array


def back_project(launch: Launch) -> None:
    """It works for any projection matrices."""
    band, rows, first, views, matrices, (x0, y0, z0), out = launch
    depth, height, breadth = out.shape
    if device_of(out).is_gpu:
        _BACK_PROJECT.launch(
            (blocks_for(breadth, 16), blocks_for(height, 16), blocks_for(depth, 8)), (256,),
            band=band, volume=out, matrices=matrices, capacity=len(band), views=band.shape[1],
            width=band.shape[2], first=rows[0], last=rows[-1], x0=x0, y0=y0, z0=z0,
            breadth=breadth, height=height, depth=depth, first_view=first, view_count=len(views),
        )  # fmt: skip
        return
    frames, matrices = transposed_views(launch)
    rows_at_once = max(_CPU_UPDATES // (len(views) * depth * breadth), 1)
    in_threads(_cpu.back_project, height, frames, out, matrices, most=rows_at_once)


def transposed_views(launch: Launch) -> tuple[np.ndarray, np.ndarray]:
    """For the CPU: the views with a border, and matrices from indices of `out` to theirs."""
    band, rows, count = launch.band, launch.rows, len(launch.views)
    frames = np.zeros((count, band.shape[2] + 2, len(rows) + 4), np.float32)
    in_threads(_cpu.transpose, count, band, frames, rows.start, launch.first_in_band)
    local = launch.matrices.copy()
    local[:, :, 3] += (local[:, :, :3] * launch.corner).sum(axis=2)
    local[:, 0] += local[:, 2]
    local[:, 1] += (2 - rows.start) * local[:, 2]
    return frames, local


class Cone(Algorithm):
    """In float32. Filtered rows are kept in a ring buffer for as long as any slab needs them."""

    tile_depth, _suffix = _TILE_DEPTH, ""

    def __init__(self, geometry: Geometry, device: Device, settings: FilterSettings) -> None:
        super().__init__(geometry, device, settings)
        self.name = ("fbp" if geometry.path.is_parallel else "fdk") + self._suffix
        # Other paths are often read in small groups of views, which take many rows to fill a block.
        self.largest_block = 64 if geometry.orbit.is_circle else 256
        self._obliquity = Obliquity(geometry)

    def _capacity(self, sizes: Sizes) -> int:
        """The rows in the ring buffer: a slab's band, and the rest of the block that ends it."""
        return min(sizes.band + sizes.block - 1, self.geometry.rows)

    def _most_views(self, sizes: Sizes) -> int:
        return min(sizes.views // 4, 128)

    def _views_per_launch(self, sizes: Sizes) -> int:
        """Few enough that a launch is short, and that a copy of their rows is small."""
        most = min(self._most_views(sizes), 384 * MIB // self._copy_bytes(sizes))
        return min(max(round_down(most, VIEW_GROUP), VIEW_GROUP), sizes.views)

    def _copy_bytes(self, sizes: Sizes) -> int:
        """The size of one view's rows in the form that the kernel reads."""
        return 4 * (sizes.band + 4) * (len(self.filter.columns) + 2)

    def memory(self, sizes: Sizes) -> int:
        band = 4 * self._capacity(sizes) * sizes.views * len(self.filter.columns)
        copies = self._views_per_launch(sizes) * self._copy_bytes(sizes)
        tables = 192 * len(self.geometry.path) + self._obliquity.memory(sizes.views, sizes.block)
        return self.filter.memory(sizes.views, sizes.block) + band + copies + tables

    def allocate(self, sizes: Sizes) -> None:
        super().allocate(sizes)
        self._shape = self._capacity(sizes), sizes.views, len(self.filter.columns)
        self._ring = self.device.xp.empty(np.prod(self._shape), np.float32)
        self._obliquity.allocate(self.device)
        # The largest filtered value so far, which sets the scale of half precision.
        self._largest = self.device.xp.zeros((), np.float32)
        self._updates = 0
        self._wait: Callable[[], None] = lambda: None
        self._launch_views = self._views_per_launch(sizes)
        matrices = self.geometry.matrices.copy()
        matrices[:, 0] -= self.filter.columns[0] * matrices[:, 2]
        self._matrices = self.device.put(
            matrices.astype(np.float32 if self.device.is_gpu else float)
        )

    def restart(self) -> None:
        self._largest.fill(0)

    def _band(self, views: slice) -> Array:
        """The ring as (rows, views, columns), for a group of views that may be short."""
        shape = self._shape[0], views.stop - views.start, self._shape[2]
        return self._ring[: math.prod(shape)].reshape(shape)

    def add(self, block: Array, views: slice, rows: range) -> None:
        self._obliquity.apply(block, views, rows)
        band, lines = self._band(views), self._filtered(block, views)
        capacity, count, width = band.shape
        if self.device.is_gpu:
            _STORE.launch(
                (count, len(lines)), (256,), lines=lines, band=band, largest=self._largest,
                length=lines.shape[2], width=width, capacity=capacity, first=rows.start,
                rows=len(rows),
            )  # fmt: skip
            return
        slots = np.arange(rows.start, rows.stop) % capacity
        band[slots[::2]] = lines.real[:, :, :width]
        band[slots[1::2]] = lines.imag[: len(rows) // 2, :, :width]

    def _filtered(self, block: Array, views: slice) -> Array:
        return self.filter.filtered_lines(block, views)

    def project(self, slices: range, views: slice, out: Array) -> None:
        needs, band, (ys, xs) = self.geometry.needs, self._band(views), self.geometry.grid.region
        corner, seeing = (xs.start, ys.start, slices.start), range(views.start, views.stop)
        if len(seeing) > self._launch_views:
            seeing = needs(slices, seeing).views
        for first in range(0, len(seeing), self._launch_views):
            part, rows = needs(slices, seeing[first : first + self._launch_views])
            if part:
                matrices, place = self._matrices[part.start : part.stop], part.start - views.start
                self._back_project(Launch(band, rows, place, part, matrices, corner, out))
                self._keep_queue_short(len(part) * out.size)

    def _keep_queue_short(self, updates: int) -> None:
        """A launch cannot be cancelled, so little work is queued. Then a job can stop quickly."""
        self._updates += updates
        if self._updates >= _UPDATES_QUEUED:
            wait, self._wait, self._updates = self._wait, self.device.mark(), 0
            wait()

    def _back_project(self, launch: Launch) -> None:
        back_project(launch)


class FastCone(Cone):
    """On the GPU, with filtered values in half precision."""

    _suffix = "-half"

    @staticmethod
    def suits(geometry: Geometry) -> bool:
        """A few rows would not fill a tile."""
        by_slice = geometry.matrices[:, :, 2]
        is_upright = not by_slice[:, [0, 2]].any() and (by_slice[:, 1] > 0).all()
        return bool(is_upright) and geometry.rows >= _TILE_DEPTH // 2

    @property
    def _tiles(self) -> Tiles:
        if self.geometry.grid.voxel > _COARSE:
            return _FLAT
        return _TILTED if self.geometry.path.is_parallel and self.geometry.orbit.tilt else _USUAL

    def _most_views(self, sizes: Sizes) -> int:
        fitting = (Kernel.MOST_SHARED - self._tiles.stage_bytes) // _VIEW_BYTES
        return min(super()._most_views(sizes), fitting)

    @property
    def _pitch(self) -> int:
        return round_up(len(self.filter.columns) + 4, 2)

    def _copy_bytes(self, sizes: Sizes) -> int:
        return 8 * (sizes.band + 5) * self._pitch

    def allocate(self, sizes: Sizes) -> None:
        super().allocate(sizes)
        size = self._launch_views * self._copy_bytes(sizes)
        self._texels = self.device.xp.empty(size, np.uint8)

    def _back_project(self, launch: Launch) -> None:
        self._sum_texels(launch)

    def _sum_texels(self, launch: Launch, **helical: Array) -> None:
        band, rows, first, views, matrices, corner, out = launch
        texel_rows, extent, tiles = len(rows) + 5, out.shape[::-1], self._tiles
        sides = zip(corner, extent, tiles.shape, strict=True)
        x, y, z = (range(round_down(start, tile), start + n, tile) for start, n, tile in sides)
        _MAKE_TEXELS.launch(
            (blocks_for(self._pitch, 128), blocks_for(texel_rows, 8), len(views)), (128,),
            band=band, texels=self._texels, largest=self._largest, capacity=len(band),
            views=band.shape[1], width=band.shape[2], first=rows[0], last=rows[-1],
            first_view=first, rows=texel_rows, pitch=self._pitch, repeats_edges=bool(helical),
            matrices=matrices, x_low=x[0], x_high=x[-1] + x.step, y_low=y[0], y_high=y[-1] + y.step,
        )  # fmt: skip
        tiles.kernel.launch(
            (len(x), len(y), len(z)), (256,),
            shared=tiles.stage_bytes + len(views) * (_VIEW_BYTES + _SHARE_BYTES * bool(helical)),
            texels=self._texels, volume=out, matrices=matrices, largest=self._largest,
            view_count=len(views), first=rows[0], texel_rows=texel_rows, texel_pitch=self._pitch,
            x0=corner[0], y0=corner[1], z0=corner[2], breadth=extent[0], height=extent[1],
            depth=extent[2], **helical,
        )  # fmt: skip
