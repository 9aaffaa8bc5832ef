"""Frames from many files, or many pages, as one array."""

import functools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gdsbatch.formats.codecs import Filter
from gdsbatch.formats.flat import Raw, raw_layout
from gdsbatch.formats.layout import Extents, Fallback, Layout, count_chunks
from gdsbatch.formats.selection import Selection
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.files import File
from gdsbatch.runtime.sizes import BLOCK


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


def series_layout(paths: Sequence[Path | None], name: str, raw: Raw | None = None) -> Layout:
    """The frames of these files, in order. None stands for one frame that is missing."""
    from gdsbatch.formats.tiff import tiff_frames

    for path in filter(None, paths):
        _prefetch_header(path)
    frames: list[Frame | None] = []
    for each in paths:
        frames += [None] if each is None else _raw_frames(each, raw) if raw else tiff_frames(each)
    if None in paths and len(frames) > len(paths):
        raise InputError(f"the series {name} has a gap after {paths[paths.index(None) - 1]}")
    return stack_frames(frames, name)


def _prefetch_header(path: Path) -> None:
    """Thousands of headers come from a cold disk much faster together than one by one."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        for offset in (0, max(os.fstat(file.fileno()).st_size - 2 * BLOCK, 0)):
            os.posix_fadvise(file.fileno(), offset, 2 * BLOCK, os.POSIX_FADV_WILLNEED)


def _raw_frames(path: Path, raw: Raw) -> list[Frame]:
    # The shape may count the views of the whole series.
    layout = raw_layout(path, raw._replace(shape=(-1, *raw.shape[-2:])))
    size, plane = int(layout.extents.size[0]) // layout.shape[0], layout.shape[1:]
    return [
        Frame(layout.files[0], str(path), plane, Storage(raw.dtype, plane), [offset], [size])
        for offset in range(raw.offset, layout.files[0].size, size)
    ]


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
    fallback = Fallback(functools.partial(_read_frames, frames), "tifffile", obstacle)
    return Layout(
        name,
        shape,
        storage.stored,
        chunks,
        tuple(files),
        extents,
        filters=() if obstacle else storage.filters,
        fallback=fallback if obstacle else None,
    )


def _read_frames(frames: Sequence[Frame | None], selection: Selection) -> np.ndarray:
    *leading, rows, columns = (axis.indices() for axis in selection.axes)
    parts = []
    for frame in (frames[index] for index in (leading[0] if leading else [0])):
        assert frame and frame.read
        parts.append(frame.read()[np.ix_(rows, columns)])
    return np.stack(parts).reshape(selection.shape)
