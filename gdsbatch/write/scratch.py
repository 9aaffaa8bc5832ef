"""A file of working data, which one process writes and reads back through an engine."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gdsbatch.runtime.device import Array, Device
from gdsbatch.runtime.durable import reserve, sync
from gdsbatch.runtime.errors import StorageError, reported_as
from gdsbatch.runtime.mounts import is_in_memory
from gdsbatch.runtime.sizes import round_up
from gdsbatch.transport.client import Client
from gdsbatch.transport.engines import lane_name
from gdsbatch.transport.engines.base import Buffer, open_direct
from gdsbatch.transport.pace import assumed_pace
from gdsbatch.transport.staging import Staging
from gdsbatch.transport.transfers import Transfers


class Record(NamedTuple):
    """The shape and type of an array that is stored in one piece."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def stride(self) -> int:
        return round_up(math.prod(self.shape) * np.dtype(self.dtype).itemsize)

    def array_in(self, buffer: Buffer, count: int) -> Array:
        lines = buffer.array[: count * self.stride].view(self.dtype).reshape(count, -1)
        return lines[:, : math.prod(self.shape)].reshape(count, *self.shape)


class _Batch(NamedTuple):
    offsets: np.ndarray
    moved: Future[None]


class ScratchFile:
    """Holds records, each of which begins on a disk block. It is created if it does not exist.

        with file.writing(offsets, record) as records:
            records[...] = values
        for records in file.reading([offsets], record):
            values[...] = records

    A batch of records must fit `staging` bytes. The disk works on some batches while the caller
    handles the next. The file stays open until `close`, so it may be unlinked at once, to vanish
    with the process.
    """

    # How many buffers of `staging` bytes it holds.
    BUFFERS = 4

    def __init__(self, path: Path, size: int, device: Device, engine: str, staging: int) -> None:
        self.path, self.staging, self._device = path, round_up(staging), device
        self.bytes_read = self.bytes_written = 0
        self._clients: dict[bool, tuple[Client, Staging]] = {}
        self._writes: list[_Batch] = []
        with ExitStack() as undo, reported_as(StorageError, f"make the scratch file {path}"):
            reserve(path, size)
            # A buffer is registered with one engine, and usually there is only one.
            names = {write: lane_name(engine, device, path, write) for write in (False, True)}
            count = self.BUFFERS // len(set(names.values()))
            buffers: dict[str, Staging] = {}
            for write, name in names.items():
                client = Client(name, write=write)
                undo.callback(client.close)
                client.pace = assumed_pace(client, path, size)
                # A new file's holes pass for cached, which would send all reads through the cache.
                is_direct = name == "posix" and not is_in_memory(path)
                client.acquire(path, open_direct(path, write) if is_direct else None)
                undo.callback(client.release, path)
                buffers.setdefault(name, Staging(client.engine, device, self.staging, count))
                undo.callback(buffers[name].close)
                self._clients[write] = client, buffers[name]
            self._threads = undo.enter_context(ThreadPoolExecutor(self.BUFFERS, "gdsbatch-scratch"))
            self._undo = undo.pop_all()

    def reading(
        self, batches: Iterable[np.ndarray], record: Record
    ) -> Generator[Array, None, None]:
        """Yield the records at each array of offsets, until the next. A negative one is zeros."""
        staging = self._clients[False][1]
        ahead: deque[tuple[Buffer, _Batch]] = deque()

        def oldest() -> Iterator[Array]:
            buffer, (offsets, moved) = ahead[0]
            moved.result()
            records = record.array_in(buffer, len(offsets))
            if len(zeros := np.flatnonzero(offsets < 0)):
                records[self._device.put(zeros)] = 0
            yield records
            self._device.synchronize()
            staging.release(ahead.popleft()[0])

        try:
            for offsets in batches:
                buffer = self._buffer_for(offsets, staging)
                ahead.append((buffer, self._start(buffer, offsets, record.stride, write=False)))
                # A small BAR1 window may leave only two buffers.
                if len(ahead) == 2:
                    yield from oldest()
            while ahead:
                yield from oldest()
        finally:
            for buffer, batch in ahead:
                wait([batch.moved])
                self._device.synchronize()
                staging.release(buffer)

    @contextmanager
    def writing(self, offsets: np.ndarray, record: Record) -> Iterator[Array]:
        """Records to fill, which are then stored. A failure is raised by a later call."""
        staging = self._clients[True][1]
        buffer = self._buffer_for(offsets, staging)
        try:
            yield record.array_in(buffer, len(offsets))
            self._device.synchronize()
            batch = self._start(buffer, offsets, record.stride, write=True)
        except BaseException:
            staging.release(buffer)
            raise
        batch.moved.add_done_callback(lambda _: staging.release(buffer))
        self._writes.append(batch)

    def _buffer_for(self, offsets: np.ndarray, staging: Staging) -> Buffer:
        """A buffer, once no earlier write to these records is on its way."""
        self._await_writes(lambda each: each.moved.done() or np.isin(offsets, each.offsets).any())
        return staging.acquire()

    def _start(self, buffer: Buffer, offsets: np.ndarray, stride: int, write: bool) -> _Batch:
        """Neighbouring records share a transfer."""
        client, slots = self._clients[write][0], np.flatnonzero(offsets >= 0)
        starts = np.flatnonzero(
            (np.diff(offsets[slots], prepend=-2 * stride) != stride)
            | (np.diff(slots, prepend=-2) != 1)
        )
        sizes = np.diff(starts, append=len(slots)) * stride
        transfers = Transfers.of(offsets[slots[starts]], sizes, slots[starts] * stride)
        transfers = transfers.cut_at_multiples(client.engine.largest) if len(slots) else transfers
        self.bytes_written += len(slots) * stride * write
        self.bytes_read += len(slots) * stride * (not write)
        return _Batch(offsets, self._threads.submit(client.run, buffer, [self.path], transfers))

    def _await_writes(self, is_chosen: Callable[[_Batch], Any]) -> None:
        """One that has failed stays in the list, so that nothing more is read or made durable."""
        for batch in self._writes[:]:
            if is_chosen(batch):
                batch.moved.result()
                self._writes = [other for other in self._writes if other is not batch]

    def flush(self) -> None:
        """Make what has been written durable. The file must still have its name."""
        self._await_writes(lambda _: True)
        with reported_as(StorageError, f"flush {self.path}"):
            sync(self.path)

    def close(self) -> None:
        self._undo.close()
