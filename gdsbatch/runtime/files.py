"""The identity of a file, so that a change to it can be noticed."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from gdsbatch.runtime.errors import InputError, StorageError, reported_as

# Seconds to wait before each new try. A network file system often answers again at once.
_PAUSES = (0.01, 0.1, 1.0)


@dataclass(frozen=True)
class File:
    """A file as it was when it was opened. Offsets read from it are invalid if it changes."""

    path: Path
    inode: int
    size: int
    modified: int
    # The ctime. Unlike `modified` it cannot be set back, but a chmod changes it too.
    changed: int = field(compare=False)
    device: int = field(compare=False)

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "File":
        with reported_as(InputError, f"open {path}"):
            status = os.stat(path)
        return cls.of(Path(path).resolve(), status)

    @classmethod
    def of(cls, path: Path, status: os.stat_result) -> "File":
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(path, status.st_ino, status.st_size, *times, status.st_dev)

    def is_unchanged(self) -> bool:
        """False if the file has changed or is gone. `StorageError` if the storage cannot tell."""
        for pause in _PAUSES:
            try:
                return self._matches()
            except OSError:
                time.sleep(pause)
        with reported_as(StorageError, f"tell whether {self.path} has changed"):
            return self._matches()

    def _matches(self) -> bool:
        try:
            return File.of(self.path, os.stat(self.path)) == self
        except (FileNotFoundError, NotADirectoryError):
            return False
