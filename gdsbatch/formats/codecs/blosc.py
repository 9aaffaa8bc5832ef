"""Blosc, in which compressed volumes are written. Each chunk's header says how to decode it."""

from typing import Any

import numpy as np

from gdsbatch.runtime.device import Array, device_of
from gdsbatch.runtime.kernels import Kernel, blocks_for
from gdsbatch.runtime.lazy import lazy_module
from gdsbatch.runtime.sizes import KIB, round_up

imagecodecs = lazy_module("imagecodecs")

HEADER = 16
LARGEST = (1 << 31) - 1 - HEADER

# A header begins with the versions of the format and of LZ4's, and flags. Those say LZ4, blocks
# that are not split, and a bit shuffle.
_VERSIONS, _FLAGS = (2, 1), 1 << 5 | 1 << 4 | 1 << 2
_BLOCK = 16 * KIB
_ENCODE = Kernel(__file__, "bitshuffle.cu", "encode")
_SEAL = Kernel(__file__, "bitshuffle.cu", "seal")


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


def suits_gpu(dtype: np.dtype) -> bool:
    """Whether `encode_on_gpu` takes this type. It has no Zstd."""
    return bool(settings(dtype)["cname"] == "lz4")


def room_on_gpu(nbytes: int) -> int:
    """The whole disk blocks that encoding this many bytes on the GPU may touch."""
    return round_up(HEADER + 8 * blocks_for(nbytes, _BLOCK) + nbytes)


def encode_on_gpu(slices: Array, chunks: Array) -> None:
    """Encode each of some contiguous slices into a row of `chunks`, on the current stream.

    A row has `room_on_gpu` bytes, and the header that begins it gives the chunk's length.
    """
    count, total = len(slices), slices.nbytes // len(slices)
    blocks = blocks_for(total, _BLOCK)
    used = device_of(slices).xp.full(count, HEADER + 4 * blocks, np.uint32)
    given = {"values": slices, "chunks": chunks, "used": used, "total": total, "block": _BLOCK}
    given["room"] = chunks.shape[1]
    shared = 2 * _BLOCK + _BLOCK // 255 + 16
    _ENCODE.launch((count * blocks,), (32,), shared, **given, item_size=slices.itemsize)
    start = int.from_bytes(bytes([*_VERSIONS, _FLAGS, slices.itemsize]), "little")
    blocks = blocks_for(blocks, 8)
    _SEAL.launch((count * blocks,), (256,), **given, start=start, blocks=blocks)
