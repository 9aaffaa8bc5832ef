"""Choosing how an array's chunks are decoded. The rest of `read` asks `decoder_of(layout)`."""

from typing import NamedTuple

from gdsbatch.formats.codecs.bitshuffle import Bitshuffle
from gdsbatch.formats.codecs.chunkwise import ChunkKernel
from gdsbatch.formats.codecs.framing import Framing
from gdsbatch.formats.codecs.host import Decompress, Unshuffle
from gdsbatch.formats.layout import Layout
from gdsbatch.runtime.device import Device
from gdsbatch.runtime.sizes import KIB, MIB

# bitshuffle.cu holds a block in shared memory, both compressed and decoded.
_LARGEST_BLOCK = 16 * KIB
# expand.cu counts a chunk's bits in 32-bit integers.
_LARGEST_GPU_CHUNK = 64 * MIB


class Decoder(NamedTuple):
    """One of four ways to get from stored bytes to values.

    - Not `is_needed`: the stored bytes are the values.
    - With `framing`: only the bitshuffle-LZ4 blocks that a read touches are fetched and decoded.
    - With `chunk_kernel`: whole gzip or LZ4 chunks are decoded, by that kernel if there is a GPU.
    - Otherwise whole chunks are decoded on the host, by the layout's filters.
    """

    is_needed: bool = True
    framing: Framing | None = None
    chunk_kernel: ChunkKernel | None = None

    @property
    def needs_whole_chunks(self) -> bool:
        """Whether reading any part of a chunk means decoding all of it."""
        return self.is_needed and not self.framing

    def kernel_on(self, device: Device) -> ChunkKernel | None:
        """The kernel that decodes whole chunks on this device, or None if the host must."""
        return self.chunk_kernel if device.is_gpu else None


def decoder_of(layout: Layout) -> Decoder:
    """The layout's decoder. It is chosen once, so that all readers share what a framing learns."""
    return layout.memo.get("decoder") or layout.memo.setdefault("decoder", _choose(layout))


def _choose(layout: Layout) -> Decoder:
    size, largest_stored = layout.chunk_bytes, layout.extents.size.max(initial=0)
    fits_kernel = max(size, largest_stored) <= _LARGEST_GPU_CHUNK
    match layout.filters:
        case (Bitshuffle(inside="lz4") as codec,) if codec.block <= _LARGEST_BLOCK:
            if size > codec.leftover(size) and 0 < largest_stored < 1 << 31:
                return Decoder(framing=Framing(codec, size, layout.extents.size))
        case (Decompress("deflate" | "lz4h5" as name),) if fits_kernel:
            return Decoder(chunk_kernel=ChunkKernel(name == "lz4h5", size, 1))
        case (Unshuffle(item), Decompress("deflate" | "lz4h5" as name)) if fits_kernel:
            return Decoder(chunk_kernel=ChunkKernel(name == "lz4h5", size, item))
    return Decoder(is_needed=bool(layout.filters))
