"""Chunk decoders. They run on host threads, and release the GIL while they work."""

from collections.abc import Callable

import numpy as np

# Undoes one filter on a chunk's bytes, given the size of the decoded chunk. Filters compare equal
# when they decode alike.
Filter = Callable[[np.ndarray, int], np.ndarray]


class DecodeError(Exception):
    """A chunk's bytes are not what its filters would have written."""


def decode(data: np.ndarray, filters: tuple[Filter, ...], skipped: int, size: int) -> np.ndarray:
    """Undo `filters`, except those whose bit is set in `skipped`, giving exactly `size` bytes."""
    for number, undo in reversed(list(enumerate(filters))):
        if not skipped >> number & 1:
            try:
                data = undo(data, size)
            except Exception as error:  # Each library has errors of its own.
                raise DecodeError(str(error) or type(error).__name__) from error
    if len(data) != size:
        raise DecodeError(f"it does not decode to {size} bytes")
    return data
