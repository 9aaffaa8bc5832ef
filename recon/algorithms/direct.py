"""Parallel-beam back-projection, voxel by voxel, in O(N^2 views) a slice."""

import numpy as np

from gdsbatch.toolkit import Array, blocks_for, cpu_count, in_threads, launch
from recon.algorithms.base import Algorithm, Sizes


class Direct(Algorithm):
    name = "direct"
    # The slices that the kernels interleave.
    largest_block = 8

    def memory(self, sizes: Sizes) -> int:
        filtered = 4 * sizes.views * len(self.filter.columns) * self.largest_block
        # Each CPU thread sums 8 rows of voxels, in 16 floats each.
        sums = 0 if self.device.is_gpu else cpu_count() * 576 * self.geometry.slice_shape[1]
        return self.filter.memory(sizes.views, sizes.block) + filtered + sums + 24 * sizes.views

    def allocate(self, sizes: Sizes) -> None:
        super().allocate(sizes)
        # Slices lie side by side in groups of what one load takes: 4 on the GPU, and 8 on the CPU.
        groups = 2 if self.device.is_gpu else 1
        shape = sizes.views, groups, len(self.filter.columns), self.largest_block // groups // 2, 2
        self._filtered = self.device.xp.zeros(shape, np.float32)
        (ys, xs), (by_x, by_y, _, start) = self.geometry.region, self.geometry.matrices[:, 0].T
        corner = start + by_x * xs.start + by_y * ys.start - self.filter.columns[0]
        self._lines = self.device.put(np.stack([by_x, by_y, corner], axis=1))

    def add(self, block: Array, views: slice, rows: range) -> None:
        for pair, lines in enumerate(self.filter.filtered(block, views)):
            group, place = divmod(pair, self._filtered.shape[3])
            self._filtered[:, group, :, place] = lines

    def project(self, slices: range, views: slice, out: Array) -> None:
        count, groups, width = self._filtered.shape[:3]
        arrays = self._filtered.reshape(count, groups * width, -1), out, self._lines
        if self.device.is_gpu:
            grid = blocks_for(out.shape[2], 32), blocks_for(out.shape[1], 32)
            kernel = "direct.cu:back_project"
            launch(__package__, kernel, grid, (256,), *arrays, count, width, *out.shape)
        else:
            from recon.algorithms.direct_cpu import back_project

            in_threads(back_project, out.shape[1], *arrays)
