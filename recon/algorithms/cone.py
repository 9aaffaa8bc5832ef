"""Filtered back-projection from a rolling band of rows, for slices that each need many rows.

That is so in a cone beam (Feldkamp, Davis and Kress 1984), and in any beam about a tilted axis.
"""

from collections import deque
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
_MAKE_TEXELS = Kernel(__file__, "cone_fast.cu", "make_texels")
_BACK_PROJECT_HALVES = Kernel(__file__, "cone_fast.cu", "back_project")
_cpu = lazy_module("recon.algorithms.cone_cpu")

# The shape of cone_fast.cu's tiles, and of its shared memory.
_TILE_DEPTH, _TILE_SIDE = 32, 16
_STAGE_BYTES, _VIEW_BYTES, _SHARE_BYTES = 3 * 56 * 40 * 8, 64, 80
# The voxel updates in one call of the CPU's kernel: a small part of a second.
_CPU_UPDATES = 1 << 26
_MOST_QUEUED = 3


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

    tile_depth, _most_views, _suffix = _TILE_DEPTH, 128, ""

    def __init__(self, geometry: Geometry, device: Device, settings: FilterSettings) -> None:
        super().__init__(geometry, device, settings)
        self.name = ("fbp" if geometry.path.is_parallel else "fdk") + self._suffix
        # Other paths are often read in small groups of views, which take many rows to fill a block.
        self.largest_block = 64 if geometry.orbit.is_circle else 256
        self._obliquity = Obliquity(geometry)

    def _capacity(self, sizes: Sizes) -> int:
        """The rows in the ring buffer: a slab's band, and the rest of the block that ends it."""
        return min(sizes.band + sizes.block - 1, self.geometry.rows)

    def _views_per_launch(self, sizes: Sizes) -> int:
        """Few enough that a launch is short, and that a copy of their rows is small."""
        most = min(sizes.views // 4, 384 * MIB // self._copy_bytes(sizes), self._most_views)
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
        self._queued: deque[Callable[[], None]] = deque()
        self._launch_views = self._views_per_launch(sizes)
        matrices = self.geometry.matrices.copy()
        matrices[:, 0] -= self.filter.columns[0] * matrices[:, 2]
        self._matrices = self.device.put(
            matrices.astype(np.float32 if self.device.is_gpu else float)
        )

    def _band(self, views: slice) -> Array:
        """The ring as (rows, views, columns), for a group of views that may be short."""
        shape = self._shape[0], views.stop - views.start, self._shape[2]
        return self._ring[: np.prod(shape)].reshape(shape)

    def add(self, block: Array, views: slice, rows: range) -> None:
        self._obliquity.apply(block, views, rows)
        band, filtered = self._band(views), self._filtered(block, views)
        # The rows go into the ring buffer in two stretches if they wrap round its end.
        slot, done = rows.start % len(band), 0
        while done < len(rows):
            count = min(len(rows) - done, len(band) - slot)
            stretch = band[slot : slot + count]
            for n in range(min(count, 2)):
                pair, part = divmod(done + n, 2)
                stretch[n::2] = filtered[pair : pair + len(stretch[n::2]), :, :, part]
            self._added(stretch)
            slot, done = 0, done + count

    def _filtered(self, block: Array, views: slice) -> Array:
        return self.filter.filtered(block, views)

    def _added(self, rows: Array) -> None:
        """Called with each stretch of new rows, for a subclass that must measure them."""

    def project(self, slices: range, views: slice, out: Array) -> None:
        needs, band, (ys, xs) = self.geometry.needs, self._band(views), self.geometry.grid.region
        corner, seeing = (
            (xs.start, ys.start, slices.start),
            needs(slices, range(views.start, views.stop)).views,
        )
        for first in range(0, len(seeing), self._launch_views):
            part, rows = needs(slices, seeing[first : first + self._launch_views])
            if not part:
                continue
            matrices = self._matrices[part.start : part.stop]
            self._back_project(
                Launch(band, rows, part.start - views.start, part, matrices, corner, out)
            )
            # A launch cannot be cancelled, so only a few are queued. Then a job can stop quickly.
            self._queued.append(self.device.mark())
            if len(self._queued) == _MOST_QUEUED:
                self._queued.popleft()()

    def _back_project(self, launch: Launch) -> None:
        back_project(launch)


class FastCone(Cone):
    """On the GPU, with filtered values in half precision."""

    tile, _suffix = (_TILE_SIDE, _TILE_SIDE, _TILE_DEPTH), "-half"

    @staticmethod
    def suits(geometry: Geometry) -> bool:
        """Coarse voxels' footprints outgrow shared memory, and a few rows would not fill a tile."""
        by_slice = geometry.matrices[:, :, 2]
        is_upright = not by_slice[:, [0, 2]].any() and (by_slice[:, 1] > 0).all()
        return bool(is_upright) and geometry.grid.voxel <= 1.5 and geometry.rows >= _TILE_DEPTH // 2

    @property
    def _pitch(self) -> int:
        return round_up(len(self.filter.columns) + 4, 2)

    def _copy_bytes(self, sizes: Sizes) -> int:
        return 8 * (sizes.band + 5) * self._pitch

    def allocate(self, sizes: Sizes) -> None:
        super().allocate(sizes)
        xp = self.device.xp
        self._texels = xp.empty(self._launch_views * self._copy_bytes(sizes), np.uint8)
        self._largest = xp.zeros((), np.float32)

    def _added(self, rows: Array) -> None:
        xp = self.device.xp
        xp.maximum(self._largest, xp.maximum(rows.max(), -rows.min()), out=self._largest)

    def _back_project(self, launch: Launch) -> None:
        self._sum_texels(launch, _BACK_PROJECT_HALVES)

    def _sum_texels(self, launch: Launch, kernel: Kernel, **helical: Array) -> None:
        band, rows, first, views, matrices, corner, out = launch
        texel_rows, extent = len(rows) + 5, out.shape[::-1]
        _MAKE_TEXELS.launch(
            (blocks_for(self._pitch, 128), blocks_for(texel_rows, 8), len(views)), (128,),
            band=band, texels=self._texels, largest=self._largest, capacity=len(band),
            views=band.shape[1], width=band.shape[2], first=rows[0], last=rows[-1],
            first_view=first, rows=texel_rows, pitch=self._pitch, repeats_edges=bool(helical),
        )  # fmt: skip
        sides = zip(corner, extent, self.tile, strict=True)
        kernel.launch(
            tuple(blocks_for(start % tile + n, tile) for start, n, tile in sides), (256,),
            shared=_STAGE_BYTES + len(views) * (_VIEW_BYTES + _SHARE_BYTES * bool(helical)),
            texels=self._texels, volume=out, matrices=matrices, largest=self._largest,
            view_count=len(views), first=rows[0], texel_rows=texel_rows, texel_pitch=self._pitch,
            x0=corner[0], y0=corner[1], z0=corner[2], breadth=extent[0], height=extent[1],
            depth=extent[2], **helical,
        )  # fmt: skip
