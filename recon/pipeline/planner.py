"""Fitting a job into the memory limit: how thick its slabs are, and what is read when."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gdsbatch.toolkit import MIB, MOST_STAGING, least_staging, limit_too_small, round_down, round_up
from recon.algorithms.base import Algorithm, Sizes
from recon.algorithms.cone import TILE_DEPTH
from recon.prepare.calibration import PLANES_KEPT, PLANES_TO_BUILD
from recon.prepare.preparation import Preparation
from recon.prepare.row_stream import cut, rows_held

# What the allocator's rounding and fragments, and small tables, may take of the limit.
_USABLE = 0.92
# The shares of the limit that computing should keep within, to leave room for reading and writing.
_ROOMY, _TIGHT = 0.6, 0.78
_THICKEST_SLAB = 1024 * MIB
_LARGEST_BLOCK = 256 * MIB
# A slab leaves in parts of up to this size. Converting one takes twice as much again.
_DELIVERED = 64 * MIB


class Sweep(NamedTuple):
    """One pass of some views' rows through the stages, and the slabs that it adds to."""

    views: slice
    rows: range
    slabs: list[range]


class _Choice(NamedTuple):
    slab: int
    block: int
    views: int
    # Slab buffers: with two, one is written while the other is computed.
    buffers: int


@dataclass(frozen=True)
class Plan:
    sweeps: list[Sweep]
    sizes: Sizes
    slab: int
    buffers: int
    delivered_together: int
    read_limit: int
    write_staging: int
    reads_per_row: float
    # The limit at which each row is read once, if this plan reads some again.
    limit_to_read_once: int | None


class Planner:
    """`buffered` is false when slabs are computed straight into the caller's array.

    `converts` says that they change type, or are shrunk for a pyramid, on their way out.
    """

    def __init__(
        self,
        preparation: Preparation,
        algorithm: Algorithm,
        slices: list[range],
        buffered: bool,
        converts: bool,
    ) -> None:
        self._preparation, self._algorithm, self._spans = preparation, algorithm, slices
        self._geometry, self._buffered, self._converts = algorithm.geometry, buffered, converts
        self._longest = max(map(len, slices))
        self._views = len(self._geometry.angles)
        self._slice_bytes = 4 * math.prod(self._geometry.slice_shape)
        compress = preparation.selection.options.compress
        self._least_staging = least_staging(self._slice_bytes * compress)
        self._rows = self._geometry.rows_for(range(slices[0].start, slices[-1].stop))
        self._band = functools.cache(self._widest_band)

    def plan(self, limit: int) -> Plan:
        once = list(self._reading_once())
        is_cone = self._geometry.source is not None
        # A thinner slab costs cone beam more than it gains from reading further ahead.
        tiers = [(once, _TIGHT if is_cone else _ROOMY), (once, 1)]
        for choices, share in [*tiers, *((self._reading_again(limit), s) for s in (_TIGHT, 1))]:
            for choice in choices:
                if self._computing(choice) <= share * limit and self._least_limit(choice) <= limit:
                    return self._build(choice, limit, once[-1])
        least = min(map(self._least_limit, [once[-1], *self._reading_again(0)]))
        # At the very least, rows may be read hundreds of times, so a near better limit is named.
        if (to_read_once := self._least_limit(once[-1])) < 1.25 * least:
            least = to_read_once
        raise limit_too_small(limit, least, f"reconstructing {self._preparation.selection.name}")

    def _blocks(self, views: int) -> list[int]:
        """Rows in a block, from most to fewest."""
        row_bytes = 4 * views * self._geometry.columns
        most = min(self._algorithm.largest_block, max(_LARGEST_BLOCK // row_bytes, 16))
        return sorted({min(n, most, len(self._rows)) for n in (64, 16, 8, 4, 2, 1)}, reverse=True)

    def _reading_once(self) -> Iterator[_Choice]:
        buffers, blocks = 2 * self._buffered, self._blocks(self._views)
        if self._geometry.source is None:
            yield from (_Choice(n, n, self._views, buffers) for n in blocks)
            yield _Choice(1, 1, self._views, min(buffers, 1))
            return
        thickest = max(_THICKEST_SLAB // self._slice_bytes, TILE_DEPTH)
        for slab in (n for n in (128, 64, 32, 16, 8, 4, 2, 1) if n <= thickest):
            yield from (_Choice(slab, n, self._views, buffers) for n in blocks if n <= slab)
        yield _Choice(1, 1, self._views, min(buffers, 1))

    def _reading_again(self, limit: int) -> Iterator[_Choice]:
        """Each slab sums groups of views. The thicker the slab, the fewer rows are read again."""
        if self._geometry.source is None:
            return
        most = min(int(0.7 * limit) // self._slice_bytes, round_up(self._longest, TILE_DEPTH))
        slabs = [TILE_DEPTH * n for n in range(most // TILE_DEPTH, 0, -1)]
        slabs = slabs[:: max(len(slabs) // 16, 1)] + [n for n in (32, 24, 16, 8, 4, 2) if n <= most]
        # Multiples of 8, so that the fast kernel groups views as it would in one sweep.
        groups = {round_up(math.ceil(self._views / 2**n), 8) for n in range(1, 20)}
        groups = {group for group in groups if group < self._views}
        for fewest, shortest in ((min(64, self._views // 8), 8), (0, 1)):
            for slab, group in itertools.product([*slabs, 1], sorted(groups, reverse=True)):
                for block in self._blocks(group):
                    if group >= fewest and block >= min(shortest, len(self._rows)):
                        yield _Choice(slab, block, group, int(self._buffered))

    def _slabs(self, thickness: int) -> list[range]:
        return [slab for span in self._spans for slab in self._slabs_of(span, thickness)]

    def _slabs_of(self, span: range, thickness: int) -> list[range]:
        if self._geometry.source is None or thickness % TILE_DEPTH:
            return cut(span, thickness)
        # The fast kernel's tiles are aligned to the whole volume.
        aligned = cut(range(round_down(span.start, TILE_DEPTH), span.stop), thickness)
        return [range(max(slab.start, span.start), slab.stop) for slab in aligned]

    def _delivered_together(self, choice: _Choice) -> int:
        return max(min(_DELIVERED // self._slice_bytes, choice.slab // (1 + 3 * self._converts)), 1)

    def _widest_band(self, thickness: int) -> int:
        return max(len(self._geometry.rows_for(slab)) for slab in self._slabs(thickness))

    def _sizes(self, choice: _Choice) -> Sizes:
        return Sizes(choice.views, choice.block, self._band(choice.slab))

    def _stored_block(self, choice: _Choice) -> int:
        """The pixels of one block as it is read."""
        selection, views = (
            self._preparation.selection,
            self._preparation.views_read(slice(0, choice.views)),
        )
        return views.stop * choice.block * selection.row_bin * len(selection.read_columns)

    def _plane(self) -> int:
        """The bytes of one float32 flat."""
        selection = self._preparation.selection
        rows = self._preparation.rows_read(self._rows)
        return 4 * len(rows) * len(selection.read_columns) * (selection.options.values == "counts")

    def _computing(self, choice: _Choice) -> int:
        preparation, selection = self._preparation, self._preparation.selection
        views = self._preparation.views_read(slice(0, choice.views)).stop
        # A block as stored, as float32, and under interpolated flats its gains.
        groups = len(selection.flat_groups)
        block = self._stored_block(choice) * (
            selection.projections.dtype.itemsize + 4 + 4 * (groups > 1)
        )
        fine = choice.block * selection.row_bin
        # It is cropped into a copy, and binned into another.
        fine_rows = rows_held(preparation.fine_stages, fine, selection.scan.rows)
        fine_rows += fine * (
            selection.options.bin > 1 and selection.read_columns != selection.columns
        )
        rows = choice.block + rows_held(preparation.stages, choice.block, self._geometry.rows)
        pixels = fine_rows * len(selection.columns) + rows * self._geometry.columns
        tables = sum(stage.tables for stage in preparation.stages)
        tally = 4 * self._views * len(preparation.rows_read(self._rows))
        slices = choice.buffers * min(choice.slab, self._longest) + selection.options.circle_mask
        slices += 2 * self._converts * self._delivered_together(choice)
        held = block + int(4 * views * pixels) + tables + tally + slices * self._slice_bytes
        planes = (PLANES_KEPT - 1 + groups) * self._plane()
        return held + planes + self._algorithm.memory(self._sizes(choice))

    def _least_reading(self, choice: _Choice) -> int:
        stack = self._preparation.selection.projections
        nbytes = self._stored_block(choice) * stack.dtype.itemsize
        return stack.limit_to_read(self._algorithm.device, 2 * nbytes)

    def _least_limit(self, choice: _Choice) -> int:
        staging = max(self._least_staging, min(self._slice_bytes, 4 * MIB)) * self._buffered
        running = self._computing(choice) + self._least_reading(choice) + staging
        # Flats are averaged before anything else is allocated, with a quarter left for reading.
        return math.ceil(max(running / _USABLE, PLANES_TO_BUILD * self._plane() / 0.75))

    def _build(self, choice: _Choice, limit: int, thinnest: _Choice) -> Plan:
        slabs, rows_for = self._slabs(choice.slab), self._geometry.rows_for
        if choice.views == self._views:
            every = slice(0, self._views)
            sweeps = [
                Sweep(every, rows_for(s), self._slabs_of(s, choice.slab)) for s in self._spans
            ]
        else:
            groups = [slice(g.start, g.stop) for g in cut(range(self._views), choice.views)]
            sweeps = [Sweep(group, rows_for(slab), [slab]) for slab in slabs for group in groups]
        rows_read, read = self._preparation.rows_read, 0
        for sweep in sweeps:
            views = self._preparation.views_read(sweep.views)
            read += (views.stop - views.start) * len(rows_read(sweep.rows))
        free = int(_USABLE * limit) - self._computing(choice)
        spare = free - self._least_reading(choice)
        staging = max(min(spare // 3, MOST_STAGING), self._least_staging) * self._buffered
        return Plan(
            sweeps=sweeps,
            sizes=self._sizes(choice),
            slab=max(map(len, slabs)),
            buffers=choice.buffers,
            delivered_together=self._delivered_together(choice),
            read_limit=free - staging,
            write_staging=staging,
            reads_per_row=read
            / (self._views * sum(len(rows_read(rows_for(s))) for s in self._spans)),
            limit_to_read_once=None if choice.views == self._views else self._least_limit(thinnest),
        )
