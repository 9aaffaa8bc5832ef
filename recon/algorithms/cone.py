"""Cone-beam reconstruction (Feldkamp, Davis and Kress 1984) from a rolling band of rows."""

from collections import deque
from collections.abc import Callable

import numpy as np

from gdsbatch.toolkit import (
    MIB,
    Array,
    Kernel,
    blocks_for,
    device_of,
    in_threads,
    lazy_module,
    round_down,
    round_up,
)
from recon.algorithms.base import Algorithm, Sizes
from recon.geometry.geometry import Geometry

_BACK_PROJECT = Kernel(__file__, "cone.cu", "back_project")
_MAKE_TEXELS = Kernel(__file__, "cone_fast.cu", "make_texels")
_BACK_PROJECT_HALVES = Kernel(__file__, "cone_fast.cu", "back_project")
_cpu = lazy_module("recon.algorithms.cone_cpu")

# The shape of cone_fast.cu's tiles, and of its shared memory.
_TILE_DEPTH, _TILE_SIDE = 32, 16
_MOST_VIEWS, _HALF_SUM = 128, 8
# The voxel updates in one call of the CPU's kernel: a small part of a second.
_CPU_UPDATES = 1 << 26
_SHARED_BYTES = 3 * 56 * 40 * 8 + _MOST_VIEWS * 64

# The (column, row, slice) of the first voxel of a slab.
Corner = tuple[int, int, int]


def back_project(
    band: Array, rows: range, views: range, matrices: Array, corner: Corner, out: Array
) -> None:
    """Add `views` of the ring buffer `band`, which holds `rows`, to the voxels from `corner` on.

    It works for any projection matrices. cone.cu describes the arrays.
    """
    (depth, height, breadth), (x0, y0, z0) = out.shape, corner
    if device_of(out).is_gpu:
        _BACK_PROJECT.launch(
            (blocks_for(breadth, 16), blocks_for(height, 16), blocks_for(depth, 8)), (256,),
            band=band, volume=out, matrices=matrices, capacity=len(band), views=band.shape[1],
            width=band.shape[2], first=rows[0], last=rows[-1], x0=x0, y0=y0, z0=z0,
            breadth=breadth, height=height, depth=depth, first_view=views.start,
            last_view=views.stop,
        )  # fmt: skip
        return
    frames = np.zeros((len(views), band.shape[2] + 2, len(rows) + 4), np.float32)
    in_threads(_cpu.transpose, len(views), band, frames, rows.start, views.start)
    # The CPU's kernel takes indices of `out` to indices of `frames`, which has a border.
    local = matrices[views.start : views.stop].copy()
    local[:, :, 3] += (local[:, :, :3] * corner).sum(axis=2)
    local[:, 0] += local[:, 2]
    local[:, 1] += (2 - rows.start) * local[:, 2]
    rows_at_once = max(_CPU_UPDATES // (len(views) * depth * breadth), 1)
    in_threads(_cpu.back_project, height, frames, out, local, most=rows_at_once)


class Cone(Algorithm):
    """In float32. Filtered rows are kept in a ring buffer for as long as any slab needs them."""

    name = "fdk"
    largest_block, tile_depth = 64, _TILE_DEPTH

    def _capacity(self, sizes: Sizes) -> int:
        """The rows in the ring buffer: a slab's band, and the rest of the block that ends it."""
        return min(sizes.band + sizes.block - 1, self.geometry.rows)

    def _views_per_launch(self, sizes: Sizes) -> int:
        """Few enough that a launch is short, and that a copy of their rows is small."""
        most = min(sizes.views // 4, 384 * MIB // self._copy_bytes(sizes), _MOST_VIEWS)
        return min(max(round_down(most, _HALF_SUM), _HALF_SUM), sizes.views)

    def _copy_bytes(self, sizes: Sizes) -> int:
        """The size of one view's rows in the form that the kernel reads."""
        return 4 * (sizes.band + 4) * (len(self.filter.columns) + 2)

    def memory(self, sizes: Sizes) -> int:
        band = 4 * self._capacity(sizes) * sizes.views * len(self.filter.columns)
        copies = self._views_per_launch(sizes) * self._copy_bytes(sizes)
        tables = 192 * len(self.geometry.path) + 24 * sizes.block * self.geometry.columns
        return self.filter.memory(sizes.views, sizes.block) + band + copies + tables

    def allocate(self, sizes: Sizes) -> None:
        super().allocate(sizes)
        self._shape = self._capacity(sizes), sizes.views, len(self.filter.columns)
        self._ring = self.device.xp.empty(np.prod(self._shape), np.float32)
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
        geometry, circle, band = self.geometry, self.geometry.circle, self._band(views)
        assert circle.source
        u = np.arange(geometry.columns) - circle.center
        v = (np.array(rows)[:, None] - circle.center_row) * (geometry.rows > 1)
        cosines = circle.source / np.sqrt(circle.source**2 + u**2 + v**2)
        block *= self.device.xp.asarray(cosines.astype(np.float32))
        filtered = self.filter.filtered(block, views)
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

    def _added(self, rows: Array) -> None:
        """Called with each stretch of new rows, for a subclass that must measure them."""

    def project(self, slices: range, views: slice, out: Array) -> None:
        if views.start == 0:
            out.fill(0)
        band, rows = self._band(views), self.geometry.needs(slices).rows
        ys, xs = self.geometry.grid.region
        corner = xs.start, ys.start, slices.start
        queued: deque[Callable[[], None]] = deque()
        for first in range(0, band.shape[1], self._launch_views):
            part = range(band.shape[1])[first : first + self._launch_views]
            self._back_project(band, rows, part, self._matrices[views], corner, out)
            # A launch cannot be cancelled, so only two are queued. Then a job can stop quickly.
            queued.append(self.device.mark())
            if len(queued) == 2:
                queued.popleft()()

    def _back_project(
        self, band: Array, rows: range, views: range, matrices: Array, corner: Corner, out: Array
    ) -> None:
        back_project(band, rows, views, matrices, corner, out)


class FastCone(Cone):
    """On the GPU, with filtered values in half precision."""

    name = "fdk-half"

    @staticmethod
    def suits(geometry: Geometry) -> bool:
        """Coarse voxels' footprints outgrow shared memory, and a few rows would not fill a tile."""
        is_upright = not geometry.matrices[:, [0, 2], 2].any()
        return is_upright and geometry.grid.voxel <= 1.5 and geometry.rows >= _TILE_DEPTH // 2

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

    def _back_project(
        self, band: Array, rows: range, views: range, matrices: Array, corner: Corner, out: Array
    ) -> None:
        texel_rows, extent = len(rows) + 5, out.shape[::-1]
        _MAKE_TEXELS.launch(
            (blocks_for(self._pitch, 128), blocks_for(texel_rows, 8), len(views)), (128,),
            band=band, texels=self._texels, largest=self._largest, capacity=len(band),
            views=band.shape[1], width=band.shape[2], first=rows[0], last=rows[-1],
            first_view=views.start, rows=texel_rows, pitch=self._pitch,
        )  # fmt: skip
        sides = zip(corner, extent, (_TILE_SIDE, _TILE_SIDE, _TILE_DEPTH), strict=True)
        _BACK_PROJECT_HALVES.launch(
            tuple(blocks_for(start % tile + n, tile) for start, n, tile in sides), (256,),
            shared=_SHARED_BYTES, texels=self._texels, volume=out,
            matrices=matrices[views.start : views.stop], largest=self._largest,
            view_count=len(views), first=rows[0], texel_rows=texel_rows, texel_pitch=self._pitch,
            x0=corner[0], y0=corner[1], z0=corner[2], breadth=extent[0], height=extent[1],
            depth=extent[2],
        )  # fmt: skip
