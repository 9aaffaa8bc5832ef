"""A file of working data, which one process writes and reads back through an engine."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from gdsbatch.runtime.device import Array, Device
from gdsbatch.runtime.durable import reserve, sync
from gdsbatch.runtime.errors import StorageError, reported_as
from gdsbatch.runtime.mounts import is_in_memory
from gdsbatch.runtime.sizes import round_up
from gdsbatch.transport.client import Client
from gdsbatch.transport.engines import lane_name
from gdsbatch.transport.engines.base import open_direct
from gdsbatch.transport.staging import Staging
from gdsbatch.transport.transfers import Transfers


class ScratchFile:
    """Holds records, each of which begins on a disk block. It is created if it does not exist.

    `staging` is the bytes of its one buffer, which must hold the largest record. The file stays
    open until `close`, so the caller may unlink it at once to have it vanish with the process.
    """

    def __init__(self, path: Path, size: int, device: Device, engine: str, staging: int) -> None:
        self.path, self.staging, self._device = path, round_up(staging), device
        self.bytes_read = self.bytes_written = 0
        self._clients: dict[bool, tuple[Client, Staging]] = {}
        with ExitStack() as undo, reported_as(StorageError, f"make the scratch file {path}"):
            reserve(path, size)
            # One buffer is registered for each engine, and usually there is only one engine.
            buffers: dict[str, Staging] = {}
            for write in (False, True):
                name = lane_name(engine, device, path, write)
                client = Client(name, write=write)
                undo.callback(client.close)
                # A new file's holes pass for cached, which would send all reads through the cache.
                is_direct = name == "posix" and not is_in_memory(path)
                client.acquire(path, open_direct(path, write) if is_direct else None)
                undo.callback(client.release, path)
                buffers.setdefault(name, Staging(client.engine, device, self.staging, 1))
                undo.callback(buffers[name].close)
                self._clients[write] = client, buffers[name]
            self._undo = undo.pop_all()

    def read(self, offsets: np.ndarray, out: Array) -> None:
        """Fill each row of `out`, which is (records, bytes) of uint8, from its offset."""
        for client, buffer, staged, some, transfers in self._batches(offsets, out, write=False):
            client.run(buffer, [self.path], transfers)
            out[some] = staged
            self._device.synchronize()
            self.bytes_read += int(transfers.size.sum())

    def write(self, offsets: np.ndarray, records: Array) -> None:
        """Store each row of `records` at its offset."""
        for client, buffer, staged, some, transfers in self._batches(offsets, records, write=True):
            staged[...] = records[some]
            self._device.synchronize()
            client.run(buffer, [self.path], transfers)
            self.bytes_written += int(transfers.size.sum())

    def _batches(self, offsets: np.ndarray, records: Array, write: bool) -> Iterator[tuple]:
        """As many records at a time as the buffer holds, with neighbours in one transfer."""
        (client, staging), size = self._clients[write], records.shape[1]
        stride = round_up(size)
        most = self.staging // stride
        with staging.borrowed() as buffer:
            for first in range(0, len(offsets), most):
                places = offsets[some := slice(first, first + most)]
                starts = np.flatnonzero(np.diff(places, prepend=-2 * stride) != stride)
                counts = np.diff(starts, append=len(places))
                transfers = Transfers.of(places[starts], counts * stride, starts * stride)
                staged = buffer.array[: len(places) * stride].reshape(-1, stride)[:, :size]
                yield (
                    client,
                    buffer,
                    staged,
                    some,
                    transfers.cut_at_multiples(client.engine.largest),
                )

    def flush(self) -> None:
        """Make what has been written durable. The file must still have its name."""
        with reported_as(StorageError, f"flush {self.path}"):
            sync(self.path)

    def close(self) -> None:
        self._undo.close()
