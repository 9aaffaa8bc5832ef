"""Stacking 2-D images, from many files or many pages of one, into one layout."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gdsbatch.formats.codecs import Filter
from gdsbatch.formats.layout import Extents, Fallback, Layout, count_chunks
from gdsbatch.formats.selection import Selection
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.files import File


class Storage(NamedTuple):
    stored: np.dtype
    chunk: tuple[int, ...]
    filters: tuple[Filter, ...] = ()
    # What keeps the engines from reading it, if anything does.
    obstacle: str = ""


class Frame(NamedTuple):
    """A 2-D image, and where each of its chunks lies. A chunk of no size was never written."""

    file: File
    name: str
    shape: tuple[int, ...]
    storage: Storage
    offsets: Sequence[int]
    sizes: Sequence[int]
    # The format library's own read.
    read: Callable[[], np.ndarray] | None = None


def stack_frames(frames: Sequence[Frame | None], name: str) -> Layout:
    present = {index: frame for index, frame in enumerate(frames) if frame}
    usual = list(present.values())[len(present) // 2]
    native, storage = usual.storage.stored.newbyteorder("="), usual.storage
    obstacle = storage.obstacle
    for frame in present.values():
        if (frame.shape, frame.storage.stored.newbyteorder("=")) != (usual.shape, native):
            raise InputError(
                f"{frame.name} is {frame.shape} {frame.storage.stored.name}, but {usual.name} "
                f"is {usual.shape} {native}: the frames of {name} must be alike"
            )
        if frame.storage != storage:
            obstacle = obstacle or "frames that are not all stored alike"
    shape, chunks = (len(frames), *usual.shape), (1, *(usual.shape if obstacle else storage.chunk))
    count_chunks(shape, chunks, name)
    files = {file: n for n, file in enumerate(dict.fromkeys(f.file for f in present.values()))}
    numbers = np.array([files[frame.file] for frame in present.values()])[:, None]
    offsets = np.array([[0] if obstacle else frame.offsets for frame in present.values()], np.int64)
    sizes = np.array([[1] if obstacle else frame.sizes for frame in present.values()], np.int64)
    chunk = np.array(list(present))[:, None] * sizes.shape[1] + np.arange(sizes.shape[1])
    kept = sizes > 0
    extents = Extents.of(chunk[kept], offsets[kept], sizes[kept], (numbers + 0 * chunk)[kept])
    layout = Layout(name, shape, storage.stored, chunks, tuple(files), extents)
    if not obstacle:
        return replace(layout, filters=storage.filters)
    read = functools.partial(_read_frames, frames)
    return replace(layout, fallback=Fallback(read, "tifffile", obstacle))


def _read_frames(frames: Sequence[Frame | None], selection: Selection) -> np.ndarray:
    *leading, rows, columns = (axis.indices() for axis in selection.axes)
    parts = []
    for frame in (frames[index] for index in (leading[0] if leading else [0])):
        assert frame and frame.read
        parts.append(frame.read()[np.ix_(rows, columns)])
    return np.stack(parts).reshape(selection.shape)
