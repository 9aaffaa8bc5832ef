"""Chunk decoders. They run on host threads, and release the GIL while they work."""

import zlib

import numpy as np


class DecodeError(Exception):
    """A chunk's bytes are not what its filters would have written."""


def decode(
    data: np.ndarray, filters: tuple[str, ...], skipped: int, item: int, size: int
) -> np.ndarray:
    """Undo `filters` on a chunk, which must come to `size` bytes of `item`-byte elements."""
    for number, name in reversed(list(enumerate(filters))):
        if not skipped >> number & 1:
            data = _inflate(data, size) if name == "gzip" else _unshuffle(data, item)
    if len(data) != size:
        raise DecodeError(f"it does not decode to {size} bytes")
    return data


def _inflate(data: np.ndarray, size: int) -> np.ndarray:
    inflater = zlib.decompressobj()
    try:
        # The bound stops a chunk that would inflate without end. It leaves room for the case
        # where a second gzip filter lies beneath this one.
        plain = inflater.decompress(data.data, 2 * size + 1024)
    except zlib.error as error:
        raise DecodeError(str(error)) from error
    if not inflater.eof:
        raise DecodeError("its gzip stream does not end where it should")
    return np.frombuffer(plain, np.uint8)


def _unshuffle(data: np.ndarray, item: int) -> np.ndarray:
    whole = len(data) // item * item
    plain = data.copy()
    for byte, plane in enumerate(data[:whole].reshape(item, -1)):
        plain[byte:whole:item] = plane
    return plain
