"""Reading and decoding only those blocks of bitshuffle-LZ4 chunks that a window needs.

Where the blocks end is guessed, and the boxes that a guess fell short of are read again with room
to spare. Whatever is still not delivered lies in an unusual or a damaged chunk. That is decoded
whole on the host, which either copes or names the fault.
"""

import itertools
from typing import NamedTuple

import numpy as np

from gdsbatch.formats.codecs.bitshuffle import HEADER, LENGTH
from gdsbatch.formats.codecs.blockwise import decode_blocks, walk_blocks
from gdsbatch.formats.codecs.framing import Framing
from gdsbatch.formats.layout import Layout
from gdsbatch.read.coalesce import Parts, Requests, coalesce, fill_batches, repeat_counted
from gdsbatch.read.counts import Counts
from gdsbatch.read.delivery import Delivery, by_extent, whole_chunks
from gdsbatch.read.fetcher import finish
from gdsbatch.read.slab import Slab, column_of
from gdsbatch.runtime.device import address_of
from gdsbatch.runtime.sizes import round_up
from gdsbatch.transport.engines.base import Buffer


class _Needs(NamedTuple):
    """Each box lies at `start` of its decoded extent, in the blocks from `first` until `stop`."""

    extent: np.ndarray
    start: np.ndarray
    first: np.ndarray
    stop: np.ndarray

    @classmethod
    def of(cls, framing: Framing, slabs: list[Slab]) -> "_Needs":
        start = column_of(slabs, "start")
        blocks = framing.blocks_of(start, column_of(slabs, "span"))
        return cls(column_of(slabs, "extent"), start, *blocks)

    def by_extent(self, boxes: np.ndarray) -> tuple[np.ndarray, ...]:
        """The boxes sorted, where each extent's begin, those extents, and their spans of blocks."""
        boxes, edges, extent = by_extent(self.extent, boxes)
        first = np.minimum.reduceat(self.first[boxes], edges[:-1])
        stop = np.maximum.reduceat(self.stop[boxes], edges[:-1])
        return boxes, edges, extent, first, stop


def likely_requests(layout: Layout, framing: Framing, slabs: list[Slab]) -> Requests:
    """What the slabs' own blocks would be, if all in a chunk were of one length."""
    needs = _Needs.of(framing, slabs)
    *_, extent, first, stop = needs.by_extent(np.arange(len(needs.extent)))
    file, offset, size = whole_chunks(layout, extent)
    low, high = (size * block // framing.blocks for block in (first, stop))
    return Requests(file, offset + low, high - low)


def deliver_blocks(delivery: Delivery, framing: Framing) -> None:
    """Fill a window's arrays. Its reads begin where those of the window before it ended."""
    layout, needs = delivery.layout, _Needs.of(framing, delivery.slabs)
    is_waiting = np.ones(len(needs.extent), bool)
    is_framed = layout.extents.skipped[needs.extent] == 0
    for surely in (False, True):
        if len(boxes := np.flatnonzero(is_waiting & is_framed)):
            _Round(delivery, framing, needs, boxes, is_waiting, surely).run()
    if len(boxes := np.flatnonzero(is_waiting)):
        plan = coalesce(whole_chunks(layout, needs.extent[boxes]), delivery.fetcher.limits)
        finish(delivery.start_decoding(plan, boxes))


class _Round:
    """Reads one piece of each extent, and clears `is_waiting` for the boxes that it fills."""

    def __init__(
        self,
        delivery: Delivery,
        framing: Framing,
        needs: _Needs,
        boxes: np.ndarray,
        is_waiting: np.ndarray,
        surely: bool,
    ) -> None:
        self._delivery, self._framing, self._needs = delivery, framing, needs
        self._device, self._is_waiting = delivery.fetcher.device, is_waiting
        self._boxes, self._edges, self._extent, first, stop = needs.by_extent(boxes)
        self._first, self._origin, self._stop = framing.around(self._extent, first, stop)
        file, offset, self._stored = whole_chunks(delivery.layout, self._extent)
        # The rest of the disk's block is read in any case.
        end = round_up(offset + framing.end_of(self._extent, self._stop, surely=surely)) - offset
        end = np.minimum(end, self._stored)
        self._requests = Requests(file, offset + self._origin, end - self._origin)
        # What lies before or after a piece in its chunk is for other windows.
        at = np.concatenate([offset[self._origin > 0], (offset + end)[end < self._stored]])
        file = np.concatenate([file[self._origin > 0], file[end < self._stored]])
        self._spare = Requests(file, at, np.ones_like(at))

    def run(self) -> None:
        fetcher = self._delivery.fetcher
        plan = coalesce(self._requests, fetcher.limits, self._spare)
        finish(fetcher.start(plan, self._deliver, self._delivery.flow))

    def _deliver(self, buffer: Buffer, parts: Parts) -> None:
        framing, needs, piece = self._framing, self._needs, parts.request
        block, place, heads, whole = self._walk(buffer, parts)

        owner, rank = repeat_counted(self._edges[piece + 1] - self._edges[piece])
        boxes = self._boxes[self._edges[piece][owner] + rank]
        is_here = needs.stop[boxes] <= (self._first[piece] + whole)[owner]
        owner, boxes = owner[is_here], boxes[is_here]
        # From here on a block is known by its index in `block` and `place`.
        first = (heads[:-1] - self._first[piece])[owner] + needs.first[boxes]
        stop = first + needs.stop[boxes] - needs.first[boxes]
        begun, ended = (np.bincount(each, minlength=len(block)) for each in (first, stop))
        size = framing.decoded_size(block) * (np.cumsum(begun - ended) > 0)
        # The needed blocks follow each other, so a box's bytes lie as they do in its chunk.
        target = np.append(0, np.cumsum(round_up(size, 8)))

        groups = fill_batches(target[heads[:-1]], target[heads[1:]], buffer.size)
        for low, high in itertools.pairwise(groups):
            taken = heads[low] + np.flatnonzero(size[heads[low] : heads[high]])
            if not len(taken):
                continue
            base, stored = target[heads[low]], place[taken] + LENGTH
            columns = stored, place[taken + 1] - stored, target[taken] - base, size[taken]
            is_sound = decode_blocks(framing, buffer, np.column_stack(columns))
            decoded = int(size[taken].sum())
            on_gpu = decoded * self._device.is_gpu
            self._delivery.fetcher.tally.add(Counts(0, 0, 0, decoded - on_gpu, on_gpu))
            if is_sound:
                mine = slice(*owner.searchsorted([low, high]))
                into = needs.start[boxes[mine]] - needs.first[boxes[mine]] * framing.block
                sources = address_of(buffer.spare) + target[first[mine]] - base + into
                self._delivery.copy(boxes[mine], sources)
                self._is_waiting[boxes[mine]] = False

    def _walk(self, buffer: Buffer, parts: Parts) -> tuple[np.ndarray, ...]:
        """Blocks and their places in the buffer, with one more for where each piece's last ends.

        Also where each piece's entries begin in those, and how many of its blocks are whole.
        """
        framing, piece = self._framing, parts.request
        first, origin = self._first[piece], self._origin[piece]
        # A damaged chunk must not cost more than its bytes could hold.
        count = np.minimum(self._stop[piece] - first, parts.size // (LENGTH + 1))
        heads = np.append(0, np.cumsum(count + 1))
        begin = parts.staged + HEADER.size * (first == 0)
        columns = begin, parts.staged + parts.size, count, heads[:-1], first == 0
        place = walk_blocks(framing, buffer, np.column_stack(columns), int(heads[-1]))

        owner, rank = repeat_counted(count + 1)
        block, offset = first[owner] + rank, place + (origin - parts.staged)[owner]
        # If the last block does not end the chunk, some length on the way to it was wrong.
        is_end = offset + framing.leftover == self._stored[piece][owner]
        is_found = place >= 0
        is_misread = np.logical_or.reduceat(
            is_found & (block == framing.blocks) & ~is_end, heads[:-1]
        )
        is_found &= ~is_misread[owner]
        framing.learn(self._extent[piece][owner][is_found], block[is_found], offset[is_found])
        return block, place, heads, np.add.reduceat(is_found, heads[:-1]) - 1
