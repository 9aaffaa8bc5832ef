"""Whether a file's bytes are already in memory."""

import ctypes
import errno
import os
import random
from pathlib import Path

from gdsbatch.runtime.durable import libc

_SAMPLES = 12
_RWF_NOWAIT = 8


def is_cached(path: Path) -> bool:
    """Whether nearly all of a file is in the page cache, judged by non-blocking sample reads."""
    with open(path, "rb", buffering=0) as file:
        size, misses = os.fstat(file.fileno()).st_size, 0
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        byte = ctypes.c_char()
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
        # A miss brings its page in, so the places must differ from call to call.
        places = random.Random()
        for _ in range(_SAMPLES):
            offset = ctypes.c_int64(places.randint(0, size))
            # Conda's Python is built without this call, so `os.preadv` takes no flags there.
            if libc.preadv2(file.fileno(), vector, 1, offset, _RWF_NOWAIT) < 0:
                misses += 1
                if misses > 1 or ctypes.get_errno() != errno.EAGAIN:
                    return False
    return True
