"""The CPU version of `walk` in bitshuffle.cu. On the CPU, imagecodecs decodes what it finds."""

import numba
import numpy as np


@numba.njit(nogil=True, cache=True)
def _big_endian(staged: np.ndarray, at: int, size: int) -> int:
    value = 0
    for byte in staged[at : at + size]:
        value = value << 8 | byte
    return value


@numba.njit(nogil=True, cache=True)
def walk(
    staged: np.ndarray, pieces: np.ndarray, places: np.ndarray, size: int, block: int, longest: int
) -> None:
    for at, end, count, head, has_header in pieces:
        if at > end:
            continue
        if has_header and (
            _big_endian(staged, at - 12, 8) != size or _big_endian(staged, at - 4, 4) != block
        ):
            continue
        places[head] = at
        for number in range(1, count + 1):
            if at + 4 > end:
                break
            length = _big_endian(staged, at, 4)
            at += 4 + length
            if length > longest or at > end:
                break
            places[head + number] = at


@numba.njit(nogil=True, cache=True)
def without_lengths(stored: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The blocks that `walk` found at `places`, end to end."""
    joined, at = np.empty(places[-1] - places[0] - 4 * (len(places) - 1), np.uint8), 0
    for number in range(len(places) - 1):
        block = stored[places[number] + 4 : places[number + 1]]
        target = joined[at : at + len(block)]
        for byte in range(len(block)):
            target[byte] = block[byte]
        at += len(block)
    return joined
