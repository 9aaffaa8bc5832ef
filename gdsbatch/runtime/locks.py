"""File locks. The kernel drops one when its holder dies, so none is ever stale."""

import errno
import fcntl
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gdsbatch.runtime.errors import StorageError

_PATIENCE = 60.0


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems are mounted without locks.
        return error.errno in (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK)
    return True


class Lock:
    """One holder at a time. Its file exists only while it is held, or after a kill."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    @property
    def is_held(self) -> bool:
        return self._descriptor is not None

    def take(self) -> bool:
        while self._descriptor is None:
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            if not try_lock(descriptor):
                os.close(descriptor)
                return False
            # The last holder may have unlinked the file between our open and our lock.
            if os.fstat(descriptor).st_nlink:
                self._descriptor = descriptor
            else:
                os.close(descriptor)
        return True

    @contextmanager
    def waited_for(self, progress: Callable[[], object] = bool) -> Iterator[None]:
        """Hold it, unless its holder lets a minute pass with no change in `progress`."""
        seen, since = None, time.monotonic()
        while not self.take():
            if seen != (seen := progress()):
                since = time.monotonic()
            elif time.monotonic() - since > _PATIENCE:
                raise StorageError(f"another process holds {self.path}, and seems to be stuck")
            time.sleep(0.02)
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        if self._descriptor is not None:
            if not os.fstat(self._descriptor).st_size:
                self.path.unlink(missing_ok=True)
            os.close(self._descriptor)
            self._descriptor = None


@dataclass(frozen=True)
class Permit:
    """Lets other processes write to an output, until it is revoked.

    They write only under a shared lock on a file that holds their token. Revoking empties that
    file and then takes its exclusive lock, which shows that no write is under way or can begin.
    """

    path: Path
    token: bytes

    @classmethod
    def issue(cls, path: Path) -> "Permit":
        permit = cls(path, uuid.uuid4().bytes)
        path.write_bytes(permit.token)
        return permit

    @contextmanager
    def in_use(self) -> Iterator[None]:
        refusal = StorageError(
            f"{self.path} gives no leave to write: the job has ended, or this process does not "
            "share its file system"
        )
        if not self.path.exists():
            raise refusal
        with self.path.open("rb") as file:
            if not try_lock(file.fileno(), fcntl.LOCK_SH) or file.read() != self.token:
                raise refusal
            yield


def revoke(path: Path, seconds: float) -> bool:
    """End a permit. False if a holder is still in the middle of a write after this long."""
    with open(path, "wb") as file:
        deadline = time.monotonic() + seconds
        while not try_lock(file.fileno()):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
    return True
