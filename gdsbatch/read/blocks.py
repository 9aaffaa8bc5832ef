"""Reading and decoding only those blocks of bitshuffle-LZ4 chunks that a window needs.

The end of the last needed block is not known in advance, so the first pass reads an estimated
length. A second pass reads the worst-case length for the boxes that were not covered. Any box still
missing is in an unusual or damaged chunk, which the host decodes whole or reports.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gdsbatch.formats.codecs.bitshuffle import HEADER, LENGTH
from gdsbatch.formats.codecs.blockwise import decode_blocks, walk_blocks
from gdsbatch.formats.codecs.framing import Framing
from gdsbatch.formats.layout import Layout
from gdsbatch.read.coalesce import Limits, Parts, Requests, coalesce, fill_batches
from gdsbatch.read.counts import Counts
from gdsbatch.read.delivery import Delivery, by_extent, whole_chunks
from gdsbatch.read.fetcher import finish
from gdsbatch.read.slab import Slab, column_of
from gdsbatch.runtime.device import address_of
from gdsbatch.runtime.sizes import round_up
from gdsbatch.transport.engines.base import Buffer
from gdsbatch.transport.transfers import repeat_counted


class _NeededBlocks(NamedTuple):
    """For each box: its extent, its `start` in the decoded chunk, and its blocks `first:stop`."""

    framing: Framing
    extent: np.ndarray
    start: np.ndarray
    first: np.ndarray
    stop: np.ndarray

    @classmethod
    def of(cls, framing: Framing, slabs: Sequence[Slab]) -> "_NeededBlocks":
        start = column_of(slabs, "start")
        blocks = framing.blocks_of(start, column_of(slabs, "span"))
        return cls(framing, column_of(slabs, "extent"), start, *blocks)

    def by_extent(self, boxes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Group boxes as `by_extent` does, and add each group's first and stop block."""
        boxes, edges, extent = by_extent(self.extent, boxes)
        first = np.minimum.reduceat(self.first[boxes], edges[:-1])
        stop = np.maximum.reduceat(self.stop[boxes], edges[:-1])
        return boxes, edges, extent, first, stop


def likely_requests(layout: Layout, framing: Framing, slabs: Sequence[Slab]) -> Requests:
    """Estimate the byte ranges of the slabs' blocks, assuming all blocks compress equally."""
    needs = _NeededBlocks.of(framing, slabs)
    *_, extent, first, stop = needs.by_extent(np.arange(len(needs.extent)))
    file, offset, size = whole_chunks(layout, extent)
    low, high = (size * block // framing.blocks for block in (first, stop))
    return Requests(file, offset + low, high - low)


def deliver_blocks(delivery: Delivery, framing: Framing, limits: Limits) -> None:
    """Fill a window's arrays. Windows run in order, since each uses offsets found by the last."""
    layout, needs = delivery.layout, _NeededBlocks.of(framing, delivery.slabs)
    is_waiting = np.ones(len(needs.extent), bool)
    is_framed = layout.extents.skipped[needs.extent] == 0
    for worst_case in (False, True):
        if len(boxes := np.flatnonzero(is_waiting & is_framed)):
            is_waiting &= ~_Pass(delivery, needs, boxes, worst_case).run(limits)
    if len(boxes := np.flatnonzero(is_waiting)):
        plan = coalesce(whole_chunks(layout, needs.extent[boxes]), delivery.fetcher.limits)
        finish(delivery.start_decoding(plan, boxes))


class _Pass:
    """Reads one piece (a run of blocks) of each chunk, and fills the boxes that it covers."""

    def __init__(
        self, delivery: Delivery, needs: _NeededBlocks, boxes: np.ndarray, worst_case: bool
    ) -> None:
        self._delivery, self._needs, framing = delivery, needs, needs.framing
        self._is_filled = np.zeros(len(needs.extent), bool)
        self._boxes, self._edges, self._extent, first, stop = needs.by_extent(boxes)
        self._first, self._origin, self._stop = framing.around(self._extent, first, stop)
        file, offset, self._stored = whole_chunks(delivery.layout, self._extent)
        # Round up, since the rest of the last disk block is read anyway.
        end = offset + framing.end_of(self._extent, self._stop, worst_case=worst_case)
        end = np.minimum(round_up(end) - offset, self._stored)
        self._requests = Requests(file, offset + self._origin, end - self._origin)
        # Other windows will read the rest of each chunk, so do not merge transfers across it.
        at = np.concatenate([offset[self._origin > 0], (offset + end)[end < self._stored]])
        file = np.concatenate([file[self._origin > 0], file[end < self._stored]])
        self._excluded = Requests(file, at, np.ones_like(at))

    def run(self, limits: Limits) -> np.ndarray:
        """Returns a mask of the window's boxes that were filled."""
        fetcher = self._delivery.fetcher
        plan = coalesce(self._requests, limits, self._excluded)
        finish(fetcher.start(plan, self._deliver, self._delivery.flow))
        return self._is_filled

    def _deliver(self, buffer: Buffer, parts: Parts) -> None:
        framing, needs, piece = self._needs.framing, self._needs, parts.request
        block, place, heads, whole = self._walk(buffer, parts)

        owner, rank = repeat_counted(self._edges[piece + 1] - self._edges[piece])
        boxes = self._boxes[self._edges[piece][owner] + rank]
        is_here = needs.stop[boxes] <= (self._first[piece] + whole)[owner]
        owner, boxes = owner[is_here], boxes[is_here]
        # From here on, a block is identified by its index in `block` and `place`.
        first = (heads[:-1] - self._first[piece])[owner] + needs.first[boxes]
        stop = first + needs.stop[boxes] - needs.first[boxes]
        begun, ended = (np.bincount(each, minlength=len(block)) for each in (first, stop))
        size = framing.decoded_size(block) * (np.cumsum(begun - ended) > 0)
        # Needed blocks are decoded end to end, so a box has the same strides as in its chunk.
        target = np.append(0, np.cumsum(round_up(size, 8)))

        groups = fill_batches(target[heads[:-1]], target[heads[1:]], buffer.size)
        for low, high in itertools.pairwise(groups):
            taken = heads[low] + np.flatnonzero(size[heads[low] : heads[high]])
            if not len(taken):
                continue
            base, stored = target[heads[low]], place[taken] + LENGTH
            columns = stored, place[taken + 1] - stored, target[taken] - base, size[taken]
            is_valid = decode_blocks(framing, buffer, np.column_stack(columns))
            decoded = int(size[taken].sum())
            on_gpu = decoded * buffer.device.is_gpu
            self._delivery.fetcher.tally.add(Counts(0, 0, 0, decoded - on_gpu, on_gpu))
            if is_valid:
                mine = slice(*owner.searchsorted([low, high]))
                into = needs.start[boxes[mine]] - needs.first[boxes[mine]] * framing.block
                sources = address_of(buffer.scratch) + target[first[mine]] - base + into
                self._delivery.copy(boxes[mine], sources)
                self._is_filled[boxes[mine]] = True

    def _walk(self, buffer: Buffer, parts: Parts) -> tuple[np.ndarray, ...]:
        """Find the blocks of each staged piece by following their length fields.

        Returns the blocks' numbers and their positions in the buffer (with one extra entry for the
        end of each piece), the index of each piece's first entry, and its count of complete blocks.
        """
        framing, piece = self._needs.framing, parts.request
        first, origin = self._first[piece], self._origin[piece]
        # Limit the count to what the bytes could hold, in case the chunk is damaged.
        count = np.minimum(self._stop[piece] - first, parts.size // (LENGTH + 1))
        heads = np.append(0, np.cumsum(count + 1))
        begin = parts.staged + HEADER.size * (first == 0)
        columns = begin, parts.staged + parts.size, count, heads[:-1], first == 0
        place = walk_blocks(framing, buffer, np.column_stack(columns), int(heads[-1]))

        owner, rank = repeat_counted(count + 1)
        block, offset = first[owner] + rank, place + (origin - parts.staged)[owner]
        # If the last block does not end where the chunk does, an earlier length field was wrong.
        is_end = offset + framing.leftover == self._stored[piece][owner]
        is_found = place >= 0
        ends_wrongly = is_found & (block == framing.blocks) & ~is_end
        is_misread = np.logical_or.reduceat(ends_wrongly, heads[:-1])
        is_found &= ~is_misread[owner]
        framing.learn(self._extent[piece][owner][is_found], block[is_found], offset[is_found])
        return block, place, heads, np.add.reduceat(is_found, heads[:-1]) - 1
