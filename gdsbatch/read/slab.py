"""Slabs. A slab is read as one array: the result of one key, or of several thin adjacent keys."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gdsbatch.formats.layout import Layout
from gdsbatch.formats.selection import AxisSelection, Selection
from gdsbatch.read.boxes import BoxCutter, Boxes
from gdsbatch.read.coalesce import Limits
from gdsbatch.read.decoder import decoder_of
from gdsbatch.read.gather import Gatherer, Lines
from gdsbatch.runtime.device import Array, address_of, device_of
from gdsbatch.transport import scatter

# Planning a box takes about as long as copying this many bytes. Keys with smaller boxes are joined,
# which saves planning but costs a copy.
_THIN = 1 << 14
_MANY_BOXES = 64
# For bitshuffle, a box is read again if the estimated length was too short, so it is only
# a little of what a window reads of its chunk.
_BLOCKS_IN_A_BOX, _SHARE = 2, 32


class Slab(NamedTuple):
    """The results of `keys` keys, each of `shape`. Several lie side by side along `axis`."""

    selection: Selection
    nbytes: int
    # The copies that fill it: none if it is empty, gathered, or read by a library.
    boxes: Boxes | None
    requests: int
    shape: tuple[int, ...]
    keys: int = 1
    axis: int = -1
    # Its lines, if it is gathered from a file in memory.
    lines: Lines | None = None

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

    def results_at_once(self, array: Array) -> Iterator[Array]:
        """As `results`, in one launch. It holds them all, until each has been taken."""
        device, item = device_of(array), array.itemsize
        lines = math.prod(array.shape[: self.axis])
        line = array.nbytes // lines // self.keys
        with device.current():
            xp = device.xp
            results = deque([xp.empty(self.shape, array.dtype) for _ in range(self.keys)])
            table = np.zeros((self.keys, scatter.COLUMNS), np.int64)
            table[:, scatter.SOURCE] = address_of(array) + line * np.arange(self.keys)
            table[:, scatter.TARGET] = [address_of(each) for each in results]
            table[:, scatter.COUNTS] = 1, lines, line // item
            strides = np.array([[0, line * self.keys, item, 0, line, item]])
            scatter.scatter(device, table, strides, array.dtype)
        while results:
            yield results.popleft()


def column_of(slabs: Iterable[Slab], name: str) -> np.ndarray:
    """One field of `Boxes`, concatenated over the slabs."""
    columns = [getattr(slab.boxes, name) for slab in slabs if slab.boxes]
    return np.concatenate(columns) if columns else np.zeros(0, np.int64)


def slabs_of(
    layout: Layout,
    selections: Iterable[Selection],
    limits: Limits,
    room: int,
    most: int,
    gatherer: Gatherer | None = None,
) -> Iterator[Slab]:
    """Turn selections into slabs, joining thin adjacent ones up to `most` bytes.

    Planning costs the same for a thick slab as for a thin one.
    """
    decoder, item, largest = decoder_of(layout), layout.stored.itemsize, limits.request
    if decoder.framing:
        a_little = min(room // _SHARE // len(layout.extents.chunk), largest)
        largest = max(_BLOCKS_IN_A_BOX * decoder.framing.block, _THIN, a_little)
    cutter, waiting = BoxCutter(layout, largest), iter(selections)

    def alone(selection: Selection) -> Slab:
        nbytes = selection.size * item
        if not nbytes or layout.fallback:
            return Slab(selection, nbytes, None, 0, selection.shape)
        if gatherer and (lines := gatherer.lines(selection)) and lines.is_sparse:
            return Slab(selection, nbytes, None, lines.total, selection.shape, lines=lines)
        return Slab(selection, nbytes, *cutter.cut(selection), selection.shape)

    selection = next(waiting, None)
    while selection is not None:
        first, keys, axis = alone(selection), 1, -1
        is_thin = first.box_count >= _MANY_BOXES and first.nbytes < _THIN * first.box_count
        together = most // first.nbytes if is_thin and not decoder.is_needed else 1
        while (selection := next(waiting, None)) is not None and keys < together:
            moved = _axis_moved(layout, first.selection, selection, keys)
            if moved is None or axis not in (-1, moved):
                break
            keys, axis = keys + 1, moved
        yield first if keys == 1 else _joined(cutter, first, keys, axis)


def _joined(cutter: BoxCutter, first: Slab, keys: int, axis: int) -> Slab:
    axes, own = list(first.selection.axes), first.selection.axes[axis]
    axes[axis] = AxisSelection(own.starts, own.counts * keys, own.length * keys)
    selection = Selection(tuple(axes), tuple(each.length for each in axes))
    nbytes, requests = keys * first.nbytes, keys * first.requests
    return Slab(selection, nbytes, cutter.cut(selection)[0], requests, first.shape, keys, axis)


def _axis_moved(layout: Layout, first: Selection, other: Selection, places: int) -> int | None:
    """The axis along which `other` is `first` shifted by `places` times its length, if any."""
    pairs = list(zip(first.axes, other.axes, strict=True))
    moved = [number for number, (a, b) in enumerate(pairs) if a is not b and a.key != b.key]
    if len(moved) != 1 or other.shape != first.shape:
        return None
    ours, theirs = pairs[axis := moved[0]]
    # Inside one chunk, every key makes as many requests as the first.
    is_whole = layout.chunks[axis] >= layout.shape[axis]
    are_runs = all(len(a.starts) == 1 and a.step == 1 and not a.reverse for a in (ours, theirs))
    if not (is_whole and are_runs and ours.length == theirs.length):
        return None
    return axis if theirs.starts[0] == ours.starts[0] + places * ours.length else None
