"""Stacking 2-D images, from many files or many pages of one, into one layout."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gdsbatch.formats.codecs import Filter
from gdsbatch.formats.crosscheck import crosschecked, disagreement
from gdsbatch.formats.layout import Extents, Fallback, Layout, count_chunks
from gdsbatch.formats.selection import Selection
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.files import File

_HEADERLESS = {"the reading of TIFF stacks with one header, in a series of unlike files": 1}


class Storage(NamedTuple):
    """How a frame's pixels are stored: their type, chunk shape and filters."""

    stored: np.dtype
    chunk: tuple[int, ...]
    filters: tuple[Filter, ...] = ()
    # Why only the format's library can read it. Empty if the engines can.
    fallback_reason: str = ""
    library: str = "tifffile"
    # As in `Layout`.
    flips_sign: bool = False


class Frame(NamedTuple):
    """A 2-D image, and where each of its chunks lies. A chunk of no size was never written."""

    file: File
    name: str
    shape: tuple[int, ...]
    storage: Storage
    offsets: Sequence[int]
    sizes: Sequence[int]
    # Reads the frame through the format's library.
    read: Callable[[], np.ndarray] | None = None
    # False for the later frames of a TIFF stack that describes only its first.
    has_header: bool = True
    # The fields of a header of text, by their names in lower case.
    fields: Mapping[str, str] | None = None


def file_layout(frames: Sequence[Frame], name: str) -> Layout:
    """The array in one file, which is 2-D if it has one frame."""
    layout = stack_frames(frames, name)
    if layout.shape[0] > 1:
        return layout
    return replace(layout, shape=layout.shape[1:], chunks=layout.chunks[1:])


def stack_frames(frames: Sequence[Frame | None], name: str) -> Layout:
    present = {index: frame for index, frame in enumerate(frames) if frame}
    typical = list(present.values())[len(present) // 2]
    native, storage = typical.storage.stored.newbyteorder("="), typical.storage
    fallback_reason = storage.fallback_reason
    for frame in present.values():
        if (frame.shape, frame.storage.stored.newbyteorder("=")) != (typical.shape, native):
            raise InputError(
                f"{frame.name} is {frame.shape} {frame.storage.stored.name}, but {typical.name} "
                f"is {typical.shape} {native}: the frames of {name} must be alike"
            )
        if frame.storage != storage:
            fallback_reason = fallback_reason or "frames that are not all stored alike"
    shape, chunks = (
        (len(frames), *typical.shape),
        (1, *(typical.shape if fallback_reason else storage.chunk)),
    )
    count_chunks(shape, chunks, name)
    files = {file: n for n, file in enumerate(dict.fromkeys(f.file for f in present.values()))}
    numbers = np.array([files[frame.file] for frame in present.values()])[:, None]
    offsets = np.array(
        [[0] if fallback_reason else frame.offsets for frame in present.values()], np.int64
    )
    sizes = np.array(
        [[1] if fallback_reason else frame.sizes for frame in present.values()], np.int64
    )
    chunk = np.array(list(present))[:, None] * sizes.shape[1] + np.arange(sizes.shape[1])
    kept = sizes > 0
    extents = Extents.of(chunk[kept], offsets[kept], sizes[kept], (numbers + 0 * chunk)[kept])
    layout = Layout(name, shape, storage.stored, chunks, tuple(files), extents)
    read = functools.partial(_read_frames, frames)
    if fallback_reason:
        revisions = {} if all(frame.has_header for frame in present.values()) else _HEADERLESS
        fallback = Fallback(read, storage.library, fallback_reason)
        return replace(layout, fallback=fallback, revisions=revisions)
    layout = replace(layout, filters=storage.filters, flips_sign=storage.flips_sign)
    if not typical.read:
        return layout

    def element(index: tuple[int, ...]) -> Any:
        frame = frames[index[0]]
        return frame.read()[index[1:]] if frame and frame.read else layout.fill

    frame_bytes = math.prod(typical.shape) * native.itemsize
    return crosschecked(layout, element, disagreement(read, storage.library), frame_bytes)


def _read_frames(frames: Sequence[Frame | None], selection: Selection) -> np.ndarray:
    *leading, rows, columns = (axis.indices() for axis in selection.axes)
    parts = []
    for frame in (frames[index] for index in (leading[0] if leading else [0])):
        assert frame and frame.read
        parts.append(frame.read()[np.ix_(rows, columns)])
    return np.stack(parts).reshape(selection.shape)
