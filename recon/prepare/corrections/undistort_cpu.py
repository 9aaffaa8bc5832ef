"""The CPU version of undistort.cu. Each call computes the views `start:stop`."""

import math

import numba
import numpy as np


@numba.njit(nogil=True, cache=True)
def undistort(
    start: int,
    stop: int,
    block: np.ndarray,
    out: np.ndarray,
    factors: np.ndarray,
    top: int,
    left: int,
    center_row: float,
    center_column: float,
) -> None:
    (_, rows, columns), (_, kept, width) = block.shape, out.shape
    ys, xs = np.empty(width), np.empty(width)
    for row in range(kept):
        for c in range(width):
            down, across = top + row - center_row, left + c - center_column
            radius, scale = math.sqrt(down * down + across * across), 0.0
            for n in range(len(factors) - 1, -1, -1):
                scale = scale * radius + factors[n]
            ys[c] = min(max(center_row + down * scale, 0.0), rows - 1.0)
            xs[c] = min(max(center_column + across * scale, 0.0), columns - 1.0)
        for view in range(start, stop):
            frame = block[view]
            for c in range(width):
                y0, x0 = int(ys[c]), int(xs[c])
                y1, x1 = min(y0 + 1, rows - 1), min(x0 + 1, columns - 1)
                lower, right = ys[c] - y0, xs[c] - x0
                a = (1 - right) * frame[y0, x0] + right * frame[y0, x1]
                b = (1 - right) * frame[y1, x0] + right * frame[y1, x1]
                out[view, row, c] = (1 - lower) * a + lower * b
