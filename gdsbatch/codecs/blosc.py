"""Blosc, in which compressed volumes are written. Each chunk's header says how to decode it."""

from importlib import import_module
from typing import Any

import numpy as np

HEADER = 16
LARGEST = (1 << 31) - 1 - HEADER


def stated_length(header: bytes | memoryview) -> int:
    """The length of a chunk that begins like this."""
    return max(int.from_bytes(header[12:HEADER], "little"), HEADER)


def check_length(chunk: np.ndarray) -> None:
    """Blosc believes its header, and would read past the end of a chunk that is shorter."""
    if stated_length(chunk.data) > len(chunk):
        raise ValueError("it is shorter than its Blosc header says")


def settings(dtype: np.dtype) -> dict[str, Any]:
    """As Zarr names them.

    Only the top bits of a noisy voxel compress, and LZ4 finds those fastest once they are shuffled
    together. Single bytes gain much more from Zstd's entropy coding.
    """
    is_wide = dtype.itemsize > 1
    name, level, shuffle = ("lz4", 5, "bitshuffle") if is_wide else ("zstd", 1, "noshuffle")
    return {"cname": name, "clevel": level, "shuffle": shuffle, "typesize": dtype.itemsize}


def encode(values: np.ndarray, out: np.ndarray) -> int:
    """Compress values into `out`, which has `HEADER` bytes more, and return the length."""
    chosen = settings(values.dtype)
    encoded = import_module("imagecodecs").blosc_encode(
        values.view(f"u{values.itemsize}"),
        chosen["clevel"],
        compressor=chosen["cname"],
        shuffle=chosen["shuffle"],
        numthreads=1,
        out=out,
    )
    return len(encoded)
