"""The CPU version of repair.cu. Each call repairs the lines `first:last`."""

import numba
import numpy as np


@numba.njit(nogil=True, cache=True)
def repair(
    first: int,
    last: int,
    lines: np.ndarray,
    counts: np.ndarray,
    low: float,
    high: float,
    blank: float,
) -> None:
    columns = lines.shape[1]
    for number in range(first, last):
        line, bad = lines[number], 0
        for c in range(columns):
            bad += not ((line[c] > low) & (line[c] < high))
        counts[number] = bad
        start = 0
        while bad and start < columns:
            stop = start
            while stop < columns and not low < line[stop] < high:
                stop += 1
            if stop > start:
                left = line[start - 1] if start > 0 else line[stop] if stop < columns else blank
                right = line[stop] if stop < columns else left
                for c in range(start, stop):
                    part = (c - start + 1) / (stop - start + 1)
                    line[c] = left * (1 - part) + right * part
            start = stop + 1
