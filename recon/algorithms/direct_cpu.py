"""The CPU version of direct.cu. A thread computes the range `first:last` of y in every slice."""

import numba
import numpy as np

SLICES = 8
_ROWS = 8


@numba.njit(nogil=True, cache=True, fastmath=True)
def back_project(
    first: int, last: int, filtered: np.ndarray, volume: np.ndarray, lines: np.ndarray
) -> None:
    slices, _, breadth = volume.shape
    for top in range(first, last, _ROWS):
        rows = min(_ROWS, last - top)
        # The left and right samples of all slices are contiguous, so one vector holds them. They
        # have separate sums, which are added at the end.
        sums = np.zeros((rows, breadth, 2 * SLICES), np.float32)
        for view in range(len(lines)):
            taps = filtered[view].reshape(-1)
            for row in range(rows):
                start = lines[view, 1] * (top + row) + lines[view, 2]
                for x in range(breadth):
                    at = start + lines[view, 0] * x
                    whole = np.uint64(at)
                    right = np.float32(at - whole)
                    base = whole * np.uint64(SLICES)
                    for n in range(2 * SLICES):
                        weight = np.float32(1) - right if n < SLICES else right
                        sums[row, x, n] += weight * taps[base + np.uint64(n)]
        for n in range(slices):
            volume[n, top : top + rows] = sums[:, :, n] + sums[:, :, SLICES + n]
