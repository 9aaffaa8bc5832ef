"""What all writers share: background writes, and tracking which slices are durable."""

import errno
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NamedTuple

from gdsbatch.runtime.cache_folder import evict_for_output
from gdsbatch.runtime.device import Array, Device
from gdsbatch.runtime.durable import sync
from gdsbatch.runtime.errors import StorageError, reported_as
from gdsbatch.runtime.locks import Permit
from gdsbatch.runtime.sizes import BLOCK, MIB, round_up
from gdsbatch.transport.client import Client
from gdsbatch.transport.engines.base import Buffer
from gdsbatch.transport.staging import Staging
from gdsbatch.transport.transfers import Transfers

log = logging.getLogger(__name__)

# Enough to keep fast storage busy. Slower storage gets less, so that a job can stop quickly.
MOST_STAGING = 1024 * MIB
LEAST_STAGING = 4 * BLOCK
_SYNC_THREADS = 8


def least_staging(compressed_slice: int = 0) -> int:
    """The smallest staging that works. A slice to compress is held twice: plain and encoded."""
    return max(LEAST_STAGING, 2 * (round_up(compressed_slice) + BLOCK))


def usable_staging(client: Client, device: Device, staging: int) -> int:
    is_fast = client.pace.is_memory and device.is_gpu
    return min(staging, MOST_STAGING if is_fast else MOST_STAGING // 4)


class Share(NamedTuple):
    """The slices that one worker process writes, and its lease to do so."""

    slices: range
    permit: Permit


class Edge(NamedTuple):
    """Bytes in a disk block that another worker's slices also touch.

    Two hosts must not write to one block, so workers return these bytes for one process to write.
    """

    path: Path
    offset: int
    data: bytes


class PendingWrite(NamedTuple):
    """One call of `Writer.write`. It is durable once `stores` have ended and `paths` are synced."""

    slices: range
    paths: set[Path]
    stores: list[Future[None]]


class Writer:
    """Copies slices into `count` staging buffers of `size` bytes, and writes each in a thread."""

    def __init__(
        self, client: Client, device: Device, size: int, count: int, share: Share | None
    ) -> None:
        self.bytes_written, self._device = 0, device
        self.edges: list[Edge] = []
        self.engine, self._client, self._share = client.engine, client, share
        self._staging = Staging(self.engine, device, size, count)
        self._threads = ThreadPoolExecutor(count, "gdsbatch-write", device.start_thread)
        self._sync_threads = ThreadPoolExecutor(_SYNC_THREADS, "gdsbatch-sync")
        self._in_flight: deque[tuple[range, Future[None]]] = deque()
        self._unsynced: deque[PendingWrite] = deque()
        self._syncing = threading.Lock()
        self._error: BaseException | None = None
        self._can_sync = True
        log.info("writing through %d staging buffers of %d bytes on %s", count, size, device)

    @property
    def is_writing(self) -> bool:
        return not all(future.done() for _, future in list(self._in_flight))

    def write(self, first: int, slices: Array) -> None:
        """Copy contiguous slices of the output's type to staging, and start writing them.

        The copy is ordered on the current stream, so later work on it may overwrite `slices`.
        """
        span = range(first, first + len(slices))
        # Wait for earlier writes of the same slices, which could otherwise finish after this one.
        self._wait_for(lambda other: other.start < span.stop and span.start < other.stop)
        pending = PendingWrite(span, set(), [])
        self._stage(pending, slices)
        self._unsynced.append(pending)

    def _stage(self, pending: PendingWrite, slices: Array) -> None:
        """Copy the slices into staging buffers, and `_send` each."""
        raise NotImplementedError

    def checkpoint(self) -> list[range]:
        """Sync the writes that have ended, and return the slices that have newly become durable.

        Any thread may call it while another writes.
        """
        with self._syncing, self._device.nvtx_range("gdsbatch: flush"):
            ended: list[PendingWrite] = []
            while self._unsynced and all(
                store.done() and not store.exception() for store in self._unsynced[0].stores
            ):
                ended.append(self._unsynced.popleft())
            if not self._can_sync:
                return []
            paths = {path for each in ended for path in each.paths}
            try:
                # Files in memory have nowhere to be flushed to.
                list(self._sync_threads.map(_sync, () if self._client.pace.is_memory else paths))
            except StorageError as error:
                # Linux reports a lost write only once, so a second fsync would wrongly succeed.
                self._error, self._can_sync = error, False
                raise
        return [each.slices for each in ended]

    def wait(self) -> None:
        """Wait until every write has ended. After a failure, every later call raises it too."""
        self._wait_for(lambda _: True)

    def flush(self) -> None:
        """Wait until everything written so far is durable."""
        self.wait()
        self.checkpoint()

    def close(self) -> None:
        for part in (self._threads, self._sync_threads):
            part.shutdown()
        self._staging.close()
        self._client.close()

    def _permitted(self) -> AbstractContextManager[None]:
        return self._share.permit.in_use() if self._share else nullcontext()

    def _send(self, pending: PendingWrite, buffer: Buffer, store: Callable[[], None]) -> None:
        """Call `store` in a thread once the buffer is filled, and then free the buffer."""
        pending.stores.append(
            self._threads.submit(self._store, buffer, buffer.device.mark(), store)
        )
        self._in_flight.append((pending.slices, pending.stores[-1]))
        self._wait_for(lambda _: False)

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

    def _wait_for(self, must_end: Callable[[range], bool]) -> None:
        """Wait for the writes whose slices match `must_end`, and raise any writer's error."""
        wait([future for span, future in self._in_flight if must_end(span)])
        self._in_flight = deque(each for each in self._in_flight if not each[1].done())
        if self._error:
            raise self._error


def write_or_evict(
    client: Client, buffer: Buffer, paths: Sequence[Path], transfers: Transfers
) -> None:
    """Write. If the disk is full, evict the cache and try once more.

    Where space cannot be reserved, the cache may have used it since the output was created.
    """
    removals = evict_for_output.removals
    try:
        client.run(buffer, paths, transfers)
    except StorageError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or buffer.retired:
            raise
        evict_for_output(paths[transfers.file[0]])
        # Compare counts, because another thread may have done the evicting.
        if evict_for_output.removals == removals:
            raise
        client.run(buffer, paths, transfers)


def _sync(path: Path) -> None:
    with reported_as(StorageError, f"flush {path}"):
        sync(path)
