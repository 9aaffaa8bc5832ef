"""A numbered series of TIFF, FITS, EDF or raw files, as one array."""

import functools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from gdsbatch.formats.flat import Raw, raw_layout
from gdsbatch.formats.frames import Frame, Storage, stack_frames
from gdsbatch.formats.layout import Layout
from gdsbatch.formats.names import image_format
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.lazy import lazy_module
from gdsbatch.runtime.sizes import BLOCK

edf = lazy_module("gdsbatch.formats.edf")
fits = lazy_module("gdsbatch.formats.fits")
tiff = lazy_module("gdsbatch.formats.tiff")


def series_layout(paths: Sequence[Path | None], name: str, raw: Raw | None = None) -> Layout:
    """The frames of these files, in order. None stands for one frame that is missing."""
    return stack_frames(series_frames(paths, name, raw), name)


def series_frames(
    paths: Sequence[Path | None], name: str, raw: Raw | None = None
) -> list[Frame | None]:
    kind = image_format(next(filter(None, paths)))
    frames_of = functools.partial(_raw_frames, raw=raw) if raw else frame_finder(kind)
    for path in filter(None, paths):
        _prefetch_header(path, may_be_last=kind == "tiff")
    frames: list[Frame | None] = []
    for each in paths:
        frames += [None] if each is None else frames_of(each)
    if None in paths and len(frames) > len(paths):
        raise InputError(f"the series {name} has a gap after {paths[paths.index(None) - 1]}")
    return frames


def frame_finder(kind: str | None) -> Callable[[Path], list[Frame]]:
    """A function that gives the frames of a file in this format."""
    if kind == "fits":
        return fits.FitsFiles().frames
    return edf.edf_frames if kind == "edf" else tiff.tiff_frames


def _prefetch_header(path: Path, may_be_last: bool) -> None:
    """Ask the system to read a file's ends ahead. From a cold disk, overlapping these is faster."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        end = os.fstat(file.fileno()).st_size - 2 * BLOCK if may_be_last else 0
        for offset in {0, max(end, 0)}:
            os.posix_fadvise(file.fileno(), offset, 2 * BLOCK, os.POSIX_FADV_WILLNEED)


def _raw_frames(path: Path, raw: Raw) -> list[Frame]:
    # The shape may count the views of the whole series.
    layout = raw_layout(path, raw._replace(shape=(-1, *raw.shape[-2:])))
    size, plane = int(layout.extents.size[0]) // layout.shape[0], layout.shape[1:]
    return [
        Frame(layout.files[0], str(path), plane, Storage(raw.dtype, plane), [offset], [size])
        for offset in range(raw.offset, layout.files[0].size, size)
    ]
