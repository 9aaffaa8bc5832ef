"""TIFF: tifffile says where the strips and tiles are, and the engines fetch them."""

import functools
import struct
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from gdsbatch.formats.codecs.host import TiffSegment
from gdsbatch.formats.frames import Frame, Storage, stack_frames
from gdsbatch.formats.layout import Layout, count_chunks
from gdsbatch.formats.names import MOST_FILES
from gdsbatch.runtime.errors import InputError, unreadable
from gdsbatch.runtime.files import File

# The compressions that work on plain bytes: LZW, Deflate, PackBits, LZMA and Zstandard.
_BYTE_CODECS = (5, 8, 32946, 32773, 34925, 50000)


def tiff_layout(path: Path) -> Layout:
    layout = stack_frames(tiff_frames(path), str(path))
    if layout.shape[0] > 1:
        return layout
    return replace(layout, shape=layout.shape[1:], chunks=layout.chunks[1:])


def tiff_frames(path: Path) -> list[Frame]:
    file, frames = File.at(path), []
    with unreadable(path, "a TIFF"), tifffile.TiffFile(path) as tiff:
        pages: Any = tiff.pages
        declared = _declared_frames(tiff)
        if max(len(pages), declared) > MOST_FILES:
            raise InputError(f"{path} has over {MOST_FILES} frames, which is the limit")
        for number, page in enumerate(pages):
            if not page.aspage().is_reduced:
                name = f"page {number} of {path}" if len(pages) > 1 else str(path)
                frames += _page_frames(page.aspage(), number, file, name)
        first = frames[0]
        if len(frames) == 1 and pages.first.is_final:
            # ImageJ gives a stack over 4 GiB one header, and the frames follow each other.
            starts = range(first.offsets[0], 2**63, first.sizes[0])[: max(declared, 1)]
            frames = [first._replace(offsets=[start]) for start in starts]
        is_whole = len(frames) >= declared and (len(frames) > len(pages) or _ends_properly(tiff))
    ends = (o + s for frame in frames for o, s in zip(frame.offsets, frame.sizes, strict=True))
    if not is_whole or max(ends) > file.size:
        raise InputError(f"{path} is cut short: its frames run past its {file.size} bytes")
    return frames


def _declared_frames(tiff: Any) -> int:
    if tiff.is_imagej:
        return int(tiff.imagej_metadata.get("images", 0))
    if '"truncated"' in tiff.pages.first.description:
        return int(tiff.series[0].size // tiff.pages.first.size)
    return 0


def _ends_properly(tiff: Any) -> bool:
    """Whether the list of pages ends normally. tifffile silently stops at a broken link."""
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    link = tiff.filehandle.read(tiff.tiff.offsetsize)
    return len(link) == tiff.tiff.offsetsize and not struct.unpack(tiff.tiff.offsetformat, link)[0]


def _page_frames(page: Any, number: int, file: File, name: str) -> list[Frame]:
    planes, depth, rows, columns, samples = page.shaped
    # tifffile stores a stack of three or four frames as the planes of one colour image.
    if samples > 1 or depth > 1 or (planes > 1 and not page.is_shaped) or page.dtype is None:
        raise InputError(f"{name} is not a plain greyscale image: it is {page.shape} {page.dtype}")
    if not rows * columns:
        raise InputError(f"{name} has no pixels")
    compression = getattr(page.compression, "name", page.compression)
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        raise InputError(f"{name} has compression {compression}, which cannot be decoded")
    stored = page.dtype.newbyteorder(page.parent.byteorder)
    offsets, sizes = list(page.dataoffsets), list(page.databytecounts)
    chunk = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, columns)
    storage, row_bytes = Storage(stored, chunk), chunk[1] * stored.itemsize
    count = count_chunks((rows, columns), chunk, name)
    last_rows = chunk[0] if page.is_tiled else (rows - 1) % chunk[0] + 1
    if not len(offsets) == len(sizes) == count * planes:
        raise InputError(f"{name} is damaged: it lists {len(offsets)} strips or tiles, not {count}")

    if page.bitspersample != 8 * stored.itemsize or page.fillorder != 1:
        storage = storage._replace(fallback_reason=f"packed {page.bitspersample}-bit pixels")
    elif page.compression in _BYTE_CODECS:
        undo = TiffSegment(int(page.compression), int(page.predictor), stored, chunk[1], last_rows)
        storage = storage._replace(filters=(undo,))
    elif page.compression != 1 or page.predictor != 1:
        storage = storage._replace(fallback_reason=f"{compression} compression")
    else:
        needed = ([chunk[0] * row_bytes] * (count - 1) + [last_rows * row_bytes]) * planes
        if any(0 < size < least for size, least in zip(sizes, needed, strict=True)):
            raise InputError(f"{name} is damaged: a strip or tile is too short for its pixels")
        sizes = [size and least for size, least in zip(sizes, needed, strict=True)]
        follow = all(a + n == b for a, n, b in zip(offsets, sizes, offsets[1:], strict=False))
        if follow and all(sizes) and chunk[1] == columns:
            storage, offsets = Storage(stored, (rows, columns)), offsets[::count]
            sizes, count = [rows * row_bytes] * planes, 1
    frames = []
    for plane in range(planes):
        own = slice(plane * count, (plane + 1) * count)
        read = functools.partial(_read_page, file.path, number, plane)
        frames.append(Frame(file, name, (rows, columns), storage, offsets[own], sizes[own], read))
    return frames


def _read_page(path: Path, number: int, plane: int) -> np.ndarray:
    with unreadable(path, "a TIFF"), tifffile.TiffFile(path) as tiff:
        return tiff.pages[number].asarray(squeeze=False)[plane, 0, :, :, 0]
