"""Fitting an iterative method into the memory limit: its pieces, and which fields go to disk."""

import functools
import logging
import math
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gdsbatch import InputError
from gdsbatch.toolkit import MIB, Device, ScratchFile, format_size, round_up
from recon.algorithms.projection.base import Part
from recon.algorithms.projection.choice import choose_pair
from recon.algorithms.solvers.tiling import VIEWS_TOGETHER, Tiling, parts_of, spans
from recon.pipeline.context import Context
from recon.pipeline.footprint import USABLE, Footprint
from recon.pipeline.iterative.scratch import FieldLayout
from recon.pipeline.iterative.state import Checkpoint, Placement, lacking_space, scratch_offsets
from recon.pipeline.job import Job
from recon.prepare.preparation import Preparation
from recon.prepare.row_stream import cut
from recon.scans.stacks import Key

_log = logging.getLogger(__name__)

# Larger pieces gain nothing. On the CPU, they would no longer stay in its caches.
_GPU_PIECE, _CPU_PIECE = 128 * MIB, 2 * MIB
_THICKEST_SLAB, _MOST_STAGING = 2048 * MIB, 64 * MIB
# The blocks that a solver holds at once, with a filter's padded spectra.
_BLOCKS_HELD = 14
# Once some fields are on disk, thick slabs spare more reading than keeping others in memory does.
_WORKING_SHARE = 0.7


class Task(NamedTuple):
    """Slices that are solved together, the scan's rows for them, and the runs to be delivered."""

    part: Part
    rows: range
    spans: list[range]


@dataclass(frozen=True)
class SolverPlan:
    tasks: list[Task]
    tiling: Tiling
    placement: Placement
    # The rows in a block of the scan as it is read.
    block: int
    # As in a `Plan`.
    read_limit: int
    write_staging: int
    buffers: int
    reads_per_row: float = 1.0

    def keys(self, preparation: Preparation, tasks: Iterable[Task] = ()) -> Iterator[Key]:
        """The blocks to read, in order, for these tasks or for all."""
        for (_, views, _), rows, _ in tasks or self.tasks:
            yield from preparation.keys(slice(views.start, views.stop), rows, self.block)


def layouts_of(job: Job, part: Part) -> dict[str, FieldLayout]:
    """The solver's fields, from the most used to the least."""
    assert job.problem
    geometry, layouts = job.problem.geometry, {}
    data = len(part.views), len(part.rows), geometry.columns
    for name, kind in job.problem.solver.fields.items():
        volume = len(part.slices), *filter(None, [kind.components]), *geometry.grid.slice_shape
        layouts[name] = FieldLayout(kind, data if kind.is_data else volume)
    return layouts


def plan_solver(
    job: Job,
    context: Context,
    missing: list[range],
    buffered: bool,
    limit: int,
    scratch: Checkpoint | Path | None,
) -> SolverPlan | None:
    """As `plan_job`, or None if the limit is too small."""
    assert job.problem
    tasks = [Task(job.problem.part(job.slices), job.needs(job.slices).rows, missing)]
    if job.problem.has_independent_slices:
        tasks = _independent_tasks(job, context.device, missing, buffered, limit)
    largest = max((task.part for task in tasks), key=lambda part: len(part.slices))
    sizer = _Sizer(job, context.device, largest, buffered, limit)
    if not (fit := sizer.in_memory() or sizer.with_scratch()):
        return None
    checkpoint, beside = (
        (scratch, scratch.path.parent) if isinstance(scratch, tuple) else (None, scratch)
    )
    folder = job.request.options.scratch or beside or Path(tempfile.gettempdir())
    placement = Placement(fit.on_disk, folder, sizer.staging, checkpoint)
    placement = _checked(placement, sizer.layouts, job, context)
    _log.info("plan: %d tasks, %s; on disk: %s", len(tasks), fit.tiling, sorted(fit.on_disk))
    return SolverPlan(
        tasks, fit.tiling, placement, fit.block, fit.read_limit, sizer.writing, int(buffered)
    )


def least_to_iterate(job: Job, device: Device) -> int:
    assert job.problem
    slices = job.slices[:1] if job.problem.has_independent_slices else job.slices
    limit = 0
    # The buffers take a share of the limit, so a larger limit needs a little more.
    while not (sizer := _Sizer(job, device, job.problem.part(slices), True, limit)).with_scratch():
        limit = max(math.ceil(1.03 * limit), sizer.least_limit())
    return limit


def _independent_tasks(
    job: Job, device: Device, missing: list[range], buffered: bool, limit: int
) -> list[Task]:
    """As many slices at a time as can be solved in memory."""
    assert job.problem
    part, count = job.problem.part, max(map(len, missing))
    while count > 1 and not _Sizer(job, device, part(range(count)), buffered, limit).in_memory():
        count = 1 << (count - 1).bit_length() - 1
    return [Task(part(some), some, [some]) for span in missing for some in cut(span, count)]


def _checked(
    placement: Placement, layouts: dict[str, FieldLayout], job: Job, context: Context
) -> Placement:
    """Refuse a scratch file that cannot be made. If only checkpoints do not fit, go without."""
    on_disk, folder, _, checkpoint = placement
    # The volume may be about to take its room on the same disk.
    is_beside = checkpoint and not job.request.options.scratch and not checkpoint.iterations
    output = math.prod(job.shape) * job.encoding.dtype.itemsize * bool(is_beside)
    held = checkpoint.path if checkpoint else None

    def lacking(size: int) -> str | None:
        return lacking_space(folder, size + output, held) if size else None

    size, least = (scratch_offsets(layouts, on_disk, each)[1] for each in (bool(checkpoint), False))
    if lack := lacking(least):
        raise InputError(f"{lack}; choose another folder with `scratch=`, or raise `memory_limit=`")
    if lack := lacking(size):
        context.messages.note(f"if it is stopped, this job will begin again: {lack}")
        placement, size = placement._replace(checkpoint=None), least
    if on_disk:
        context.messages.note(
            f"the solver does not fit the memory limit, so it keeps {format_size(size)} in a "
            f"scratch file in {folder}"
        )
    return placement


class _Fit(NamedTuple):
    tiling: Tiling
    on_disk: frozenset[str]
    block: int
    read_limit: int


class _Sizer:
    """The memory of one task. Reading the scan and each kind of work take turns with one room."""

    def __init__(self, job: Job, device: Device, part: Part, buffered: bool, limit: int) -> None:
        assert job.problem
        geometry, self._solver, self._part = job.problem.geometry, job.problem.solver, part
        self.layouts, self._pair = layouts_of(job, part), choose_pair(geometry, device)
        self._reading = Footprint(job, device, [job.slices], buffered, True, limit)
        self._slice, self._line = 4 * geometry.grid.size**2, 4 * geometry.columns
        self._rows_seen = functools.cache(self._most_rows)
        self._piece = _GPU_PIECE if device.is_gpu else _CPU_PIECE
        # The lines of the thinnest band, and the bytes of a solver's work on the smallest blocks.
        self._least_band = round_up(len(part.views), VIEWS_TOGETHER)
        self._least_blocks = _BLOCKS_HELD * VIEWS_TOGETHER * self._line

        record = max(layout.record.stride for layout in self.layouts.values())
        self.staging = round_up(max(min(limit // 64, _MOST_STAGING), record))
        self.writing = (
            max(min(limit // 32, 4 * _MOST_STAGING), self._reading.least_staging) * buffered
        )
        self._fixed = ScratchFile.BUFFERS * self.staging + self.writing
        self._room = int(USABLE * limit) - self._fixed

    def in_memory(self) -> _Fit | None:
        held = sum(layout.nbytes for layout in self.layouts.values())
        return self._fit(self._room - held, frozenset())

    def with_scratch(self) -> _Fit | None:
        for working in (int(_WORKING_SHARE * self._room), self._room):
            free, on_disk = self._room - working, set()
            for name, layout in self.layouts.items():
                if layout.nbytes <= free:
                    free -= layout.nbytes
                else:
                    on_disk.add(name)
            if fit := self._fit(working + free, frozenset(on_disk)):
                return fit
        return None

    def least_limit(self) -> int:
        working = self._working(1, self._groups()[-1])
        return math.ceil((max(self._loading(1), working) + self._fixed) / USABLE)

    def _fit(self, room: int, on_disk: frozenset[str]) -> _Fit | None:
        slices, views, rows = map(len, self._part)
        block = next((n for n in _halved(min(16, rows)) if self._loading(n) <= room), 0)
        if not (block and (call := self._call(room))):
            return None
        part = self._largest(*call)
        between = room - self._pair.keeps_scratch * self._pair.scratch_bytes(part)
        band = min(room - self._projecting(part), between - self._least_blocks) // self._line
        # Where slices are rows, a band that is taller than a slab spares no reading.
        band = min(band, views * (call[0] if self._pair.geometry.slices_are_rows else rows))
        band = max(band, self._least_band)
        lines = min(self._piece, (between - band * self._line) // _BLOCKS_HELD) // self._line
        thins = _halved(min(max(self._piece // self._slice, 4), slices))
        thin = next(n for n in thins if self._slice * self._solver.slices_held(n) <= between)
        roomy = 2 * self._working(*call) + band * self._line + 4 * _BLOCKS_HELD * self._piece
        tiling = Tiling(*call, band, thin, max(lines, VIEWS_TOGETHER), room < roomy)
        return _Fit(tiling, on_disk, block, room - self._preparing(block))

    def _call(self, room: int) -> tuple[int, int] | None:
        """The slices and views in one call of the projector."""
        geometry, groups = self._pair.geometry, self._groups()
        most = min(
            len(self._part.slices), max(_THICKEST_SLAB // self._slice, 1), room // self._slice
        )
        slabs = sorted({max(int(most * 0.8**n), 1) for n in range(50)}, reverse=True)
        if geometry.slices_are_rows:
            # No row is read twice, but each group of views costs a transform of the slices.
            tile = self._pair.tile_depth
            slabs = [n // tile * tile if tile < n < len(self._part.slices) else n for n in slabs]
            choices = ((slab, group) for group in groups for slab in slabs)
        else:
            # The thicker the slab, the fewer rows it shares with its neighbours.
            tiers = [group for group in groups if group >= min(32, groups[0])], groups
            choices = ((slab, group) for tier in tiers for slab in slabs for group in tier)
        return next((each for each in choices if self._fits(*each, room)), None)

    def _fits(self, slab: int, group: int, room: int) -> bool:
        # The first test is far quicker, and settles most choices.
        least = slab * self._slice + 2 * min(group, len(self._part.views)) * self._line
        return least <= room and self._working(slab, group) <= room

    def _groups(self) -> list[int]:
        counts = _halved(math.ceil(len(self._part.views) / VIEWS_TOGETHER))
        return [VIEWS_TOGETHER * count for count in counts]

    def _most_rows(self, slab: int) -> int:
        """The most rows in a part, from a few of the slabs, between which they change smoothly."""
        slabs, pair = spans(len(self._part.slices), slab), self._pair
        chosen = slabs[:: math.ceil(len(slabs) / 8)] + slabs[-2:]
        whole = round_up(len(self._part.views), VIEWS_TOGETHER)
        rows = (
            len(part.rows) for each in chosen for part in parts_of(pair, self._part, each, whole)
        )
        return min(
            max(rows, default=1) + 2 * (not pair.geometry.slices_are_rows), len(self._part.rows)
        )

    def _largest(self, slab: int, group: int) -> Part:
        slices, views, _ = self._part
        return Part(slices[:slab], views[:group], range(self._rows_seen(slab)))

    def _working(self, slab: int, group: int) -> int:
        """With such calls of the projector, and the smallest pieces for the work between them."""
        part, band = self._largest(slab, group), self._least_band * self._line
        # The transpose holds a copy of its block, and a second slab if it adds up groups of views.
        more = self._block_bytes(part) + slab * self._slice * (group < len(self._part.views))
        between = max(self._slice * self._solver.slices_held(1), band + self._least_blocks)
        kept = self._pair.keeps_scratch * self._pair.scratch_bytes(part)
        return max(self._projecting(part) + max(band, more), between + kept)

    def _projecting(self, part: Part) -> int:
        slab = len(part.slices) * self._slice
        return slab + self._block_bytes(part) + self._pair.scratch_bytes(part)

    def _block_bytes(self, part: Part) -> int:
        return len(part.views) * len(part.rows) * self._line

    def _preparing(self, block: int) -> int:
        """The weights pass through stages of their own, beside the attenuation."""
        views = len(self._part.views)
        return 2 * self._reading.preparing(views, block) + 3 * views * block * self._line

    def _loading(self, block: int) -> int:
        needed = self._preparing(block) + self._reading.reading(len(self._part.views), block)
        return max(needed, self._reading.least_to_average)


def _halved(count: int) -> list[int]:
    """From `count` down to 1."""
    return sorted({math.ceil(count / 2**n) for n in range(count.bit_length() + 1)}, reverse=True)
