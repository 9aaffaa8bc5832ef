"""File locks (`flock`). The system releases one when its process dies, so none is ever stale."""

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

_STUCK_SECONDS = 60.0


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    """Lock an open file without waiting. False if another process holds a conflicting lock."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems are mounted without lock support. There, go on without a lock.
        return error.errno in (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK)
    return True


class Lock:
    """An exclusive lock between processes. Its file exists only while held, or after a kill."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor: int | None = None

    @property
    def is_held(self) -> bool:
        return self._descriptor is not None

    def take(self) -> bool:
        """Acquire the lock without waiting. False if another process holds it."""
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
        """Wait for the lock and hold it during the `with` block.

        Raises `StorageError` if the value of `progress()` stays the same for a minute of waiting.
        """
        seen, since = None, time.monotonic()
        while not self.take():
            if seen != (seen := progress()):
                since = time.monotonic()
            elif time.monotonic() - since > _STUCK_SECONDS:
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
    """A revocable lease that lets worker processes write to an output.

    The lease is a file that contains a random token. For each write, a worker takes a shared lock
    on the file and checks the token. `revoke` empties the file and then takes the exclusive lock;
    once it has that, no write is in progress and no new one can start.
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
        """Hold the lease during one write. Raises `StorageError` if it has been revoked."""
        refusal = StorageError(
            f"{self.path} holds no valid write lease: the job has ended, or this process does "
            "not share its file system"
        )
        if not self.path.exists():
            raise refusal
        with self.path.open("rb") as file:
            if not try_lock(file.fileno(), fcntl.LOCK_SH) or file.read() != self.token:
                raise refusal
            yield


def revoke(path: Path, seconds: float) -> bool:
    """Revoke the `Permit` at `path`. False if a worker is still writing after `seconds`."""
    with open(path, "wb") as file:
        deadline = time.monotonic() + seconds
        while not try_lock(file.fileno()):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
    return True
