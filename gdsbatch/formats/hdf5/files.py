"""Opening HDF5 files, and finding those that links and virtual datasets name."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gdsbatch.runtime.errors import Error, InputError
from gdsbatch.runtime.locks import UNSUPPORTED

# What h5py raises for a file or an object that it cannot open.
H5PY_ERRORS = OSError, RuntimeError, KeyError
# How a superblock begins, and the bit of its status that h5py has no way to ask for.
_SIGNATURE, _SWMR_WRITE = b"\x89HDF\r\n\x1a\n", 4


@contextmanager
def open_hdf5(path: Path, **options: Any) -> Iterator[h5py.File]:
    """Open a file for reading, with an `InputError` that says why when that fails."""
    with explained(path), open_file(path, **options) as file:
        yield file


def is_being_written(path: Path) -> bool:
    """Whether a writer has it open in SWMR mode, or died with it open. It is readable then."""
    with suppress(OSError), open(path, "rb") as file:
        # A user block before the superblock is a power of two long.
        for offset in (0, *(1 << n for n in range(9, 21))):
            file.seek(offset)
            if len(head := file.read(12)) < 12 or head.startswith(_SIGNATURE):
                return len(head) == 12 and head[8] >= 3 and bool(head[11] & _SWMR_WRITE)
    return False


def open_file(path: Path, **options: Any) -> h5py.File:
    """Open a file for reading. Its lock is respected, unless the mount has no locks."""
    if is_being_written(path):
        options |= {"swmr": True}
    try:
        return h5py.File(path, "r", **options)
    except OSError as error:
        # The second case: this process has the file open without a lock, and HDF5 wants no mix.
        if error.errno not in UNSUPPORTED and "locking flag values" not in str(error):
            raise
    return h5py.File(path, "r", locking=False, **options)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn h5py's errors into an `InputError` that says what is wrong with the file."""
    try:
        yield
    except Error:
        raise
    except H5PY_ERRORS as error:
        raise InputError(f"cannot read {path}: {_reason(path, error)}") from error


def _reason(path: Path, error: Exception) -> str:
    number = getattr(error, "errno", None)
    if number == errno.EAGAIN:
        return "it is locked by a program that is still writing it"
    if number in UNSUPPORTED:
        return "its file system refuses locks; set HDF5_USE_FILE_LOCKING=FALSE"
    if number:
        return os.strerror(number)
    if "already open for write" in str(error):
        return (
            "it is locked by a program that is still writing it, or that died before closing it "
            "(then `h5clear -s` unlocks it)"
        )
    if not h5py.is_hdf5(path):
        return "it is not an HDF5 file, nor named .tif, .npy or .mrc (raw needs `raw_shape=`)"
    return f"it is damaged or incomplete ({error})"


def locate(name: str, home: Path, variable: str) -> Path | None:
    """The file that HDF5 opens where `home` refers to `name`. `variable` lists more folders."""
    given = Path(name)
    if given.is_absolute():
        if given.exists():
            return given
        given = Path(given.name)
    listed = os.environ.get(variable, "").replace("${ORIGIN}", str(home.parent)).split(":")
    for folder in [*map(Path, filter(None, listed)), home.parent, Path()]:
        if (place := folder / given).exists():
            return place.absolute()
    place = home.resolve().parent / given
    return place if place.exists() else None


def read_indices(dataset: Any, axes: Sequence[np.ndarray]) -> np.ndarray:
    """The outer product of any indices along each axis, read by h5py."""
    # h5py takes rising slices and one rising list. So read what encloses the indices, then pick.
    key: list[Any] = []
    picks = []
    for indices in axes:
        rising, pick = np.unique(indices, return_inverse=True)
        steps = np.diff(rising)
        if (steps == steps[:1]).all():
            key.append(slice(rising[0], rising[-1] + 1, steps[0] if len(steps) else 1))
        elif all(isinstance(each, slice) for each in key):
            key.append(rising)
        else:
            key.append(slice(rising[0], rising[-1] + 1))
            pick = indices - rising[0]
        picks.append(pick)
    values = np.asarray(dataset[tuple(key)])
    for axis, pick in enumerate(picks):
        if not np.array_equal(pick, np.arange(values.shape[axis])):
            values = values.take(pick, axis)
    return values
