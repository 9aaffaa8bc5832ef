"""A numbered series of TIFF or raw files, as one array."""

import functools
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gdsbatch.formats.flat import Raw, raw_layout
from gdsbatch.formats.frames import Frame, Storage, stack_frames
from gdsbatch.formats.layout import Layout
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.lazy import lazy_module
from gdsbatch.runtime.sizes import BLOCK

tiff = lazy_module("gdsbatch.formats.tiff")


def series_layout(paths: Sequence[Path | None], name: str, raw: Raw | None = None) -> Layout:
    """The frames of these files, in order. None stands for one frame that is missing."""
    for path in filter(None, paths):
        _prefetch_header(path)
    frames: list[Frame | None] = []
    frames_of = functools.partial(_raw_frames, raw=raw) if raw else tiff.tiff_frames
    for each in paths:
        frames += [None] if each is None else frames_of(each)
    if None in paths and len(frames) > len(paths):
        raise InputError(f"the series {name} has a gap after {paths[paths.index(None) - 1]}")
    return stack_frames(frames, name)


def _prefetch_header(path: Path) -> None:
    """Ask the system to read a file's ends ahead. From a cold disk, overlapping these is faster."""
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
