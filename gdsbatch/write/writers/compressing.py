"""Writing each slice as a compressed file of its own, encoded on the GPU or by host threads.

A file is written under another name and renamed once it is durable. Two processes may be given
one slice, and a mixture of their encodings would be neither's.
"""

import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path

from gdsbatch.formats.codecs import blosc
from gdsbatch.formats.volumes.base import SliceMap
from gdsbatch.runtime.device import CPU, Array, cpu_count, device_of
from gdsbatch.runtime.durable import draft_of, sync
from gdsbatch.runtime.errors import StorageError, reported_as
from gdsbatch.runtime.sizes import round_up
from gdsbatch.transport.engines.base import Buffer
from gdsbatch.transport.queue import Client, Transfer
from gdsbatch.write.pyramid import halve
from gdsbatch.write.writers.base import (
    MOST_STAGING,
    Handed,
    Share,
    Writer,
    least_staging,
    write_making_room,
)

# Threads beyond the cores, since each also waits for the disk.
_WAITING = 8


class CompressingWriter(Writer):
    """Its staging is on the host, since only the encoder knows a file's length."""

    def __init__(self, places: SliceMap, staging: int, share: Share | None) -> None:
        pair = least_staging(places.slice_bytes)
        count = min(max(min(staging, MOST_STAGING) // pair, 1), cpu_count() + _WAITING)
        super().__init__(Client("posix", write=True), CPU, pair // 2, count, share)
        self._places = places
        self._counting = threading.Lock()

    def _stage(self, handed: Handed, slices: Array) -> None:
        for places in self._places.levels():
            slices = slices if places is self._places else halve(slices)
            for index, image in zip(handed.slices, slices, strict=True):
                path, buffer = places.paths[index], self._staging.acquire()
                try:
                    encoded = _snapshot(image.reshape(-1), buffer)
                except BaseException:
                    self._staging.release(buffer)
                    raise
                handed.paths.add(path.parent)
                self._send(handed, buffer, functools.partial(self._replace, path, buffer, encoded))

    def _replace(self, path: Path, buffer: Buffer, encoded: Callable[[], int]) -> None:
        size, draft = encoded(), draft_of(path)
        padded, step = round_up(size), self.engine.largest
        cuts = [(at, min(step, padded - at)) for at in range(0, padded, step)]
        with reported_as(StorageError, f"write {path}"):
            try:
                draft.touch()
                transfers = [Transfer(draft, at, length, length, at) for at, length in cuts]
                write_making_room(self._client, buffer, transfers)
                os.truncate(draft, size)
                sync(draft)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        with self._counting:
            self.bytes_written += padded


def _snapshot(values: Array, buffer: Buffer) -> Callable[[], int]:
    """Take a slice. Once the function returned is called, so many bytes of the buffer encode it."""
    plain = buffer.spare[: values.nbytes].view(values.dtype)
    if not device_of(values).is_gpu:
        plain[:] = values
    elif (chunk := blosc.encode_on_gpu(values)) is None:
        values.get(out=plain)
    else:
        length = len(chunk.get(out=buffer.array[: len(chunk)]))
        return lambda: length
    return functools.partial(blosc.encode, plain, buffer.array)
