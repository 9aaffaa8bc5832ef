"""The footprint projector on the GPU, for a detector whose columns are parallel to the axis.

That is so on a circle and on a helix. A column's rows then share most of the work of upright.cu.
"""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from gdsbatch.toolkit import Array, Device, Kernel, blocks_for, round_up
from recon.algorithms.projection.base import Part
from recon.algorithms.projection.footprint import FootprintPair, vectors_in_voxels
from recon.geometry.geometry import Geometry

_LENGTHEN = Kernel(__file__, "upright.cu", "lengthen")
_TRANSPOSE = Kernel(__file__, "transpose.cu", "transpose")

# As in upright.cu.
_SIDE, _BACK_SIDE, _DEPTH, _GAP, _WARPS = 16, 8, 128, 16, 24
# With fewer rows most of a warp would be idle.
_FEWEST_ROWS = 16
# Two planes share a footprint along z where that moves neither by more than this, in voxels.
_MOST_MOVED = 1 / 8


class Footprints(NamedTuple):
    """The macros of upright.cu."""

    planes: int
    width: int
    taps: int


def upright_footprints(geometry: Geometry) -> Footprints | None:
    """None unless the detector is upright, and its pixels are of about the voxels' size."""
    beam, corner, across, down = vectors_in_voxels(geometry).swapaxes(0, 1)
    leaning = np.abs([across[:, 2], down[:, 0], down[:, 1]]).max()
    if geometry.rows < _FEWEST_ROWS or leaning > 1e-9:
        return None
    # The rays to a few columns of the first and last rows.
    columns = np.linspace(0, geometry.columns - 1, 9)[:, None, None]
    pixels = (
        corner + columns * across + np.array([0, geometry.rows - 1])[:, None, None, None] * down
    )
    rays = beam + 0 * pixels if geometry.path.is_parallel else pixels - beam
    # A ray rises most from plane to plane where it crosses them diagonally.
    rise = math.sqrt(2) * np.abs(rays[..., 2] / np.linalg.norm(rays[..., :2], axis=-1)).max()

    # The kernels' tiles reach beyond the region.
    ends = [(p.start - 1, p.start + round_up(len(p), _SIDE)) for p in geometry.grid.region[::-1]]
    scales = geometry.matrices[:, 2] @ np.transpose([*itertools.product(*ends, [0], [1])])
    heights = np.abs(down[:, 2:]) * scales
    width = math.sqrt(2) * (np.linalg.norm(across, axis=1, keepdims=True) * scales).max()
    if rise >= 1 or heights.min() < 2 / _GAP or max(heights.max(), width) > _GAP / 2:
        return None
    taps = math.ceil(max(heights.max() + 1, 2 / heights.min()))
    return Footprints(2 if rise / 2 <= _MOST_MOVED else 1, math.ceil(max(width, 1)) + 1, taps)


class UprightPair(FootprintPair):
    """On the GPU. On the CPU, a `FootprintPair` that is given the same planes has its matrix."""

    tile_depth = _DEPTH

    def __init__(self, geometry: Geometry, device: Device, footprints: Footprints) -> None:
        super().__init__(geometry, device)
        planes, width, taps = footprints
        self._forward, self._adjoint = (
            Kernel(__file__, "upright.cu", name, PLANES=planes, WIDTH=width, TAPS=taps)
            for name in ("forward", "adjoint")
        )
        crossing = round_up(8 + 4 * planes * (1 + width), 16)
        self._warp_bytes = 32 * crossing + 4 * (_DEPTH + 2 * _GAP)
        if not geometry.path.is_parallel:
            self._vectors[:, 0] = self._vectors[:, 1] - self._vectors[:, 0]
        self._vectors = self._vectors.astype(np.float32)

    def scratch_bytes(self, part: Part) -> int:
        values = math.prod(self._voxels_shape(part)) + self._lines_size(part)
        return 4 * values + self._vectors.nbytes

    def forward(self, slab: Array, part: Part, out: Array) -> None:
        if not out.size:
            return
        (voxels, of_slab), (lines, of_block) = self._zero_voxels(part), self._zero_lines(part)
        _transpose(slab.swapaxes(0, 1), of_slab)
        warps, (height, breadth, pitch) = (
            min(Kernel.MOST_SHARED // self._warp_bytes, _WARPS),
            voxels.shape,
        )
        self._forward.launch(
            (breadth // _SIDE, height // _SIDE, blocks_for(pitch, _DEPTH)), (32 * warps,),
            shared=warps * self._warp_bytes, voxels=voxels, pitch=pitch, views=len(out),
            first_slice=part.slices.start, **self._arguments(lines, part),
        )  # fmt: skip
        self._lengthen(lines, part)
        _transpose(of_block, out)

    def adjoint(self, block: Array, part: Part, out: Array) -> None:
        if not block.size:
            out.fill(0)
            return
        (voxels, of_slab), (lines, of_block) = self._zero_voxels(part), self._zero_lines(part)
        _transpose(block, of_block)
        self._lengthen(lines, part)
        height, breadth, pitch = voxels.shape
        self._adjoint.launch(
            (breadth // _BACK_SIDE, height // _BACK_SIDE, 2 * blocks_for(pitch, _DEPTH)), (256,),
            voxels=voxels, pitch=pitch, views=len(block), first_slice=part.slices.start,
            **self._arguments(lines, part),
        )  # fmt: skip
        _transpose(of_slab, out.swapaxes(0, 1))

    def _voxels_shape(self, part: Part) -> tuple[int, ...]:
        height, breadth = self.geometry.grid.slice_shape
        return round_up(height, _SIDE), round_up(breadth, _SIDE), round_up(len(part.slices), 4)

    def _lines_size(self, part: Part) -> int:
        return len(part.views) * self.geometry.columns * (_GAP + len(part.rows)) + _GAP

    def _zero_voxels(self, part: Part) -> tuple[Array, Array]:
        """The kernels' array, and the (y, x, slices) of it that are not padding."""
        voxels = self.device.xp.zeros(self._voxels_shape(part), np.float32)
        height, breadth = self.geometry.grid.slice_shape
        return voxels, voxels[:height, :breadth, : len(part.slices)]

    def _zero_lines(self, part: Part) -> tuple[Array, Array]:
        """The kernels' array, and the (views, columns, rows) of it that are not padding."""
        lines = self.device.xp.zeros(self._lines_size(part), np.float32)
        shape = len(part.views), self.geometry.columns, -1
        return lines, lines[_GAP:].reshape(shape)[:, :, :-_GAP]

    def _arguments(self, lines: Array, part: Part) -> dict[str, Any]:
        return {
            "lines": lines,
            "vectors": self._vectors_of(part),
            "columns": self.geometry.columns,
            "first_row": part.rows.start,
            "rows": len(part.rows),
            "is_cone": not self.geometry.path.is_parallel,
        }

    def _lengthen(self, lines: Array, part: Part) -> None:
        grid = (len(part.views) * self.geometry.columns,)
        _LENGTHEN.launch(grid, (128,), edge=self._edge, **self._arguments(lines, part))


def _transpose(source: Array, target: Array) -> None:
    """`target[...] = source.swapaxes(1, 2)`, for arrays whose last axis is contiguous."""
    count, rows, columns = source.shape
    (source_matrix, source_line, _), (target_matrix, target_line, _) = (
        [stride // 4 for stride in each.strides] for each in (source, target)
    )
    # The kernel is given only where each array begins.
    _TRANSPOSE.launch(
        (count * blocks_for(columns, 32), blocks_for(rows, 32)), (32, 8), source=source[0, 0],
        target=target[0, 0], rows=rows, columns=columns, source_matrix=source_matrix,
        source_line=source_line, target_matrix=target_matrix, target_line=target_line,
    )  # fmt: skip
