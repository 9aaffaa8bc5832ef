"""A group with one dataset for each frame, named as the files of a series are."""

import fnmatch
import functools
import math
from collections.abc import Sequence
from pathlib import Path

import h5py
import numpy as np

from gdsbatch.formats.frames import Frame, Storage, stack_frames
from gdsbatch.formats.hdf5.datasets import own_layout
from gdsbatch.formats.hdf5.files import open_hdf5
from gdsbatch.formats.layout import Layout
from gdsbatch.formats.names import MOST_FILES, TIFF_SUFFIXES
from gdsbatch.runtime.errors import InputError, StorageError, reported_as


def frame_group(file: h5py.File, dataset: str | None) -> tuple[str, list[str]] | None:
    """The group of frames that `dataset` names, or the file's only group; and its frames' names.

    `dataset` may end in a pattern for those names. None if there is no such group.
    """
    name, _, pattern = (dataset or "").strip("/").partition("/")
    if not name and len(file) == 1:
        (name,) = file
    if not (name + pattern).isprintable():
        return None
    if not name or not isinstance(file.get(name, getlink=True), h5py.HardLink):
        return None
    group = file[name]
    if not isinstance(group, h5py.Group) or not 1 < len(group) <= MOST_FILES:
        return None
    if pattern and pattern in group:
        return None
    frames = [each for each in group if each.lower().endswith(TIFF_SUFFIXES)]
    return (name, frames) if (frames := fnmatch.filter(frames, pattern or "*")) else None


def group_layout(file: h5py.File, group: str, names: Sequence[str | None], label: str) -> Layout:
    """These datasets of a group, as one array. None stands for a frame that is missing."""
    path = Path(file.filename).absolute()
    frames = [_frame(file, path, f"{group}/{name}") if name else None for name in names]
    if not any(frames):
        raise InputError(f"the frames of {label} are missing: none was written")
    return stack_frames(frames, label)


def _frame(file: h5py.File, path: Path, name: str) -> Frame | None:
    dataset, label = file.get(name), f"{file.filename}::{name}"
    shape = getattr(dataset, "shape", None) or ()
    if len(shape) < 2 or math.prod(shape[:-2]) != 1 or not math.prod(shape):
        raise InputError(f"{label} is not one frame")
    own = own_layout(dataset, label, None)
    extents, reason = own.extents, own.fallback.reason if own.fallback else ""
    if len(extents.chunk) < math.prod(own.grid):
        return None
    if extents.skipped.any() or math.prod(own.chunks[:-2]) > 1:
        reason = reason or "chunks that are not all stored alike"
    storage = Storage(own.stored, own.chunks[-2:], own.filters, reason, "h5py")
    read = functools.partial(_read_frame, path, name)
    offsets, sizes = extents.offset.tolist(), extents.size.tolist()
    return Frame(own.files[0], label, shape[-2:], storage, offsets, sizes, read)


def _read_frame(path: Path, name: str) -> np.ndarray:
    with open_hdf5(path) as file, reported_as(StorageError, f"read {path}::{name}"):
        pixels = file[name][()]
    return pixels.reshape(pixels.shape[-2:])
