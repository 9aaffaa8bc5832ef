"""The CPU version of convolve.cu. Each call computes the frames `start:stop`."""

import numba
import numpy as np


@numba.njit(nogil=True, cache=True, fastmath=True)
def convolve_rows(
    start: int,
    stop: int,
    block: np.ndarray,
    out: np.ndarray,
    taps: np.ndarray,
    first: int,
    margin: int,
) -> None:
    _, rows, columns = block.shape
    for frame in range(start, stop):
        for row in range(out.shape[1]):
            sums = out[frame, row]
            sums[:] = 0
            for lag in range(2 * margin + 1):
                line = block[frame, min(max(first + row + lag - margin, 0), rows - 1)]
                tap = taps[lag]
                for c in range(columns):
                    sums[c] += tap[c] * line[c]
