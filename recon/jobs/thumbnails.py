"""Small grey pictures of slices. A batch saves one beside each volume."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

import gdsbatch
from gdsbatch import StorageError, to_numpy
from gdsbatch.toolkit import Array, Device, reported_as, slice_names

TILE = 320
_SHADOWS, _HIGHLIGHTS = 0.005, 0.998


def shrink(image: Array, most: int) -> np.ndarray:
    """Means of squares, at most `most` across."""
    factor = math.ceil(max(image.shape) / most)
    down, across = (min(factor, n) for n in image.shape)
    height, width = image.shape[0] // down, image.shape[1] // across
    squares = image[: height * down, : width * across].reshape(height, down, width, across)
    return to_numpy(squares.mean(axis=1, dtype=np.float32).mean(axis=2))


def grey_picture(values: np.ndarray, low: float, high: float) -> Image.Image:
    scaled = (values.astype(np.float32) - low) / (high - low or 1)
    return Image.fromarray((scaled.clip(0, 1) * 255).round().astype(np.uint8))


def grey_window(images: Sequence[np.ndarray]) -> tuple[float, float]:
    low, high = np.quantile(
        np.concatenate([each[::2, ::2].ravel() for each in images]), [_SHADOWS, _HIGHLIGHTS]
    )
    return float(low), float(high)


def as_png(picture: Image.Image) -> bytes:
    encoded = io.BytesIO()
    picture.save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()


class Thumbnail:
    """A picture of the middle one of these slices of a volume."""

    def __init__(self, slices: range) -> None:
        self._slices, self._middle = slices, len(slices) // 2
        self._image: np.ndarray | None = None

    def watch(self, first: int, slices: Array) -> None:
        """Keep the middle slice as it is written, which spares reading it back."""
        if first <= self._middle < first + len(slices):
            self._image = to_numpy(slices[self._middle - first]).copy()

    def save(self, path: Path, volume: Path, device: Device) -> None:
        small = shrink(self._read(volume, device) if self._image is None else self._image, TILE)
        with reported_as(StorageError, f"write {path}"):
            try:
                path.write_bytes(as_png(grey_picture(small, *grey_window([small]))))
            except OSError:
                # A later batch would take a part of a picture for a whole one.
                path.unlink(missing_ok=True)
                raise

    def _read(self, volume: Path, device: Device) -> np.ndarray:
        """Of a series, it is the first time point's."""
        folder = min(volume.glob("time_*"), default=volume)
        alone = folder / slice_names(self._slices[self._middle], 1)[0]
        with gdsbatch.open(
            alone if alone.exists() else volume, device=str(device), engine="posix"
        ) as array:
            return to_numpy(array[(0, self._middle)[4 - array.ndim :] or ...])
