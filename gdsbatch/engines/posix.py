"""`preadv` and `pwritev` from a pool of threads, through pinned memory for a GPU's buffer."""

import ctypes
import errno
import os
import random
import threading
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from gdsbatch.coalesce import CostModel
from gdsbatch.device import Device
from gdsbatch.durable import libc
from gdsbatch.engines.base import Buffer, Completion, Entry, open_direct
from gdsbatch.mounts import is_in_memory
from gdsbatch.sizes import BLOCK, MIB

_BOUNCE = 4 * MIB
_CACHE_SAMPLES = 12
_RWF_NOWAIT = 8


class PosixEngine:
    name = "posix"
    costs = CostModel(seconds_per_request=20e-6, bytes_per_second=3e9)
    depth, deepest = 24, 128
    largest = 32 * MIB

    def __init__(self) -> None:
        self._waiting: SimpleQueue[Entry] = SimpleQueue()
        self._ended: SimpleQueue[Completion] = SimpleQueue()
        self._threads = 0
        self._in_flight = 0

    def open(self, path: Path, write: bool, aligned: bool) -> int:
        if aligned and not is_in_memory(path) and (write or not _is_cached(path)):
            return open_direct(path, write)
        return os.open(path, os.O_RDWR if write else os.O_RDONLY)

    def close(self, handle: int) -> None:
        os.close(handle)

    def register(self, buffer: Buffer) -> None:
        """Any memory will do as it is."""

    def deregister(self, buffer: Buffer) -> None:
        """Nothing was registered."""

    def room(self, in_flight: int) -> int:
        return self.deepest - in_flight

    def submit(self, entries: list[Entry]) -> None:
        self._in_flight += len(entries)
        while self._threads < self._in_flight:
            self._threads += 1
            # A daemon, so that a thread stuck on dead storage cannot keep the process alive.
            threading.Thread(target=self._serve, name="gdsbatch-posix", daemon=True).start()
        for entry in entries:
            self._waiting.put(entry)

    def poll(self, seconds: float) -> list[Completion]:
        ended = []
        with suppress(Empty):
            ended.append(self._ended.get(timeout=seconds))
            while True:
                ended.append(self._ended.get_nowait())
        self._in_flight -= len(ended)
        return ended

    def cancel(self, entries: list[Entry]) -> None:
        """Every entry has a thread, and a system call cannot be taken back."""

    def _serve(self) -> None:
        bounces: dict[Device, _Bounce] = {}
        while True:
            # No local keeps the entry, which would keep its buffer after the job has ended.
            self._ended.put(_carry_out(self._waiting.get(), bounces))


def _carry_out(entry: Entry, bounces: dict[Device, "_Bounce"]) -> Completion:
    device = entry.buffer.device
    try:
        if not device.is_gpu:
            memory = entry.buffer.array[entry.start : entry.start + entry.size]
            return entry, _move(entry, memory, entry.offset)
        if device not in bounces:
            bounces[device] = _Bounce(device)
        return entry, bounces[device].move(entry)
    except Exception as error:
        return entry, error


def _move(entry: Entry, memory: np.ndarray, offset: int) -> int:
    call = os.pwritev if entry.write else os.preadv
    done = 0
    while done < len(memory):
        moved = call(entry.handle, [memory[done:].data], offset + done)
        done += moved
        # A read that ends inside a block has met the end of the file.
        if moved == 0 or (done % BLOCK and not entry.write):
            break
    return done


class _Bounce:
    """One thread's part of the pinned ring between a file and a GPU."""

    def __init__(self, device: Device) -> None:
        self._cuda: Any = device.xp.cuda
        self._index = device.index
        self._cuda.runtime.setDevice(self._index)
        self._stream = self._cuda.Stream(non_blocking=True)
        self._memory = device.shared_bytes(_BOUNCE)
        self._address = self._memory.ctypes.data

    def move(self, entry: Entry) -> int:
        self._cuda.runtime.setDevice(self._index)
        done = 0
        while done < entry.size:
            size = min(_BOUNCE, entry.size - done)
            on_gpu = entry.buffer.address + entry.start + done
            if entry.write:
                self._copy(self._address, on_gpu, size)
            moved = _move(entry, self._memory[:size], entry.offset + done)
            if not entry.write:
                self._copy(on_gpu, self._address, moved)
            done += moved
            if moved < size:
                break
        return done

    def _copy(self, target: int, source: int, size: int) -> None:
        runtime = self._cuda.runtime
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self._stream.ptr)
        self._stream.synchronize()


def _is_cached(path: Path) -> bool:
    """Whether nearly all of a file is in the page cache, judged by reads that may not wait."""
    with open(path, "rb", buffering=0) as file:
        size, misses = os.fstat(file.fileno()).st_size, 0
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        byte = ctypes.c_char()
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
        # A miss brings its page in, so the places must differ from call to call.
        places = random.Random()
        for _ in range(_CACHE_SAMPLES):
            offset = ctypes.c_int64(places.randint(0, size))
            # Conda's Python is built without this call, so `os.preadv` takes no flags there.
            if libc.preadv2(file.fileno(), vector, 1, offset, _RWF_NOWAIT) < 0:
                misses += 1
                if misses > 1 or ctypes.get_errno() != errno.EAGAIN:
                    return False
    return True
