"""What the output formats have in common."""

import ctypes
import errno
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from gdsbatch.mounts import is_in_memory
from gdsbatch.version import __version__

FORMAT_VERSION = 1

_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class Description:
    """A volume to be written."""

    shape: tuple[int, ...]
    dtype: np.dtype
    dataset: str = "/exchange/data"
    # The number of its first slice, when it is a part of a larger volume.
    first_slice: int = 0
    # More to record, as JSON values. `voxel_size` (mm) and `units` also go where viewers look.
    details: dict[str, Any] = field(default_factory=dict)
    # Adds other objects to an HDF5 output's open `h5py.File`.
    decorate: Callable[[Any], None] | None = None

    @property
    def slice_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def record(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "program": "gdsbatch",
            "version": __version__,
            "shape": list(self.shape),
            "first_slice": self.first_slice,
            **self.details,
        }


@dataclass(frozen=True)
class SliceMap:
    """Where slices go. It is picklable, so that other processes can attach to an output.

    Slot s holds `header` and then `slices_per_slot` slices, at `offsets[s]` of file
    `paths[files[s]]`. A `padded` slot is aligned, and owns the rest of its last block.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    paths: tuple[Path, ...]
    files: np.ndarray
    offsets: np.ndarray
    slices_per_slot: int
    padded: bool
    header: bytes = b""


class Format(Protocol):
    is_folder: bool

    def space(self, volume: Description) -> int:
        """The bytes that the output will take. Refuses a volume that the format cannot hold."""

    def lay_out(self, path: Path, volume: Description) -> SliceMap:
        """Create the output with its record, and reserve the space for its slices."""

    def read_record(self, path: Path) -> dict[str, Any] | None:
        """The record of an existing output, or None if this program did not write it."""

    def own_names(self, record: dict[str, Any]) -> set[str]:
        """The names of the files that this program writes in such a folder."""


def reserve(path: Path, size: int) -> None:
    """Give a file this size, and claim its blocks where that costs only metadata."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        # Not posix_fallocate, which writes every block where the file system cannot reserve.
        arguments = descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)
        if not is_in_memory(path) and _libc.fallocate(*arguments):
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
        if _libc.sync_file_range(descriptor, ctypes.c_int64(offset), ctypes.c_int64(size), 7):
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
