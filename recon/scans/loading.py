"""Reading stacks of frames onto the device."""

import functools
from collections.abc import Callable, Generator, Hashable, Iterable
from contextlib import closing
from typing import Any, TypeVar

import numpy as np

from gdsbatch.toolkit import Array, Counts, Device, DiskArray, Layout, LruCache, device_of
from recon.scans.stacks import Key, Stack

_Result = TypeVar("_Result")
# The results that a `CachingLoader` keeps: averaged flats for this many sets of rows.
_CACHED_RESULTS = 2


class FrameLoader:
    """Reads frames for one job, and counts the reads. `limit` is the job's memory limit."""

    def __init__(self, device: Device, engine: str, limit: int) -> None:
        self.device, self.engine, self.limit = device, engine, limit
        self.counts = Counts()
        # Why the cache was not used, for each stack that needed it.
        self.notes: dict[str, str] = {}

    def stream(self, stack: Stack, keys: Iterable[Key], limit: int) -> Generator[Array, None, None]:
        """Yield each key's frames as a float32 block that the caller may change."""
        with closing(self.stored(stack, keys, limit)) as stored:
            yield from map(self._as_block, stored)

    def plan(self, stack: Stack, keys: Iterable[Key], limit: int) -> Counts:
        if not stack.layout:
            return Counts()
        with self._open(stack.layout, limit) as array:
            return array.plan(map(stack.index, keys))

    def cached(self, key: Hashable, make: Callable[[], _Result]) -> _Result:
        """The result of `make`. A loader that serves many jobs may have kept it under `key`."""
        return make()

    def stored(self, stack: Stack, keys: Iterable[Key], limit: int) -> Generator[Array, None, None]:
        """Each key's frames in their stored type, in memory of their own."""
        indices = map(stack.index, keys)
        if not stack.layout:
            yield from (_copy(stack.upright(stack.array[index])) for index in indices)
            return
        with self._open(stack.layout, limit) as array:
            try:
                yield from map(stack.upright, array.stream(indices))
            finally:
                self.counts += array.stats

    def _open(self, layout: Layout, limit: int) -> DiskArray:
        note = functools.partial(self.notes.__setitem__, layout.name)
        return DiskArray(layout, self.device, self.engine, limit, note)

    def _as_block(self, frames: Array) -> Array:
        with np.errstate(over="ignore"):
            return self.device.put(frames).astype(np.float32, order="C", copy=False)


def _copy(frames: Array) -> Array:
    """CuPy's copy of a part of an array costs the same for each element, so it takes large ones."""
    lengths = frames.shape[-1] * frames.itemsize, *frames.strides[:-1]
    has_lines = device_of(frames).is_gpu and frames.strides[-1] == frames.itemsize
    if has_lines and not any(each % 16 for each in (frames.data.ptr, *lengths)):
        return frames.view(np.complex128).copy().view(frames.dtype)
    return frames.copy()


class CachingLoader(FrameLoader):
    """Keeps the rows that it has read, in up to a third of the limit, for the jobs that follow."""

    def __init__(self, device: Device, engine: str, limit: int) -> None:
        super().__init__(device, engine, limit - limit // 3)
        self._room = limit // 3
        self._rows: dict[tuple[Hashable, int], Array] = {}
        self._results: LruCache[Any] = LruCache()

    def cached(self, key: Hashable, make: Callable[[], _Result]) -> _Result:
        if (result := self._results.get(key)) is None:
            result = self._results.put(key, make(), limit=_CACHED_RESULTS)
        return result

    def stored(self, stack: Stack, keys: Iterable[Key], limit: int) -> Generator[Array, None, None]:
        keys = list(keys)
        if not (kept := self.keep(stack, {row for _, rows, _ in keys for row in rows})):
            yield from super().stored(stack, keys, limit)
            return
        for frames, rows, columns in keys:
            chosen = self.device.put(frames)
            parts = [kept[row][chosen, :, columns.start : columns.stop] for row in rows]
            yield self.device.xp.concatenate(parts, axis=1)

    def keep(self, stack: Stack, wanted: set[int]) -> dict[int, Array]:
        """These rows of every frame, or none if they do not fit."""
        row_bytes = len(stack) * stack.shape[2] * stack.dtype.itemsize
        if not stack.layout or len(wanted) * row_bytes > self._room:
            return {}
        name = stack.name, stack.axes, stack.mirrored, hash(stack.frames.tobytes())
        missing = [row for row in sorted(wanted) if (name, row) not in self._rows]
        if sum(each.nbytes for each in self._rows.values()) + len(missing) * row_bytes > self._room:
            self._rows, missing = {}, sorted(wanted)
        whole = [(np.arange(len(stack)), range(r, r + 1), range(stack.shape[2])) for r in missing]
        if missing:
            read = super().stored(stack, whole, self.limit)
            self._rows |= {(name, row): data for row, data in zip(missing, read, strict=True)}
        return {row: self._rows[name, row] for row in wanted}
