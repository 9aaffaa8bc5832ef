"""What the output formats have in common."""

import errno
import functools
import json
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from gdsbatch.runtime.errors import InputError
from gdsbatch.version import __version__

FORMAT_VERSION = 1
# These say that a file is absent or is not what was expected. Others say only that a call failed.
_ABOUT_THE_FILE = (None, errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EINVAL)


@dataclass(frozen=True)
class _Slices:
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def slice_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


@dataclass(frozen=True)
class Description(_Slices):
    """A volume to be written."""

    dataset: str = "/exchange/data"
    # The number of its first slice, when it is a part of a larger volume.
    first_slice: int = 0
    # More to record, as JSON values. `voxel_size` (mm) and `units` also go where viewers look.
    details: dict[str, Any] = field(default_factory=dict)
    # Adds other objects to an HDF5 output's open `h5py.File`.
    decorate: Callable[[Any], None] | None = None
    # In a time series, the slices are those of this many volumes, one after another.
    time_points: int = 0
    # More attributes for an HDF5 output's dataset.
    attributes: dict[str, str] = field(default_factory=dict)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape that readers see. That of a series is (time, slices, y, x)."""
        if not self.time_points:
            return self.shape
        return self.time_points, self.shape[0] // self.time_points, *self.shape[1:]

    def record(self) -> dict[str, Any]:
        """The metadata stored in the output, which also marks it as written by this program."""
        return {
            "format_version": FORMAT_VERSION,
            "program": "gdsbatch",
            "version": __version__,
            "shape": list(self.stored_shape),
            "first_slice": self.first_slice,
            **({"time_points": self.time_points} if self.time_points else {}),
            **self.details,
        }


@dataclass(frozen=True)
class SliceMap(_Slices):
    """Where slices go. It is picklable, so that other processes can write to the output.

    A slot is a contiguous region of a file. Slot s holds `header` and then `slices_per_slot`
    slices, at `offsets[s]` of `paths[files[s]]`. A `padded` slot is aligned, and the rest of its
    last block is unused, so it can be written in whole blocks.
    """

    paths: tuple[Path, ...]
    files: np.ndarray
    offsets: np.ndarray
    slices_per_slot: int
    padded: bool
    header: bytes = b""
    # The next level of a pyramid, whose slices are half as high and wide.
    coarser: "SliceMap | None" = None
    # Each slice is a Blosc chunk, in a file that is made anew when it is written.
    is_compressed: bool = False

    def levels(self) -> list["SliceMap"]:
        return [self, *(self.coarser.levels() if self.coarser else [])]


class Format(Protocol):
    """An output format: one file, or a folder if `is_folder`. `path` is `OUT` or `OUT.partial`."""

    is_folder: bool = False
    # What whoever chooses this format should be told.
    notes: tuple[str, ...] = ()

    def space(self, volume: Description) -> int:
        """The bytes that the output will take. Refuses a volume that the format cannot hold."""

    def lay_out(self, path: Path, volume: Description) -> None:
        """Create the output with its record, and reserve the space for its slices."""

    def places(self, path: Path, volume: Description) -> SliceMap:
        """Where the slices go, in an output that `lay_out` has created."""

    def holds(self, places: SliceMap, indices: Iterable[int]) -> bool:
        """Whether a level's files are there, and long enough for these slices."""
        sizes = [path.stat().st_size for path in places.paths]
        for index in indices:
            slot, place = divmod(index, places.slices_per_slot)
            end = places.offsets[slot] + len(places.header) + (place + 1) * places.slice_bytes
            if end > sizes[places.files[slot]]:
                return False
        return True

    def read_record(self, path: Path) -> dict[str, Any] | None:
        """The record of an existing output, or None if this program did not write it."""

    def amend(self, path: Path, volume: Description) -> None:
        """Replace the record, durably. The new one may be longer."""

    def own_names(self, record: dict[str, Any] | None) -> set[str]:
        """The relative paths that this program writes in a folder with this record."""
        return set()


@contextmanager
def unless_damaged() -> Iterator[None]:
    """Leave the `with` block if a file is absent or not whole, but raise if the storage fails.

    The difference matters, since a partial output that is not whole is begun again.
    """
    try:
        yield
    except Exception as error:  # Each library raises many kinds for a damaged file.
        if isinstance(error, OSError) and error.errno not in _ABOUT_THE_FILE:
            raise


def padded_record(volume: Description, size: int | None = None) -> bytes:
    """The record as JSON, with spaces after it so that a small change fits in its place."""
    text = json.dumps(volume.record()).encode()
    return text.ljust(size or len(text) + 256)


def own_record(text: bytes | str, *keys: str) -> dict[str, Any] | None:
    """The record at `keys` in some JSON, if this program wrote it."""
    try:
        record = functools.reduce(operator.getitem, keys, json.loads(text))
    except (ValueError, TypeError, KeyError):
        return None
    return record if isinstance(record, dict) and record.get("program") == "gdsbatch" else None


def slice_names(first: int, count: int) -> list[str]:
    return [f"slice_{index:05d}.tif" for index in range(first, first + count)]


def time_point_names(count: int) -> list[str]:
    digits = max(len(str(count - 1)), 5)
    return [f"time_{index:0{digits}d}" for index in range(count)]


def slices_of(record: dict[str, Any]) -> range:
    """The numbers of an output's slices. In a series, every time point has the same ones."""
    first = record["first_slice"]
    return range(first, first + record["shape"][1 if "time_points" in record else 0])


def check_is_image_stack(volume: Description, what: str) -> None:
    if len(volume.shape) != 3 or volume.dtype.kind not in "iuf":
        raise InputError(
            f"{what} holds real numbers on three axes, not {volume.shape} {volume.dtype}"
        )


def one_slot(path: Path, volume: Description, offset: int) -> SliceMap:
    """The map of slices that follow each other in one file."""
    files, offsets = np.zeros(1, np.int64), np.array([offset])
    return SliceMap(volume.shape, volume.dtype, (path,), files, offsets, volume.shape[0], False)


def file_per_slice(
    paths: Iterable[Path], shape: tuple[int, ...], dtype: np.dtype, header: bytes = b""
) -> SliceMap:
    """The map of one file for each slice. Files with a header are padded to whole blocks."""
    files = np.arange(shape[0])
    return SliceMap(shape, dtype, tuple(paths), files, 0 * files, 1, bool(header), header)
