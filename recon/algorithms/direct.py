"""Parallel-beam back-projection, voxel by voxel, in O(N^2 views) a slice."""

import numpy as np

from gdsbatch.toolkit import Array, Kernel, blocks_for, cpu_count, in_threads, lazy_module
from recon.algorithms.base import Algorithm, Sizes

_BACK_PROJECT = Kernel(__file__, "direct.cu", "back_project")
_cpu = lazy_module("recon.algorithms.direct_cpu")


class Direct(Algorithm):
    name = "direct"
    # The slices that the kernels interleave.
    largest_block = 8
    tile_depth = 16

    def memory(self, sizes: Sizes) -> int:
        filtered = 4 * sizes.views * len(self.filter.columns) * self.largest_block
        # Each CPU thread sums 8 rows of voxels, in 16 floats each.
        sums = 0 if self.device.is_gpu else cpu_count() * 576 * self.geometry.grid.slice_shape[1]
        return self.filter.memory(sizes.views, sizes.block) + filtered + sums + 24 * sizes.views

    def allocate(self, sizes: Sizes) -> None:
        super().allocate(sizes)
        # Slices lie side by side in groups of what one load takes: 4 on the GPU, and 8 on the CPU.
        groups = 2 if self.device.is_gpu else 1
        shape = sizes.views, groups, len(self.filter.columns), self.largest_block // groups // 2, 2
        self._filtered = self.device.xp.zeros(shape, np.float32)
        (ys, xs), (by_x, by_y, _, start) = self.geometry.grid.region, self.geometry.matrices[:, 0].T
        corner = start + by_x * xs.start + by_y * ys.start - self.filter.columns[0]
        self._lines = self.device.put(np.stack([by_x, by_y, corner], axis=1))

    def add(self, block: Array, views: slice, rows: range) -> None:
        for pair, lines in enumerate(self.filter.filtered(block, views)):
            group, place = divmod(pair, self._filtered.shape[3])
            self._filtered[:, group, :, place] = lines

    def project(self, slices: range, views: slice, out: Array) -> None:
        count, groups, width = self._filtered.shape[:3]
        filtered = self._filtered.reshape(count, groups * width, -1)
        depth, height, breadth = out.shape
        if self.device.is_gpu:
            _BACK_PROJECT.launch(
                (blocks_for(breadth, 32), blocks_for(height, 32)), (256,), filtered=filtered,
                volume=out, lines=self._lines, views=count, width=width, slices=depth,
                height=height, breadth=breadth,
            )  # fmt: skip
        else:
            in_threads(_cpu.back_project, height, filtered, out, self._lines)
