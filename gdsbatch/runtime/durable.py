"""Writing files so that they survive a power cut."""

import ctypes
import errno
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gdsbatch.runtime.mounts import is_in_memory

TEMPORARY = ".tmp"
# Matches the suffix that `draft_of` adds.
DRAFT = re.compile(r"\.[0-9a-f]{32}\.tmp$")

libc = ctypes.CDLL(None, use_errno=True)


def draft_of(path: Path) -> Path:
    """A unique temporary name for writing `path`. Rename the file once it is complete."""
    return path.with_name(f"{path.name}.{uuid.uuid4().hex}{TEMPORARY}")


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _check(returned: int, *unsupported: int) -> None:
    """Raise the error of a C call that failed, unless the call is merely unsupported."""
    if returned and (number := ctypes.get_errno()) not in (errno.ENOSYS, *unsupported):
        raise OSError(number, os.strerror(number))


def reserve(path: Path, size: int) -> None:
    """Give a file this size, and allocate its blocks if the file system can without writing."""
    with _opened(path, os.O_WRONLY | os.O_CREAT) as descriptor:
        if size and not is_in_memory(path):
            # Not posix_fallocate, which writes every block where the file system cannot reserve.
            returned = libc.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))
            _check(returned, errno.EOPNOTSUPP, errno.EINVAL)
        os.ftruncate(descriptor, size)


def write_back(path: Path, offset: int, size: int) -> None:
    """Write a range's dirty pages out of the page cache, and wait. Only `sync` makes it durable."""
    with _opened(path, os.O_WRONLY) as descriptor:
        _check(libc.sync_file_range(descriptor, ctypes.c_int64(offset), ctypes.c_int64(size), 7))


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's names, durable."""
    with _opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def write_at(path: Path, offset: int, data: bytes) -> None:
    """Change a few bytes of a file, durably."""
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)
    sync(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which then replaces `path`, or is removed on failure.

    A power cut leaves either the old file or the new one.
    """
    temporary = path.with_name(path.name + TEMPORARY)
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise
    sync(path.parent)


def write_whole(path: Path, data: bytes) -> None:
    """Replace a small file atomically."""
    with replacing(path) as temporary:
        temporary.write_bytes(data)
