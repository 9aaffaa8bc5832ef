"""Cone-beam reconstruction (Feldkamp, Davis and Kress 1984) from a rolling band of rows."""

from collections import deque
from collections.abc import Callable

import numpy as np

from gdsbatch.toolkit import MIB, Array, blocks_for, in_threads, launch, round_down, round_up
from recon.algorithms.base import Algorithm, Sizes
from recon.geometry.geometry import Geometry

# The shape of cone_fast.cu's tiles, and of its shared memory.
TILE_DEPTH, _TILE_SIDE = 32, 16
_MOST_VIEWS, _HALF_SUM = 128, 8
# The voxel updates in one call of the CPU's kernel: a small part of a second.
_CPU_UPDATES = 1 << 26
_SHARED_BYTES = 3 * 56 * 40 * 8 + _MOST_VIEWS * 64


class Cone(Algorithm):
    """In float32, for any projection matrices."""

    name = "fdk"
    largest_block = 64

    def _capacity(self, sizes: Sizes) -> int:
        # A block may arrive for just its first row, while the band is still needed.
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
        tables = 192 * len(self.geometry.angles) + 24 * sizes.block * self.geometry.columns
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
        geometry, band = self.geometry, self._band(views)
        assert geometry.source
        u = np.arange(geometry.columns) - geometry.center
        v = (np.array(rows)[:, None] - geometry.center_row) * (geometry.rows > 1)
        cosines = geometry.source / np.sqrt(geometry.source**2 + u**2 + v**2)
        block *= self.device.xp.asarray(cosines.astype(np.float32))
        filtered = self.filter.filtered(block, views)
        # Rows go in where the ring has their place, in two stretches if that passes its end.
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
        """A hook for what else must be known of new rows."""

    def project(self, slices: range, views: slice, out: Array) -> None:
        if views.start == 0:
            out.fill(0)
        band, rows = self._band(views), self.geometry.rows_for(slices)
        corner = self.geometry.region[1].start, self.geometry.region[0].start, slices.start
        queued: deque[Callable[[], None]] = deque()
        for first in range(0, band.shape[1], self._launch_views):
            part = range(band.shape[1])[first : first + self._launch_views]
            self._project_views(band, rows, part, self._matrices[views], corner, out)
            # A launch cannot be taken back, so a job that may have to stop queues only two.
            queued.append(self.device.mark())
            if len(queued) == 2:
                queued.popleft()()

    def _project_views(
        self,
        band: Array,
        rows: range,
        part: range,
        matrices: Array,
        corner: tuple[int, ...],
        out: Array,
    ) -> None:
        depth, height, breadth = out.shape
        if self.device.is_gpu:
            grid = blocks_for(breadth, 16), blocks_for(height, 16), blocks_for(depth, 8)
            source = band, out, matrices, *band.shape, rows[0], rows[-1]
            target = *corner, breadth, height, depth, part.start, part.stop
            launch(__package__, "cone.cu:back_project", grid, (256,), *source, *target)
            return
        from recon.algorithms.cone_cpu import back_project, transpose

        frames = np.zeros((len(part), band.shape[2] + 2, len(rows) + 4), np.float32)
        in_threads(transpose, len(part), band, frames, rows.start, part.start)
        local = matrices[part.start : part.stop].copy()
        local[:, :, 3] += (local[:, :, :3] * corner).sum(axis=2)
        local[:, 0] += local[:, 2]
        local[:, 1] += (2 - rows.start) * local[:, 2]
        rows_at_once = max(_CPU_UPDATES // (len(part) * depth * breadth), 1)
        in_threads(back_project, height, frames, out, local, most=rows_at_once)


class FastCone(Cone):
    """On the GPU, with filtered values in half precision."""

    name = "fdk-half"

    @staticmethod
    def suits(geometry: Geometry) -> bool:
        """Coarse voxels' footprints outgrow shared memory, and a few rows would not fill a tile."""
        is_upright = not geometry.matrices[:, [0, 2], 2].any()
        return is_upright and geometry.voxel <= 1.5 and geometry.rows >= TILE_DEPTH // 2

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

    def _project_views(
        self,
        band: Array,
        rows: range,
        part: range,
        matrices: Array,
        corner: tuple[int, ...],
        out: Array,
    ) -> None:
        texels = len(rows) + 5, self._pitch
        grid = blocks_for(self._pitch, 128), blocks_for(texels[0], 8), len(part)
        source = band, self._texels, self._largest, *band.shape, rows[0], rows[-1], part.start
        launch(__package__, "cone_fast.cu:make_texels", grid, (128,), *source, *texels)
        extent, tile = out.shape[::-1], (_TILE_SIDE, _TILE_SIDE, TILE_DEPTH)
        tiles = tuple(
            blocks_for(c % t + n, t) for c, n, t in zip(corner, extent, tile, strict=True)
        )
        arrays = self._texels, out, matrices[part.start : part.stop], self._largest
        arguments = *arrays, len(part), rows[0], *texels, *corner, *extent
        kernel = "cone_fast.cu:back_project"
        launch(__package__, kernel, tiles, (256,), *arguments, shared=_SHARED_BYTES)
