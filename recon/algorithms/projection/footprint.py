"""Projection along any path, by the footprints of pixels in planes of voxels.

A ray steps through the planes across the axis that it runs most nearly along. In each, it takes the
mean of the voxels under a rectangle as large as the pixel appears there, but no smaller than a
voxel. So fine voxels are averaged and coarse ones are interpolated linearly, and neither alias. The
transpose is the same loop, which then adds to the voxels what it would have read from them.
"""

import itertools
import math

import numpy as np

from gdsbatch.toolkit import Array, Device, Kernel, blocks_for, in_threads, lazy_module
from recon.algorithms.projection.base import Pair, Part
from recon.geometry.geometry import Geometry

_TRACE = Kernel(__file__, "footprint.cu", "trace")
_cpu = lazy_module("recon.algorithms.projection.footprint_cpu")

_THREADS, _WARP = 256, 32
# A compiled call cannot be interrupted, so on the CPU one has only this many views.
_VIEWS_PER_CALL = 8


class FootprintPair(Pair):
    """On the CPU, `planes` planes may share a footprint along z, as they do in upright.cu."""

    tile_depth, least_sum = _WARP, 1e-4

    def __init__(self, geometry: Geometry, device: Device, planes: int = 1) -> None:
        super().__init__(geometry, device)
        self._vectors = vectors_in_voxels(geometry)
        self._on_device: Array = None
        self._planes, self._edge = planes, geometry.grid.voxel * geometry.pixel

    def part(self, slices: range, among: range) -> Part:
        geometry, some = self.geometry, slice(among.start, among.stop)
        # No footprint is wider than this where the pixels are, and they grow with the distance.
        widest = math.sqrt(2) * np.linalg.norm(self._vectors[:, 2:], axis=(1, 2)).max()
        farthest = self._corners(slices, some, 0)[1].max()
        rows, distances = self._corners(slices, some, (max(widest * farthest, 1) + 1) / 2)
        # A box that reaches behind the source has no outline.
        is_ahead = distances.min(axis=1) > 0
        rows /= np.where(is_ahead[:, None], distances, 1)
        first = np.where(is_ahead, np.ceil(rows.min(axis=1)), 0).clip(min=0)
        stop = np.where(is_ahead, np.floor(rows.max(axis=1)) + 1, np.inf).clip(max=geometry.rows)
        if not len(seen := np.flatnonzero(first < stop)):
            return Part(slices, among[:0], range(0))
        band = range(int(first[seen].min()), int(stop[seen].max()))
        return Part(slices, among[seen[0] : seen[-1] + 1], band)

    def _corners(self, slices: range, views: slice, margin: float) -> np.ndarray:
        """w (row, 1) for each view and corner of the widened slab, as (2, views, 8)."""
        ys, xs = self.geometry.grid.region
        ends = [(each[0] - margin, each[-1] + margin) for each in (xs, ys, slices)]
        corners = np.transpose([*itertools.product(*ends, [1])])
        return (self.geometry.matrices[views, 1:] @ corners).swapaxes(0, 1)

    def scratch_bytes(self, part: Part) -> int:
        slab = 4 * len(part.slices) * math.prod(self.geometry.grid.slice_shape)
        return slab + self._vectors.nbytes

    def forward(self, slab: Array, part: Part, out: Array) -> None:
        voxels = self.device.xp.ascontiguousarray(slab.transpose(1, 2, 0))
        self._trace(voxels, out, part, is_adjoint=False)

    def adjoint(self, block: Array, part: Part, out: Array) -> None:
        voxels = self.device.xp.zeros((*out.shape[1:], len(out)), np.float32)
        self._trace(voxels, block, part, is_adjoint=True)
        out[...] = voxels.transpose(2, 0, 1)

    def _vectors_of(self, part: Part) -> Array:
        if self._on_device is None:
            self._on_device = self.device.put(self._vectors)
        return self._on_device[part.views.start : part.views.stop]

    def _trace(self, voxels: Array, block: Array, part: Part, is_adjoint: bool) -> None:
        """`voxels` is (y, x, slices), so that neighbouring rows read neighbouring addresses."""
        if not block.size:
            return
        (height, breadth, slices), (views, rows, columns) = voxels.shape, block.shape
        vectors, is_cone = self._vectors_of(part), not self.geometry.path.is_parallel
        if self.device.is_gpu:
            down = min(1 << (rows - 1).bit_length(), _WARP)
            across = _THREADS // down
            _TRACE.launch(
                (views * blocks_for(columns, across), blocks_for(rows, down)), (down, across),
                voxels=voxels, block=block, vectors=vectors, breadth=breadth, height=height,
                first_slice=part.slices.start, slices=slices, first_row=part.rows.start, rows=rows,
                columns=columns, edge=self._edge, is_cone=is_cone, is_adjoint=is_adjoint,
            )  # fmt: skip
            return
        for start in range(0, views, _VIEWS_PER_CALL):
            some = slice(start, start + _VIEWS_PER_CALL)
            in_threads(
                _cpu.trace, height if is_adjoint else columns, voxels, block[some], vectors[some],
                part.slices.start, part.rows.start, float(self._edge), self._planes, is_cone,
                is_adjoint,
            )  # fmt: skip


def vectors_in_voxels(geometry: Geometry) -> np.ndarray:
    """The path as (views, 4, 3), where the region's voxel (k, y, x) is centred on (x, y, k)."""
    path, (ys, xs), placement = geometry.path, geometry.grid.region, geometry.grid.placement
    first_voxel = (placement @ (xs.start, ys.start, 0, 1))[:3]
    beam = path.beam if path.is_parallel else path.beam - first_voxel
    vectors = np.stack([beam, path.corner - first_voxel, path.across, path.down], axis=1)
    vectors /= placement.diagonal()[:3]
    # A single row sees its slice edge on, whatever their heights.
    vectors[:, :, 2] *= geometry.rows > 1
    return np.ascontiguousarray(vectors)
