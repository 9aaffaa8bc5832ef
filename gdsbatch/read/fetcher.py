"""Executing read plans: threads read each batch into a staging buffer, and then deliver it."""

import functools
import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from gdsbatch.read.coalesce import Limits, Parts, ReadPlan
from gdsbatch.read.counts import Counts, Tally
from gdsbatch.runtime.device import Device
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.files import File
from gdsbatch.runtime.sizes import BLOCK, MIB, round_down, round_up
from gdsbatch.transport.client import Client
from gdsbatch.transport.engines import lane_name
from gdsbatch.transport.engines.base import Buffer
from gdsbatch.transport.pace import measured_pace
from gdsbatch.transport.queue import Flow
from gdsbatch.transport.staging import Staging
from gdsbatch.transport.transfers import Task, Transfers

log = logging.getLogger(__name__)

_STAGING_SHARE = 16
_MOST_STAGING = 256 * MIB
_LARGEST_BUFFER = 32 * MIB
# Python takes about a millisecond for each batch, however large, so fast storage needs these.
# Under a small limit so does a disk, which the usual buffers would then not keep busy.
_LARGE_BUFFER, _MOST_LARGE_BUFFERS = 512 * MIB, 6
_SMALLEST_BUFFER = 4 * BLOCK
_USUAL_BUFFERS = 4
# Transfers are cut at the size where a request costs this fraction of what its bytes do.
_OVERHEAD = 0.015

Deliver = Callable[[Buffer, Parts], None]


def staging_for(
    limit: int, whole: int = 0, buffers: int = _USUAL_BUFFERS, largest: int = _LARGEST_BUFFER
) -> tuple[int, int]:
    """The size and number of staging buffers under a memory limit.

    It aims for `buffers` of them, of at most `largest` bytes, but each holds at least `whole`.
    """
    total = min(limit // _STAGING_SHARE, _MOST_STAGING)
    size = min(round_down(total // buffers), largest)
    size = max(size, _SMALLEST_BUFFER, round_up(whole) + BLOCK)
    return size, max(total // size, 1)


class _Batch(NamedTuple):
    future: Future[None]
    fetch: Callable[[], None]


class Fetcher:
    """Reads `files` through `count` staging buffers of `size` bytes, with a thread for each."""

    def __init__(
        self,
        files: Sequence[File],
        device: Device,
        engine: str,
        size: int,
        count: int,
        tally: Tally | None = None,
    ) -> None:
        self.device, self.tally = device, tally or Tally()
        self._paths = [file.path for file in files]
        inodes = {file.path: file.inode for file in files}
        engine = lane_name(engine, device, self._paths[0], write=False)
        self._client = Client(engine, write=False, inodes=inodes)
        self.engine = self._client.engine
        self._staging = Staging(self.engine, device, size, count)
        self._large = Staging(self.engine, device, 0, 0)
        self._threads = ThreadPoolExecutor(
            max(count, _MOST_LARGE_BUFFERS * device.is_gpu), "gdsbatch-read", device.start_thread
        )
        self._waiting: dict[Flow, deque[_Batch]] = {}
        self._flows: weakref.WeakSet[Flow] = weakref.WeakSet()
        self._borrowers: set[Future[None]] = set()
        self._lock = threading.Lock()
        self._closed = False
        try:
            self._client.check(self._paths[0])
            self._client.pace = measured_pace(self._client, self._staging, files)
        except BaseException:
            self.close()
            raise
        self.pace = self._client.pace
        transfer = max(costs.size_for(_OVERHEAD) for costs in (self.pace.costs, self.engine.costs))
        self.limits = Limits(self.pace.costs.gap, min(transfer, self.engine.largest), size)
        self.large_limits = self.limits
        log.info("%d staging buffers on %s, %s", count, device, self.limits)

    def add_large_buffers(self, most: int, count: int) -> int:
        """Where it pays, let `large_limits` plan for `count` more buffers, of `most` bytes in all.

        Returns the bytes. Like all staging, they are allocated only when they are needed.
        """
        size = min(round_down(most // count), _LARGE_BUFFER)
        # Registered buffers must fit the GPU's BAR1 window.
        is_possible = self.device.is_gpu and not self.engine.registers
        if not self.pace.is_memory:
            size = min(size, _LARGEST_BUFFER // 2)
        if not (is_possible and size >= 2 * self.limits.staging):
            return 0
        self._large = Staging(self.engine, self.device, size, count)
        self.large_limits = replace(self.limits, staging=size)
        return size * count

    def start(self, plan: ReadPlan, deliver: Deliver, flow: Flow) -> list[Future[None]]:
        """Queue a plan's batches. `deliver` must be done with the buffer when it returns."""
        fetch = functools.partial(self._fetch, plan, deliver, flow)
        if flow.is_awaited and plan.batches == 1:
            # Handing it to another thread would take longer than a small read does.
            with self._in_use(flow), self.device.current():
                fetch(0)
            return []
        return self._queue([functools.partial(fetch, n) for n in range(plan.batches)], flow)

    def start_tasks(self, tasks: list[Task], flow: Flow) -> list[Future[None]]:
        """Queue tasks that need no staging buffer."""
        return self._queue(
            [functools.partial(self._client.perform, tasks, self._paths, flow)], flow
        )

    @contextmanager
    def _in_use(self, flow: Flow) -> Iterator[None]:
        """Keep `close` waiting, as it waits for its own threads."""
        done: Future[None] = Future()
        with self._lock:
            self.check_open()
            self._flows.add(flow)
            self._borrowers.add(done)
        try:
            yield
        finally:
            self._borrowers.remove(done)
            done.set_result(None)

    def _queue(self, fetches: list[Callable[[], None]], flow: Flow) -> list[Future[None]]:
        batches = [_Batch(Future(), fetch) for fetch in fetches]
        with self._lock:
            self.check_open()
            if flow.has_ended:
                raise CancelledError
            for batch in batches:
                self._flows.add(flow)
                self._waiting.setdefault(flow, deque()).append(batch)
                self._threads.submit(self._fetch_next)
        return [batch.future for batch in batches]

    def warm_up(self, file: File) -> None:
        """Allocate every staging buffer now, and prepare the engine for small and large reads."""
        largest = min(round_up(file.size + 1), MIB, self._staging.size)
        reads = Transfers.of(0, [BLOCK, largest] * self.engine.depth, 0)
        with self._staging.all_borrowed() as buffers:
            for buffer in buffers:
                self._client.run(buffer, [file.path], reads._replace(needed=0 * reads.needed))

    def check_open(self) -> None:
        if self._closed:
            raise InputError(f"{self._paths[0]} has been closed")

    def free_idle_staging(self, large_only: bool = False) -> None:
        """Free the idle staging buffers. They are allocated again when needed."""
        self._large.close()
        if not large_only:
            self._staging.close()

    def close_idle_files(self) -> None:
        """Close the files that no read is using. They are opened again when needed."""
        self._client.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for flow in self._flows:
                flow.has_ended = True
        self._threads.shutdown()
        wait(self._borrowers.copy())
        self.free_idle_staging()
        self._client.close()

    def _fetch_next(self) -> None:
        """Serve the flow that has had the least time, so a small read overtakes a long stream."""
        with self._lock:
            flow = min(self._waiting, key=lambda each: (not each.has_ended, each.served))
            batch = self._waiting[flow].popleft()
            if not self._waiting[flow]:
                del self._waiting[flow]
        if flow.has_ended:
            batch.future.cancel()
        if batch.future.set_running_or_notify_cancel():
            try:
                batch.fetch()
            except BaseException as error:
                batch.future.set_exception(error)
            else:
                batch.future.set_result(None)

    def _fetch(self, plan: ReadPlan, deliver: Deliver, flow: Flow, number: int) -> None:
        transfers, parts = plan.batch(number)
        fits = transfers.staged[-1] + transfers.size[-1] <= self._staging.size
        with (self._staging if fits else self._large).borrowed() as buffer:
            with self.device.nvtx_range("gdsbatch: read a batch"):
                self._client.run(buffer, self._paths, transfers, flow)
            self.tally.add(Counts(0, len(transfers.size), int(transfers.size.sum())))
            with self.device.nvtx_range("gdsbatch: deliver a batch"):
                deliver(buffer, parts)


def finish(futures: Sequence[Future[None]]) -> None:
    """Wait for a plan's batches. After an error or an interrupt, those not begun are dropped."""
    try:
        for future in futures:
            future.result()
    finally:
        for future in futures:
            future.cancel()
