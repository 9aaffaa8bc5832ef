"""TIFF: tifffile says where the strips and tiles are, and the engines fetch them."""

import functools
import json
import math
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from gdsbatch.formats.codecs.host import TiffSegment
from gdsbatch.formats.frames import Frame, Storage
from gdsbatch.formats.layout import count_chunks
from gdsbatch.formats.names import MOST_FILES
from gdsbatch.runtime.errors import InputError, unreadable
from gdsbatch.runtime.files import File

# The compressions that work on plain bytes: LZW, Deflate, PackBits, LZMA and Zstandard.
_BYTE_CODECS = (5, 8, 32946, 32773, 34925, 50000)
# How many bytes are read to see whether a part of a file is zeros.
_PROBE = 4096


def tiff_frames(path: Path) -> list[Frame]:
    """The frames of one file. One that has lost any is refused, though tifffile reads on."""
    file = File.at(path)
    frames: list[Frame] = []
    with unreadable(path, "a TIFF"), tifffile.TiffFile(path) as tiff:
        count, declared, unused = len(tiff.pages), _declared_by_file(tiff), file.size
        _check_count(max(count, declared), path)
        # By number, since tifffile's iterator takes some damaged pages for the end.
        for number in range(count):
            page = tiff.pages[number].aspage()
            unused -= _header_bytes(page) + sum(page.databytecounts)
            if page.is_reduced:
                continue
            name = f"page {number} of {path}" if count > 1 else str(path)
            own = _page_frames(page, number, file, name)
            stated, has_one_header = _declared_by_page(page)
            if count == 1 and declared:
                # ImageJ gives a stack over 4 GiB one header, and the frames follow each other.
                stated, has_one_header = declared, True
            if has_one_header and page.is_final and len(own) == 1:
                _check_count(len(frames) + stated, path)
                own += _headerless_frames(own[0], stated - 1)
                unused -= (len(own) - 1) * own[0].sizes[0]
            # A page that was copied out of a stack keeps the description of the whole.
            is_copy = count == 1 and not has_one_header and unused < sum(own[0].sizes)
            if len(frames) >= declared and not is_copy:
                declared = len(frames) + stated
            frames += own
        _check_whole(frames, declared, page, unused, path)
    return frames


def _check_whole(frames: list[Frame], declared: int, last: Any, unused: int, path: Path) -> None:
    """`last` is the last page, and `unused` counts the bytes that belong to no page."""
    size = frames[0].file.size
    end = max(o + s for frame in frames for o, s in zip(frame.offsets, frame.sizes, strict=True))
    if end > size or _next_page(last.parent) != 0:
        raise InputError(f"{path} is cut short: its frames run past its {size} bytes")
    if len(frames) < declared:
        raise InputError(
            f"{path} is cut short or damaged: it states {declared} frames, "
            f"but only {len(frames)} can be found"
        )
    if _is_wiped(last) or (unused >= sum(frames[-1].sizes) and _ends_in_zeros(last, end)):
        raise InputError(
            f"{path} is cut short: from frame {len(frames) - 1} on it turns to zeros, "
            "as an interrupted copy does"
        )


def _check_count(count: int, path: Path) -> None:
    if count > MOST_FILES:
        raise InputError(f"{path} has over {MOST_FILES} frames, which is the limit")


def _declared_by_file(tiff: Any) -> int:
    """The number of frames that ImageJ's or OME's description gives this file, or 0."""
    if tiff.is_imagej:
        return int(tiff.imagej_metadata.get("images", 0))
    ome = (len(tiff.pages) > 1 and tiff.ome_metadata) or ""
    # With file names, it describes a set of files.
    return 0 if "FileName" in ome else sum(map(int, re.findall(r'PlaneCount="(\d+)"', ome)))


def _declared_by_page(page: Any) -> tuple[int, bool]:
    """How many frames tifffile wrote from this page on, or 0, and whether they lack headers."""
    with suppress(ValueError, TypeError, KeyError):
        stated = json.loads(page.shaped_description or "{}")
        plane = [n for n in (page.imagelength, page.imagewidth) if n > 1]
        shape = [n for n in stated["shape"] if n != 1]
        if shape[len(shape) - len(plane) :] == plane:
            return math.prod(shape) // math.prod(plane), bool(stated.get("truncated"))
    return 0, False


def _headerless_frames(first: Frame, count: int) -> list[Frame]:
    """The frames whose pixels follow those of `first`."""
    start, size = first.offsets[0], first.sizes[0]
    read = functools.partial(_read_pixels, first.file.path, first.storage.stored, first.shape)
    return [
        first._replace(offsets=[offset], read=functools.partial(read, offset), has_header=False)
        for offset in range(start + size, start + (count + 1) * size, size)
    ]


def _header_bytes(page: Any) -> int:
    kind = page.parent.tiff
    return int(kind.tagnosize + len(page.tags) * kind.tagsize + kind.offsetsize)


def _bytes_at(tiff: Any, offset: int, size: int) -> bytes:
    tiff.filehandle.seek(offset)
    return tiff.filehandle.read(size)


def _next_page(tiff: Any) -> int | None:
    """The last page's link, which should be 0. tifffile silently stops at a broken one."""
    link = _bytes_at(tiff, tiff.pages.next_page_offset, tiff.tiff.offsetsize)
    is_whole = len(link) == tiff.tiff.offsetsize
    return struct.unpack(tiff.tiff.offsetformat, link)[0] if is_whole else None


def _is_wiped(last: Any) -> bool:
    """Whether zeros begin among the last page's tags. tifffile would guess what those said."""
    tiff = last.parent
    size = tiff.tiff.tagsize
    return not any(_bytes_at(tiff, tiff.pages.next_page_offset - size, size + _PROBE))


def _ends_in_zeros(last: Any, pixels_end: int) -> bool:
    """Whether only zeros follow the last page's link, and further than its pixels need."""
    tiff = last.parent
    link, size = tiff.pages.next_page_offset, tiff.filehandle.size
    if size - max(link, pixels_end) < _header_bytes(last):
        return False
    return not any(
        _bytes_at(tiff, link, _PROBE) + _bytes_at(tiff, max(size - _PROBE, link), _PROBE)
    )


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
    if any(size and not offset for offset, size in zip(offsets, sizes, strict=True)):
        raise InputError(f"{name} is damaged: a strip or tile has lost its place in the file")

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
        read = functools.partial(_read_page, file.path, page.offset, number, plane)
        frames.append(Frame(file, name, (rows, columns), storage, offsets[own], sizes[own], read))
    return frames


def _read_page(path: Path, offset: int, number: int, plane: int) -> np.ndarray:
    with unreadable(path, "a TIFF"), tifffile.TiffFile(path) as tiff:
        # Finding a page by its number would follow the links of all the pages before it.
        tiff.filehandle.seek(offset)
        return tifffile.TiffPage(tiff, number).asarray(squeeze=False)[plane, 0, :, :, 0]


def _read_pixels(path: Path, stored: np.dtype, shape: tuple[int, ...], offset: int) -> np.ndarray:
    with unreadable(path, "a TIFF"):
        return np.fromfile(path, stored, math.prod(shape), offset=offset).reshape(shape)
