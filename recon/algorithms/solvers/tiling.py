"""Cutting the volume into slabs and the data into blocks, and finding which of them meet."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from gdsbatch.toolkit import round_down, round_up
from recon.algorithms.projection.base import Pair, Part

# A block of the data begins at a multiple of this many views.
VIEWS_TOGETHER = 8

# Some views and rows, counted as in a field.
Block = tuple[slice, slice]


class Tiling(NamedTuple):
    """The sizes of the pieces. A line is one row of one view."""

    # The slices and views of one call of the projector.
    slab: int
    views: int
    # The most lines in a band, which is the data whose projection is summed in memory.
    band_lines: int
    # The pieces for all other work.
    thin_slab: int
    block_lines: int
    # Whether a GPU's freed memory must be handed back before pieces of another size are made.
    is_tight: bool = False


def spans(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def blocks_of(part: Part, lines: int) -> list[Block]:
    """Each has many rows of a few views, since those lie together in a scratch file."""
    height = min(len(part.rows), lines // VIEWS_TOGETHER)
    groups = spans(len(part.views), round_down(lines // height, VIEWS_TOGETHER))
    return [(views, rows) for views in groups for rows in spans(len(part.rows), height)]


def parts_of(pair: Pair, whole: Part, slab: slice, group: int) -> Iterator[Part]:
    """The blocks of the data that a slab's shadow falls on, for groups of this many views."""
    first = whole.views.start
    for views in spans(len(whole.views), group):
        slices, seen, rows = pair.part(whole.slices[slab], whole.views[views])
        rows = range(max(rows.start, whole.rows.start), min(rows.stop, whole.rows.stop))
        if seen and rows:
            start = round_down(seen.start - first, VIEWS_TOGETHER)
            stop = round_up(seen.stop - first, VIEWS_TOGETHER)
            yield Part(slices, whole.views[start:stop], rows)


def bands_of(pair: Pair, whole: Part, lines: int) -> list[Part]:
    """The data in bands, each with the slices whose shadow falls on it.

    On a circle a few rows see only a few slices, and on a helix a few views do. So it is cut in
    whichever way needs fewer slices to be read.
    """
    if len(whole.views) * len(whole.rows) <= lines:
        return [whole]

    def band(block: Block) -> Part:
        return _narrowed(pair, Part(whole.slices, whole.views[block[0]], whole.rows[block[1]]))

    def slices_read(blocks: list[Block]) -> int:
        return len(blocks) * len(band(blocks[len(blocks) // 2]).slices)

    by_rows = [(slice(None), rows) for rows in spans(len(whole.rows), lines // len(whole.views))]
    return [band(block) for block in min(by_rows, blocks_of(whole, lines), key=slices_read)]


def _narrowed(pair: Pair, band: Part) -> Part:
    """Without the slices at either end whose shadow misses it."""
    count = len(band.slices)

    def meets(start: int, stop: int) -> bool:
        return any(parts_of(pair, band, slice(start, stop), len(band.views)))

    start = bisect_left(range(count), True, key=lambda index: meets(0, index + 1))
    stop = bisect_left(range(count), True, start, key=lambda index: not meets(index, count))
    return band._replace(slices=band.slices[start:stop])
