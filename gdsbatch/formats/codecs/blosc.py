"""Blosc, in which compressed volumes are written. Each chunk's header says how to decode it."""

import struct
from typing import Any

import numpy as np

from gdsbatch.runtime.device import Array, device_of, to_numpy
from gdsbatch.runtime.kernels import Kernel, blocks_for
from gdsbatch.runtime.lazy import lazy_module
from gdsbatch.runtime.sizes import KIB

imagecodecs = lazy_module("imagecodecs")

HEADER = 16
LARGEST = (1 << 31) - 1 - HEADER

# The versions of the format and of LZ4's, flags, and the sizes of an element, the values, a block
# and the chunk. The flags say LZ4, blocks that are not split, and a bit shuffle.
_FIELDS, _VERSIONS, _FLAGS = struct.Struct("<4B3I"), (2, 1), 1 << 5 | 1 << 4 | 1 << 2
_BLOCK = 16 * KIB
_ENCODE = Kernel(__file__, "bitshuffle.cu", "encode")


def stated_length(header: bytes | memoryview) -> int:
    """The length of a chunk according to its header."""
    return max(int.from_bytes(header[12:HEADER], "little"), HEADER)


def check_length(chunk: np.ndarray) -> None:
    """Blosc trusts the header, and would read past the end of a truncated chunk."""
    if stated_length(chunk.data) > len(chunk):
        raise ValueError("it is shorter than its Blosc header says")


def settings(dtype: np.dtype) -> dict[str, Any]:
    """The Blosc settings for a type, with Zarr's names for them.

    Only the top bits of a noisy voxel compress, and LZ4 finds those fastest once they are shuffled
    together. Single bytes gain much more from Zstd's entropy coding.
    """
    is_wide = dtype.itemsize > 1
    name, level, shuffle = ("lz4", 5, "bitshuffle") if is_wide else ("zstd", 1, "noshuffle")
    return {"cname": name, "clevel": level, "shuffle": shuffle, "typesize": dtype.itemsize}


def encode(values: np.ndarray, out: np.ndarray) -> int:
    """Compress values into `out`, which is `HEADER` bytes larger, and return the length."""
    chosen = settings(values.dtype)
    encoded = imagecodecs.blosc_encode(
        values.view(f"u{values.itemsize}"),
        chosen["clevel"],
        compressor=chosen["cname"],
        shuffle=chosen["shuffle"],
        numthreads=1,
        out=out,
    )
    return len(encoded)


def encode_on_gpu(values: Array) -> Array | None:
    """The encoded chunk in GPU memory. None if the type needs Zstd, or the data would grow."""
    if settings(values.dtype)["cname"] != "lz4":
        return None
    xp, total, blocks = device_of(values).xp, values.nbytes, blocks_for(values.nbytes, _BLOCK)
    chunk = xp.empty(HEADER + 8 * blocks + total, np.uint8)
    used = xp.full(1, HEADER + 4 * blocks, np.uint32)
    sizes = {"total": total, "item_size": values.itemsize, "block": _BLOCK}
    shared = 2 * _BLOCK + _BLOCK // 255 + 16
    _ENCODE.launch((blocks,), (32,), shared, values=values, chunk=chunk, used=used, **sizes)
    if (length := int(to_numpy(used)[0])) > HEADER + total:
        return None
    header = _FIELDS.pack(*_VERSIONS, _FLAGS, values.itemsize, total, min(total, _BLOCK), length)
    chunk[:HEADER] = xp.asarray(np.frombuffer(header, np.uint8))
    return chunk[:length]
