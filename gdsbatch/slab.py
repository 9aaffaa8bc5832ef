"""A slab: what is read as one array. That is one key's result, or a run of thin neighbours'."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gdsbatch.coalesce import Limits
from gdsbatch.device import Array
from gdsbatch.layouts.base import Layout
from gdsbatch.layouts.boxes import Boxes, count_ranges, cut_into_boxes
from gdsbatch.layouts.selection import Axis, Selection

# Planning a box takes about as long as copying this many bytes, which joining keys costs.
_THIN = 1 << 14
_MANY_BOXES = 64


class Slab:
    """Planning costs the same for a thick slab as for a thin one, so thin ones are joined."""

    def __init__(self, layout: Layout, selection: Selection, limits: Limits) -> None:
        self._layout, self._first, self._limits = layout, selection, limits
        self.nbytes = selection.size * layout.stored.itemsize
        self.keys, self._axis = 1, -1
        self._first_boxes = self._cut(selection)
        self.box_count = len(self._first_boxes.place) if self._first_boxes else 0
        is_thin = self.box_count >= _MANY_BOXES and self.nbytes < _THIN * self.box_count
        self._may_grow = is_thin and not layout.filters

    def _cut(self, selection: Selection) -> Boxes | None:
        is_direct = selection.size and not self._layout.fallback
        return cut_into_boxes(self._layout, selection, self._limits.request) if is_direct else None

    def take(self, selection: Selection, most: int) -> bool:
        """Add the next key, if it is the last one moved on along one axis, within `most` bytes."""
        each = self.nbytes // self.keys
        if not self._may_grow or selection.shape != self._first.shape or self.nbytes + each > most:
            return False
        pairs = list(zip(self._first.axes, selection.axes, strict=True))
        moved = [number for number, (ours, theirs) in enumerate(pairs) if not _same(ours, theirs)]
        if len(moved) != 1 or self._axis not in (-1, axis := moved[0]):
            return False
        ours, theirs = pairs[axis]
        # Inside one chunk, every key makes as many requests as the first.
        is_whole = self._layout.chunks[axis] >= self._layout.shape[axis]
        is_run = len(ours.starts) == 1 and ours.step == 1 and not ours.reverse
        following = replace(ours, starts=ours.starts + self.keys * ours.length)
        if not (is_whole and is_run and _same(following, theirs)):
            return False
        self.keys, self._axis, self.nbytes = self.keys + 1, axis, self.nbytes + each
        return True

    @functools.cached_property
    def selection(self) -> Selection:
        """Once this has been asked for, the slab must take no more keys."""
        if self.keys == 1:
            return self._first
        axes, own = list(self._first.axes), self._first.axes[self._axis]
        axes[self._axis] = Axis(own.starts, own.counts * self.keys, own.length * self.keys)
        return Selection(tuple(axes), tuple(axis.length for axis in axes))

    @functools.cached_property
    def boxes(self) -> Boxes | None:
        """The copies that fill it: none if it is empty, or read by a library."""
        return self._first_boxes if self.keys == 1 else self._cut(self.selection)

    @property
    def requests(self) -> int:
        boxes = self._first_boxes
        if boxes is None:
            return 0
        if self._layout.filters:
            return len(np.unique(boxes.extent))
        return self.keys * count_ranges(boxes, self._layout.stored.itemsize)

    def results(self, array: Array) -> Iterator[Array]:
        """Each joined key's own array."""
        length = self._first.axes[self._axis].length
        for start in range(0, self.keys * length, length):
            part = array[(*[slice(None)] * self._axis, slice(start, start + length))]
            yield part.copy().reshape(self._first.shape)


def _same(a: Axis, b: Axis) -> bool:
    return (a.step, a.reverse, a.starts.tobytes(), a.counts.tobytes()) == (
        b.step,
        b.reverse,
        b.starts.tobytes(),
        b.counts.tobytes(),
    )
