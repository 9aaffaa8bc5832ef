"""The filters of HDF5, TIFF and Zarr, through the libraries that implement them."""

import json
import zlib
from dataclasses import dataclass
from importlib import import_module

import numpy as np


def inflate(data: np.ndarray, size: int) -> np.ndarray:
    inflater = zlib.decompressobj()
    # The bound stops a chunk that would inflate without end. It leaves room for the case where a
    # second gzip filter lies beneath this one.
    plain = inflater.decompress(data.data, 2 * size + 1024)
    if not inflater.eof:
        raise ValueError("its gzip stream does not end where it should")
    return np.frombuffer(plain, np.uint8)


@dataclass(frozen=True)
class Unshuffle:
    item: int

    def __call__(self, data: np.ndarray, size: int) -> np.ndarray:
        whole = len(data) // self.item * self.item
        plain = data.copy()
        for byte, plane in enumerate(data[:whole].reshape(self.item, -1)):
            plain[byte : whole : self.item] = plane
        return plain


@dataclass(frozen=True)
class TiffSegment:
    """A strip or tile of `width` pixels. A frame's last strip may have only `last_rows`."""

    compression: int
    predictor: int
    stored: np.dtype
    width: int
    last_rows: int

    def __call__(self, data: np.ndarray, size: int) -> np.ndarray:
        codecs = import_module("tifffile").TIFF
        plain = np.frombuffer(codecs.DECOMPRESSORS[self.compression](data, out=size), np.uint8)
        if len(plain) == self.last_rows * self.width * self.stored.itemsize:
            plain = np.pad(plain, (0, size - len(plain)))
        if self.predictor == 1:
            return plain[:size]
        # The floating-point predictor has a byte order of its own.
        native = self.stored.newbyteorder("=")
        values = plain[:size].view(native if self.predictor == 3 else self.stored).astype(native)
        values = codecs.UNPREDICTORS[self.predictor](values.reshape(-1, self.width, 1), axis=-2)
        return values.astype(self.stored).reshape(-1).view(np.uint8)


@dataclass(frozen=True)
class Numcodec:
    """A codec of numcodecs, from its settings as JSON."""

    settings: str

    def __call__(self, data: np.ndarray, size: int) -> np.ndarray:
        plain = import_module("numcodecs").get_codec(json.loads(self.settings)).decode(data)
        return np.frombuffer(plain, np.uint8)
