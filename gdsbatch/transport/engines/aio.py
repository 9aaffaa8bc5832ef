"""Many reads in one system call, through Linux's own asynchronous I/O (`linux/aio_abi.h`)."""

import ctypes
import errno
import os
import platform
import sys
from collections.abc import Sequence

from gdsbatch.runtime.durable import libc

# The C library has no names for these calls, and their numbers differ between processors.
IS_KNOWN = platform.machine() == "x86_64" and sys.maxsize > 1 << 32
_SETUP, _GET_EVENTS, _SUBMIT = 206, 208, 209
# The 64-bit words in an `iocb` and in an `io_event`.
_REQUEST, _EVENT = 8, 4


def _call(*arguments: int) -> int:
    while (result := libc.syscall(*map(ctypes.c_long, arguments))) < 0:
        if (number := ctypes.get_errno()) != errno.EINTR:
            raise OSError(number, os.strerror(number))
    return result


class Context:
    """One thread's AIO context, for up to `most` reads at once. It is never destroyed."""

    def __init__(self, most: int) -> None:
        context = ctypes.c_long(0)
        _call(_SETUP, most, ctypes.addressof(context))
        self._context = context.value
        self._requests = (ctypes.c_int64 * (_REQUEST * most))()
        self._events = (ctypes.c_int64 * (_EVENT * most))()
        first = ctypes.addressof(self._requests)
        self._places = (ctypes.c_int64 * most)(*(first + 8 * _REQUEST * n for n in range(most)))

    def read(self, reads: Sequence[tuple[int, int, int, int]]) -> list[int]:
        """Carry out each (descriptor, address, size, offset), and wait until all have ended.

        Returns the bytes that each got, which is 0 for one that failed or could not start.
        """
        self._requests[: _REQUEST * len(reads)] = [
            word
            for number, (descriptor, address, size, offset) in enumerate(reads)
            for word in (number, 0, descriptor << 32, address, size, offset, 0, 0)
        ]
        moved = [0] * len(reads)
        try:
            left = _call(_SUBMIT, self._context, len(reads), ctypes.addressof(self._places))
        except OSError:
            return moved
        while left:
            ended = _call(_GET_EVENTS, self._context, left, left, ctypes.addressof(self._events), 0)
            for at in range(0, _EVENT * ended, _EVENT):
                moved[self._events[at]] = max(self._events[at + 2], 0)
            left -= ended
        return moved
