"""Stacks of frames, on disk or in memory, and reading them onto the device."""

import math
import os
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch.array import DiskArray, limit_to_read
from gdsbatch.device import Array, Device, device_of
from gdsbatch.errors import InputError
from gdsbatch.fetcher import Counts
from gdsbatch.layouts.base import File, Layout
from recon.options import LARGEST_SIZE, MOST_VIEWS

# Frames by number, then rows and columns.
Key = tuple[np.ndarray, range, range]


class Stack:
    """Frames of (rows, columns), behind a layout or in an array. One frame may come as 2-D."""

    def __init__(self, data: Any, name: str, files: tuple[File, ...] = ()) -> None:
        self.layout = data if isinstance(data, Layout) else None
        if self.layout is None and not device_of(data).is_gpu:
            data = np.asarray(data)
        self.name = name
        self.dtype: np.dtype = data.dtype.newbyteorder("=")
        self.files = self.layout.files if self.layout else files
        self.array: Any = None if self.layout else data
        self.ndim = len(data.shape)
        if self.ndim not in (2, 3) or self.dtype.kind not in "iuf":
            raise InputError(
                f"{name} must be real numbers as (frames, rows, columns), "
                f"not {data.dtype} of shape {data.shape}"
            )
        self.shape: tuple[int, ...] = (1, *data.shape)[-3:]
        if self.shape[0] > MOST_VIEWS or max(self.shape[1:]) > LARGEST_SIZE:
            raise InputError(
                f"{name} is {data.shape}; the limits are {MOST_VIEWS} frames "
                f"and {LARGEST_SIZE} rows and columns"
            )

    def __len__(self) -> int:
        return self.shape[0]

    def unwritten(self) -> np.ndarray:
        """The frames of which some part was never written."""
        if not self.layout or not math.prod(self.shape):
            return np.zeros(0, int)
        chunks = (1, *self.layout.chunks)[-3:]
        layers, *across = (-(-n // c) for n, c in zip(self.shape, chunks, strict=True))
        stored = np.bincount(self.layout.extents.chunk // math.prod(across), minlength=layers)
        return np.flatnonzero((stored < math.prod(across))[np.arange(len(self)) // chunks[0]])

    def limit_to_read(self, device: Device, nbytes: int) -> int:
        """The memory that reading needs in order to hold this many bytes ahead."""
        return limit_to_read(self.layout, device, nbytes) if self.layout else 0

    def index(self, key: Key) -> tuple[Any, ...]:
        frames, *plane = key
        steps = np.diff(frames)
        leading: Any = frames
        if not len(steps) or (steps[0] > 0 and (steps == steps[0]).all()):
            leading = slice(int(frames[0]), int(frames[-1]) + 1, int(steps[0]) if len(steps) else 1)
        return (leading, *(slice(r.start, r.stop, r.step) for r in plane))[-self.ndim :]


@dataclass
class Reader:
    """Reads stacks for one job, and keeps its counts."""

    device: Device
    engine: str
    limit: int
    counts: Counts = Counts()  # noqa: RUF009 (it is frozen)

    def stream(
        self, stack: Stack, keys: Iterable[Key], limit: int | None = None
    ) -> Generator[Array, None, None]:
        """Yield each key's frames as a float32 block that the caller may change."""
        indices = map(stack.index, keys)
        if not stack.layout:
            yield from (self._as_block(stack.array[index], copy=True) for index in indices)
            return
        with DiskArray(stack.layout, self.device, self.engine, limit or self.limit) as array:
            try:
                yield from map(self._as_block, array.stream(indices))
            finally:
                self.counts += array.stats

    def plan(self, stack: Stack, keys: Iterable[Key], limit: int) -> Counts:
        if not stack.layout:
            return Counts()
        with DiskArray(stack.layout, self.device, self.engine, limit) as array:
            return array.plan(map(stack.index, keys))

    def _as_block(self, frames: Array, copy: bool = False) -> Array:
        with np.errstate(over="ignore"):
            block = self.device.put(frames).astype(np.float32, order="C", copy=copy)
        return block.reshape(-1, *block.shape[-2:])


def open_frames(source: Any, flag: str, dataset: str) -> Stack:
    """Flats or darks from an array, `FILE` or `FILE::/dataset`. `dataset` is looked for first."""
    if not isinstance(source, str | os.PathLike):
        return Stack(source, f"the array given as {flag[2:]}")
    name, _, inner = os.fspath(source).partition("::")
    path = Path(name)
    suffix = path.suffix.lower()
    if suffix in (".npy", ".tif", ".tiff"):
        import tifffile

        file = File.at(path)
        try:
            frames = np.load(path, mmap_mode="r") if suffix == ".npy" else tifffile.imread(path)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"cannot read {flag} {path}: {error}") from error
        return Stack(frames, name, (file,))
    from gdsbatch.layouts.hdf5 import hdf5_layout, open_hdf5

    with open_hdf5(path) as hdf5:
        inner = inner or (dataset if dataset in hdf5 else "")
    layout = hdf5_layout(path, inner or None)
    return Stack(layout, layout.name)
