"""Cutting a selection into boxes: strided copies, each from one chunk into the result."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from gdsbatch.formats.layout import Layout
from gdsbatch.formats.selection import AxisSelection, Selection
from gdsbatch.read.coalesce import split
from gdsbatch.read.decoder import decoder_of
from gdsbatch.read.fragments import split_at_fragments
from gdsbatch.runtime.sizes import BLOCK
from gdsbatch.transport.transfers import repeat_counted

_BOX_AXES = 3
_PATTERNS_KEPT = 4


class Boxes(NamedTuple):
    """Copies of up to three dimensions, as arrays with one row for each box.

    Box i has the shape `counts[i]`. Its source is within `span[i]` bytes from byte `start[i]` of
    the decoded chunk `extent[i]`, and it goes to byte `place[i]` of the result. `strides` holds
    three source and three destination strides, in bytes, which all boxes share.
    """

    extent: np.ndarray
    start: np.ndarray
    span: np.ndarray
    place: np.ndarray
    counts: np.ndarray
    strides: np.ndarray
    # Whether the selection also touches chunks that were never written, which have no box.
    has_holes: bool


class _Segments(NamedTuple):
    chunk: np.ndarray
    start: np.ndarray
    length: np.ndarray
    place: np.ndarray


def cut_into_boxes(layout: Layout, selection: Selection, largest: int) -> Boxes:
    """Cut a non-empty selection into boxes that each span at most `largest` source bytes."""
    item = layout.stored.itemsize
    target = _strides([axis.length for axis in selection.axes], item)
    grid = _strides(layout.grid, 1)
    # From here on, the axes are in the order in which they are stored.
    order = layout.order or range(len(grid))
    axes = [selection.axes[number] for number in order]
    chunks, target, grid = ([each[n] for n in order] for each in (layout.chunks, target, grid))
    source = _strides(chunks, item)
    # Skipping less than a disk block saves no I/O, and a compressed chunk is fetched whole anyway.
    widths = _box_widths(
        axes, chunks, item, largest, largest if decoder_of(layout).is_needed else BLOCK
    )

    segments = [_segments(*each) for each in zip(axes, chunks, widths, strict=True)]
    chunk = _outer_sum([s.chunk * n for s, n in zip(segments, grid, strict=True)])
    start = _outer_sum([s.start * n for s, n in zip(segments, source, strict=True)])
    place = _outer_sum([s.place * n for s, n in zip(segments, target, strict=True)])

    counts = np.ones((*(len(s.chunk) for s in segments), _BOX_AXES), np.int64)
    strides = np.zeros(2 * _BOX_AXES, np.int64)
    wide = [number for number, width in enumerate(widths) if width > 1]
    for column, number in enumerate(wide, _BOX_AXES - len(wide)):
        axis = axes[number]
        counts[..., column] = segments[number].length.reshape(-1, *[1] * (len(widths) - number - 1))
        strides[column] = source[number] * axis.step
        strides[_BOX_AXES + column] = -target[number] if axis.reverse else target[number]
    counts = counts.reshape(-1, _BOX_AXES)

    extent, stored = layout.find(chunk)
    has_holes = not stored.all()
    if has_holes:
        extent, start, place, counts = (each[stored] for each in (extent, start, place, counts))
    if layout.fragments:
        extent, start, place, counts = split_at_fragments(
            layout, extent, start, place, counts, strides
        )
    span = (counts - 1) @ strides[:_BOX_AXES] + item
    return Boxes(extent, start, span, place, counts, strides, has_holes)


class BoxCutter:
    """Cuts a stream's selections. Most are the one before moved along, and so are their boxes."""

    def __init__(self, layout: Layout, largest: int) -> None:
        self._layout, self._largest = layout, largest
        has_every_chunk = len(layout.extents.chunk) == math.prod(layout.grid)
        self._is_regular = has_every_chunk and not layout.fragments
        order = list(layout.order or range(len(layout.shape)))
        stored = _strides([layout.chunks[axis] for axis in order], layout.stored.itemsize)
        # For each axis: its chunks' width, or 0 if it has one chunk; and what a step along it adds.
        self._axes = [
            (0, stored[order.index(axis)]) if count == 1 else (layout.chunks[axis], step)
            for axis, (count, step) in enumerate(
                zip(layout.grid, _strides(layout.grid, 1), strict=True)
            )
        ]
        self._known: dict[Hashable, tuple[Boxes, int, int, int]] = {}

    def cut(self, selection: Selection) -> tuple[Boxes, int]:
        """A non-empty selection's boxes, and the requests that they make."""
        if not (self._is_regular and (pattern := selection.pattern)):
            return self._cut_afresh(selection)
        extent, start, within = 0, 0, []
        for first, (width, step) in zip(selection.corner, self._axes, strict=True):
            if width:
                extent += first // width * step
                within.append(first % width)
            else:
                start += first * step
        key = pattern, *within
        if key not in self._known:
            if len(self._known) == _PATTERNS_KEPT:
                self._known.clear()
            self._known[key] = *self._cut_afresh(selection), extent, start
        boxes, requests, old_extent, old_start = self._known[key]
        extents, starts = boxes.extent + (extent - old_extent), boxes.start + (start - old_start)
        return boxes._replace(extent=extents, start=starts), requests

    def _cut_afresh(self, selection: Selection) -> tuple[Boxes, int]:
        boxes = cut_into_boxes(self._layout, selection, self._largest)
        if decoder_of(self._layout).is_needed:
            return boxes, len(np.unique(boxes.extent))
        return boxes, count_ranges(boxes, self._layout.stored.itemsize)


def count_ranges(boxes: Boxes, item: int) -> int:
    """The number of contiguous byte ranges that the boxes need."""
    run, joined = np.full(len(boxes.span), item), np.ones(len(boxes.span), bool)
    for column in reversed(range(_BOX_AXES)):
        count = boxes.counts[:, column]
        joined &= (count == 1) | (run == boxes.strides[column])
        run = np.where(joined, run * count, run)
    outer, middle, inner = boxes.counts.T
    follows = (np.diff(boxes.start) == boxes.span[:-1]) & (np.diff(boxes.extent) == 0)
    return int((outer * middle * inner * item // run).sum() - follows.sum())


def _strides(shape: list[int] | tuple[int, ...], item: int) -> list[int]:
    return [item * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _outer_sum(terms: list[np.ndarray]) -> np.ndarray:
    total = np.zeros(1, np.int64)
    for term in terms:
        total = (total[:, None] + term).ravel()
    return total


def _box_widths(
    axes: list[AxisSelection], chunks: list[int], item: int, largest: int, gap: int
) -> list[int]:
    """How many indices of each axis a box may hold, growing from the innermost axis outwards."""
    source, widths, span = _strides(chunks, item), [1] * len(axes), item
    for number in reversed(range(len(source))):
        axis = axes[number]
        wanted = min(int(axis.counts.max()), -(-chunks[number] // axis.step))
        if wanted == 1:
            continue
        stride = source[number] * axis.step
        if stride - span >= gap or sum(width > 1 for width in widths) == _BOX_AXES:
            break
        widths[number] = min(wanted, (largest - span) // stride + 1)
        span += (widths[number] - 1) * stride
        if widths[number] < wanted:
            break
    return widths


def _segments(axis: AxisSelection, chunk: int, width: int) -> _Segments:
    """Cut an axis's runs where a chunk ends, and into at most `width` indices."""
    first, length = axis.starts, axis.counts
    if axis.step >= chunk:
        width = 1
    else:
        last = first + (length - 1) * axis.step
        run, rank = repeat_counted(last // chunk - first // chunk + 1)
        first, last = first[run], last[run]
        edge = (first // chunk + rank) * chunk
        first = first + np.maximum(-(-(edge - first) // axis.step), 0) * axis.step
        length = (np.minimum(last, edge + chunk - 1) - first) // axis.step + 1
    run, skip, length = split(length, width)
    place = np.cumsum(length) - length
    number, start = np.divmod(first[run] + skip * axis.step, chunk)
    return _Segments(number, start, length, axis.length - 1 - place if axis.reverse else place)
