"""Stand-ins for what a test machine lacks: cuFile, and storage that can be held up."""

import ctypes
import fcntl
import itertools
import os
import random
import threading
from collections import Counter

import numpy as np

from gdsbatch.transport.engines.posix import PosixEngine

COMPLETE, FAILED, CANCELED = 16, 64, 8


def _at(address, dtype, count=1):
    size = np.dtype(dtype).itemsize * count
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype)


class CufileDouble:
    """`cuda.bindings.cufile` on host memory, with the real library's awkward behaviours.

    `moved` counts bytes by direction, and `eligible` those that real hardware could move by DMA.
    `fault(opcode, offset, size)` may return a (status, ret) to report instead of doing the I/O.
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

    def handle_register(self, address):
        description = _at(address, self.descr_dtype)[0]
        assert description["type"] == 1
        self.files[handle := next(self._numbers)] = int(description["handle"]["fd"])
        return handle

    def handle_deregister(self, handle):
        del self.files[handle]

    def buf_register(self, address, size, flags):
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
        if sum(len(each) for _, each in self._batches.values()) > 64:
            self.misuse.append("more than 64 entries in flight hang compatibility mode")

    def batch_io_get_status(self, handle, least, count_address, events_address, timeout):
        """Ends only some of the entries, in any order. The I/O happens as late as it can."""
        count, pending = _at(count_address, np.uint32), self._batches[handle][1]
        self._random.shuffle(pending)
        ending = self._random.randint(least, min(int(count[0]), len(pending)))
        events = _at(events_address, self.io_events_dtype, int(count[0]))
        for number in range(ending):
            events[number] = self._carry_out(*pending.pop())
        count[0] = ending

    def batch_io_cancel(self, handle):
        self.fault = lambda *_: (CANCELED, 0)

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


class GatedEngine(PosixEngine):
    """Holds back the entries for which `holds(entry)` is true, until the gate is opened."""

    depth = 64

    def __init__(self):
        super().__init__()
        self.holds = lambda entry: False
        self.held, self.cancelled = [], []
        self._lock = threading.Lock()

    def submit(self, entries):
        with self._lock:
            self.held += entries

    def poll(self, seconds):
        with self._lock:
            passing = [entry for entry in self.held if not self.holds(entry)]
            self.held = [entry for entry in self.held if entry not in passing]
        super().submit(passing)
        return super().poll(seconds)

    def cancel(self, entries):
        self.cancelled += entries

    def open_gate(self):
        self.holds = lambda entry: False
