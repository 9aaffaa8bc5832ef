"""Blocks of detector rows flowing once, in order, through stages."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gdsbatch.toolkit import Array, device_of


@dataclass(frozen=True)
class Stage:
    """`function(block, rows, keep)` returns rows `keep`, given a block that holds `rows`.

    `rows` reaches `margin` beyond `keep`. The function may allocate `scratch` blocks of that size,
    and `tables` bytes. Its rows are `width` times as wide as the detector's.
    """

    function: Callable[[Array, range, range], Array]
    margin: int = 0
    scratch: int = 0
    width: float = 1.0
    tables: int = 0


def cut(rows: range, length: int) -> list[range]:
    """Consecutive parts of `length` rows, of which the last may be shorter."""
    return [rows[first : first + length] for first in range(0, len(rows), length)]


def widen(rows: range, margin: int, extent: int) -> range:
    return range(max(rows.start - margin, 0), min(rows.stop + margin, extent), rows.step)


def total_margin(stages: Sequence[Stage]) -> int:
    return sum(stage.margin for stage in stages)


def rows_held(stages: Sequence[Stage], length: int, extent: int) -> float:
    """The most rows that `flow` and its stages hold at once, beside the block coming in."""
    held = 0.0
    for stage in stages:
        wide = min(length + 2 * stage.margin, extent)
        # With a margin: the blocks that are kept for it, and the copy that joins them.
        kept = 2 * wide + 2 * length if stage.margin else 0
        held += (stage.scratch * wide + kept) * stage.width
    return held


def flow(
    blocks: Iterator[Array], stages: Sequence[Stage], rows: range, length: int, extent: int
) -> Iterator[Array]:
    """Yield `cut(rows, length)` after all stages.

    `blocks` must yield `cut(widen(rows, total_margin(stages), extent), length)`.
    """
    for number, stage in enumerate(stages):
        after = widen(rows, total_margin(stages[number + 1 :]), extent)
        blocks = _through(stage, blocks, after, length, extent)
    return blocks


def _through(
    stage: Stage, blocks: Iterator[Array], rows: range, length: int, extent: int
) -> Iterator[Array]:
    if not stage.margin:
        for keep in cut(rows, length):
            yield stage.function(next(blocks), keep, keep)
        return
    incoming = iter(cut(widen(rows, stage.margin, extent), length))
    held: deque[tuple[range, Array]] = deque()
    for keep in cut(rows, length):
        wide = widen(keep, stage.margin, extent)
        while held and held[0][0].stop <= wide.start:
            held.popleft()
        while not held or held[-1][0].stop < wide.stop:
            held.append((next(incoming), next(blocks)))
        yield stage.function(_join(held, wide, min(length + 2 * stage.margin, extent)), wide, keep)


def _join(held: deque[tuple[range, Array]], rows: range, most: int) -> Array:
    """Join blocks into a copy, so that a stage that works in place cannot spoil a margin."""
    parts = [
        block[:, max(rows.start - own.start, 0) : rows.stop - own.start] for own, block in held
    ]
    xp, (views, _, columns) = device_of(parts[0]).xp, parts[0].shape
    # Allocate for `most` rows every time, or the GPU's memory pool would keep every size.
    room = xp.empty(views * most * columns, parts[0].dtype)
    joined = room[: views * len(rows) * columns].reshape(views, len(rows), columns)
    return xp.concatenate(parts, axis=1, out=joined)
