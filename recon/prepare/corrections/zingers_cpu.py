"""The CPU version of zingers.cu. Each call computes the views `start:stop`."""

import numba
import numpy as np


@numba.njit(nogil=True, cache=True, fastmath=True, inline="always")
def _median(a: float, b: float, c: float) -> float:
    return max(min(a, b), min(max(a, b), c))


@numba.njit(nogil=True, cache=True, fastmath=True)
def remove_zingers(
    start: int, stop: int, block: np.ndarray, out: np.ndarray, first: int, factor: float
) -> None:
    _, rows, columns = block.shape
    # For each column, its three pixels around the row, sorted; with one more column at each edge.
    threes = np.empty((3, columns + 2), np.float32)
    low, middle, high = threes[0], threes[1], threes[2]
    for view in range(start, stop):
        for row in range(first, first + out.shape[1]):
            above, below = block[view, max(row - 1, 0)], block[view, min(row + 1, rows - 1)]
            here, result = block[view, row], out[view, row - first]
            for c in range(columns):
                low[c + 1] = min(above[c], here[c], below[c])
                middle[c + 1] = _median(above[c], here[c], below[c])
                high[c + 1] = max(above[c], here[c], below[c])
            threes[:, 0], threes[:, -1] = threes[:, 1], threes[:, -2]
            for c in range(columns):
                usual = _median(
                    max(low[c], low[c + 1], low[c + 2]),
                    _median(middle[c], middle[c + 1], middle[c + 2]),
                    min(high[c], high[c + 1], high[c + 2]),
                )
                result[c] = usual if here[c] > factor * usual else here[c]
