"""FITS: fitsio says where the first image of a file lies, and the engines fetch it."""

import functools
import math
import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gdsbatch.formats.frames import Frame, Storage
from gdsbatch.formats.names import MOST_FILES
from gdsbatch.runtime.errors import InputError, reported_as, unreadable
from gdsbatch.runtime.files import File
from gdsbatch.runtime.lazy import lazy_module, load

fitsio = lazy_module("fitsio")

# A header is made of blocks of 36 cards. A card is a keyword of 8 bytes, and its value.
_BLOCK, _CARD = 2880, 80
_LONGEST_COMPARED = 256 * _BLOCK
# The keywords that say how the pixels are stored.
_STRUCTURE = (b"SIMPLE", b"BITPIX", b"NAXIS", b"BZERO", b"BSCALE", b"GROUPS", b"HIERARCH B")
_TYPES = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}


class _Image(NamedTuple):
    """A frame or a cube of frames, in the header and data unit with the number `unit`."""

    unit: int
    start: int
    shape: tuple[int, ...]
    storage: Storage


class FitsFiles:
    """Finds the frames of files. Of those whose headers store pixels alike, fitsio parses one."""

    def __init__(self) -> None:
        try:
            load(fitsio)
        except ImportError:
            raise InputError(
                'FITS files need fitsio. In a clone, run: pip install ".[fits]"'
            ) from None
        self._known: dict[Hashable, _Image] = {}
        self._resolved = functools.cache(Path.resolve)

    def frames(self, path: Path) -> list[Frame]:
        with reported_as(InputError, f"open {path}"), open(path, "rb", buffering=0) as opened:
            structure, status = _structure(opened), os.fstat(opened.fileno())
        # Resolving a whole path takes longer than reading a header, so do each folder once.
        whole = path.resolve() if path.is_symlink() else self._resolved(path.parent) / path.name
        file = File.of(whole, status)
        if not (image := self._known.get(structure)):
            image = _first_image(path)
            if structure and image.unit == 0:
                self._known[structure] = image
        *leading, rows, columns = image.shape
        count, size = math.prod(leading), rows * columns * image.storage.stored.itemsize
        if count > MOST_FILES:
            raise InputError(f"{path} has over {MOST_FILES} frames, which is the limit")
        if not image.storage.fallback_reason and image.start + count * size > file.size:
            raise InputError(
                f"{path} is cut short: its image takes {image.start + count * size} bytes, "
                f"but it has {file.size}"
            )
        return [
            Frame(
                file,
                str(path),
                (rows, columns),
                image.storage,
                [image.start + number * size],
                [size],
                functools.partial(_read_frame, whole, image, number),
            )
            for number in range(count)
        ]


def _structure(file: Any) -> Hashable:
    """The first header's length and its cards in `_STRUCTURE`. None if it has no end."""
    cards = []
    for start in range(0, _LONGEST_COMPARED, _BLOCK):
        block = file.read(_BLOCK)
        if len(block) < _BLOCK or not (start or block.startswith(b"SIMPLE")):
            break
        for place in range(0, _BLOCK, _CARD):
            if block.startswith(_STRUCTURE, place):
                cards.append(block[place : place + _CARD])
            elif block.startswith(b"END     ", place):
                return start, *cards
    return None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    # By its descriptor, since CFITSIO takes brackets and other marks in a name for commands.
    with unreadable(path, "a FITS file"), open(path, "rb") as file:
        try:
            with fitsio.FITS(f"/proc/self/fd/{file.fileno()}") as units:
                yield units
        except OSError as error:
            # The later lines of CFITSIO's message may quote the header.
            cause = str(error).partition("\n")[0].rpartition(": ")[2]
            raise InputError(f"{path} is cut short, damaged or not FITS: {cause}") from None


def _first_image(path: Path) -> _Image:
    with _opened(path) as units:
        images = (each for each in units if each.get_exttype() == "IMAGE_HDU" and each.has_data())
        if (unit := next(images, None)) is None:
            raise InputError(f"{path} holds no image")
        shape, header = tuple(map(int, unit.get_dims())), unit.read_header()
        if len(shape) < 2 or not math.prod(shape) or math.prod(shape[:-3]) > 1:
            raise InputError(f"{path} must hold a frame or a cube of frames, not {shape}")
        stored = np.dtype(_TYPES[unit.get_info()["img_type"]])
        scaling = header.get("BSCALE", 1), float(header.get("BZERO", 0))
        is_unsigned = stored.kind == "i" and scaling == (1, 2 ** (8 * stored.itemsize - 1))
        reason = ""
        if unit.is_compressed() or path.suffix.lower() == ".gz":
            reason = "compression"
        elif scaling != (1, 0) and not is_unsigned:
            reason = "values that BSCALE or BZERO scales"
        if reason:
            stored = unit[(slice(0, 1),) * len(shape)].dtype
        elif is_unsigned:
            stored = np.dtype(f">u{stored.itemsize}")
        storage = Storage(stored, shape[-2:], (), reason, "fitsio", is_unsigned and not reason)
        return _Image(unit.get_extnum(), unit.get_offsets()["data_start"], shape, storage)


def _read_frame(path: Path, image: _Image, number: int) -> np.ndarray:
    *leading, rows, columns = image.shape
    place = [slice(int(n), int(n) + 1) for n in np.unravel_index(number, leading or [1])]
    with _opened(path) as units:
        frame = units[image.unit][*place[: len(leading)], 0:rows, 0:columns]
    return frame.reshape(rows, columns)
