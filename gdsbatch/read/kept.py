"""The Fetchers that `read_ranges` keeps between calls. Setting one up costs more than a small read.

A Fetcher serves one call at a time, and only while its file is exactly as it was.
"""

import atexit
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from gdsbatch.read.fetcher import Fetcher
from gdsbatch.runtime import forking
from gdsbatch.runtime.device import Device
from gdsbatch.runtime.files import File

_MOST_KEPT = 4
# After this long without a call, a file is closed: if it has been deleted, it still takes space.
_IDLE_SECONDS = 2.0


class Setup(NamedTuple):
    """The arguments of a `Fetcher`, after its files."""

    device: Device
    engine: str
    size: int
    buffers: int


@dataclass(eq=False)
class _Kept:
    file: File
    setup: Setup
    fetcher: Fetcher
    # When its file is to be closed, or None if that has been done.
    expires: float | None = None

    def is_of(self, file: File) -> bool:
        ours = self.file
        return (ours, ours.changed, ours.device) == (file, file.changed, file.device)


class KeptFetchers:
    """The few idle Fetchers that were used last. Any thread may use it."""

    def __init__(self) -> None:
        self._begin()

    def _begin(self) -> None:
        self._idle: list[_Kept] = []
        self._lock = threading.Lock()
        self._is_watched = False

    def after_fork(self) -> None:
        forking.set_aside(self._idle)
        self._begin()

    @contextmanager
    def borrowed(self, file: File, setup: Setup) -> Iterator[Fetcher]:
        """A Fetcher for the length of a block. After an error it is not kept."""
        kept = self._take(file, setup) or _Kept(file, setup, Fetcher([file], *setup))
        try:
            yield kept.fetcher
        except BaseException:
            kept.fetcher.close()
            raise
        kept.expires = time.monotonic() + _IDLE_SECONDS
        with self._lock:
            self._idle.append(kept)
            surplus, self._idle = self._idle[:-_MOST_KEPT], self._idle[-_MOST_KEPT:]
            if not self._is_watched:
                threading.Thread(target=self._watch, name="gdsbatch-kept", daemon=True).start()
                self._is_watched = True
        _close(surplus)

    def clear(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        _close(idle)

    def _take(self, file: File, setup: Setup) -> _Kept | None:
        with self._lock:
            of_path = [each for each in self._idle if each.file.path == file.path]
            stale = [each for each in of_path if not each.is_of(file)]
            found = next((e for e in of_path if e not in stale and e.setup == setup), None)
            self._idle = [each for each in self._idle if each is not found and each not in stale]
        _close(stale)
        return found

    def _watch(self) -> None:
        """Close idle files. The staging stays: freeing GPU memory would wait for any kernel."""
        while True:
            time.sleep(_IDLE_SECONDS / 2)
            with self._lock:
                now = time.monotonic()
                expired = [each for each in self._idle if each.expires and each.expires < now]
                for each in expired:
                    each.expires = None
                is_done = not any(each.expires for each in self._idle)
                self._is_watched = not is_done
            while expired:
                expired.pop().fetcher.close_idle_files()
            if is_done:
                return


def _close(entries: list[_Kept]) -> None:
    for each in entries:
        each.fetcher.close()


fetchers = KeptFetchers()
os.register_at_fork(after_in_child=fetchers.after_fork)
atexit.register(fetchers.clear)
