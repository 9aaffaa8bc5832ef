"""ESRF's EDF: fabio says where each frame lies, and the engines fetch it."""

import functools
import gzip
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch.formats.frames import Frame, Storage
from gdsbatch.runtime.errors import InputError, unreadable
from gdsbatch.runtime.files import File
from gdsbatch.runtime.lazy import lazy_module, load

edfimage = lazy_module("fabio.edfimage")


@dataclass(frozen=True)
class _GzippedPixels:
    """A filter for a whole gzipped file, whose pixels begin at `start` once it is unpacked."""

    start: int

    def __call__(self, data: np.ndarray, size: int) -> np.ndarray:
        with gzip.GzipFile(fileobj=io.BytesIO(data.data)) as file:
            file.seek(self.start)
            pixels = file.read(size)
            # The checksum is tested at the end of the file, which lies after any padding.
            file.read(size)
        return np.frombuffer(pixels, np.uint8)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        load(edfimage)
    except ImportError:
        raise InputError('EDF files need fabio. In a clone, run: pip install ".[edf]"') from None
    with unreadable(path, "an EDF file"), edfimage.EdfImage() as image:
        yield image.read(str(path))


def edf_frames(path: Path) -> list[Frame]:
    """The frames of one file. One that is cut short is refused, though fabio would add zeros."""
    file = File.at(path)
    with _opened(path) as image:
        if image.incomplete_file:
            raise InputError(f"{path} is cut short: it ends inside a frame, at {file.size} bytes")
        count = image.nframes
        return [_frame(image.get_frame(n), n, count, file, str(path)) for n in range(count)]


def _frame(block: Any, number: int, count: int, file: File, name: str) -> Frame:
    header = {key.lower(): value for key, value in block.header.items()}
    shape = tuple(block.shape)
    if len(shape) < 2 or min(shape) < 1 or math.prod(shape[:-2]) > 1:
        raise InputError(f"{name} must hold frames of rows and columns, not {shape}")
    stored = block.dtype.newbyteorder(">" if "High" in header["byteorder"] else "<")
    storage = Storage(stored, shape[-2:], library="fabio")
    start, size = block.start, math.prod(shape) * stored.itemsize
    if block.bfname or not header.get("compression", "none").lower().startswith("no"):
        storage = storage._replace(fallback_reason="a compressed block, or one in another file")
    elif block.blobsize < size:
        raise InputError(f"{name} is damaged: its Size is too small for {shape} of {stored.name}")
    elif name.lower().endswith(".gz") and count > 1:
        storage = storage._replace(fallback_reason="several frames in one gzipped file")
    elif name.lower().endswith(".gz"):
        storage, start, size = storage._replace(filters=(_GzippedPixels(start),)), 0, file.size
    read = functools.partial(_read_frame, Path(name).absolute(), number)
    return Frame(file, name, shape[-2:], storage, [start], [size], read, fields=header)


def _read_frame(path: Path, number: int) -> np.ndarray:
    with _opened(path) as image:
        pixels = image.get_frame(number).data
    return pixels.reshape(pixels.shape[-2:])
