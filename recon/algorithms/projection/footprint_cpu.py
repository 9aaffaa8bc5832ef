"""The CPU version of footprint.cu, which explains the terms.

`together` planes share one footprint along z, as in upright.cu.
A thread owns what it writes: columns of the block, or for the transpose a range of the voxels' y.
"""

import math

import numba
import numpy as np


@numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
def _planes_within(
    start: float, slope: float, low: float, high: float, first: int, stop: int
) -> tuple[int, int]:
    """Those of the planes `first:stop` in which `start + plane * slope` may be in low..high."""
    slope = slope if abs(slope) > 1e-12 else 1e-12
    one, other = (low - start) / slope, (high - start) / slope
    return max(math.ceil(min(one, other)), first), min(math.floor(max(one, other)) + 1, stop)


@numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
def trace(
    own_first: int,
    own_stop: int,
    voxels: np.ndarray,
    block: np.ndarray,
    vectors: np.ndarray,
    first_slice: int,
    first_row: int,
    edge: float,
    together: int,
    is_cone: bool,
    is_adjoint: bool,
) -> None:
    (height, breadth, slices), (views, rows, columns) = voxels.shape, block.shape
    low = 0, own_first if is_adjoint else 0, first_slice
    high = breadth, own_stop if is_adjoint else height, first_slice + slices
    strides, flat = (slices, breadth * slices, 1), voxels.reshape(voxels.size)
    pixel, ray = np.empty(3), np.empty(3)
    for view in range(views):
        across, down = vectors[view, 2], vectors[view, 3]
        for column in range(0 if is_adjoint else own_first, columns if is_adjoint else own_stop):
            for row in range(rows):
                a = 0
                for n in range(3):
                    pixel[n] = vectors[view, 1, n] + column * across[n]
                    pixel[n] += (first_row + row) * down[n]
                    ray[n] = pixel[n] - vectors[view, 0, n] if is_cone else vectors[view, 0, n]
                    a = n if abs(ray[n]) > 1.0001 * abs(ray[a]) else a
                b, c = 1 if a == 0 else 0, 1 if a == 2 else 2
                slope_b, slope_c = ray[b] / ray[a], ray[c] / ray[a]
                start_b = pixel[b] + 0.5 - pixel[a] * slope_b
                start_c = pixel[c] + 0.5 - pixel[a] * slope_c
                across_b, down_b = across[b] - across[a] * slope_b, down[b] - down[a] * slope_b
                across_c, down_c = across[c] - across[a] * slope_c, down[c] - down[a] * slope_c
                half_b = math.hypot(across_b, down_b) / 2
                half_c = abs(across_b * down_c - across_c * down_b) / max(4 * half_b, 2e-6)
                growth = 1 / ray[a] if is_cone else 0.0
                scale_at_0 = 1 - pixel[a] * growth
                largest = scale_at_0 + max((low[a] - 1) * growth, (high[a] + 1) * growth)
                reach = max(max(half_b, half_c) * largest, 0.5) + (together - 1) / 2
                low_b, high_b, low_c, high_c = low[b], high[b], low[c], high[c]
                first, stop = _planes_within(
                    start_b, slope_b, low_b - reach, high_b + reach, low[a], high[a]
                )
                first, stop = _planes_within(
                    start_c, slope_c, low_c - reach, high_c + reach, first, stop
                )
                step = edge * math.sqrt(1 + slope_b * slope_b + slope_c * slope_c)
                stride_a, stride_b, stride_c = strides[a], strides[b], strides[c]
                total = step * block[view, row, column] if is_adjoint else 0.0

                for plane in range(first, stop):
                    scale = scale_at_0 + plane * growth
                    if scale <= 0:
                        continue
                    at_b, reach_b = start_b + plane * slope_b, max(half_b * scale, 0.5)
                    middle = (plane & -together) + (together - 1) / 2
                    at_c = start_c + middle * slope_c
                    reach_c = max(half_c * (scale_at_0 + middle * growth), 0.5)
                    b0, b1 = max(at_b - reach_b, low_b), min(at_b + reach_b, high_b)
                    c0, c1 = max(at_c - reach_c, low_c), min(at_c + reach_c, high_c)
                    if b0 >= b1 or c0 >= c1:
                        continue
                    per_area = 0.25 / (reach_b * reach_c)
                    for i in range(int(b0), math.ceil(b1)):
                        share = (min(b1, i + 1) - max(b0, i)) * per_area
                        line = plane * stride_a + i * stride_b - first_slice
                        for j in range(int(c0), math.ceil(c1)):
                            weight = (min(c1, j + 1) - max(c0, j)) * share
                            place = np.uint64(line + j * stride_c)
                            if is_adjoint:
                                flat[place] += weight * total
                            else:
                                total += weight * flat[place]
                if not is_adjoint:
                    block[view, row, column] = step * total
