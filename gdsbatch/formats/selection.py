"""Indexing keys, checked and reduced to runs of indices along each axis."""

import functools
import math
import operator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gdsbatch.runtime.device import to_numpy
from gdsbatch.runtime.errors import InputError

_ALL = slice(None)


class IndexingError(InputError, IndexError):
    """A key does not fit the array."""


@dataclass(frozen=True)
class AxisSelection:
    """Run r takes `counts[r]` indices from `starts[r]` on, `step` apart, one run after another.

    With `reverse`, the result holds them last to first.
    """

    starts: np.ndarray
    counts: np.ndarray
    length: int
    step: int = 1
    reverse: bool = False
    # The length and step, if it is one run taken forwards; and the first run's start.
    pattern: tuple[int, int] | None = field(init=False, repr=False)
    first: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        is_run = len(self.starts) == 1 and not self.reverse
        vars(self)["pattern"] = (self.length, self.step) if is_run else None
        vars(self)["first"] = self.starts.item(0) if len(self.starts) else 0

    @property
    def key(self) -> tuple[int, bool, bytes, bytes]:
        """A hashable value that is equal for equal selections."""
        return self.step, self.reverse, self.starts.tobytes(), self.counts.tobytes()

    def indices(self) -> np.ndarray:
        """The selected indices, in the result's order."""
        firsts = self.starts - (np.cumsum(self.counts) - self.counts) * self.step
        indices = np.repeat(firsts, self.counts) + np.arange(self.length) * self.step
        return indices[::-1] if self.reverse else indices


@dataclass(frozen=True)
class Selection:
    axes: tuple[AxisSelection, ...]
    # The result's shape, which lacks the axes that an integer selects.
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def pattern(self) -> tuple[tuple[int, int], ...] | None:
        """Each axis's length and step, if the selection is one box taken forwards."""
        patterns: Any = tuple([axis.pattern for axis in self.axes])
        return None if None in patterns else patterns

    @property
    def corner(self) -> list[int]:
        """The first index along each axis, of a selection that has a `pattern`."""
        return [axis.first for axis in self.axes]


def select(key: Any, shape: tuple[int, ...]) -> Selection:
    """Integers, slices, `...`, and at most one list or mask, which keeps its axis as in h5py."""
    items = list(key) if isinstance(key, tuple) else [key]
    dots = [place for place, item in enumerate(items) if item is Ellipsis]
    if len(dots) > 1 or len(items) - len(dots) > len(shape):
        raise IndexingError(f"the key {key!r} has too many indices for shape {shape}")
    place = dots[0] if dots else len(items)
    items[place : place + 1] = [_ALL] * (len(shape) - len(items) + len(dots))

    axes, kept, lists = [], [], 0
    for item, extent in zip(items, shape, strict=True):
        if isinstance(item, slice):
            axes.append(_run(0, extent, 1, False) if item is _ALL else _from_slice(item, extent))
            kept.append(axes[-1].length)
            continue
        if (type(item) is int or isinstance(item, np.integer)) and -extent <= item < extent:
            axes.append(_run(int(item) % extent, 1, 1, False))
            continue
        indices = to_numpy(item)
        axes.append(_from_indices(indices, extent, item))
        if indices.ndim:
            kept.append(axes[-1].length)
            lists += 1
    if lists > 1:
        raise IndexingError("a key may hold only one list or mask; use slices on the other axes")
    return Selection(tuple(axes), tuple(kept))


def _from_slice(item: slice, extent: int) -> AxisSelection:
    try:
        indices = range(extent)[item]
    except (TypeError, ValueError) as error:
        raise IndexingError(f"cannot index with {item}: {error}") from error
    if indices.step == 1 and indices:
        return _run(indices.start, len(indices), 1, False)
    start = min(indices[0], indices[-1]) if indices else 0
    step = abs(operator.index(indices.step)) if len(indices) > 1 else 1
    return _run(start, len(indices), step, indices.step < 0)


@functools.lru_cache(maxsize=1 << 12)
def _run(start: int, length: int, step: int, reverse: bool) -> AxisSelection:
    """Cached, since a stream's keys repeat most of their axes and each key's time counts."""
    return AxisSelection(np.array([start]), np.array([length]), length, step, reverse)


def _from_indices(indices: np.ndarray, extent: int, item: Any) -> AxisSelection:
    if indices.dtype == bool and indices.shape == (extent,):
        indices = np.flatnonzero(indices)
    if indices.ndim > 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise IndexingError(
            f"cannot index an axis of {extent} with {item!r}: "
            "use an integer, a slice, a list of integers or a mask of that length"
        )
    outside = indices[(indices < -extent) | (indices >= extent)]
    if outside.size:
        raise IndexingError(f"index {outside[0]} is outside an axis of {extent}")
    indices = indices.astype(np.int64).ravel() % max(extent, 1)
    firsts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
    return AxisSelection(indices[firsts], np.diff(firsts, append=len(indices)), len(indices))
