"""The common description of every format: a grid of equal chunks, each stored as one extent.

An extent is a contiguous range of bytes in a file.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from gdsbatch.formats.codecs import Filter
from gdsbatch.formats.selection import Selection
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.files import File

MOST_CHUNKS, MOST_BYTES = 1 << 26, 1 << 50
_LISTED_DATASETS = 12


class Extents(NamedTuple):
    """The stored chunks, in the order of their row-major number in the grid.

    Bit i of `skipped` is set where filter i was not applied to that chunk.
    """

    chunk: np.ndarray
    file: np.ndarray
    offset: np.ndarray
    size: np.ndarray
    skipped: np.ndarray

    @classmethod
    def of(cls, chunk: Any, offset: Any, size: Any, file: Any = 0, skipped: Any = 0) -> "Extents":
        """From columns in any order of chunks. One number serves for a whole column."""
        order = np.argsort(chunk)
        columns = (np.asarray(each, np.int64) for each in (chunk, file, offset, size, skipped))
        return cls(*(each[order] if each.ndim else each.repeat(len(order)) for each in columns))


class Fragments(NamedTuple):
    """The pieces of uncompressed chunks that are not each one range of their file.

    With the stored chunks laid end to end, piece i begins at byte `start[i]` of them.
    """

    start: np.ndarray
    offset: np.ndarray


class Fallback(NamedTuple):
    """Reads through the format's library what the engines cannot, and says why that is needed."""

    read: Callable[[Selection], np.ndarray]
    library: str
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
    filters: tuple[Filter, ...] = ()
    # The value of elements whose chunk was never written.
    fill: complex = 0
    fallback: Fallback | None = None
    # The axes in storage order, outermost first. Empty for the usual C order.
    order: tuple[int, ...] = ()
    # What a missing chunk means: lost data, a gap between a virtual dataset's sources, or all
    # `fill`.
    holes: Literal["lost", "gaps", "fill"] = "lost"
    # The corrections to our reading that apply to this array, as {what was corrected: revision}.
    # Results that were computed before one of them must not be mixed with later ones.
    revisions: Mapping[str, int] = field(default_factory=dict)
    # Whether each value's top bit is stored inverted, which is how FITS holds unsigned numbers.
    flips_sign: bool = False
    # Where chunks are in pieces. A chunk's extent then has the offset of its first piece.
    fragments: Fragments | None = None
    # Values computed from the layout and shared by its readers, such as its decoder and cache key.
    memo: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_dtype(self.stored, self.name)
        count_chunks(self.shape, self.chunks, self.name)

    @property
    def dtype(self) -> np.dtype:
        return self.stored.newbyteorder("=")

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.stored.itemsize

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of chunks along each axis."""
        return tuple(-(-n // c) for n, c in zip(self.shape, self.chunks, strict=True))

    def find(self, chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each chunk's index in `extents`, and whether it is stored at all."""
        known = self.extents.chunk
        if not len(known):
            return np.zeros_like(chunk), np.zeros(len(chunk), bool)
        place = np.minimum(known.searchsorted(chunk), len(known) - 1)
        return place, known[place] == chunk

    def read_since(self, before: File) -> "Layout":
        """`before` is a file as it was before its header was read.

        If it has changed since, the header may be stale, so it must not pass for unchanged later.
        """
        if before in self.files:
            return self
        earlier = (
            replace(file, inode=before.inode, modified=before.modified)
            if file.path == before.path
            else file
            for file in self.files
        )
        return replace(self, files=tuple(earlier))

    def some_holes(self, most: int) -> np.ndarray:
        """The numbers of up to `most` chunks that are not stored, evenly spread among those."""
        known = self.extents.chunk
        count = math.prod(self.grid) - len(known)
        ranks = np.linspace(0, count - 1, min(count, most)).astype(np.int64)
        # Before stored chunk i lie known[i] - i holes.
        return ranks + (known - np.arange(len(known))).searchsorted(ranks, "right")


def count_chunks(shape: tuple[int, ...], chunks: tuple[int, ...], name: str) -> int:
    """The number of chunks. A grid over the limits is refused before anything is allocated."""
    if min(chunks, default=1) < 1 or max(math.prod(shape), math.prod(chunks)) > MOST_BYTES:
        raise InputError(f"{name} is {shape} in chunks of {chunks}; the limit is 2^50 elements")
    count = math.prod(-(-extent // width) for extent, width in zip(shape, chunks, strict=True))
    if count > MOST_CHUNKS:
        raise InputError(f"{name} has {count} chunks of {chunks}; the limit is {MOST_CHUNKS}")
    return count


def chunk_numbers(places: np.ndarray, shape: tuple[int, ...], chunks: tuple[int, ...]) -> Any:
    """The row-major numbers of chunks, from their places in the grid: one row for each chunk."""
    grid = [-(-extent // width) for extent, width in zip(shape, chunks, strict=True)]
    return places @ np.array([math.prod(grid[axis + 1 :]) for axis in range(len(grid))], np.int64)


def choose_dataset(path: Any, name: str | None, shapes: dict[str, tuple[int, ...]]) -> str:
    """When the wanted dataset is absent: the file's only one, or an error that lists them."""
    if name is None and len(shapes) == 1:
        return next(iter(shapes))
    largest = sorted(shapes, key=lambda key: -math.prod(shapes[key]))[:_LISTED_DATASETS]
    listed = ", ".join(f"{key} {shapes[key]}" for key in largest)
    raise InputError(
        f"{path} has no dataset {name or '/exchange/data'}. "
        f"Choose one with `dataset=`: {listed or 'none'}"
    )


def check_dtype(dtype: np.dtype, name: str) -> None:
    if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise InputError(f"{name} has type {dtype}; only numbers of up to 64 bits are supported")
