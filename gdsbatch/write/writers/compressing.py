"""Writing each slice as its own compressed file, encoded on the GPU or by host threads.

A file is written under a temporary name and renamed once it is durable. Two processes may be given
the same slice, and a mixture of their two encodings would be corrupt.
"""

import functools
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch.formats.codecs import blosc
from gdsbatch.formats.volumes.base import SliceMap
from gdsbatch.runtime.device import CPU, Array, Device, cpu_count, device_of, to_numpy
from gdsbatch.runtime.durable import draft_of, sync
from gdsbatch.runtime.errors import StorageError, reported_as
from gdsbatch.runtime.many_files import replace_all, reserve_all
from gdsbatch.runtime.sizes import MIB, round_down, round_up
from gdsbatch.transport.client import Client
from gdsbatch.transport.engines.base import Buffer
from gdsbatch.transport.pace import assumed_pace
from gdsbatch.transport.transfers import Transfers
from gdsbatch.write.pyramid import levels_of
from gdsbatch.write.writers.base import (
    PendingWrite,
    Share,
    Writer,
    least_staging,
    usable_staging,
    write_or_evict,
)

# Threads in addition to one for each core, since each also spends time waiting for the disk.
_EXTRA_THREADS = 8
_GPU_BUFFER = 192 * MIB

# A function that finishes encoding a buffer's chunks, and gives their places and lengths there.
_Encoded = Callable[[], tuple[Any, Any]]


class CompressingWriter(Writer):
    """A buffer on the GPU holds many chunks. On the host it holds one, for a thread to encode."""

    def __init__(self, places: SliceMap, device: Device, staging: int, share: Share | None) -> None:
        client = Client("posix", write=True)
        client.pace = assumed_pace(client, places.paths[0].parent, 0)
        staging = usable_staging(client, device, staging)
        if device.is_gpu and blosc.suits_gpu(places.dtype):
            # No slice is split between buffers, nor from its coarser levels.
            self._rooms = [blosc.room_on_gpu(level.slice_bytes) for level in places.levels()]
            size = min(round_down(staging // 4), _GPU_BUFFER, places.shape[0] * sum(self._rooms))
            size = max(size, sum(self._rooms))
            count = max(staging // size, 1)
        else:
            device, size = CPU, least_staging(places.slice_bytes) // 2
            count = min(max(staging // (2 * size), 1), cpu_count() + _EXTRA_THREADS)
        super().__init__(client, device, size, count, share)
        self._levels = places.levels()
        self._counting = threading.Lock()

    def _stage(self, pending: PendingWrite, slices: Array) -> None:
        levels = levels_of(device_of(slices).xp.ascontiguousarray(slices), len(self._levels))
        files = [level.paths[pending.slices.start : pending.slices.stop] for level in self._levels]
        pending.paths.update(paths[0].parent for paths in files)
        if self._device.is_gpu:
            together = self._staging.size // sum(self._rooms)
            for part in (slice(n, n + together) for n in range(0, len(slices), together)):
                encode = functools.partial(self._encode_on_gpu, [each[part] for each in levels])
                self._start(pending, [path for paths in files for path in paths[part]], encode)
            return
        for paths, images in zip(files, levels, strict=True):
            for path, image in zip(paths, images, strict=True):
                self._start(pending, [path], functools.partial(_copy_to_host, image))

    def _start(
        self, pending: PendingWrite, paths: list[Path], fill: Callable[[Buffer], _Encoded]
    ) -> None:
        buffer = self._staging.acquire()
        try:
            encoded = fill(buffer)
        except BaseException:
            self._staging.release(buffer)
            raise
        self._send(pending, buffer, functools.partial(self._replace, paths, buffer, encoded))

    def _encode_on_gpu(self, levels: list[Array], buffer: Buffer) -> _Encoded:
        starts = np.cumsum([0, *np.repeat(self._rooms, len(levels[0]))])
        for images, room, start in zip(
            levels, self._rooms, starts[:: len(levels[0])], strict=False
        ):
            chunks = buffer.array[start : start + len(images) * room].reshape(-1, room)
            blosc.encode_on_gpu(images, chunks)
        places = starts[:-1]
        return lambda: (places, to_numpy(buffer.array.view(np.uint32).take(places // 4 + 3)))

    def _replace(self, paths: list[Path], buffer: Buffer, encoded: _Encoded) -> None:
        places, lengths = encoded()
        suffix = draft_of(paths[0]).name.removeprefix(paths[0].name)
        drafts, is_memory = [Path(f"{path}{suffix}") for path in paths], self._client.pace.is_memory
        sizes = np.array(lengths, np.int64)
        # Direct I/O writes whole blocks, and the padding is then cut off.
        transfers = Transfers.of(
            0, sizes if is_memory else round_up(sizes), places, range(len(paths))
        )
        with reported_as(StorageError, f"write {paths[0]}"):
            try:
                reserve_all(drafts, 0)
                parts = transfers.cut_at_multiples(self.engine.largest)
                write_or_evict(self._client, buffer, drafts, parts)
                if not is_memory:
                    list(self._sync_threads.map(_cut_and_sync, drafts, sizes.tolist()))
                replace_all(drafts, paths)
            except BaseException:
                for draft in drafts:
                    with suppress(OSError):
                        draft.unlink()
                raise
        with self._counting:
            self.bytes_written += int(round_up(sizes).sum())


def _copy_to_host(image: Array, buffer: Buffer) -> _Encoded:
    plain = buffer.scratch[: image.nbytes].view(image.dtype)
    if device_of(image).is_gpu:
        image.reshape(-1).get(out=plain)
    else:
        plain[:] = image.reshape(-1)
    return lambda: ([0], [blosc.encode(plain, buffer.array)])


def _cut_and_sync(path: Path, size: int) -> None:
    os.truncate(path, size)
    sync(path)
