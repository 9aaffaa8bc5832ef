"""What every file format is reduced to: a grid of equal chunks, each stored as one extent."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gdsbatch.errors import InputError, reported_as
from gdsbatch.layouts.selection import Selection


@dataclass(frozen=True)
class File:
    """A file as it was when its layout was read. Offsets mean nothing in a replacement."""

    path: Path
    inode: int
    size: int
    modified: int

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "File":
        with reported_as(InputError, f"open {path}"):
            status = os.stat(path)
        return cls(Path(path).resolve(), status.st_ino, status.st_size, status.st_mtime_ns)


class Extents(NamedTuple):
    """The stored chunks, in the order of their row-major number in the grid.

    Bit i of `skipped` is set where filter i was not applied to that chunk.
    """

    chunk: np.ndarray
    file: np.ndarray
    offset: np.ndarray
    size: np.ndarray
    skipped: np.ndarray


class Fallback(NamedTuple):
    """A format library's own read, for what the engines cannot fetch, and why it is needed."""

    read: Callable[[Selection], np.ndarray]
    reason: str


@dataclass(frozen=True)
class Layout:
    """An array on disk. A contiguous one is a single chunk; edge chunks are stored full size."""

    name: str
    shape: tuple[int, ...]
    stored: np.dtype
    chunks: tuple[int, ...]
    files: tuple[File, ...]
    extents: Extents
    # In the order in which they were applied when writing.
    filters: tuple[str, ...] = ()
    # The value of elements whose chunk was never written.
    fill: complex = 0
    fallback: Fallback | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.stored.newbyteorder("=")

    def find(self, chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each chunk's place in `extents`, and whether it is stored at all."""
        known = self.extents.chunk
        if not len(known):
            return np.zeros_like(chunk), np.zeros(len(chunk), bool)
        place = np.minimum(known.searchsorted(chunk), len(known) - 1)
        return place, known[place] == chunk


def check_dtype(dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise InputError(f"{name} has type {dtype}; only numbers of up to 64 bits are supported")
