"""Stand-ins for what a test machine lacks: cuFile, and storage that can be held up."""

import ctypes
import fcntl
import functools
import itertools
import os
import random
import threading
import time
from collections import Counter
from typing import NamedTuple

import numpy as np

from gdsbatch.transport.engines.posix import PosixEngine

PENDING, COMPLETE, FAILED, CANCELED = 2, 16, 64, 8


def _at(address, dtype, count=1):
    size = np.dtype(dtype).itemsize * count
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)


class CufileDouble:
    """`cuda.bindings.cufile` on host memory, with the real library's awkward behaviours.

    `moved` counts bytes by direction, and `eligible` those that real hardware could move by DMA.
    `fault(opcode, offset, size)` may return a (status, ret) to report instead of doing the I/O.
    Buffers can be registered up to `bar1` bytes.
    """

    _batch = np.dtype(
        [("dev_ptr_base", "i8"), ("file_offset", "i8"), ("dev_ptr_offset", "i8"), ("size_", "u8")],
        align=True,
    )
    io_params_dtype = np.dtype(
        [
            ("mode", "i4"),
            ("u", [("batch", _batch)]),
            ("fh", "i8"),
            ("opcode", "i4"),
            ("cookie", "i8"),
        ],
        align=True,
    )
    io_events_dtype = np.dtype([("cookie", "i8"), ("status", "i4"), ("ret", "u8")], align=True)
    descr_dtype = np.dtype(
        {
            "names": ["type", "handle"],
            "formats": ["i4", [("fd", "i4")]],
            "offsets": [0, 8],
            "itemsize": 24,
        }
    )

    def __init__(self):
        self.moved, self.eligible = Counter(), Counter()
        self.misuse, self.submitted = [], []
        self.fault = lambda opcode, offset, size: None
        self.files, self.buffers, self._batches = {}, {}, {}
        self._numbers, self._random = itertools.count(1), random.Random(0)
        self.bar1, self._cancelled = 1 << 40, set()
        self.cuFileRead, self.cuFileWrite = (functools.partial(self._plain, n) for n in (0, 1))

    def handle_register(self, address):
        description = _at(address, self.descr_dtype)[0]
        assert description["type"] == 1
        self.files[handle := next(self._numbers)] = int(description["handle"]["fd"])
        return handle

    def handle_deregister(self, handle):
        del self.files[handle]

    def buf_register(self, address, size, flags):
        if sum(self.buffers.values()) + size > self.bar1:
            raise RuntimeError("GPU_MEMORY_PINNING_FAILED (5036)")
        self.buffers[address] = size

    def buf_deregister(self, address):
        del self.buffers[address]

    def batch_io_set_up(self, count):
        assert count <= 128
        self._batches[handle := next(self._numbers)] = count, []
        return handle

    def batch_io_destroy(self, handle):
        del self._batches[handle]

    def batch_io_submit(self, handle, count, address, flags):
        capacity, pending = self._batches[handle]
        entries = _at(address, self.io_params_dtype, count).tolist()
        for mode, ((_, offset, _, size),), file, _, _ in entries:
            if mode != 1 or file not in self.files or offset < 0 or not 0 < size <= 16 << 20:
                raise RuntimeError("one bad entry fails the whole submission")
        if pending or count > capacity:
            self.misuse.append("a batch handle was overfilled")
        pending += entries
        self.submitted.append(count)
        if sum(len(each) for _, each in list(self._batches.values())) > 64:
            self.misuse.append("more than 64 entries in flight hang compatibility mode")

    def batch_io_get_status(self, handle, least, count_address, events_address, timeout):
        """Ends only some of the entries, in any order. The I/O happens as late as it can."""
        count, pending = _at(count_address, np.uint32), self._batches[handle][1]
        if handle in self._cancelled:
            self._cancelled.remove(handle)
            ended = [(entry[-1], CANCELED, 0) for entry in pending]
            _at(events_address, self.io_events_dtype, len(ended))[:] = ended
            count[0], pending[:] = len(ended), []
            return
        self._random.shuffle(pending)
        ending = self._random.randint(least, min(int(count[0]), len(pending)))
        events = _at(events_address, self.io_events_dtype, int(count[0]))
        for number in range(ending):
            entry = pending.pop(0)
            events[number] = self._carry_out(*entry)
            if events[number]["status"] == PENDING:
                pending.append(entry)
        count[0] = ending

    def batch_io_cancel(self, handle):
        self._cancelled.add(handle)

    def _plain(self, opcode, file, base, size, offset, start):
        self.submitted.append("plain")
        result = self._carry_out(1, ((base, offset, start, size),), file, opcode, 0)[2]
        if result < 2**63:
            return result
        ctypes.set_errno(2**64 - result)
        return -1

    def _carry_out(self, mode, place, file, opcode, cookie):
        ((base, offset, start, size),) = place
        if outcome := self.fault(opcode, offset, size):
            return cookie, outcome[0], outcome[1] % 2**64
        is_registered = start + size <= self.buffers.get(base, 0)
        # The real library ignores the offset into an unregistered host buffer.
        address = base + start * is_registered
        descriptor, memory = self.files[file], _at(address, np.uint8, size)
        try:
            moved = (os.pwritev if opcode else os.preadv)(descriptor, [memory.data], offset)
        except OSError as error:
            return cookie, FAILED, 2**64 - error.errno
        is_direct = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
        direction = "write" if opcode else "read"
        self.moved[direction] += moved
        if is_direct and is_registered and not any(n % 4096 for n in (offset, size, address)):
            self.eligible[direction] += moved
        return cookie, COMPLETE, moved


class Entry(NamedTuple):
    """One transfer, as a double sees it."""

    offset: int
    size: int
    write: bool
    buffer: object
    handle: int = -1


class GatedEngine(PosixEngine):
    """Holds back the transfers for which `holds(entry)` is true. `served` has those let through."""

    depth = 64

    def __init__(self):
        self.holds = lambda entry: False
        self.held, self.served = [], []
        self._lock = threading.Lock()

    def tasks(self, buffer, transfers, write, pace):
        """A task for each transfer."""
        tasks = []
        for number, (_, offset, size, _, _) in enumerate(transfers.each()):
            for task in super().tasks(buffer, transfers.rows([number]), write, pace):
                entry = Entry(offset, size, write, buffer)
                task.move = functools.partial(self._move, entry, task.move)
                tasks.append(task)
        return tasks

    def _move(self, entry, move, handles):
        entry = entry._replace(handle=handles[0].descriptor)
        with self._lock:
            self.held = [*self.held, entry]
        while self.holds(entry):
            time.sleep(0.002)
        with self._lock:
            self.held = [each for each in self.held if each is not entry]
            self.served.append(entry._replace(buffer=None))
        move(handles)

    def open_gate(self):
        self.holds = lambda entry: False
