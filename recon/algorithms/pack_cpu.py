"""The CPU version of pack.cu. `packed` is viewed as float32 (pairs, views, length, 2)."""

import numba
import numpy as np


@numba.njit(nogil=True, cache=True, fastmath=True)
def pack(
    first: int,
    last: int,
    block: np.ndarray,
    packed: np.ndarray,
    weights: np.ndarray,
    pads: np.ndarray,
    lead: int,
) -> None:
    _, rows, columns = block.shape
    for view in range(first, last):
        for row in range(rows):
            line = packed[row // 2, view, :, row % 2]
            values = block[view, row] * weights[view]
            for n in range(len(line)):
                line[n] = pads[n, 0] * values[0] + pads[n, 1] * values[-1]
            for c in range(columns):
                line[lead + c] += values[c]
        if rows % 2:
            packed[rows // 2, view, :, 1] = 0
