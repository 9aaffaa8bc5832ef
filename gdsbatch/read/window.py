"""Windows: consecutive keys whose reads are planned together."""

import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from gdsbatch.formats.layout import Layout
from gdsbatch.formats.selection import Selection
from gdsbatch.read.blocks import deliver_blocks, likely_requests
from gdsbatch.read.coalesce import Limits, ReadPlan, Requests, coalesce
from gdsbatch.read.counts import Counts
from gdsbatch.read.decoder import decoder_of
from gdsbatch.read.delivery import Delivery, whole_chunks
from gdsbatch.read.fetcher import Fetcher
from gdsbatch.read.gather import Gatherer
from gdsbatch.read.slab import Slab, column_of, slabs_of
from gdsbatch.runtime.device import Array, Device
from gdsbatch.runtime.sizes import MIB
from gdsbatch.transport.costs import Pace
from gdsbatch.transport.queue import Flow

_FIRST_WINDOW = 64 * MIB
_GROWTH = 8
# On fast storage, a smaller window would be read before Python had planned the next.
_FAST_WINDOW = 1024 * MIB
# Windows grow until a request costs this fraction of what its transfer's bytes do.
_OVERHEAD = 0.08
# These two limit the size of a window's plan, and so the host memory that planning takes.
_MOST_BOXES = 1 << 20
_MOST_KEYS = 1 << 14


def _requests(layout: Layout, slabs: list[Slab]) -> Requests:
    if framing := decoder_of(layout).framing:
        return likely_requests(layout, framing, slabs)
    extent = column_of(slabs, "extent")
    if decoder_of(layout).is_needed:
        return whole_chunks(layout, extent)
    offset = layout.extents.offset[extent] + column_of(slabs, "start")
    return Requests(layout.extents.file[extent], offset, column_of(slabs, "span"))


class InOrder:
    """Runs the work of up to two windows at once, in the order in which it was given."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(2, "gdsbatch-blocks")
        self._last: list[Future[None]] = []

    def start(self, work: Callable[[], None], follows: bool) -> Future[None]:
        """With `follows`, the work begins only when the one before it has ended."""
        before = self._last if follows else []

        def run() -> None:
            wait(before)
            work()

        self._last = [self._threads.submit(run)]
        return self._last[0]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


@dataclass(eq=False)
class Window:
    """Slabs that are read together. `before` and `after` are other windows' adjacent slabs."""

    layout: Layout
    slabs: list[Slab]
    before: list[Slab]
    after: list[Slab]
    limits: Limits
    gatherer: Gatherer | None = None

    def __post_init__(self) -> None:
        self._requests = sum(slab.requests for slab in self.slabs)
        self.nbytes = sum(slab.nbytes for slab in self.slabs)
        self.joined_bytes = max([slab.nbytes for slab in self.slabs if slab.keys > 1], default=0)

    @functools.cached_property
    def _plan(self) -> ReadPlan:
        """Made on first use: a window that is read by blocks, or from the cache, never needs it."""
        excluded = _requests(self.layout, self.before + self.after)
        return coalesce(_requests(self.layout, self.slabs), self.limits, excluded)

    @functools.cached_property
    def counts(self) -> Counts:
        if self.layout.fallback:
            return Counts(len(self.slabs), len(self.slabs), self.nbytes)
        sizes = self._plan.transfers.size
        return Counts(self._requests, len(sizes), int(sizes.sum())) + self._gathered

    @property
    def _gathered(self) -> Counts:
        sizes = [slab.nbytes for slab in self.slabs if slab.lines]
        return Counts(0, len(sizes), sum(sizes))

    def start(
        self, fetcher: Fetcher, flow: Flow, sequential: InOrder
    ) -> tuple[list[Array], list[Future[None]]]:
        """Allocate the results on the caller's stream, and queue the reads that fill them.

        `sequential` runs bitshuffle windows. One can be planned only after the window before it has
        found where its blocks begin, if they share a chunk.
        """
        device, layout, dtype = fetcher.device, self.layout, self.layout.dtype
        with device.current():
            arrays = [self._allocate(device, slab, dtype) for slab in self.slabs]
            # The pool hands out memory that kernels queued on this stream may still be using.
            allocated = device.mark()
        fetcher.tally.add(
            self.counts if layout.fallback else Counts(self._requests) + self._gathered
        )
        pairs = list(zip(self.slabs, arrays, strict=True))
        patches = [(slab.lines, slab.selection, array) for slab, array in pairs if slab.lines]
        futures = []
        if patches and self.gatherer:
            tasks = self.gatherer.tasks(patches, allocated, fetcher.pace.depth)
            futures = fetcher.start_tasks(tasks, flow)
        if not (filled := [pair for pair in pairs if pair[0].box_count]):
            return arrays, futures
        slabs, targets = zip(*filled, strict=True)
        delivery = Delivery(layout, fetcher, flow, slabs, targets, allocated)
        if framing := decoder_of(layout).framing:
            work = functools.partial(deliver_blocks, delivery, framing, self.limits)
            follows = any(slab.shares_a_chunk(self.slabs[0]) for slab in self.before)
            return arrays, [sequential.start(work, follows)]
        start = delivery.start_decoding if decoder_of(layout).is_needed else delivery.start_plain
        return arrays, futures + start(self._plan)

    def _allocate(self, device: Device, slab: Slab, dtype: np.dtype) -> Array:
        layout, shape = self.layout, slab.selection.shape
        if layout.fallback and slab.nbytes:
            return device.put(layout.fallback.read(slab.selection).astype(dtype, order="C"))
        if slab.boxes and slab.boxes.has_holes:
            return device.xp.full(shape, layout.fill, dtype)
        return device.xp.empty(shape, dtype)


def windows_of(
    layout: Layout,
    selections: Iterable[Selection],
    limits: Limits,
    large_limits: Limits,
    pace: Pace,
    room: int,
    gatherer: Gatherer | None = None,
) -> Iterator[Window]:
    """Group selections into windows. Two fit in `room` bytes, unless one key alone is larger.

    A window is planned with `large_limits`, unless it takes the room for their staging.
    """

    def window_of(slabs: list[Slab], before: list[Slab], after: list[Slab]) -> Window:
        nbytes = sum(slab.nbytes for slab in slabs)
        own = large_limits if 4 * limits.staging < nbytes <= room else limits
        return Window(layout, slabs, before, after, own, gatherer)

    # Joined slabs are of one size, so that each can reuse the memory of an earlier one. On fast
    # storage they are larger, and there is room to split one into all of its results at once.
    first = 4 * _FIRST_WINDOW if pace.is_fast else _FIRST_WINDOW
    joined = min(first, room // (12 if pace.is_fast else 32))
    largest = (room - joined * pace.is_fast) // 2
    target, enough = min(first, largest), pace.costs.size_for(_OVERHEAD)
    slabs: list[Slab] = []
    before: list[Slab] = []
    # `cut` is the last position where the window can end without sharing a chunk with the next.
    nbytes = boxes = cut = 0
    needs_whole_chunks = decoder_of(layout).needs_whole_chunks
    for slab in slabs_of(layout, selections, limits, room, joined, gatherer):
        if slabs and not (needs_whole_chunks and slab.shares_a_chunk(slabs[-1])):
            cut = len(slabs)
        while slabs and (
            nbytes + slab.nbytes > (target if cut else largest)
            or boxes > _MOST_BOXES
            or len(slabs) == _MOST_KEYS
        ):
            taken, slabs = slabs[: cut or None], slabs[cut or len(slabs) :]
            window = window_of(taken, before, slabs[:1] or [slab])
            yield window
            # Grow the window while its transfers are small. For compressed data a larger window
            # also wastes less on estimated lengths.
            if (
                decoder_of(layout).is_needed
                or window.counts.bytes_read < enough * window.counts.transfers
            ):
                target = min(target * _GROWTH, largest)
            elif pace.is_fast and target < _FAST_WINDOW:
                target = min(2 * target, largest)
            before, cut = taken[-1:], 0
            nbytes, boxes = nbytes - window.nbytes, sum(each.box_count for each in slabs)
        slabs.append(slab)
        nbytes += slab.nbytes
        boxes += slab.box_count
    if slabs:
        yield window_of(slabs, before, [])
