"""Executing read plans: threads read each batch into a staging buffer, and then deliver it."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

from gdsbatch.read.coalesce import Limits, Parts, ReadPlan
from gdsbatch.read.counts import Counts, Tally
from gdsbatch.runtime.device import Device
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.files import File
from gdsbatch.runtime.sizes import BLOCK, MIB, round_down, round_up
from gdsbatch.transport.engines import choose_engine
from gdsbatch.transport.engines.base import Buffer
from gdsbatch.transport.pace import measured_pace
from gdsbatch.transport.queue import Client, Flow, Transfer
from gdsbatch.transport.staging import Staging

log = logging.getLogger(__name__)

_STAGING_SHARE = 16
_MOST_STAGING = 256 * MIB
_LARGEST_BUFFER = 32 * MIB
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
    plan: ReadPlan
    number: int
    deliver: Deliver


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
        engine = choose_engine(engine, device, self._paths[0])
        self._client = Client(engine, write=False, inodes=inodes)
        self.engine = self._client.engine
        self._staging = Staging(self.engine, device, size, count)
        self._threads = ThreadPoolExecutor(count, "gdsbatch-read", device.start_thread)
        self._waiting: dict[Flow, deque[_Batch]] = {}
        self._lock = threading.Lock()
        self._closed = False
        try:
            self._client.check(self._paths[0])
            self._client.pace = measured_pace(self._client, self._staging, files)
        except BaseException:
            self.close()
            raise
        self.costs = self._client.pace.costs
        transfer = max(costs.size_for(_OVERHEAD) for costs in (self.costs, self.engine.costs))
        self.limits = Limits(self.costs.gap, min(transfer, self.engine.largest), size)
        log.info("%d staging buffers on %s, %s", count, device, self.limits)

    def start(self, plan: ReadPlan, deliver: Deliver, flow: Flow) -> list[Future[None]]:
        """Queue a plan's batches. `deliver` must be done with the buffer when it returns."""
        batches = [_Batch(Future(), plan, number, deliver) for number in range(plan.batches)]
        with self._lock:
            self.check_open()
            if flow.has_ended:
                raise CancelledError
            for batch in batches:
                self._waiting.setdefault(flow, deque()).append(batch)
                self._threads.submit(self._fetch_next)
        return [batch.future for batch in batches]

    def end(self, flow: Flow) -> None:
        """Cancel a flow's batches that have not begun, and refuse any more."""
        with self._lock:
            flow.has_ended = True
            dropped = self._waiting.pop(flow, ())
        for batch in dropped:
            batch.future.cancel()
            batch.future.set_running_or_notify_cancel()

    def warm_up(self, file: File) -> None:
        """Allocate every staging buffer now, and prepare the engine for small and large reads."""
        largest = min(round_up(file.size + 1), MIB, self._staging.size)
        reads = [Transfer(file.path, 0, n, 0, 0) for n in (BLOCK, largest)]
        with ExitStack() as held:
            for _ in range(self._staging.count):
                buffer = held.enter_context(self._staging.borrowed())
                self._client.run(buffer, reads * self.engine.depth)

    def check_open(self) -> None:
        if self._closed:
            raise InputError(f"{self._paths[0]} has been closed")

    def free_idle_staging(self) -> None:
        """Free the idle staging buffers. They are allocated again when needed."""
        self._staging.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            flows = list(self._waiting)
        for flow in flows:
            self.end(flow)
        self._threads.shutdown(cancel_futures=True)
        self._staging.close()
        self._client.close()

    def _fetch_next(self) -> None:
        """Serve the flow that has had the least time, so a small read overtakes a long stream."""
        with self._lock:
            if not self._waiting:
                return
            flow = min(self._waiting, key=lambda each: each.served)
            batch = self._waiting[flow].popleft()
            if not self._waiting[flow]:
                del self._waiting[flow]
        if batch.future.set_running_or_notify_cancel():
            try:
                self._fetch(batch, flow)
            except BaseException as error:
                batch.future.set_exception(error)
            else:
                batch.future.set_result(None)

    def _fetch(self, batch: _Batch, flow: Flow) -> None:
        transfers, parts = batch.plan.batch(batch.number)
        rows = zip(*(column.tolist() for column in transfers), strict=True)
        reads = [Transfer(self._paths[file], *rest) for file, *rest in rows]
        with self._staging.borrowed() as buffer:
            with self.device.nvtx_range("gdsbatch: read a batch"):
                self._client.run(buffer, reads, flow)
            self.tally.add(Counts(0, len(transfers.size), int(transfers.size.sum())))
            with self.device.nvtx_range("gdsbatch: deliver a batch"):
                batch.deliver(buffer, parts)


def finish(futures: Sequence[Future[None]]) -> None:
    """Wait for a plan's batches. After an error or an interrupt, those not begun are dropped."""
    try:
        for future in futures:
            future.result()
    finally:
        for future in futures:
            future.cancel()
