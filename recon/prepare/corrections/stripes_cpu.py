"""The CPU version of the median in stripes.cu.

The windows of `LANES` neighbouring views lie side by side, so that the compiler vectorises them.
"""

import numba
import numpy as np

LANES = 64


@numba.njit(nogil=True, cache=True, inline="always")
def _mirrored(column: int, columns: int) -> int:
    column = -1 - column if column < 0 else min(column, 2 * columns - 1 - column)
    return min(max(column, 0), columns - 1)


@numba.njit(nogil=True, cache=True, fastmath={"nnan", "nsz"})
def median(start: int, stop: int, lines: np.ndarray, out: np.ndarray, size: int) -> None:
    """Compute the groups `start:stop`. A group is `LANES` views of one row."""
    _, columns, views = lines.shape
    reach, groups = size // 2, -(-views // LANES)
    window = np.empty((size + 1, LANES), np.float32)
    leaving, coming = np.empty(LANES, np.float32), np.zeros(LANES, np.float32)
    before = np.empty(LANES, np.float32)
    for index in range(start, stop):
        row, first = index // groups, index % groups * LANES
        count = min(LANES, views - first)
        window[:], leaving[:] = np.inf, np.inf
        for c in range(-2 * reach, columns):
            old = lines[row, _mirrored(c - reach - 1, columns)]
            new = lines[row, _mirrored(c + reach, columns)]
            for lane in range(count):
                leaving[lane] = old[first + lane] if c > 0 else np.inf
                coming[lane] = new[first + lane]
            before[:] = -np.inf
            for n in range(size):
                here, after = window[n], window[n + 1]
                for lane in range(LANES):
                    own, following = here[lane], after[lane]
                    left = own if own < leaving[lane] else following
                    here[lane] = min(max(before[lane], coming[lane]), left)
                    before[lane] = left
            if c >= 0:
                for lane in range(count):
                    out[row, c, first + lane] = window[reach, lane]
