"""The third phase of a reconstruction: how thick its slabs are, and what is read when.

The planner tries choices from the fastest to the smallest, and takes the first that fits the memory
limit. sweeps.py has the orders of work, and footprint.py the memory that each choice takes.
"""

import itertools
import logging
import math
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gdsbatch import InputError
from gdsbatch.toolkit import MIB, MOST_STAGING, Device, format_size, round_up
from recon.algorithms.base import Sizes
from recon.geometry.passes import VIEW_GROUP
from recon.pipeline.context import Context
from recon.pipeline.footprint import AMPLE, USABLE, Choice, Footprint
from recon.pipeline.iterative.state import Checkpoint
from recon.pipeline.job import Job
from recon.pipeline.solver_planner import SolverPlan, least_to_iterate, plan_solver
from recon.pipeline.spill import Spill
from recon.pipeline.sweeps import Sweep, by_rows, by_views, most_open, slab_by_slab
from recon.pipeline.volume_geometry import choose_slices
from recon.prepare.preparation import Preparation
from recon.prepare.read_limits import too_little_memory
from recon.prepare.row_stream import cut
from recon.scans.stacks import Key

_log = logging.getLogger(__name__)

# The shares of the limit that computing should keep within, to leave room for reading and writing.
_ROOMY, _TIGHT, _TIGHTEST = 0.6, 0.78, 0.86
_THICKEST_SLAB = 1024 * MIB
_LARGEST_BLOCK = 256 * MIB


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
    # An earlier pass by rows, from which the sweeps then take their blocks.
    spill: Spill | None

    def keys(self, preparation: Preparation) -> Iterator[Key]:
        """The blocks to read, in order."""
        if self.spill:
            yield from preparation.keys(self.spill.views, self.spill.rows, self.spill.block)
            return
        for sweep in self.sweeps:
            yield from preparation.keys(sweep.views, sweep.rows, self.sizes.block)


AnyPlan = Plan | SolverPlan


def plan_job(
    job: Job,
    context: Context,
    spans: list[range],
    buffered: bool,
    has_pyramid: bool = False,
    limit: int | None = None,
    scratch: Checkpoint | Path | None = None,
) -> AnyPlan:
    """Plan these spans of the job's slices, within the context's limit and any lower `limit`.

    `buffered` is false when slabs are computed straight into the caller's array. `scratch` is
    an iterative method's checkpoint, or for one that cannot be resumed the output's folder.
    """
    converts = buffered and (has_pyramid or job.encoding.dtype != "float32")
    limit = context.loader.limit if limit is None else min(limit, context.loader.limit)
    if job.problem:
        if solving := plan_solver(job, context, spans, buffered, limit, scratch):
            return solving
        raise refusal_for_memory(job, context, limit=limit)
    plan = _Planner(job, context.device, spans, buffered, converts, limit).plan()
    if not plan:
        raise refusal_for_memory(job, context, limit=limit)
    _log.info(
        "plan: %d sweeps, %d slab buffers, %s; of %s, %s to read ahead and %s to write behind",
        *(len(plan.sweeps), plan.buffers, plan.sizes),
        *map(format_size, (limit, plan.read_limit, plan.write_staging)),
    )
    if plan.limit_to_read_once:
        context.messages.note(
            f"a slab's rows do not fit the memory limit, so each row is read "
            f"{plan.reads_per_row:.1f} times; "
            f'`memory_limit="{format_size(plan.limit_to_read_once)}"` would read it once'
        )
    if plan.spill:
        context.messages.note(
            "ring removal and steps take all views of a row at once, so an earlier pass by rows "
            f"leaves the corrected views in a temporary file in {tempfile.gettempdir()} (TMPDIR)"
        )
    return plan


def refusal_for_memory(
    job: Job, context: Context, least: int = 0, limit: int | None = None
) -> InputError:
    """It advises a limit, from `least` up, for all that was asked and not only for this part."""
    request = job.request
    whole = job.for_slices(choose_slices(request.selection, request.extent))
    if whole.problem:
        needed = least_to_iterate(whole, context.device)
    else:
        needed = _Planner(whole, context.device, [whole.slices], True, True, 0).least_limit()
    task = "reconstructing"
    return too_little_memory(request.selection, context.loader, max(needed, least), task, limit)


class _Planner:
    def __init__(
        self,
        job: Job,
        device: Device,
        spans: list[range],
        buffered: bool,
        converts: bool,
        limit: int,
    ) -> None:
        self._memory = Footprint(job, device, spans, buffered, converts, limit)
        self._limit = limit
        self._geometry, self._spans, self._buffered = job.geometry, spans, buffered
        self._views, self._rows = len(self._memory.needed.views), self._memory.needed.rows
        self._tile = self._memory.algorithm.tile_depth

    def plan(self) -> Plan | None:
        memory, limit = self._memory, self._limit
        for choices, share in self._tiers(limit):
            for choice in choices:
                if (
                    memory.computing(choice) <= share * limit
                    and memory.least_limit(choice) <= limit
                ):
                    return self._build(choice, limit)
        return None

    def least_limit(self) -> int:
        to_read_once = self._limit_to_read_once()
        least = min(map(self._memory.least_limit, self._slab_by_slab(0)), default=to_read_once)
        # The smallest limit may read rows hundreds of times, so prefer a close one that does not.
        return to_read_once if to_read_once < 1.25 * least else least

    def _limit_to_read_once(self, thinnest: int = 1) -> int:
        by_rows = [choice for choice in self._by_rows() if choice.slab >= thinnest]
        smallest = by_rows[-1:] + [*self._by_views([1], 1, [0])][-1:]
        return min(map(self._memory.least_limit, smallest))

    def _tiers(self, limit: int) -> Iterator[tuple[Iterable[Choice], float]]:
        """Choices, best first, each with the share of the limit that computing may take."""
        # Where slabs share rows, a thinner slab loses more than reading further ahead gains.
        if self._memory.least_by_rows() <= limit:
            yield self._by_rows(), _ROOMY if self._geometry.slices_are_rows else _TIGHT
            yield self._by_rows(), 1
        thick = [n for n in self._thicknesses() if n >= self._tile]
        yield self._by_views(thick, 64, [1]), _TIGHT
        yield self._by_views([self._tile], 16, [1]), _TIGHTEST
        yield self._by_views([self._tile, *self._thicknesses()[len(thick) :]], 1, [1, 0]), 1
        yield self._slab_by_slab(limit), _TIGHT if self._geometry.orbit.is_circle else _TIGHTEST
        yield self._slab_by_slab(limit), 1

    def _blocks(self, views: int) -> list[int]:
        """Rows in a block, from most to fewest."""
        row_bytes = 4 * views * self._geometry.columns
        most = min(self._memory.algorithm.largest_block, max(_LARGEST_BLOCK // row_bytes, 16))
        sizes = {min(n, most, len(self._rows)) for n in (256, 128, 64, 16, 8, 4, 2, 1)}
        return sorted(sizes, reverse=True)

    def _thicknesses(self) -> list[int]:
        thickest = max(_THICKEST_SLAB // self._memory.slice_bytes, self._tile)
        return [n for n in (128, 64, 32, 16, 8, 4, 2, 1) if n <= thickest]

    def _by_rows(self) -> Iterator[Choice]:
        # A helix's views are held only for the corrections that need all of them.
        if self._geometry.helix and not self._memory.mixes_views:
            return
        buffers, blocks = 2 * self._buffered, self._blocks(self._views)
        if self._geometry.slices_are_rows:
            sizes = [(n, n) for n in blocks]
        else:
            sizes = [(slab, n) for slab in self._thicknesses() for n in blocks if n <= slab]
        yield from (Choice("by rows", *each, self._views, buffers) for each in sizes)
        yield Choice("by rows", 1, 1, self._views, min(buffers, 1))

    def _by_views(self, thicknesses: list[int], fewest: int, spares: list[int]) -> Iterator[Choice]:
        """`spares` are numbers of buffers for slabs that are being written."""
        if not self._geometry.helix:
            return
        count = len(self._geometry.path)
        groups = [min(n, round_up(count, VIEW_GROUP)) for n in (256, 128, 64, 32, 16, VIEW_GROUP)]
        for slab in thicknesses:
            slabs = self._memory.slabs(slab)
            held = {group: most_open(self._geometry, slabs, group) for group in groups}
            # Adding a group to its slabs takes Python about as long as three blocks do.
            parts = sorted(
                self._parts(groups, fewest), key=lambda p: (len(self._rows) / p[1] + 3) / p[0]
            )
            for spare, (group, block) in itertools.product(spares, parts):
                buffers = min(held[group] + spare, len(slabs)) * self._buffered
                yield Choice("by views", slab, block, group, buffers)

    def _parts(self, groups: Iterable[int], fewest: int) -> list[tuple[int, int]]:
        """Views and rows of a block, largest first, with at least `fewest` views and rows."""
        parts = {(group, block) for group in groups for block in self._blocks(group)}
        least = min(fewest, self._views // 8), min(fewest, len(self._rows))
        parts = {part for part in parts if part[0] >= least[0] and part[1] >= least[1]}
        return sorted(parts, key=lambda part: (math.prod(part), part), reverse=True)

    def _slab_by_slab(self, limit: int) -> Iterator[Choice]:
        """Each slab sums groups of views. The thicker the slab, the fewer rows are read again."""
        if self._geometry.slices_are_rows:
            return
        tile, longest = self._tile, self._memory.longest
        most = min(int(0.7 * limit) // self._memory.slice_bytes, round_up(longest, tile))
        slabs = [tile * n for n in range(most // tile, 0, -1)]
        slabs = slabs[:: max(len(slabs) // 16, 1)] + [n for n in (32, 24, 16, 8, 4, 2) if n <= most]
        groups = {round_up(math.ceil(self._views / 2**n), VIEW_GROUP) for n in range(1, 20)}
        groups = {group for group in groups if group < self._views}
        if self._geometry.orbit.is_circle:
            every = [(n, block) for n in sorted(groups, reverse=True) for block in self._blocks(n)]
            enough = min(64, self._views // 8), min(8, len(self._rows))
            tiers = (
                [(n, block) for n, block in every if n >= enough[0] and block >= enough[1]],
                every,
            )
        else:
            # With a tilt every slab needs most rows, so thickness is worth more than large groups.
            tiers = self._parts(groups, 16), self._parts(groups, 1)
        for parts in tiers:
            for slab, (group, block) in itertools.product([*slabs, 1], parts):
                yield Choice("slab by slab", slab, block, group, int(self._buffered))

    def _sweeps(self, choice: Choice) -> list[Sweep]:
        geometry, memory = self._geometry, self._memory
        if choice.order == "by rows":
            return by_rows(geometry, [memory.slabs_of(span, choice.slab) for span in self._spans])
        order = by_views if choice.order == "by views" else slab_by_slab
        return order(geometry, memory.slabs(choice.slab), choice.views)

    def _reads_per_row(self, choice: Choice, sweeps: list[Sweep]) -> float:
        """Against the same groups of views, if each were read once for all the slabs."""
        preparation, needs = self._memory.preparation, self._geometry.needs
        if choice.order == "by views" or self._memory.spills(choice):
            return 1.0
        read = 0
        for sweep in sweeps:
            views = preparation.views_read(sweep.views)
            read += (views.stop - views.start) * len(preparation.rows_read(sweep.rows))
        parts = (
            needs(s, group) for s in self._spans for group in cut(needs(s).views, choice.views)
        )
        needed = sum(len(views) * len(preparation.rows_read(rows)) for views, rows in parts)
        return 1.0 if choice.order == "by rows" else max(read / needed, 1.0)

    def _spill(self, room: int) -> tuple[Spill, int]:
        """The pass by rows that fits this many bytes, and what it leaves for reading."""
        memory, views = self._memory, self._memory.needed.views
        fitting = (
            n for n in (16, 8, 4, 2) if memory.preparing(1, n) + memory.reading(1, n) <= room
        )
        block = next(fitting, 1)
        spill = Spill(slice(views.start, views.stop), self._rows, block)
        return spill, room - memory.preparing(1, block)

    def _build(self, choice: Choice, limit: int) -> Plan:
        memory, sweeps, usable = self._memory, self._sweeps(choice), int(USABLE * limit)
        free, spills = usable - memory.computing(choice), memory.spills(choice)
        spare = free - (0 if spills else memory.reading(choice.views, choice.block))
        most = MOST_STAGING if limit >= AMPLE else min(MOST_STAGING, 256 * MIB)
        staging = max(min(spare // 3, most), memory.least_staging) * self._buffered
        spill, read_limit = None, free - staging
        if spills:
            staging = min(staging, usable - memory.preparing(1, 1) - memory.reading(1, 1))
            spill, read_limit = self._spill(usable - staging)
        reads = self._reads_per_row(choice, sweeps)
        # Sizing a long volume's single slices would take a noticeable time, and save little.
        thinnest = min(memory.longest // 128, self._tile)
        return Plan(
            sweeps=sweeps,
            sizes=memory.sizes(choice),
            slab=max(map(len, memory.slabs(choice.slab))),
            buffers=choice.buffers,
            delivered_together=memory.delivered_together(choice),
            read_limit=read_limit,
            write_staging=staging,
            reads_per_row=reads,
            limit_to_read_once=self._limit_to_read_once(thinnest) if reads > 1 else None,
            spill=spill,
        )
