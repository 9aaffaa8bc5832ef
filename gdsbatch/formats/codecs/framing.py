"""An index of the block offsets in bitshuffle-LZ4 chunks, built up while reading.

A block's offset is known only from the lengths of those before it. Each read continues from the
last known offset, so streaming in order needs no separate pass to build the index.
"""

import numpy as np

from gdsbatch.formats.codecs.bitshuffle import HEADER, LENGTH, Bitshuffle

# The most offsets (marks) to store. Beyond that, only every few blocks' offset is kept.
_MOST_MARKS = 1 << 23
# Estimated lengths are increased by this factor, since falling short costs a second read.
_ESTIMATE_MARGIN = 1.01


class Framing:
    """The index for one array, whose chunks have `size` decoded bytes and `stored` lengths.

    A chunk has `blocks` blocks of `block` decoded bytes (the last may be shorter), and then
    `leftover` bytes that are not compressed.
    """

    def __init__(self, codec: Bitshuffle, size: int, stored: np.ndarray) -> None:
        self.codec, self.size, self.block = codec, size, codec.block
        self.leftover = codec.leftover(size)
        self.blocks = -(-(size - self.leftover) // self.block)
        # The worst-case size of a compressed block.
        self.longest = self.block + self.block // 255 + 16
        self._stored = stored
        self._stride = min(-(-len(stored) * self.blocks // _MOST_MARKS), self.blocks)
        # Mark m of an extent is the offset of block m * stride in it. The last mark is its end.
        self._marks = np.zeros((len(stored), self._mark_after(self.blocks) + 1), np.int32)
        self._known = np.zeros(len(stored), np.int64)

    def _mark_after(self, block: np.ndarray | int) -> np.ndarray:
        return -(-np.asarray(block) // self._stride)

    def blocks_of(self, start: np.ndarray, span: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first block of some decoded bytes, and the one after their last."""
        first, last = (
            np.minimum(at // self.block, self.blocks - 1) for at in (start, start + span - 1)
        )
        return first, last + 1

    def decoded_size(self, block: np.ndarray) -> np.ndarray:
        """The decoded bytes of each block. The last block includes the leftover."""
        return np.where(block == self.blocks - 1, self.size - block * self.block, self.block)

    def around(
        self, extent: np.ndarray, first: np.ndarray, stop: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Widen the blocks `first:stop` to marks, starting at one whose offset is known.

        Returns the first block, its offset and the stop block. Block 0's offset is that of the
        header.
        """
        mark = np.minimum(first // self._stride, self._known[extent])
        stop = np.minimum(self._mark_after(stop) * self._stride, self.blocks)
        return mark * self._stride, self._marks[extent, mark].astype(np.int64), stop

    def end_of(self, extent: np.ndarray, stop: np.ndarray, *, worst_case: bool) -> np.ndarray:
        """The offset of block `stop`: exact if known, else an estimate or the `worst_case`."""
        wanted, last = self._mark_after(stop), self._marks.shape[1] - 1
        known = np.minimum(self._known[extent], wanted)
        ahead, reached = wanted - known, self._marks[extent, known].astype(np.int64)
        stored = self._stored[extent]
        if worst_case:
            guess = ahead * self._stride * (LENGTH + self.longest) + HEADER.size * (known == 0)
        else:
            # Estimate a short distance from the preceding blocks, and a long one from the chunk's
            # size.
            behind = np.minimum(ahead, known)
            near = (reached - self._marks[extent, known - behind]) / np.maximum(behind, 1)
            far = (stored - reached) / np.maximum(last - known, 1)
            rate = np.where(ahead <= 8 * known, near, far)
            guess = np.ceil(ahead * rate * _ESTIMATE_MARGIN).astype(np.int64)
        return np.where(wanted == last, stored, np.minimum(reached + guess, stored))

    def learn(self, extent: np.ndarray, block: np.ndarray, offset: np.ndarray) -> None:
        """Record the block offsets that a walk has found."""
        is_mark = ((block % self._stride == 0) | (block == self.blocks)) & (block > 0)
        extent, mark = extent[is_mark], self._mark_after(block[is_mark])
        self._marks[extent, mark] = offset[is_mark]
        np.maximum.at(self._known, extent, mark)
