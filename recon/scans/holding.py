"""Keeping frames in memory, for jobs that will ask for them later."""

from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from contextlib import closing
from typing import Any, TypeVar

import numpy as np

from gdsbatch.toolkit import Array, Device
from recon.scans.loading import FrameLoader
from recon.scans.stacks import Key, Stack

_Result = TypeVar("_Result")
# The frames in one read.
FRAMES_AT_ONCE = 16


class HeldFrames:
    """Some rows and columns of up to `count` frames, as stored. A new frame replaces the oldest."""

    def __init__(
        self, stack: Stack, count: int, rows: range, columns: range, device: Device
    ) -> None:
        self.name, self.rows, self.columns, self._device = stack.name, rows, columns, device
        self._array = device.xp.empty((count, len(rows), len(columns)), stack.dtype)
        # For each place in the array, its frame's number among those stored, or -1.
        self.numbers, self._added = np.full(count, -1), 0

    @property
    def nbytes(self) -> int:
        return self._array.nbytes

    def add(self, numbers: np.ndarray, frames: Array) -> None:
        places = (self._added + np.arange(len(numbers))) % len(self.numbers)
        self._array[self._index(places)] = self._device.put(frames)
        self.numbers[places], self._added = numbers, self._added + len(numbers)

    def places_of(self, stack: Stack, key: Key) -> np.ndarray:
        """Where each of the key's frames is, or -1 if those rows and columns are not held."""
        frames, rows, columns = key
        pairs = (rows, self.rows), (columns, self.columns)
        if stack.name != self.name or not all(a[0] in b and a[-1] in b for a, b in pairs):
            return np.full(len(frames), -1)
        order, wanted = np.argsort(self.numbers), stack.frames[frames]
        places = order[self.numbers.searchsorted(wanted, sorter=order).clip(max=len(order) - 1)]
        return np.where(self.numbers[places] == wanted, places, -1)

    def take(self, places: np.ndarray, rows: range, columns: range) -> Array:
        """A copy."""
        inner = (
            slice(part.start - held.start, part.stop - held.start, part.step)
            for part, held in ((rows, self.rows), (columns, self.columns))
        )
        index = self._index(places)
        frames = self._array[index, *inner]
        return frames.copy() if isinstance(index, slice) else frames

    def _index(self, places: np.ndarray) -> Any:
        is_run = (np.diff(places) == 1).all()
        return slice(int(places[0]), int(places[-1]) + 1) if is_run else self._device.put(places)


class HoldingLoader(FrameLoader):
    """It reads only what `held` lacks, and keeps the last flats that it averaged."""

    held: HeldFrames | None = None
    _last: tuple[Hashable, Any] = None, None

    def cached(self, key: Hashable, make: Callable[[], _Result]) -> _Result:
        if self._last[0] != key:
            self._last = None, None
            self._last = key, make()
        return self._last[1]

    def stored(self, stack: Stack, keys: Iterable[Key], limit: int) -> Generator[Array, None, None]:
        if not (held := self.held):
            yield from super().stored(stack, keys, limit)
            return
        wanted = [(key, held.places_of(stack, key)) for key in keys]
        lacking = [(key[0][at < 0], key[1], key[2]) for key, at in wanted if (at < 0).any()]
        with closing(super().stored(stack, lacking, limit)) as read:
            for (_, rows, columns), places in wanted:
                if (is_lacking := places < 0).all():
                    yield next(read)
                    continue
                frames = held.take(places.clip(min=0), rows, columns)
                if is_lacking.any():
                    frames[self.device.put(np.flatnonzero(is_lacking))] = self.device.put(
                        next(read)
                    )
                yield frames

    def sliding(
        self, stack: Stack, keys: Sequence[Key], count: int, limit: int
    ) -> Generator[None, None, None]:
        """Hold `count` frames. Each step adds the next key's, while later ones are read ahead."""
        if not keys:
            return
        self.held = HeldFrames(stack, count, *keys[0][1:], self.device)
        steps = [
            [
                (frames[n : n + FRAMES_AT_ONCE], rows, columns)
                for n in range(0, len(frames), FRAMES_AT_ONCE)
            ]
            for frames, rows, columns in keys
        ]
        try:
            with closing(super().stored(stack, [k for step in steps for k in step], limit)) as read:
                for step in steps:
                    for frames, *_ in step:
                        self.held.add(stack.frames[frames], next(read))
                    yield
        finally:
            self.held = None
