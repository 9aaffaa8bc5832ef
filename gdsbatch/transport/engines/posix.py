"""`preadv` and `pwritev` from a pool of threads, through pinned memory for a GPU's buffer.

Taking the GIL costs a thread more than a small read from a local disk does. So such reads are
grouped into runs: one system call, and one copy to the GPU, for several neighbours in a buffer.
"""

import ctypes
import errno
import functools
import os
import random
import threading
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from gdsbatch.runtime.device import Device
from gdsbatch.runtime.durable import libc
from gdsbatch.runtime.mounts import is_in_memory, kind_of
from gdsbatch.runtime.sizes import BLOCK, MIB
from gdsbatch.transport.costs import CostModel
from gdsbatch.transport.engines import aio
from gdsbatch.transport.engines.base import Buffer, Completion, Engine, Entry, open_direct

# The size of a bounce buffer. The extra block lets a slice's header share a call with its pixels.
_BOUNCE = 4 * MIB + BLOCK
_RUN_ENTRIES = 16
# On another file system, the reads of a run might wait for each other.
_LOCAL = ("ext4", "xfs", "btrfs")
_CACHE_SAMPLES = 12
_RWF_NOWAIT = 8


class PosixEngine(Engine):
    name = "posix"
    costs = CostModel(seconds_per_request=20e-6, bytes_per_second=3e9)
    depth, deepest = 48, 128
    largest = 32 * MIB

    def __init__(self) -> None:
        self._waiting: SimpleQueue[list[Entry]] = SimpleQueue()
        self._ended: SimpleQueue[list[Completion]] = SimpleQueue()
        self._threads = self._busy = 0
        # The descriptors whose reads may go in runs.
        self._groupable: set[int] = set()

    def open(self, path: Path, write: bool, aligned: bool) -> int:
        is_direct = aligned and not is_in_memory(path) and (write or not _is_cached(path))
        mode = os.O_RDWR if write else os.O_RDONLY
        handle = open_direct(path, write) if is_direct else os.open(path, mode)
        if aio.IS_KNOWN and aligned and not write and (not is_direct or kind_of(path) in _LOCAL):
            self._groupable.add(handle)
        return handle

    def close(self, handle: int) -> None:
        self._groupable.discard(handle)
        os.close(handle)

    def submit(self, entries: list[Entry]) -> None:
        runs = self._in_runs(entries)
        self._busy += len(runs)
        while self._threads < self._busy:
            self._threads += 1
            # A daemon, so that a thread stuck on dead storage cannot keep the process alive.
            threading.Thread(target=self._serve, name="gdsbatch-posix", daemon=True).start()
        for run in runs:
            self._waiting.put(run)

    def _in_runs(self, entries: list[Entry]) -> list[list[Entry]]:
        runs: list[list[Entry]] = []
        growing: dict[Buffer, list[Entry]] = {}
        for entry in entries:
            if entry.write or entry.handle not in self._groupable:
                runs.append([entry])
            elif (run := growing.get(entry.buffer)) and _continues(run, entry):
                run.append(entry)
            else:
                runs.append([entry])
                growing[entry.buffer] = runs[-1]
        return runs

    def poll(self, seconds: float) -> list[Completion]:
        ended = []
        with suppress(Empty):
            ended.append(self._ended.get(timeout=seconds))
            while True:
                ended.append(self._ended.get_nowait())
        self._busy -= len(ended)
        return [completion for run in ended for completion in run]

    def _serve(self) -> None:
        worker = _Worker()
        while True:
            # No local keeps the run, which would keep its buffer after the job has ended.
            self._ended.put(worker.carry_out(self._waiting.get()))


def _continues(run: list[Entry], entry: Entry) -> bool:
    return (
        len(run) < _RUN_ENTRIES
        and entry.start == run[-1].start + run[-1].size
        and entry.start + entry.size - run[0].start <= _BOUNCE
    )


class _Worker:
    """One thread's bounce buffers and AIO context."""

    def __init__(self) -> None:
        self._bounce_for = functools.cache(_Bounce)
        self._context: aio.Context | None = None

    def carry_out(self, run: list[Entry]) -> list[Completion]:
        """Perform a run. An entry left incomplete is retried alone, which also gives its error."""
        moved = [0] * len(run)
        if len(run) > 1:
            with suppress(Exception):
                moved = self._together(run)
        pairs = zip(run, moved, strict=True)
        return [(entry, got if got == entry.size else self._alone(entry)) for entry, got in pairs]

    def _together(self, run: list[Entry]) -> list[int]:
        self._context = self._context or aio.Context(_RUN_ENTRIES)
        buffer, first = run[0].buffer, run[0].start
        bounce = self._bounce_for(buffer.device) if buffer.device.is_gpu else None
        base = bounce.address - first if bounce else buffer.address
        moved = self._context.read([(e.handle, base + e.start, e.size, e.offset) for e in run])
        if bounce:
            bounce.copy(buffer.address + first, bounce.address, sum(e.size for e in run))
        return moved

    def _alone(self, entry: Entry) -> int | Exception:
        try:
            if entry.buffer.device.is_gpu:
                return self._bounce_for(entry.buffer.device).move(entry)
            memory = entry.buffer.array[entry.start : entry.start + entry.size]
            return _move(entry, memory, entry.offset)
        except Exception as error:
            return error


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
    """One thread's pinned host buffer, through which bytes pass between a file and a GPU."""

    def __init__(self, device: Device) -> None:
        self._cuda: Any = device.xp.cuda
        self._index = device.index
        self._cuda.runtime.setDevice(self._index)
        self._stream = self._cuda.Stream(non_blocking=True)
        self._memory = device.shared_bytes(_BOUNCE)
        self.address = self._memory.ctypes.data

    def move(self, entry: Entry) -> int:
        done = 0
        while done < entry.size:
            size = min(_BOUNCE, entry.size - done)
            on_gpu = entry.buffer.address + entry.start + done
            if entry.write:
                self.copy(self.address, on_gpu, size)
            moved = _move(entry, self._memory[:size], entry.offset + done)
            if not entry.write:
                self.copy(on_gpu, self.address, moved)
            done += moved
            if moved < size:
                break
        return done

    def copy(self, target: int, source: int, size: int) -> None:
        runtime = self._cuda.runtime
        runtime.setDevice(self._index)
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, self._stream.ptr)
        self._stream.synchronize()


def _is_cached(path: Path) -> bool:
    """Whether nearly all of a file is in the page cache, judged by non-blocking sample reads."""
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
