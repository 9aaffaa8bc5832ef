"""Reading a layout within a memory limit: one window is yielded while the next is read."""

import logging
import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace

from gdsbatch.formats.layout import Layout
from gdsbatch.formats.selection import Selection
from gdsbatch.read.counts import Counts, Tally
from gdsbatch.read.decoder import decoder_of
from gdsbatch.read.fetcher import Fetcher, finish, staging_for
from gdsbatch.read.gather import Gatherer
from gdsbatch.read.slab import Slab
from gdsbatch.read.window import InOrder, Window, windows_of
from gdsbatch.runtime.device import Array, Device
from gdsbatch.runtime.mounts import is_in_memory
from gdsbatch.runtime.sizes import BLOCK, round_up
from gdsbatch.transport.queue import Flow
from gdsbatch.transport.transfers import TransferError

log = logging.getLogger(__name__)

# Each staging buffer has one thread, and decoding on the host needs many threads.
_DECODING_THREADS = 16
_LARGE_STAGING_SHARE = 4
# One thread reads this much from memory in less time than handing it to others would take.
_SMALL_BYTES, _SMALL_LINES = 1 << 20, 256

_Reading = tuple[deque[tuple[Slab, Array]], list[Future[None]]]


def _staging(layout: Layout, device: Device, limit: int) -> tuple[int, int]:
    """The size and number of buffers. A compressed chunk must fit one, both stored and decoded."""
    decoder = decoder_of(layout)
    whole = max(layout.chunk_bytes, int(layout.extents.size.max(initial=0)))
    # The GPU decodes many chunks in one launch but runs few launches at once, so use few, large
    # buffers.
    if decoder.kernel_on(device):
        return staging_for(limit, whole, largest=limit)
    if decoder.needs_whole_chunks or (decoder.is_needed and not device.is_gpu):
        return staging_for(limit, whole, _DECODING_THREADS)
    if decoder.is_needed:
        return staging_for(limit, whole)
    size, count = staging_for(limit)
    if len(layout.files) == 1:
        size = min(size, round_up(layout.files[0].size) + 4 * BLOCK)
    return size, count


def reading_overhead(layout: Layout, device: Device, limit: int) -> int:
    """The part of a memory limit that reading takes for itself, leaving the rest for results."""
    decoder, staging = decoder_of(layout), math.prod(_staging(layout, device, limit))
    if device.is_gpu:
        return staging * (2 if decoder.framing or decoder.chunk_kernel else 1)
    # On the CPU a compressed batch is held three times: staged, copied out, and decoded.
    return staging * (3 if decoder.is_needed else 1)


def limit_to_read(layout: Layout, device: Device, nbytes: int) -> int:
    """A memory limit under which results of this size can be read."""
    limit = nbytes
    while limit < (needed := nbytes + reading_overhead(layout, device, limit)):
        limit = needed + needed // 100
    return limit


def counts_of(windows: Iterable[Window]) -> Counts:
    return sum((window.counts for window in windows), Counts())


class Streamer:
    """Streams selections of one layout. `room` is the part of the memory limit left for results."""

    def __init__(
        self, layout: Layout, device: Device, engine: str, limit: int, tally: Tally | None = None
    ) -> None:
        self.layout, self.device, self.engine, self.limit = layout, device, engine, limit
        self.room = limit - reading_overhead(layout, device, limit)
        size, count = _staging(layout, device, limit)
        self.fetcher = Fetcher(layout.files, device, engine, size, count, tally)
        # A buffer that is decoded has a second one to decode into, and is in use for twice as long.
        copies, is_whole = 1 + decoder_of(layout).is_needed, decoder_of(layout).needs_whole_chunks
        share = 0 if is_whole else self.room // _LARGE_STAGING_SHARE // copies
        self._large_staging = copies * self.fetcher.add_large_buffers(share, 3 * copies)
        is_memory = self.fetcher.pace.is_memory
        self._gatherer = Gatherer.for_layout(layout, device) if is_memory else None
        self._cannot_stall = is_memory and is_in_memory(layout.files[0].path)
        log.info("reading %s, with %d bytes for results", layout.name, self.room)

    def windows(self, selections: Iterable[Selection], room: int = 0) -> Iterator[Window]:
        fetcher, room = self.fetcher, room or self.room - self._large_staging
        limits = fetcher.limits, fetcher.large_limits
        return windows_of(self.layout, selections, *limits, fetcher.pace, room, self._gatherer)

    def read_at_once(self, selection: Selection) -> Array | None:
        """Read a small box in this thread, if the storage cannot stall. Otherwise return None."""
        gatherer = self._gatherer if self._cannot_stall else None
        if not gatherer or not (lines := gatherer.lines(selection)):
            return None
        nbytes = lines.total * lines.length
        if not lines.is_sparse and (nbytes > _SMALL_BYTES or lines.total > _SMALL_LINES):
            return None
        self.fetcher.check_open()
        self.fetcher.tally.add(Counts(lines.total, 1, nbytes))
        try:
            return gatherer.read(selection, lines)
        except (TransferError, OSError):
            # The usual route says what is wrong, and where.
            return None

    def windows_for_layout(
        self, layout: Layout, selections: Iterable[Selection]
    ) -> Iterator[Window]:
        """The windows that a streamer of another layout on the same storage would plan."""
        limits = replace(self.fetcher.limits, staging=_staging(layout, self.device, self.limit)[0])
        room = self.limit - reading_overhead(layout, self.device, self.limit)
        return windows_of(layout, selections, limits, limits, self.fetcher.pace, room)

    def unmap(self) -> None:
        """Let go of the file's mapping, which would keep a deleted file's memory."""
        self._gatherer = None

    def plan(self, selections: Iterable[Selection]) -> Counts:
        return counts_of(self.windows(selections))

    def stream(self, selections: Iterable[Selection]) -> Generator[Array, None, None]:
        return self.read(self.windows(selections))

    def read(self, windows: Iterator[Window], room: int = 0) -> Generator[Array, None, None]:
        self.fetcher.check_open()
        flow, sequential = Flow(), InOrder()
        reading: deque[_Reading] = deque()
        upcoming: Window | None = None
        held, room = 0, room or self.room - self._large_staging
        # Fast storage would finish the second window while the third was being planned.
        is_fast, is_plain = self.fetcher.pace.is_fast, not decoder_of(self.layout).is_needed
        ahead = 3 if is_fast else 2
        try:
            while True:
                while len(reading) < ahead and (upcoming := upcoming or self._plan_next(windows)):
                    if reading and held + upcoming.nbytes > room - upcoming.joined_bytes * is_fast:
                        break
                    if upcoming.nbytes > room:
                        self.fetcher.free_idle_staging(large_only=True)
                    flow.is_awaited = is_plain and not (reading or upcoming.after)
                    reading.append(self._start(upcoming, flow, sequential))
                    held += upcoming.nbytes
                    upcoming = None
                if not reading:
                    return
                self.fetcher.check_open()
                arrays, futures = reading[0]
                finish(futures)
                futures.clear()
                held -= arrays[0][0].nbytes
                if len(arrays) == 1:
                    reading.popleft()
                if arrays[0][0].keys == 1:
                    # Bind it to no variable, so that it is freed as soon as the caller drops it.
                    yield arrays.popleft()[1]
                elif is_fast and self.device.is_gpu:
                    yield from Slab.results_at_once(*arrays.popleft())
                else:
                    yield from Slab.results(*arrays.popleft())
        finally:
            flow.has_ended = True
            sequential.close()

    def _plan_next(self, windows: Iterator[Window]) -> Window | None:
        with self.device.nvtx_range("gdsbatch: plan a window"):
            return next(windows, None)

    def _start(self, window: Window, flow: Flow, sequential: InOrder) -> _Reading:
        log.debug("window of %d slab(s), %d bytes", len(window.slabs), window.nbytes)
        with self.device.nvtx_range("gdsbatch: start a window"):
            arrays, futures = window.start(self.fetcher, flow, sequential)
        return deque(zip(window.slabs, arrays, strict=True)), futures
