"""What every writer does: run stores in threads, and say which slices have become durable."""

import errno
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from gdsbatch.runtime.cache_folder import give_way
from gdsbatch.runtime.device import Array, Device
from gdsbatch.runtime.durable import sync
from gdsbatch.runtime.errors import StorageError, reported_as
from gdsbatch.runtime.locks import Permit
from gdsbatch.runtime.sizes import BLOCK, MIB, round_up
from gdsbatch.transport.engines.base import Buffer
from gdsbatch.transport.queue import Client, Transfer
from gdsbatch.transport.staging import Staging

log = logging.getLogger(__name__)

# Enough to keep storage busy, and little enough that a job can stop quickly.
MOST_STAGING = 256 * MIB
LEAST_STAGING = 4 * BLOCK
_SYNCERS = 8


def least_staging(compressed_slice: int = 0) -> int:
    """A slice of so many bytes that is to be compressed is held whole, before and after."""
    return max(LEAST_STAGING, 2 * (round_up(compressed_slice) + BLOCK))


class Share(NamedTuple):
    """The slices that one of several processes writes."""

    slices: range
    permit: Permit


class Edge(NamedTuple):
    """Bytes in a block that another share reaches into, left for one process to write."""

    path: Path
    offset: int
    data: bytes


class Handed(NamedTuple):
    """Slices that are durable once their stores have ended and `paths` have been flushed."""

    slices: range
    paths: set[Path]
    stores: list[Future[None]]


class Writer:
    """It has `count` staging buffers of `size` bytes on `device`, and a thread for each."""

    def __init__(
        self, client: Client, device: Device, size: int, count: int, share: Share | None
    ) -> None:
        self.bytes_written, self._device = 0, device
        self.edges: list[Edge] = []
        self.engine, self._client, self._share = client.engine, client, share
        self._staging = Staging(self.engine, device, size, count)
        self._threads = ThreadPoolExecutor(count, "gdsbatch-write", device.start_thread)
        self._syncers = ThreadPoolExecutor(_SYNCERS, "gdsbatch-sync")
        self._pending: deque[tuple[range, Future[None]]] = deque()
        self._unsynced: deque[Handed] = deque()
        self._syncing = threading.Lock()
        self._error: BaseException | None = None
        self._can_sync = True
        log.info("writing through %d staging buffers of %d bytes on %s", count, size, device)

    def write(self, first: int, slices: Array) -> None:
        """Snapshot contiguous slices of the output's type, in the order of the current stream."""
        span = range(first, first + len(slices))
        # Two writes to one place could land in either order.
        self._reap(lambda other: other.start < span.stop and span.start < other.stop)
        handed = Handed(span, set(), [])
        self._stage(handed, slices)
        self._unsynced.append(handed)

    def _stage(self, handed: Handed, slices: Array) -> None:
        """Copy the slices into staging buffers, and `_send` each."""
        raise NotImplementedError

    def checkpoint(self) -> list[range]:
        """Make durable the slices whose writes have ended, and return those not returned before.

        Any thread may call it while another writes.
        """
        with self._syncing, self._device.nvtx_range("gdsbatch: flush"):
            ended: list[Handed] = []
            while self._unsynced and all(
                store.done() and not store.exception() for store in self._unsynced[0].stores
            ):
                ended.append(self._unsynced.popleft())
            if not self._can_sync:
                return []
            try:
                list(self._syncers.map(_sync, {path for each in ended for path in each.paths}))
            except StorageError as error:
                # The kernel reports a lost write once; a second fsync would succeed.
                self._error, self._can_sync = error, False
                raise
        return [each.slices for each in ended]

    def wait(self) -> None:
        """Wait until every write has ended. A failure is final."""
        self._reap(lambda _: True)

    def flush(self) -> None:
        """Wait until everything written so far is durable."""
        self.wait()
        self.checkpoint()

    def close(self) -> None:
        for part in (self._threads, self._syncers):
            part.shutdown()
        self._staging.close()
        self._client.close()

    def _permitted(self) -> AbstractContextManager[None]:
        return self._share.permit.in_use() if self._share else nullcontext()

    def _send(self, handed: Handed, buffer: Buffer, store: Callable[[], None]) -> None:
        """Call `store` in a thread once the buffer is filled, and then free the buffer."""
        handed.stores.append(self._threads.submit(self._store, buffer, buffer.device.mark(), store))
        self._pending.append((handed.slices, handed.stores[-1]))
        self._reap(lambda _: False)

    def _store(self, buffer: Buffer, filled: Callable[[], None], store: Callable[[], None]) -> None:
        try:
            filled()
            if self._error:
                raise self._error
            with self._permitted(), buffer.device.nvtx_range("gdsbatch: write a buffer"):
                store()
        except BaseException as error:
            self._error = self._error or error
            raise
        finally:
            self._staging.release(buffer)

    def _reap(self, must_end: Callable[[range], bool]) -> None:
        wait([future for span, future in self._pending if must_end(span)])
        self._pending = deque(each for each in self._pending if not each[1].done())
        if self._error:
            raise self._error


def write_making_room(client: Client, buffer: Buffer, transfers: list[Transfer]) -> None:
    """Where space is not reserved, the cache may have taken it since the output was created."""
    removals = give_way.removals
    try:
        client.run(buffer, transfers)
    except StorageError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or buffer.retired:
            raise
        give_way(transfers[0].path)
        # It may have been another thread that made the room.
        if give_way.removals == removals:
            raise
        client.run(buffer, transfers)


def _sync(path: Path) -> None:
    with reported_as(StorageError, f"flush {path}"):
        sync(path)
