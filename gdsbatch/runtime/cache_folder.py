"""The disk cache's folder: one entry for each array, the size limit, and eviction."""

import fcntl
import json
import os
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gdsbatch.runtime.cache_settings import disk_folder, disk_limit
from gdsbatch.runtime.errors import StorageError
from gdsbatch.runtime.locks import Lock, try_lock
from gdsbatch.runtime.mounts import free_space, nearest_existing
from gdsbatch.runtime.sizes import format_size

# Part of each entry's name. Entries of other versions are never read, but are evicted as usual.
FORMAT_VERSION = 1
# Only folders with such a name are ever removed, so a wrong GDSBATCH_CACHE_DIR loses no data.
_ENTRY = re.compile(r"decoded-v\d+-[0-9a-f]{32}")
RECORD, _USERS = "record.json", "users"


@dataclass(frozen=True)
class CachedArray:
    """One entry of the cache: a folder with an array's decoded tiles and a JSON record of them."""

    path: Path

    @classmethod
    def of(cls, identity: str) -> "CachedArray":
        return cls(disk_folder() / f"decoded-v{FORMAT_VERSION}-{identity}")

    def record(self) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            if isinstance(record := json.loads((self.path / RECORD).read_bytes()), dict):
                return record
        return {}

    def files(self) -> dict[str, os.stat_result]:
        found = {}
        with suppress(OSError):
            for file in list(os.scandir(self.path)):
                with suppress(OSError):
                    found[file.name] = file.stat()
        return found

    def size(self) -> int:
        return sum(status.st_size for status in self.files().values())

    def last_used(self) -> float:
        with suppress(OSError):
            return self.path.stat().st_mtime
        return 0.0

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Hold a shared lock on the entry, so that it is not evicted to cache another array."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        with open(self.path / _USERS, "a+b") as file:
            try_lock(file.fileno(), fcntl.LOCK_SH)
            os.utime(self.path)
            yield

    def filling(self) -> AbstractContextManager[None]:
        """Lock the entry for writing tiles. Other processes wait, and then reuse those tiles."""
        return Lock(self.path / "filling").waited_for(self.last_used)

    @contextmanager
    def room_for(self, nbytes: int, source: str) -> Iterator[None]:
        """Evict idle entries until `nbytes` more fit, or raise `StorageError`.

        The whole cache is locked during the `with` block, in which the caller reserves the space.
        """
        with Lock(self.path.with_name("decoded.lock")).waited_for():
            sizes = {entry: entry.size() for entry in entries()}
            held = sum(sizes.values())
            most = min(disk_limit(), (free_space(self.path) + held) // 2)
            idle = [entry for entry in sizes if entry != self and entry.is_idle()]
            if (needed := nbytes + held - sum(sizes[entry] for entry in idle)) > most:
                raise StorageError(
                    f"it would take {format_size(needed)}, and may take {format_size(most)}: the "
                    "lesser of GDSBATCH_CACHE_SIZE and half of its disk's free space"
                )
            # These hold an older version of the same source, or were never filled.
            stale = [entry for entry in idle if entry.record().get("source", source) == source]
            for entry in dict.fromkeys(stale + idle):
                if entry in stale or held + nbytes > most:
                    entry.remove()
                    held -= sizes[entry]
            yield

    def is_idle(self) -> bool:
        with suppress(OSError), open(self.path / _USERS, "r+b") as file:
            return try_lock(file.fileno())
        return True

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def entries() -> list[CachedArray]:
    """All entries, least recently used first."""
    with suppress(OSError):
        paths = [path for path in disk_folder().iterdir() if _ENTRY.fullmatch(path.name)]
        return sorted(map(CachedArray, paths), key=CachedArray.last_used)
    return []


def _on_disk_of(path: Path) -> list[CachedArray]:
    """The entries on the same disk as `path`. Empty if `path` is itself in the cache."""
    disks = {nearest_existing(each).stat().st_dev for each in (path, disk_folder())}
    return entries() if len(disks) == 1 and not _ENTRY.fullmatch(path.parent.name) else []


def evictable_bytes(path: Path) -> int:
    """The bytes that evicting the cache would free on the disk of `path`."""
    return sum(entry.size() for entry in _on_disk_of(path))


class _Evictor:
    """Frees disk space for an output, which matters more than the cache: even entries in use go.

    `removals` counts the evicted entries, so that a writer can tell whether a retry may succeed.
    """

    def __init__(self) -> None:
        self.removals = 0
        self.renew_lock()

    def renew_lock(self) -> None:
        self._lock = threading.Lock()

    def __call__(self, path: Path, free: float = float("inf")) -> None:
        """Evict entries, idle ones first, until the disk of `path` has `free` bytes."""
        with self._lock:
            if free_space(path) >= free:
                return
            for entry in sorted(_on_disk_of(path), key=lambda each: not each.is_idle()):
                if free_space(path) < free:
                    entry.remove()
                    self.removals += 1


evict_for_output = _Evictor()
# A forked child may inherit the lock while another thread holds it.
os.register_at_fork(after_in_child=evict_for_output.renew_lock)
