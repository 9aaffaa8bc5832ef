"""Bitshuffle, HDF5's filter 32008.

A chunk is cut into blocks of a multiple of 8 elements, and each block's bits are transposed. Fewer
than 8 elements may be left over, and follow the last block as they are. With a compressor, a chunk
opens with `HEADER`, and each block with its stored length, as 4 big-endian bytes.
"""

import struct
from dataclasses import dataclass, replace

import numpy as np

from gdsbatch.runtime.lazy import lazy_module

bitshuffle_cpu = lazy_module("gdsbatch.formats.codecs.bitshuffle_cpu")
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
        shuffled = np.empty(total, np.uint8)
        body = shuffled[: total - self.leftover(total)]
        places = _find_blocks(data, -(-len(body) // block))
        if len(data) - places[-1] != self.leftover(total):
            raise ValueError(f"its blocks take {places[-1]} of its {len(data)} bytes")
        codec = replace(self, block=block)
        if len(body):
            codec._expand_all(data, places, body)
        shuffled[len(body) :] = data[places[-1] :]
        return codec.unshuffle(shuffled)

    def _expand_all(self, data: np.ndarray, places: np.ndarray, blocks: np.ndarray) -> None:
        """Decompress a chunk's blocks in one call, since a call costs more than a block does."""
        if self.inside == "zstd":
            # Zstd takes several frames end to end as one.
            self.expand(bitshuffle_cpu.without_lengths(data, places), blocks)
            return
        self.expand_run(data[places[0] : places[-1]], blocks)
        # A run takes a block that is stored in exactly its own size for raw data, so redo those.
        edges = np.minimum(np.arange(len(places)) * self.block, len(blocks))
        for number in np.flatnonzero(np.diff(places) - LENGTH == np.diff(edges)):
            stored = data[places[number] + LENGTH : places[number + 1]]
            self.expand(stored, blocks[edges[number] : edges[number + 1]])

    def expand(self, stored: np.ndarray, block: np.ndarray) -> None:
        """Decompress one block."""
        decode = getattr(imagecodecs, f"{self.inside}_decode")
        if len(decode(stored, out=block)) != len(block):
            raise ValueError(f"a block does not decode to {len(block)} bytes")

    def expand_run(self, stored: np.ndarray, blocks: np.ndarray) -> None:
        """Decompress consecutive LZ4 blocks in one call. HDF5's LZ4 filter has the same framing."""
        header = HEADER.pack(len(blocks), min(self.block, len(blocks)))
        framed = np.concatenate([np.frombuffer(header, np.uint8), stored])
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


def _find_blocks(data: np.ndarray, count: int) -> np.ndarray:
    """Where each of a chunk's blocks begins, and where the last ends. All lie within the chunk."""
    if count * LENGTH > len(data):
        raise ValueError(f"its {len(data)} bytes cannot hold {count} blocks")
    places = np.full(count + 1, -1)
    piece = np.array([[HEADER.size, len(data), count, 0, False]])
    bitshuffle_cpu.walk(data, piece, places, size=0, block=0, longest=len(data))
    if places[-1] < 0:
        raise ValueError(f"block {np.argmax(places < 0) - 1} runs past its end")
    return places
