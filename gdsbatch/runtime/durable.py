"""Getting bytes and names onto the disk."""

import ctypes
import errno
import os
import re
import uuid
from pathlib import Path

from gdsbatch.runtime.mounts import is_in_memory

TEMPORARY = ".tmp"
# What `draft_of` adds to a name.
DRAFT = re.compile(r"\.[0-9a-f]{32}\.tmp$")

libc = ctypes.CDLL(None, use_errno=True)


def draft_of(path: Path) -> Path:
    """A name to write a file under until it is whole, which no other process will choose."""
    return path.with_name(f"{path.name}.{uuid.uuid4().hex}{TEMPORARY}")


def reserve(path: Path, size: int) -> None:
    """Give a file this size, and claim its blocks where that costs only metadata."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        # Not posix_fallocate, which writes every block where the file system cannot reserve.
        arguments = descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)
        if not is_in_memory(path) and libc.fallocate(*arguments):
            number = ctypes.get_errno()
            if number not in (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL):
                raise OSError(number, os.strerror(number))
        os.ftruncate(descriptor, size)
    finally:
        os.close(descriptor)


def write_back(path: Path, offset: int, size: int) -> None:
    """Wait until a range has left the page cache's dirty pages. That does not make it durable."""
    descriptor = os.open(path, os.O_WRONLY)
    try:
        if libc.sync_file_range(descriptor, ctypes.c_int64(offset), ctypes.c_int64(size), 7):
            number = ctypes.get_errno()
            if number != errno.ENOSYS:
                raise OSError(number, os.strerror(number))
    finally:
        os.close(descriptor)


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_at(path: Path, offset: int, data: bytes) -> None:
    """Change a few bytes of a file, durably."""
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)
    sync(path)


def write_whole(path: Path, data: bytes) -> None:
    """Replace a small file, so that a power cut leaves the old one or the new one."""
    temporary = path.with_name(path.name + TEMPORARY)
    temporary.write_bytes(data)
    sync(temporary)
    temporary.replace(path)
    sync(path.parent)
