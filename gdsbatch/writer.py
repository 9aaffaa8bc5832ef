"""Writing slices to their places in an output, through staging, in large aligned transfers."""

import errno
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gdsbatch.cache.store import give_way
from gdsbatch.device import Array, Device, to_numpy
from gdsbatch.durable import sync, write_back
from gdsbatch.engines import choose_engine
from gdsbatch.engines.base import Buffer
from gdsbatch.errors import StorageError, reported_as
from gdsbatch.locks import Permit
from gdsbatch.outputs.base import SliceMap
from gdsbatch.pyramid import halve
from gdsbatch.queue import Client, Transfer
from gdsbatch.sizes import BLOCK, MIB, round_down, round_up
from gdsbatch.staging import Staging

# Enough to keep storage busy, and little enough that a job can stop quickly.
MOST_STAGING = 256 * MIB
LEAST_STAGING = 4 * BLOCK
_BUFFER = 16 * MIB
_SYNCERS = 8


class _Piece(NamedTuple):
    """Bytes to write at `offset`: a header, data and zeros, any of which may be absent."""

    path: Path
    offset: int
    header: Array | None
    data: Array
    zeros: int


@dataclass
class _Load:
    """A staging buffer being filled, and the stretches of files that it holds."""

    buffer: Buffer
    transfers: list[Transfer] = field(default_factory=list)
    used: int = 0

    def add(self, path: Path, offset: int, size: int) -> int | None:
        """Claim room for `size` bytes and return where it starts, or None if they do not fit."""
        last = self.transfers[-1] if self.transfers else None
        follows = last is not None and (last.path, last.offset + last.size) == (path, offset)
        # Memory and file must be aligned alike, so that the whole blocks can go directly.
        start = self.used if follows else round_up(self.used) + offset % BLOCK
        if start + size > self.buffer.size:
            return None
        if last and follows:
            self.transfers[-1] = last._replace(size=last.size + size, needed=last.size + size)
        else:
            self.transfers.append(Transfer(path, offset, size, size, start))
        self.used = start + size
        return start


class Share(NamedTuple):
    """The slices that one of several processes writes."""

    slices: range
    permit: Permit


class Edge(NamedTuple):
    """Bytes in a block that another share reaches into, left for one process to write."""

    path: Path
    offset: int
    data: bytes


class _Handed(NamedTuple):
    slices: range
    paths: set[Path]
    stores: list[Future[None]]


class Writer:
    """Attached to a laid-out output. Holds at most `staging` bytes of the device's memory."""

    def __init__(
        self,
        places: SliceMap,
        device: Device,
        engine: str,
        staging: int,
        share: Share | None = None,
    ) -> None:
        self.bytes_written = 0
        self.edges: list[Edge] = []
        self._places, self._device, self._share = places, device, share
        self._client = Client(choose_engine(engine, device, places.paths[0]), write=True)
        with self._permitted():
            self._client.check(places.paths[0])
        self.engine = self._client.engine
        # Bytes that share a block with a neighbour are written exactly, through the page cache.
        self._exact = Client("posix", write=True, aligned=False)
        self._shared_blocks = set()
        if share and places.slices_per_slot > 1:
            ends = share.slices.start, share.slices.stop
            self._shared_blocks = {
                (int(places.offsets[0]) + end * places.slice_bytes) // BLOCK for end in ends
            }

        staging = min(staging, MOST_STAGING)
        whole = places.shape[0] * (round_up(places.slice_bytes) + 2 * BLOCK)
        size = min(_BUFFER + 2 * BLOCK, max(round_down(staging // 4), LEAST_STAGING), whole + BLOCK)
        count = max(staging // size, 1)
        self._staging = Staging(self.engine, device, size, count)
        self._threads = ThreadPoolExecutor(count, "gdsbatch-write", device.start_thread)
        self._syncers = ThreadPoolExecutor(_SYNCERS, "gdsbatch-sync")
        self._pending: deque[tuple[range, Future[None]]] = deque()
        self._unsynced: deque[_Handed] = deque()
        self._syncing = threading.Lock()
        self._error: BaseException | None = None
        self._can_sync = True
        with device.current():
            self._header = (
                device.put(np.frombuffer(places.header, np.uint8)) if places.header else None
            )

    def write(self, first: int, slices: Array) -> None:
        """Snapshot contiguous slices of the output's type, in the order of the current stream."""
        span = range(first, first + len(slices))
        # Two writes to one place could land in either order.
        self._reap(lambda other: other.start < span.stop and span.start < other.stop)
        handed = _Handed(span, set(), [])
        load = None
        try:
            for piece in self._pieces(first, slices):
                header = 0 if piece.header is None else len(piece.header)
                size = header + len(piece.data) + piece.zeros
                while not load or (start := load.add(piece.path, piece.offset, size)) is None:
                    if load:
                        full, load = load, None
                        self._send(handed, full)
                    load = _Load(self._staging.acquire())
                memory = load.buffer.array[start : start + size]
                if header:
                    memory[:header] = piece.header
                memory[header : size - piece.zeros] = piece.data
                if piece.zeros:
                    memory[size - piece.zeros :].fill(0)
            if load:
                full, load = load, None
                self._send(handed, full)
        finally:
            if load:
                self._staging.release(load.buffer)
        self._unsynced.append(handed)

    def checkpoint(self) -> list[range]:
        """Make durable the slices whose writes have ended, and return those not returned before.

        Any thread may call it while another writes.
        """
        with self._syncing:
            ended: list[_Handed] = []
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
        self._exact.close()

    def _permitted(self) -> AbstractContextManager[None]:
        return self._share.permit.in_use() if self._share else nullcontext()

    def _pieces(self, first: int, slices: Array) -> Iterator[_Piece]:
        most = self._staging.size - 2 * BLOCK
        for places in self._places.levels():
            slices = slices if places is self._places else halve(slices)
            data = slices.reshape(-1).view(np.uint8)
            slot_bytes, done = places.slices_per_slot * places.slice_bytes, 0
            while done < len(data):
                slot, into = divmod(first * places.slice_bytes + done, slot_bytes)
                offset = int(places.offsets[slot]) + len(places.header) + into
                size = min(most - offset % BLOCK, slot_bytes - into, len(data) - done)
                header = self._header if into == 0 else None
                yield _Piece(
                    places.paths[places.files[slot]],
                    offset - (0 if header is None else len(header)),
                    header,
                    data[done : done + size],
                    -slot_bytes % BLOCK if places.padded and into + size == slot_bytes else 0,
                )
                done += size

    def _send(self, handed: _Handed, load: _Load) -> None:
        handed.paths.update(transfer.path for transfer in load.transfers)
        self.bytes_written += sum(transfer.size for transfer in load.transfers)
        handed.stores.append(self._threads.submit(self._store, load, self._device.mark()))
        self._pending.append((handed.slices, handed.stores[-1]))
        self._reap(lambda _: False)

    def _store(self, load: _Load, copied: Callable[[], None]) -> None:
        try:
            copied()
            if self._error:
                raise self._error
            with self._permitted():
                self._transfer(load)
        except BaseException as error:
            self._error = self._error or error
            raise
        finally:
            self._staging.release(load.buffer)

    def _transfer(self, load: _Load) -> None:
        blocks, edges = _separate_edges(load.transfers, self.engine.largest)
        for edge in [edge for edge in edges if edge.offset // BLOCK in self._shared_blocks]:
            data = to_numpy(load.buffer.array[edge.start : edge.start + edge.size])
            self.edges.append(Edge(edge.path, edge.offset, data.tobytes()))
            edges.remove(edge)
        for client, transfers in ((self._client, blocks), (self._exact, edges)):
            if transfers:
                _write_making_room(client, load.buffer, transfers)
        # cuFile's batches in compatibility mode ignore O_DIRECT. Left alone, their dirty pages
        # would pile up until the flush.
        for path, offset, size, *_ in load.transfers if self.engine.name != "posix" else ():
            with reported_as(StorageError, f"write {size} bytes at offset {offset} of {path}"):
                try:
                    write_back(path, offset, size)
                except OSError:
                    # The lost write may be any in the file, and no fsync will report it again.
                    self._can_sync = False
                    raise

    def _reap(self, must_end: Callable[[range], bool]) -> None:
        wait([future for span, future in self._pending if must_end(span)])
        self._pending = deque(each for each in self._pending if not each[1].done())
        if self._error:
            raise self._error


def _write_making_room(client: Client, buffer: Buffer, transfers: list[Transfer]) -> None:
    """Where space cannot be reserved, the cache may have taken it since the output was created."""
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


def _separate_edges(
    transfers: list[Transfer], largest: int
) -> tuple[list[Transfer], list[Transfer]]:
    """Cut transfers into whole blocks, in even parts that an engine takes, and the rest."""
    blocks, edges = [], []
    for path, offset, size, _, start in transfers:
        end = offset + size
        low = min(round_up(offset), end)
        high = max(round_down(end), low)
        parts = max(math.ceil((high - low) / largest), 1)
        step = max(round_up(math.ceil((high - low) / parts)), BLOCK)
        cuts = [(a, min(a + step, high)) for a in range(low, high, step)]
        blocks += [Transfer(path, a, b - a, b - a, start + a - offset) for a, b in cuts]
        cuts = [(a, b) for a, b in ((offset, low), (high, end)) if a < b]
        edges += [Transfer(path, a, b - a, b - a, start + a - offset) for a, b in cuts]
    return blocks, edges
