"""File locks. The system releases one when its process dies, so none is ever stale.

Each lock is taken in two ways. An `fcntl` lock holds between the nodes of a cluster, where `flock`
often does not (GPFS, BeeGFS). `flock` keeps out release 0.1.0, which takes no other.
"""

import errno
import fcntl
import os
import struct
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path

from gdsbatch.runtime.errors import StorageError

# What a mount without locks answers. 524 is the kernel's own ENOTSUPP, which has no name in C.
UNSUPPORTED = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK, 524)
# Linux's F_OFD_SETLK, which some builds of Python lack. Its lock belongs to the open file. That of
# F_SETLK belongs to the process, so it would let other threads in, and end at any `close`.
_SET_LOCK = 37
_STUCK_SECONDS = 60.0


class _Answer(Enum):
    GRANTED = auto()
    HELD_BY_ANOTHER = auto()
    NO_LOCKS = auto()


def _ask(call: Callable[[], object]) -> _Answer:
    try:
        call()
    except OSError as error:
        is_held = error.errno in (errno.EAGAIN, errno.EACCES)
        return _Answer.HELD_BY_ANOTHER if is_held else _Answer.NO_LOCKS
    return _Answer.GRANTED


def _lock(descriptor: int, kind: int) -> _Answer:
    # A `struct flock` for the whole file.
    mode = fcntl.F_WRLCK if kind == fcntl.LOCK_EX else fcntl.F_RDLCK
    whole = struct.pack("hhqqi0q", mode, os.SEEK_SET, 0, 0, 0)

    def across_nodes() -> _Answer:
        return _ask(lambda: fcntl.fcntl(descriptor, _SET_LOCK, whole))

    here = _ask(lambda: fcntl.flock(descriptor, kind | fcntl.LOCK_NB))
    if here is _Answer.HELD_BY_ANOTHER:
        return here
    if (everywhere := across_nodes()) is _Answer.HELD_BY_ANOTHER:
        # Some network file systems make both kinds one, so the holder may be our own `flock`.
        _ask(lambda: fcntl.flock(descriptor, fcntl.LOCK_UN))
        return across_nodes()
    return here if everywhere is _Answer.NO_LOCKS else everywhere


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    """Lock an open file without waiting. False only if another holds a conflicting lock.

    The file must be open for writing, or for reading if `kind` is `LOCK_SH`.
    """
    return _lock(descriptor, kind) is not _Answer.HELD_BY_ANOTHER


class Lock:
    """An exclusive lock between processes. Its file exists only while held, or after a kill."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # False once it has been taken on a mount without locks, where it keeps nobody out.
        self.is_enforced = True
        self._descriptor: int | None = None

    @property
    def is_held(self) -> bool:
        return self._descriptor is not None

    def take(self) -> bool:
        """Acquire the lock without waiting. False if another process holds it."""
        while self._descriptor is None:
            descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                if (answer := _lock(descriptor, fcntl.LOCK_EX)) is _Answer.HELD_BY_ANOTHER:
                    return False
                # The last holder may have unlinked the file between our open and our lock.
                with suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(descriptor), os.stat(self.path)):
                        self._descriptor = descriptor
                        self.is_enforced = answer is _Answer.GRANTED
            finally:
                if self._descriptor is None:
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
