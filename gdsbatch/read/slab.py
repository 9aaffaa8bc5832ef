"""Slabs. A slab is read as one array: the result of one key, or of several thin adjacent keys."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gdsbatch.formats.layout import Layout
from gdsbatch.formats.selection import AxisSelection, Selection
from gdsbatch.read.boxes import Boxes, count_ranges, cut_into_boxes
from gdsbatch.read.coalesce import Limits
from gdsbatch.read.decoder import decoder_of
from gdsbatch.runtime.device import Array

# Planning a box takes about as long as copying this many bytes. Keys with smaller boxes are joined,
# which saves planning but costs a copy.
_THIN = 1 << 14
_MANY_BOXES = 64
# For bitshuffle, a box is read again if the estimated length was too short, so keep boxes small.
_BLOCKS_IN_A_BOX = 2


@dataclass(frozen=True)
class Slab:
    """The results of `keys` keys, each of `shape`. Several lie side by side along `axis`."""

    selection: Selection
    nbytes: int
    # The copies that fill it: none if it is empty, or read by a library.
    boxes: Boxes | None
    requests: int
    shape: tuple[int, ...]
    keys: int = 1
    axis: int = -1

    def shares_a_chunk(self, other: "Slab") -> bool:
        if not self.boxes or not other.boxes:
            return False
        return bool(np.isin(self.boxes.extent, other.boxes.extent).any())

    @property
    def box_count(self) -> int:
        return len(self.boxes.place) if self.boxes else 0

    def results(self, array: Array) -> Iterator[Array]:
        """Split a joined slab's array into a separate copy for each key."""
        length = array.shape[self.axis] // self.keys
        for start in range(0, self.keys * length, length):
            part = array[(*[slice(None)] * self.axis, slice(start, start + length))]
            yield part.copy().reshape(self.shape)


def column_of(slabs: Iterable[Slab], name: str) -> np.ndarray:
    """One field of `Boxes`, concatenated over the slabs."""
    columns = [getattr(slab.boxes, name) for slab in slabs if slab.boxes]
    return np.concatenate(columns) if columns else np.zeros(0, np.int64)


def slabs_of(
    layout: Layout, selections: Iterable[Selection], limits: Limits, most: int
) -> Iterator[Slab]:
    """Turn selections into slabs, joining thin adjacent ones up to `most` bytes.

    Planning costs the same for a thick slab as for a thin one.
    """
    waiting = iter(selections)
    selection = next(waiting, None)
    while selection is not None:
        first, keys, axis = _alone(layout, selection, limits), 1, -1
        is_thin = first.box_count >= _MANY_BOXES and first.nbytes < _THIN * first.box_count
        room = most // first.nbytes if is_thin and not decoder_of(layout).is_needed else 1
        while (selection := next(waiting, None)) is not None and keys < room:
            moved = _axis_moved(layout, first.selection, selection, keys)
            if moved is None or axis not in (-1, moved):
                break
            keys, axis = keys + 1, moved
        yield first if keys == 1 else _joined(layout, first, keys, axis, limits)


def _alone(layout: Layout, selection: Selection, limits: Limits) -> Slab:
    item = layout.stored.itemsize
    if not selection.size or layout.fallback:
        return Slab(selection, selection.size * item, None, 0, selection.shape)
    largest = limits.request
    if framing := decoder_of(layout).framing:
        largest = max(_BLOCKS_IN_A_BOX * framing.block, _THIN)
    boxes = cut_into_boxes(layout, selection, largest)
    requests = (
        len(np.unique(boxes.extent)) if decoder_of(layout).is_needed else count_ranges(boxes, item)
    )
    return Slab(selection, selection.size * item, boxes, requests, selection.shape)


def _joined(layout: Layout, first: Slab, keys: int, axis: int, limits: Limits) -> Slab:
    axes, own = list(first.selection.axes), first.selection.axes[axis]
    axes[axis] = AxisSelection(own.starts, own.counts * keys, own.length * keys)
    selection = Selection(tuple(axes), tuple(each.length for each in axes))
    boxes = cut_into_boxes(layout, selection, limits.request)
    nbytes, requests = keys * first.nbytes, keys * first.requests
    return Slab(selection, nbytes, boxes, requests, first.shape, keys, axis)


def _axis_moved(layout: Layout, first: Selection, other: Selection, places: int) -> int | None:
    """The axis along which `other` is `first` shifted by `places` times its length, if any."""
    pairs = list(zip(first.axes, other.axes, strict=True))
    moved = [number for number, (a, b) in enumerate(pairs) if a.key != b.key]
    if len(moved) != 1 or other.shape != first.shape:
        return None
    ours, theirs = pairs[axis := moved[0]]
    # Inside one chunk, every key makes as many requests as the first.
    is_whole = layout.chunks[axis] >= layout.shape[axis]
    is_run = len(ours.starts) == 1 and ours.step == 1 and not ours.reverse
    following = replace(ours, starts=ours.starts + places * ours.length)
    return axis if is_whole and is_run and following.key == theirs.key else None
