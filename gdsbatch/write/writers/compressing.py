"""Writing each slice as its own compressed file, encoded on the GPU or by host threads.

A file is written under a temporary name and renamed once it is durable. Two processes may be given
the same slice, and a mixture of their two encodings would be corrupt.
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
    PendingWrite,
    Share,
    Writer,
    least_staging,
    write_or_evict,
)

# Threads in addition to one for each core, since each also spends time waiting for the disk.
_EXTRA_THREADS = 8


class CompressingWriter(Writer):
    """Stages on the host, since a file's length is known only after encoding."""

    def __init__(self, places: SliceMap, staging: int, share: Share | None) -> None:
        pair = least_staging(places.slice_bytes)
        count = min(max(min(staging, MOST_STAGING) // pair, 1), cpu_count() + _EXTRA_THREADS)
        super().__init__(Client("posix", write=True), CPU, pair // 2, count, share)
        self._places = places
        self._counting = threading.Lock()

    def _stage(self, pending: PendingWrite, slices: Array) -> None:
        for places in self._places.levels():
            slices = slices if places is self._places else halve(slices)
            for index, image in zip(pending.slices, slices, strict=True):
                path, buffer = places.paths[index], self._staging.acquire()
                try:
                    encoded = _snapshot(image.reshape(-1), buffer)
                except BaseException:
                    self._staging.release(buffer)
                    raise
                pending.paths.add(path.parent)
                self._send(pending, buffer, functools.partial(self._replace, path, buffer, encoded))

    def _replace(self, path: Path, buffer: Buffer, encoded: Callable[[], int]) -> None:
        size, draft = encoded(), draft_of(path)
        padded, step = round_up(size), self.engine.largest
        cuts = [(at, min(step, padded - at)) for at in range(0, padded, step)]
        with reported_as(StorageError, f"write {path}"):
            try:
                draft.touch()
                transfers = [Transfer(draft, at, length, length, at) for at, length in cuts]
                write_or_evict(self._client, buffer, transfers)
                os.truncate(draft, size)
                sync(draft)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        with self._counting:
            self.bytes_written += padded


def _snapshot(values: Array, buffer: Buffer) -> Callable[[], int]:
    """Copy a slice to the buffer, encoding it on the GPU if possible.

    Returns a function that finishes the encoding and returns its length in `buffer.array`.
    """
    plain = buffer.scratch[: values.nbytes].view(values.dtype)
    if not device_of(values).is_gpu:
        plain[:] = values
    elif (chunk := blosc.encode_on_gpu(values)) is None:
        values.get(out=plain)
    else:
        length = len(chunk.get(out=buffer.array[: len(chunk)]))
        return lambda: length
    return functools.partial(blosc.encode, plain, buffer.array)
