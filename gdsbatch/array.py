"""`gdsbatch.open`: an array on disk, read a window of keys at a time."""

import math
import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import numpy as np

from gdsbatch.device import Array, Device, choose_device, to_numpy
from gdsbatch.errors import InputError
from gdsbatch.fetcher import Counts, Fetcher, finish, staging_for
from gdsbatch.layouts import open_layout
from gdsbatch.layouts.base import Layout
from gdsbatch.layouts.flat import Raw
from gdsbatch.layouts.selection import Selection, select
from gdsbatch.sizes import MIB, format_size, limit_too_small
from gdsbatch.slab import Slab, slabs_of
from gdsbatch.window import Window, chunk_bytes

_FIRST_WINDOW = 64 * MIB
_GROWTH = 4
# Windows grow until a request costs this fraction of what its transfer's bytes do.
_OVERHEAD = 0.08
# These two bound a window's plan, and so the host memory that planning takes.
_MOST_BOXES = 1 << 20
_MOST_KEYS = 1 << 14
# On the CPU a filtered batch is held three times: staged, copied out, and decoded.
_DECODING_COPIES = 3


def _whole_bytes(layout: Layout) -> int:
    """What must fit one staging buffer: a filtered chunk, both as stored and as decoded."""
    if not layout.filters:
        return 0
    return max(chunk_bytes(layout), int(layout.extents.size.max(initial=0)))


def reading_overhead(layout: Layout, device: Device, limit: int) -> int:
    """The part of a memory limit that reading takes for itself, leaving the rest for results."""
    size, count = staging_for(limit, _whole_bytes(layout))
    return size * count * (_DECODING_COPIES if layout.filters and not device.is_gpu else 1)


def limit_to_read(layout: Layout, device: Device, nbytes: int) -> int:
    """A memory limit under which results of this size can be read."""
    limit = nbytes
    while limit < (needed := nbytes + reading_overhead(layout, device, limit)):
        limit = needed + needed // 100
    return limit


class DiskArray:
    """An array in a file. Index it, or `stream` many keys so that their reads are merged."""

    def __init__(self, layout: Layout, device: Device, engine: str, limit: int) -> None:
        self._layout = layout
        self._device = device
        self._limit = limit
        self._room = limit - reading_overhead(layout, device, limit)
        self._check_fits(layout.stored.itemsize, f"reading {layout.name}")
        staging = staging_for(limit, _whole_bytes(layout))
        self._fetcher = Fetcher(layout.files, device, engine, *staging)
        self._close = weakref.finalize(self, self._fetcher.close)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the results: the stored type, in this machine's byte order."""
        return self._layout.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def device(self) -> str:
        return str(self._device)

    @property
    def engine(self) -> str:
        """The engine that reads the bytes, or the format's library where only that can."""
        return self._layout.fallback.library if self._layout.fallback else self._fetcher.engine.name

    @property
    def stats(self) -> Counts:
        """`requests`, `transfers` and `bytes_read` so far."""
        return self._fetcher.stats

    def __repr__(self) -> str:
        return (
            f"<gdsbatch array {self._layout.name}: {self.shape} {self.dtype}, "
            f"to {self.device} by {self.engine}>"
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Array:
        (array,) = self.stream([key])
        return array

    def __iter__(self) -> Iterator[Array]:
        return self.stream(range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(to_numpy(self[...]), dtype)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop the reads that have not begun, and free the staging memory and the files."""
        self._close()

    def plan(self, keys: Iterable[Any]) -> Counts:
        """The `requests`, `transfers` and `bytes_read` that `stream(keys)` would make. No I/O."""
        return sum((window.counts for window in self._windows(keys)), Counts())

    def stream(self, keys: Iterable[Any]) -> Iterator[Array]:
        """Yield `self[key]` for each key, reading ahead while the caller works."""
        self._fetcher.check_open()
        windows = self._windows(keys)
        reading: deque[tuple[deque[tuple[Slab, Array]], list[Future[None]]]] = deque()
        upcoming: Window | None = None
        held = 0
        try:
            while True:
                # One window is handed out while the next is read.
                while len(reading) < 2 and (upcoming := upcoming or next(windows, None)):
                    if reading and held + upcoming.nbytes > self._room:
                        break
                    reading.append(self._start(upcoming))
                    held += upcoming.nbytes
                    upcoming = None
                if not reading:
                    return
                self._fetcher.check_open()
                arrays, futures = reading[0]
                finish(futures)
                futures.clear()
                held -= arrays[0][0].nbytes
                if len(arrays) == 1:
                    reading.popleft()
                if arrays[0][0].keys == 1:
                    # No name here may keep it, once the caller has let it go.
                    yield arrays.popleft()[1]
                else:
                    yield from Slab.results(*arrays.popleft())
        finally:
            for _, futures in reading:
                for future in futures:
                    future.cancel()

    def _start(self, window: Window) -> tuple[deque[tuple[Slab, Array]], list[Future[None]]]:
        arrays, futures = window.start(self._fetcher)
        return deque(zip(window.slabs, arrays, strict=True)), futures

    def _windows(self, keys: Iterable[Any]) -> Iterator[Window]:
        layout, limits = self._layout, self._fetcher.limits
        largest = self._room // 2
        target = min(_FIRST_WINDOW, largest)
        # Joined slabs are of one size, so that each can reuse the memory of an earlier one.
        joined = min(_FIRST_WINDOW, self._room // 32)
        enough = self._fetcher.engine.costs.size_for(_OVERHEAD)
        slabs: list[Slab] = []
        before: list[Slab] = []
        nbytes = boxes = 0
        for slab in slabs_of(layout, map(self._select, keys), limits, joined):
            full = nbytes + slab.nbytes > target or boxes > _MOST_BOXES or len(slabs) == _MOST_KEYS
            if slabs and full:
                window = Window(layout, slabs, [*before, slab], limits)
                yield window
                # A larger window pays while transfers are small or chunks are read only in part.
                counts = window.counts
                if counts.bytes_read < enough * counts.transfers or layout.filters:
                    target = min(target * _GROWTH, largest)
                slabs, before, nbytes, boxes = [], slabs[-1:], 0, 0
            slabs.append(slab)
            nbytes += slab.nbytes
            boxes += slab.box_count
        if slabs:
            yield Window(layout, slabs, before, limits)

    def _select(self, key: Any) -> Selection:
        selection = select(key, self.shape)
        nbytes = selection.size * self.dtype.itemsize
        self._check_fits(nbytes, f"a result of {format_size(nbytes)} from {self._layout.name}")
        return selection

    def _check_fits(self, nbytes: int, purpose: str) -> None:
        if nbytes > self._room:
            needed = limit_to_read(self._layout, self._device, nbytes)
            raise limit_too_small(self._limit, needed, purpose)


def open(
    path: str | os.PathLike[str],
    dataset: str | None = None,
    *,
    raw_shape: Sequence[int] | None = None,
    raw_dtype: Any = None,
    raw_offset: int = 0,
    device: str = "auto",
    engine: str = "auto",
    memory_limit: int | str | None = None,
) -> DiskArray:
    """Open an array for reading into GPU memory, or host memory on the CPU.

    `path` is an HDF5, TIFF, `.npy`, MRC or raw file, a Zarr store, or a folder or pattern of TIFFs.
    `dataset` defaults to `/exchange/data`, or to the file's only dataset. `memory_limit` bounds
    the staging and the results that have been read ahead.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the path of a file, not {type(path).__name__}")
    layout = open_layout(Path(path), dataset, Raw.of(raw_shape, raw_dtype, raw_offset))
    chosen = choose_device(device)
    return DiskArray(layout, chosen, engine, chosen.memory_limit(memory_limit))
