"""The CPU version of helical.cu. A thread has a range of views, or of y in every slice."""

import math

import numba
import numpy as np


@numba.njit(nogil=True, cache=True, fastmath=True)
def differentiate(
    first: int, last: int, block: np.ndarray, parts: np.ndarray, by_view: np.ndarray,
    apart: np.ndarray, divergence: float,
) -> None:  # fmt: skip
    for view in range(first, last):
        rate, center, drift = by_view[view]
        for row, n in np.ndindex(block.shape[1:]):
            here, fan = block[view, row, n], (n - center) * divergence
            change = block[view + apart[view], row, n] - here
            parts[0, view, row, n] = here * (1 + fan * fan + drift)
            parts[1, view, row, n] = change * rate - here * fan * divergence


@numba.njit(nogil=True, cache=True, inline="always")
def _window(height: float, low: float, high: float, taper: float) -> float:
    rise = min(max(min(height - low, high - height) / (taper * (high - low)), 0.0), 1.0)
    return rise * rise * (3 - 2 * rise)


@numba.njit(nogil=True, cache=True)
def _sum_of_passes(
    table: np.ndarray, direction: int, z: float, low: float, high: float, taper: float
) -> float:
    n, end, total = 0, table.shape[1], 0.0
    while n < end:
        middle = (n + end) // 2
        n, end = (middle + 1, end) if z + table[direction, middle, 0] <= low else (n, middle)
    while n < table.shape[1] and z + table[direction, n, 0] < high:
        total += table[direction, n, 1] * _window(z + table[direction, n, 0], low, high, taper)
        n += 1
    return total


@numba.njit(nogil=True, cache=True)
def find_shares(
    first: int, last: int, shares: np.ndarray, own: np.ndarray, table: np.ndarray,
    has_opposites: bool, x0: float, y0: float, z0: float, across: float, along: float,
    radius: float, z_first: float, z_last: float, low: float, low_slope: float, high: float,
    high_slope: float, divergence: float, taper: float,
) -> None:  # fmt: skip
    directions = len(table)
    for view in range(first, last):
        direction, height, strength = int(own[view, 0]), own[view, 1], own[view, 2]
        angle = 2 * math.pi * direction / directions
        sine, cosine = math.sin(angle), math.cos(angle)
        for j, i in np.ndindex(shares.shape[2:]):
            x, y = x0 + i * across, y0 - j * across
            depth, shrink = y * cosine - x * sine, radius / max(math.hypot(x, y), radius)
            t, d = shrink * (x * cosine + y * sine), shrink * depth
            away = math.pi - 2 * math.atan2(t * divergence, 1 + d * divergence)
            far = d * math.cos(away) - t * math.sin(away)
            place = direction + away / (2 * math.pi) * directions
            before, after, part = int(place) % directions, (int(place) + 1) % directions, place % 1
            gain = 1 + depth * divergence if has_opposites else 1.0
            own_low, own_high = low + low_slope * d, high + high_slope * d
            far_low, far_high = low + low_slope * far, high + high_slope * far
            for k in range(shares.shape[1]):
                z = min(max(z0 + k * along, z_first), z_last)
                share = strength * _window(z + height, own_low, own_high, taper)
                if share > 0:
                    total = _sum_of_passes(table, direction, z, own_low, own_high, taper)
                    if has_opposites:
                        total += (1 - part) * _sum_of_passes(
                            table, before, z, far_low, far_high, taper
                        )
                        total += part * _sum_of_passes(table, after, z, far_low, far_high, taper)
                    share *= gain / max(total, share)
                shares[view, k, j, i] = share


@numba.njit(nogil=True, cache=True, fastmath=True)
def back_project(
    first: int, last: int, frames: np.ndarray, volume: np.ndarray, matrices: np.ndarray,
    shares: np.ndarray, across: int, along: int, x0: int, y0: int, z0: int,
) -> None:  # fmt: skip
    """`frames` and `matrices` are as in cone_cpu.py. The volume begins (x0, y0, z0) past a node."""
    depth, _, breadth = volume.shape
    columns, rows = frames.shape[1:]
    sums, layers = np.empty((breadth, depth), np.float32), np.empty(shares.shape[1])
    for y in range(first, last):
        sums[:] = 0
        j, fy = (y0 + y) // across, (y0 + y) % across / across
        for view, x in np.ndindex(len(frames), breadth):
            i, fx = (x0 + x) // across, (x0 + x) % across / across
            for n in range(len(layers)):
                near = (1 - fx) * shares[view, n, j, i] + fx * shares[view, n, j, i + 1]
                far = (1 - fx) * shares[view, n, j + 1, i] + fx * shares[view, n, j + 1, i + 1]
                layers[n] = (1 - fy) * near + fy * far
            m = matrices[view]
            u0 = m[0, 0] * x + m[0, 1] * y + m[0, 3]
            v0 = m[1, 0] * x + m[1, 1] * y + m[1, 3]
            w0 = m[2, 0] * x + m[2, 1] * y + m[2, 3]
            for n in range(len(layers) - 1):
                if layers[n] <= 0 and layers[n + 1] <= 0:
                    continue
                start, slope = n * along - z0, (layers[n + 1] - layers[n]) / along
                for k in range(max(start, 0), min(start + along, depth)):
                    inverse = 1 / (w0 + m[2, 2] * k)
                    u = (u0 + m[0, 2] * k) * inverse
                    if not 0 < u < columns - 1:
                        continue
                    v = min(max((v0 + m[1, 2] * k) * inverse, 2.0), rows - 3.0)
                    p, r, one = np.uint64(u), np.uint64(v), np.uint64(1)
                    left, right = frames[view, p, r], frames[view, p + one, r]
                    left += (v - r) * (frames[view, p, r + one] - left)
                    right += (v - r) * (frames[view, p + one, r + one] - right)
                    share = (layers[n] + slope * (k - start)) * inverse * inverse
                    sums[x, k] += share * (left + (u - p) * (right - left))
        for k, x in np.ndindex(depth, breadth):
            volume[k, y, x] += sums[x, k]
