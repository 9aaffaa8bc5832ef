"""Carrying out plans: each batch is read into a staging buffer and handed on, in its own thread."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from gdsbatch.coalesce import Limits, Parts, Plan
from gdsbatch.device import Device
from gdsbatch.display import html_table
from gdsbatch.engines import choose_engine
from gdsbatch.engines.base import Buffer
from gdsbatch.errors import InputError
from gdsbatch.layouts.base import File
from gdsbatch.queue import Client, Transfer
from gdsbatch.sizes import BLOCK, MIB, format_size, round_down, round_up
from gdsbatch.staging import Staging

_STAGING_SHARE = 16
_MOST_STAGING = 256 * MIB
_LARGEST_BUFFER = 16 * MIB
_SMALLEST_BUFFER = 4 * BLOCK
_FEW_BUFFERS = 4
# Transfers are cut at the size where a request costs this fraction of what its bytes do.
_OVERHEAD = 0.015

Deliver = Callable[[Buffer, Parts], None]


@dataclass(frozen=True)
class Counts:
    """Contiguous ranges asked for, reads issued, and bytes read from storage with their padding."""

    requests: int = 0
    transfers: int = 0
    bytes_read: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            self.requests + other.requests,
            self.transfers + other.transfers,
            self.bytes_read + other.bytes_read,
        )

    def _repr_html_(self) -> str:
        rows = [
            ("requests", f"{self.requests:,}"),
            ("transfers", f"{self.transfers:,}"),
            ("bytes read", format_size(self.bytes_read)),
            ("mean transfer", format_size(self.bytes_read / max(self.transfers, 1))),
        ]
        return html_table("Reads", rows)


def staging_for(limit: int, whole: int = 0) -> tuple[int, int]:
    """The size and number of staging buffers under a memory limit; `whole` bytes must fit one."""
    total = min(limit // _STAGING_SHARE, _MOST_STAGING)
    size = min(round_down(total // _FEW_BUFFERS), _LARGEST_BUFFER)
    size = max(size, _SMALLEST_BUFFER, round_up(whole) + BLOCK)
    return size, max(total // size, 1)


class Fetcher:
    def __init__(
        self, files: Sequence[File], device: Device, engine: str, size: int, count: int
    ) -> None:
        self.device = device
        self.stats = Counts()
        self._paths = [file.path for file in files]
        self._client = Client(
            choose_engine(engine, device, self._paths[0]),
            write=False,
            inodes={file.path: file.inode for file in files},
        )
        self._client.check(self._paths[0])
        self.engine = self._client.engine
        transfer = min(self.engine.costs.size_for(_OVERHEAD), self.engine.largest)
        self.limits = Limits(self.engine.costs.gap, transfer, size)
        self._staging = Staging(self.engine, device, size, count)
        self._threads = ThreadPoolExecutor(count, "gdsbatch-read", device.start_thread)
        self._lock = threading.Lock()
        self._closed = False

    def start(self, plan: Plan, deliver: Deliver) -> list[Future[None]]:
        """Queue a plan's batches. `deliver` must be done with the buffer when it returns."""
        self.check_open()
        return [self._threads.submit(self._fetch, plan, n, deliver) for n in range(plan.batches)]

    def check_open(self) -> None:
        if self._closed:
            raise InputError(f"{self._paths[0]} has been closed")

    def count(self, counts: Counts) -> None:
        with self._lock:
            self.stats += counts

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(cancel_futures=True)
        self._staging.close()
        self._client.close()

    def _fetch(self, plan: Plan, batch: int, deliver: Deliver) -> None:
        transfers, parts = plan.batch(batch)
        rows = zip(*(column.tolist() for column in transfers), strict=True)
        buffer = self._staging.acquire()
        try:
            self._client.run(buffer, [Transfer(self._paths[file], *rest) for file, *rest in rows])
            self.count(Counts(0, len(transfers.size), int(transfers.size.sum())))
            deliver(buffer, parts)
        finally:
            self._staging.release(buffer)


def finish(futures: Sequence[Future[None]]) -> None:
    """Wait for a plan's batches. After an error or an interrupt, those not begun are dropped."""
    try:
        for future in futures:
            future.result()
    finally:
        for future in futures:
            future.cancel()
