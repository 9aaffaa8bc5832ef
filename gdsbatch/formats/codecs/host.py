"""The filters of HDF5, TIFF and Zarr, through the libraries that implement them."""

import json
from dataclasses import dataclass

import numpy as np

from gdsbatch.formats.codecs import blosc
from gdsbatch.runtime.lazy import lazy_module

imagecodecs = lazy_module("imagecodecs")
numcodecs = lazy_module("numcodecs")
tifffile = lazy_module("tifffile")


@dataclass(frozen=True)
class Decompress:
    """The codec of this name in imagecodecs."""

    name: str

    def __call__(self, data: np.ndarray, size: int) -> np.ndarray:
        if self.name == "blosc":
            blosc.check_length(data)
        # Bound the output against a decompression bomb, with some room for other filters' overhead.
        room = size + size // 8 + 1024
        # This decoder recognises an uncompressed last block by the remaining output size, so be
        # exact.
        if self.name == "lz4h5":
            room = min(int.from_bytes(data[:8].data), room)
        decode = getattr(imagecodecs, f"{self.name}_decode")
        return decode(data, out=np.empty(room, np.uint8))


@dataclass(frozen=True)
class Fletcher32:
    def __call__(self, data: np.ndarray, size: int) -> np.ndarray:
        checksum = imagecodecs.h5checksum_fletcher32(data[:-4])
        if checksum != int.from_bytes(data[-4:].data, "little"):
            raise ValueError("its Fletcher-32 checksum does not match")
        return data[:-4]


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
        codecs = tifffile.TIFF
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
        settings = json.loads(self.settings)
        if settings["id"] == "blosc":
            blosc.check_length(data)
        plain = numcodecs.get_codec(settings).decode(data)
        return np.frombuffer(plain, np.uint8)
