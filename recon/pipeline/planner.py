"""The third phase of a reconstruction: how thick its slabs are, and what is read when.

The planner tries choices from the fastest to the smallest, and takes the first that fits the memory
limit. It asks the geometry which measurements a slab needs, and the algorithm how much it holds.
"""

import functools
import itertools
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gdsbatch import InputError
from gdsbatch.toolkit import (
    MIB,
    MOST_STAGING,
    Device,
    format_size,
    least_staging,
    limit_to_read,
    round_down,
    round_up,
)
from recon.algorithms.base import Sizes
from recon.pipeline.context import Context
from recon.pipeline.job import Job
from recon.pipeline.volume_geometry import choose_slices
from recon.prepare.calibration import PLANES_KEPT, PLANES_TO_BUILD
from recon.prepare.preparation import Preparation
from recon.prepare.read_limits import limit_to_calibrate, too_little_memory
from recon.prepare.row_stream import cut, rows_held
from recon.scans.stacks import Key

_log = logging.getLogger(__name__)

# The share of the limit that is planned. The rest is for the allocator's rounding and small tables.
_USABLE = 0.92
# The shares of the limit that computing should keep within, to leave room for reading and writing.
_ROOMY, _TIGHT = 0.6, 0.78
_THICKEST_SLAB = 1024 * MIB
_LARGEST_BLOCK = 256 * MIB
# A slab is delivered in parts of up to this size. Converting a part takes twice its memory.
_DELIVERED = 64 * MIB


class Sweep(NamedTuple):
    """One pass of some views' rows through the stages, and the slabs that it adds to."""

    views: slice
    rows: range
    slabs: list[range]


class _Choice(NamedTuple):
    """Slices in a slab, rows in a block, and views in a sweep."""

    slab: int
    block: int
    views: int
    # Slab buffers: with two, one is written while the other is computed.
    buffers: int


@dataclass(frozen=True)
class Plan:
    sweeps: list[Sweep]
    sizes: Sizes
    # The most slices in a slab, the number of slab buffers, and the slices in one delivery.
    slab: int
    buffers: int
    delivered_together: int
    # The bytes that reading ahead and writing behind may hold.
    read_limit: int
    write_staging: int
    reads_per_row: float
    # The limit at which each row is read once, if this plan reads some again.
    limit_to_read_once: int | None

    def keys(self, preparation: Preparation) -> Iterator[Key]:
        """The blocks to read, in order."""
        for sweep in self.sweeps:
            yield from preparation.keys(sweep.views, sweep.rows, self.sizes.block)


def plan_job(
    job: Job,
    context: Context,
    spans: list[range],
    buffered: bool,
    has_pyramid: bool = False,
    limit: int | None = None,
) -> Plan:
    """Plan these spans of the job's slices, within the context's limit and any lower `limit`.

    `buffered` is false when slabs are computed straight into the caller's array.
    """
    converts = buffered and (has_pyramid or job.encoding.dtype != "float32")
    limit = context.loader.limit if limit is None else min(limit, context.loader.limit)
    plan = _Planner(job, context.device, spans, buffered, converts).plan(limit)
    if not plan:
        raise refusal_for_memory(job, context, limit=limit)
    _log.info(
        "plan: %d sweeps, slabs of %d slices, %s; of %s, %s to read ahead and %s to write behind",
        *(len(plan.sweeps), plan.slab, plan.sizes),
        *map(format_size, (limit, plan.read_limit, plan.write_staging)),
    )
    if plan.limit_to_read_once:
        context.messages.note(
            f"a slab's rows do not fit the memory limit, so each row is read "
            f"{plan.reads_per_row:.1f} times; "
            f'`memory_limit="{format_size(plan.limit_to_read_once)}"` would read it once'
        )
    return plan


def refusal_for_memory(
    job: Job, context: Context, least: int = 0, limit: int | None = None
) -> InputError:
    """It advises a limit, from `least` up, for all that was asked and not only for this part."""
    selection = job.request.selection
    whole = job.for_slices(choose_slices(selection)[0])
    needed = _Planner(whole, context.device, [whole.slices], True, True).least_limit()
    return too_little_memory(selection, context.loader, max(needed, least), "reconstructing", limit)


class _Planner:
    """`converts` says that slices change type, or are shrunk for a pyramid, before writing."""

    def __init__(
        self, job: Job, device: Device, spans: list[range], buffered: bool, converts: bool
    ) -> None:
        self._preparation, self._algorithm = job.preparation(device), job.algorithm(device)
        self._geometry, self._spans = job.geometry, spans
        self._buffered, self._converts = buffered, converts
        self._longest = max(map(len, spans))
        needed = job.geometry.needs(range(spans[0].start, spans[-1].stop))
        self._views, self._rows = len(needed.views), needed.rows
        self._slice_bytes = 4 * math.prod(job.shape[1:])
        compress = job.request.options.compress
        self._least_staging = least_staging(self._slice_bytes * compress)
        rows = len(self._preparation.rows_read(self._rows))
        self._least_for_flats = limit_to_calibrate(job.request.selection, device, rows)
        self._band = functools.cache(self._widest_band)

    def plan(self, limit: int) -> Plan | None:
        once = list(self._reading_once())
        # Where slabs share rows, a thinner slab loses more than reading further ahead gains.
        tiers = [(once, _ROOMY if self._geometry.slices_are_rows else _TIGHT), (once, 1)]
        for choices, share in [*tiers, *((self._reading_again(limit), s) for s in (_TIGHT, 1))]:
            for choice in choices:
                if self._computing(choice) <= share * limit and self._least_limit(choice) <= limit:
                    return self._build(choice, limit, once[-1])
        return None

    def least_limit(self) -> int:
        *_, thinnest = self._reading_once()
        least = min(map(self._least_limit, [thinnest, *self._reading_again(0)]))
        # The smallest limit may read rows hundreds of times, so prefer a close one that does not.
        to_read_once = self._least_limit(thinnest)
        return to_read_once if to_read_once < 1.25 * least else least

    def _blocks(self, views: int) -> list[int]:
        """Rows in a block, from most to fewest."""
        row_bytes = 4 * views * self._geometry.columns
        most = min(self._algorithm.largest_block, max(_LARGEST_BLOCK // row_bytes, 16))
        return sorted({min(n, most, len(self._rows)) for n in (64, 16, 8, 4, 2, 1)}, reverse=True)

    def _reading_once(self) -> Iterator[_Choice]:
        """The choices that hold all views of a slab's rows at once."""
        buffers, blocks = 2 * self._buffered, self._blocks(self._views)
        if self._geometry.slices_are_rows:
            yield from (_Choice(n, n, self._views, buffers) for n in blocks)
            yield _Choice(1, 1, self._views, min(buffers, 1))
            return
        thickest = max(_THICKEST_SLAB // self._slice_bytes, self._algorithm.tile_depth)
        for slab in (n for n in (128, 64, 32, 16, 8, 4, 2, 1) if n <= thickest):
            yield from (_Choice(slab, n, self._views, buffers) for n in blocks if n <= slab)
        yield _Choice(1, 1, self._views, min(buffers, 1))

    def _reading_again(self, limit: int) -> Iterator[_Choice]:
        """Each slab sums groups of views. The thicker the slab, the fewer rows are read again."""
        if self._geometry.slices_are_rows:
            return
        tile = self._algorithm.tile_depth
        most = min(int(0.7 * limit) // self._slice_bytes, round_up(self._longest, tile))
        slabs = [tile * n for n in range(most // tile, 0, -1)]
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
        tile = self._algorithm.tile_depth
        if self._geometry.slices_are_rows or thickness % tile:
            return cut(span, thickness)
        # The fast kernel's tiles are aligned to the whole volume.
        aligned = cut(range(round_down(span.start, tile), span.stop), thickness)
        return [range(max(slab.start, span.start), slab.stop) for slab in aligned]

    def _delivered_together(self, choice: _Choice) -> int:
        return max(min(_DELIVERED // self._slice_bytes, choice.slab // (1 + 3 * self._converts)), 1)

    def _widest_band(self, thickness: int) -> int:
        return max(len(self._geometry.needs(slab).rows) for slab in self._slabs(thickness))

    def _sizes(self, choice: _Choice) -> Sizes:
        return Sizes(choice.views, choice.block, self._band(choice.slab))

    def _block_pixels(self, choice: _Choice) -> int:
        """The pixels of one block as it is read."""
        selection = self._preparation.selection
        views = self._preparation.views_read(slice(0, choice.views))
        return views.stop * choice.block * selection.row_bin * len(selection.read_columns)

    def _flat_bytes(self) -> int:
        """The bytes of one float32 flat."""
        selection = self._preparation.selection
        rows = self._preparation.rows_read(self._rows)
        return 4 * len(rows) * len(selection.read_columns) * (selection.options.values == "counts")

    def _computing(self, choice: _Choice) -> int:
        """The bytes held for computing: blocks in the stages, flats, the algorithm, and slabs."""
        preparation, selection = self._preparation, self._preparation.selection
        views = self._preparation.views_read(slice(0, choice.views)).stop
        # A block as stored, as float32, and under interpolated flats its gains.
        groups = len(selection.flat_groups)
        block = self._block_pixels(choice) * (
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
        planes = (PLANES_KEPT - 1 + groups) * self._flat_bytes()
        return held + planes + self._algorithm.memory(self._sizes(choice))

    def _least_reading(self, choice: _Choice) -> int:
        stack = self._preparation.selection.projections
        nbytes = self._block_pixels(choice) * stack.dtype.itemsize
        return (
            limit_to_read(stack.layout, self._algorithm.device, 2 * nbytes) if stack.layout else 0
        )

    def _least_limit(self, choice: _Choice) -> int:
        staging = max(self._least_staging, min(self._slice_bytes, 4 * MIB)) * self._buffered
        running = self._computing(choice) + self._least_reading(choice) + staging
        # Flats are averaged before anything else is allocated, with a quarter left for reading.
        averaging = max(PLANES_TO_BUILD * self._flat_bytes() / 0.75, self._least_for_flats)
        return math.ceil(max(running / _USABLE, averaging))

    def _build(self, choice: _Choice, limit: int, thinnest: _Choice) -> Plan:
        slabs, needs = self._slabs(choice.slab), self._geometry.needs
        if choice.views == self._views:
            every = slice(0, self._views)
            sweeps = [
                Sweep(every, needs(s).rows, self._slabs_of(s, choice.slab)) for s in self._spans
            ]
        else:
            groups = [slice(g.start, g.stop) for g in cut(range(self._views), choice.views)]
            sweeps = [Sweep(group, needs(slab).rows, [slab]) for slab in slabs for group in groups]
        rows_read, read = self._preparation.rows_read, 0
        for sweep in sweeps:
            views = self._preparation.views_read(sweep.views)
            read += (views.stop - views.start) * len(rows_read(sweep.rows))
        free = int(_USABLE * limit) - self._computing(choice)
        spare = free - self._least_reading(choice)
        staging = max(min(spare // 3, MOST_STAGING), self._least_staging) * self._buffered
        needed = self._views * sum(len(rows_read(needs(span).rows)) for span in self._spans)
        return Plan(
            sweeps=sweeps,
            sizes=self._sizes(choice),
            slab=max(map(len, slabs)),
            buffers=choice.buffers,
            delivered_together=self._delivered_together(choice),
            read_limit=free - staging,
            write_staging=staging,
            reads_per_row=read / needed,
            limit_to_read_once=None if choice.views == self._views else self._least_limit(thinnest),
        )
