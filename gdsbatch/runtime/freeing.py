"""Freeing things without holding anything else up.

Two waits must be kept out of the wrong threads. A finalizer runs in whichever thread the garbage
collector interrupts, so it may not wait for I/O. And freeing GPU memory waits for every running
kernel, so it may not happen while a kernel is itself waiting for the host.
"""

import _thread
import gc
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_lock = threading.Lock()
_holds = 0
_was_collecting = False
_unfreed: deque[Any] = deque()


def in_background(close: Callable[[], None]) -> None:
    """Call `close` in a new thread, unless the interpreter is ending. A finalizer may use this."""
    # `threading.Thread.start` takes locks, which the interrupted thread may be holding.
    with suppress(RuntimeError):
        _thread.start_new_thread(close, ())


def when_collected(owner: object, close: Callable[[], None]) -> weakref.finalize:
    """Call `close` in a new thread once `owner` has been collected, but not at exit."""
    finalizer = weakref.finalize(owner, in_background, close)
    finalizer.atexit = False
    return finalizer


def free(memory: list[Any]) -> None:
    """Empty a list of the last references to some GPU memory, as soon as that is safe."""
    if _holds:
        _unfreed.extend(memory)
    memory.clear()


@contextmanager
def nothing_freed() -> Iterator[None]:
    """Put off `free`, and garbage collection, until every such block has ended."""
    global _holds, _was_collecting
    with _lock:
        _was_collecting = _was_collecting if _holds else gc.isenabled()
        _holds += 1
        gc.disable()
    try:
        yield
    finally:
        with _lock:
            _holds -= 1
            if not _holds:
                _unfreed.clear()
                if _was_collecting:
                    gc.enable()
