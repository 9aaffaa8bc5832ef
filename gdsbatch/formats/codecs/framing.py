"""Where the blocks of bitshuffle-LZ4 chunks lie, as far as reading has shown.

A block's place is known only from the lengths of those before it. Each read walks on from the last
known place, so streaming in order needs no pass to build an index.
"""

import numpy as np

from gdsbatch.formats.codecs.bitshuffle import HEADER, LENGTH, Bitshuffle

# Beyond this many places in all, only every few blocks' place is kept.
_MOST_MARKS = 1 << 23
# A guess is this much too long, since falling short costs a second read.
_GENEROUS = 1.01


class Framing:
    """A chunk has `blocks` of `block` decoded bytes, the last one shorter, and then `leftover`."""

    def __init__(self, codec: Bitshuffle, size: int, stored: np.ndarray) -> None:
        self.codec, self.size, self.block = codec, size, codec.block
        self.leftover = codec.leftover(size)
        self.blocks = -(-(size - self.leftover) // self.block)
        # The most that LZ4 can make of a block.
        self.longest = self.block + self.block // 255 + 16
        self._stored = stored
        self._stride = min(-(-len(stored) * self.blocks // _MOST_MARKS), self.blocks)
        # Mark m of an extent is the offset in it of block m * stride, or else of its end.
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
        """With what is left over, for the last."""
        return np.where(block == self.blocks - 1, self.size - block * self.block, self.block)

    def around(
        self, extent: np.ndarray, first: np.ndarray, stop: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Where to walk for these blocks: the block to begin at, its offset, and the block to
        stop before. The offset of block 0 is that of the chunk's header.
        """
        mark = np.minimum(first // self._stride, self._known[extent])
        stop = np.minimum(self._mark_after(stop) * self._stride, self.blocks)
        return mark * self._stride, self._marks[extent, mark].astype(np.int64), stop

    def end_of(self, extent: np.ndarray, stop: np.ndarray, *, surely: bool) -> np.ndarray:
        """The offset at which block `stop` begins: known, guessed, or `surely` not beyond."""
        wanted, last = self._mark_after(stop), self._marks.shape[1] - 1
        known = np.minimum(self._known[extent], wanted)
        ahead, reached = wanted - known, self._marks[extent, known].astype(np.int64)
        stored = self._stored[extent]
        if surely:
            guess = ahead * self._stride * (LENGTH + self.longest) + HEADER.size * (known == 0)
        else:
            # The blocks just before say most about the next few, and the chunk's size about many.
            behind = np.minimum(ahead, known)
            near = (reached - self._marks[extent, known - behind]) / np.maximum(behind, 1)
            far = (stored - reached) / np.maximum(last - known, 1)
            rate = np.where(ahead <= 8 * known, near, far)
            guess = np.ceil(ahead * rate * _GENEROUS).astype(np.int64)
        return np.where(wanted == last, stored, np.minimum(reached + guess, stored))

    def learn(self, extent: np.ndarray, block: np.ndarray, offset: np.ndarray) -> None:
        """Offsets that a walk has found, in its order."""
        is_mark = ((block % self._stride == 0) | (block == self.blocks)) & (block > 0)
        extent, mark = extent[is_mark], self._mark_after(block[is_mark])
        self._marks[extent, mark] = offset[is_mark]
        np.maximum.at(self._known, extent, mark)
