"""Bitshuffle, HDF5's filter 32008.

A chunk is cut into blocks of a multiple of 8 elements, and each block's bits are transposed. Fewer
than 8 elements may be left over, and follow the last block as they are. With a compressor, a chunk
opens with `HEADER`, and each block with its stored length, as 4 big-endian bytes.
"""

import struct
from dataclasses import dataclass, replace

import numpy as np

from gdsbatch.runtime.lazy import lazy_module

imagecodecs = lazy_module("imagecodecs")

# The decoded size of the chunk, and of a block.
HEADER = struct.Struct(">QI")
LENGTH = 4


@dataclass(frozen=True)
class Bitshuffle:
    """Elements of `item` bytes, in blocks of `block` bytes, compressed by the codec `inside`."""

    item: int
    block: int
    inside: str | None

    @classmethod
    def of(cls, item: int, elements: int, inside: str | None) -> "Bitshuffle":
        """From the filter's parameters. If `elements` is 0, a block is about 8 KiB."""
        return cls(item, item * (elements or max(8192 // item // 8 * 8, 128)), inside)

    def with_header(self, header: np.ndarray) -> "Bitshuffle":
        """A copy with the block size from a chunk's header, if that size is valid."""
        block = HEADER.unpack(header.data)[1]
        return replace(self, block=block) if block and block % (8 * self.item) == 0 else self

    def leftover(self, size: int) -> int:
        return size % (8 * self.item)

    def __call__(self, data: np.ndarray, size: int) -> np.ndarray:
        if not self.inside:
            return self.unshuffle(data)
        total, block = HEADER.unpack(data[: HEADER.size].data)
        if total > 2 * size + 1024 or total % self.item or not block or block % (8 * self.item):
            raise ValueError(f"its header gives {total} bytes in blocks of {block}")
        shuffled, at = np.empty(total, np.uint8), HEADER.size
        body = shuffled[: total - self.leftover(total)]
        for start in range(0, len(body), block):
            end = at + LENGTH + int.from_bytes(data[at : at + LENGTH].data)
            if end > len(data):
                raise ValueError(f"block {start // block} runs past its end")
            self.expand(data[at + LENGTH : end], body[start : start + block])
            at = end
        if len(data) - at != self.leftover(total):
            raise ValueError(f"its blocks take {at} of its {len(data)} bytes")
        shuffled[len(body) :] = data[at:]
        return replace(self, block=block).unshuffle(shuffled)

    def expand(self, stored: np.ndarray, block: np.ndarray) -> None:
        """Decompress one block."""
        decode = getattr(imagecodecs, f"{self.inside}_decode")
        if len(decode(stored, out=block)) != len(block):
            raise ValueError(f"a block does not decode to {len(block)} bytes")

    def expand_run(self, stored: np.ndarray, blocks: np.ndarray) -> None:
        """Decompress consecutive LZ4 blocks in one call. HDF5's LZ4 filter has the same framing."""
        framed = b"".join([HEADER.pack(len(blocks), self.block), stored.data])
        if len(imagecodecs.lz4h5_decode(framed, out=blocks)) != len(blocks):
            raise ValueError(f"some blocks do not decode to {len(blocks)} bytes")

    def unshuffle(self, blocks: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Undo the bit transpose of whole blocks, or of a chunk's last blocks and leftover."""
        out = np.empty_like(blocks) if out is None else out
        elements = min(self.block, max(len(blocks), self.item * 8)) // self.item
        # Pass memoryviews: for an array, imagecodecs would use the array's own element size.
        imagecodecs.bitshuffle_decode(
            blocks.data, itemsize=self.item, blocksize=elements // 8 * 8, out=out.data
        )
        return out
