"""The CPU version of cone.cu and cone_fast.cu. A thread computes a range of y in every slice."""

import math

import numba
import numpy as np

_TILE = 16


@numba.njit(nogil=True, cache=True, fastmath=True, inline="always")
def _sample(frame: np.ndarray, u: float, v: float) -> float:
    """Interpolate in (columns, rows), which has a border of zeros."""
    if not (0 < u < frame.shape[0] - 1 and 0 < v < frame.shape[1] - 1):
        return 0.0
    p, r = int(u), int(v)
    left = frame[p, r] + (v - r) * (frame[p, r + 1] - frame[p, r])
    right = frame[p + 1, r] + (v - r) * (frame[p + 1, r + 1] - frame[p + 1, r])
    return left + (u - p) * (right - left)


@numba.njit(nogil=True, cache=True)
def transpose(
    first: int, last: int, band: np.ndarray, frames: np.ndarray, top: int, first_view: int
) -> None:
    """Copy views from the ring buffer as (columns, rows), with edge rows repeated, then zeros."""
    rows = frames.shape[2] - 4
    for view in range(first, last):
        for row in range(-1, rows + 1):
            slot = (top + min(max(row, 0), rows - 1)) % len(band)
            frames[view, 1:-1, row + 2] = band[slot, first_view + view]


@numba.njit(nogil=True, cache=True, fastmath=True)
def back_project(
    first: int, last: int, frames: np.ndarray, volume: np.ndarray, matrices: np.ndarray
) -> None:
    """Add to `volume[:, first:last]`. `matrices` take its indices to those of `frames`."""
    depth, _, breadth = volume.shape
    columns, rows = frames.shape[1:]
    sums, blend = np.empty((_TILE, depth), np.float32), np.empty(rows, np.float32)
    for y in range(first, last):
        for x0 in range(0, breadth, _TILE):
            sums[:] = 0
            for view in range(len(frames)):
                m, frame = matrices[view], frames[view]
                for n in range(min(_TILE, breadth - x0)):
                    u = m[0, 0] * (x0 + n) + m[0, 1] * y + m[0, 3]
                    v = m[1, 0] * (x0 + n) + m[1, 1] * y + m[1, 3]
                    w = m[2, 0] * (x0 + n) + m[2, 1] * y + m[2, 3]
                    if m[0, 2] != 0 or m[2, 2] != 0 or m[1, 2] <= 0 or depth < 4:
                        for k in range(depth):
                            inverse = 1 / (w + m[2, 2] * k)
                            at = (u + m[0, 2] * k) * inverse, (v + m[1, 2] * k) * inverse
                            sums[n, k] += inverse * inverse * _sample(frame, at[0], at[1])
                        continue
                    # Voxels above each other share a detector column and a weight, so the
                    # interpolation between columns is done once for all of them.
                    u, v, step = u / w, v / w, m[1, 2] / w
                    low = max(math.ceil((1e-6 - v) / step), 0)
                    high = min(math.ceil((rows - 1 - 1e-6 - v) / step), depth)
                    if not 0 < u < columns - 1 or low >= high:
                        continue
                    p = int(u)
                    left, right = np.float32((p + 1 - u) / (w * w)), np.float32((u - p) / (w * w))
                    a, b = np.uint64(v + step * low), np.uint64(v + step * (high - 1) + 2)
                    for r in range(a, min(b, np.uint64(rows))):
                        blend[r] = left * frame[p, r] + right * frame[p + 1, r]
                    for k in range(np.uint64(low), np.uint64(high)):
                        row = v + step * k
                        i = np.uint64(row)
                        here = blend[i]
                        sums[n, k] += here + np.float32(row - i) * (blend[i + np.uint64(1)] - here)
            for k in range(depth):
                for n in range(min(_TILE, breadth - x0)):
                    volume[k, y, x0 + n] += sums[n, k]
