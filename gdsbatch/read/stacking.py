"""Stacking the results of equal-shaped keys, for `DiskArray.batches`.

Keys that differ along only one axis, such as frames or rows in any order, become one selection.
That is planned once, and its result is the batch. Other keys are read apart and copied together.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from gdsbatch.formats.selection import IndexingError, Selection, select
from gdsbatch.runtime.device import Array, device_of
from gdsbatch.runtime.sizes import MIB

# Results are copied into a batch this many bytes at a time. CuPy copies many small ones in one
# launch.
_COPIED_TOGETHER = 32 * MIB


class _Batch(NamedTuple):
    """`shape` is the stacked shape. If its keys were joined, they lie along `axis` of `joined`."""

    shape: tuple[int, ...]
    joined: Selection | None = None
    axis: int = 0


def groups_of(
    selections: Iterable[Selection], size: int, check_fits: Callable[[int], None]
) -> Iterator[list[Selection]]:
    """`size` selections at a time. `check_fits` is given the elements of a group as it grows."""
    group: list[Selection] = []
    for number, selection in enumerate(selections):
        if number == 0:
            shape = selection.shape
        if selection.shape != shape:
            raise IndexingError(
                f"key {number} gives shape {selection.shape}, but the first gives {shape}: "
                "the keys of batches must all give one shape"
            )
        group.append(selection)
        check_fits(len(group) * selection.size)
        if len(group) == size:
            yield group
            group = []
    if group:
        yield group


def stacked(
    groups: Iterable[list[Selection]],
    read: Callable[[Iterable[Selection]], Generator[Array, None, None]],
    shape: tuple[int, ...],
    room: int,
) -> Generator[Array, None, None]:
    """One array for each group, from an array of `shape`. `room` elements fit in memory."""
    # `read` takes selections well ahead of its results, so the batches wait here for theirs.
    batches: deque[_Batch] = deque()

    def selections() -> Iterator[Selection]:
        for group in groups:
            batches.append(batch := _plan(group, shape, room))
            yield from [batch.joined] if batch.joined else group

    def assemble(first: Array) -> Array:
        return _assemble(batches.popleft(), first, results)

    with closing(read(selections())) as results:
        # A loop's variable would keep each batch alive until the next had been read.
        yield from map(assemble, results)


def _plan(group: list[Selection], shape: tuple[int, ...], room: int) -> _Batch:
    first = group[0]
    apart = _Batch((len(group), *first.shape))
    moving = [
        number
        for number, axis in enumerate(first.axes)
        if any(each.axes[number].key != axis.key for each in group)
    ]
    if len(moving) != 1 or not first.size:
        return apart
    axis, axes = moving[0], list(first.axes)
    # A selection may hold only one list.
    if any(len(each.starts) > 1 for each in axes[:axis] + axes[axis + 1 :]):
        return apart
    # Keys that are joined along a later axis need a second copy, to put them first.
    if axis and 2 * math.prod(apart.shape) > room:
        return apart
    indices = np.concatenate([each.axes[axis].indices() for each in group])
    (axes[axis],) = select(indices, (shape[axis],)).axes
    return _Batch(apart.shape, Selection(tuple(axes), tuple(each.length for each in axes)), axis)


def _assemble(batch: _Batch, first: Array, results: Iterator[Array]) -> Array:
    device, count = device_of(first), batch.shape[0]
    with device.current():
        if batch.joined:
            by_key = first.reshape(math.prod(first.shape[: batch.axis]), count, -1)
            return device.xp.ascontiguousarray(by_key.transpose(1, 0, 2)).reshape(batch.shape)
        whole = device.xp.empty(batch.shape, first.dtype)
        together = max(_COPIED_TOGETHER // max(first.nbytes, 1), 1)
        parts = itertools.chain([first], results)
        for start in range(0, count, together):
            target = whole[start : start + together]
            device.xp.stack(list(itertools.islice(parts, len(target))), out=target)
        return whole
