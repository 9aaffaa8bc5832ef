"""Running a plan: reading ahead, computing and writing behind, all at once."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import Array, format_size
from recon.algorithms.base import Algorithm
from recon.pipeline.context import Context
from recon.pipeline.iterating import solve_to
from recon.pipeline.job import Job
from recon.pipeline.planner import AnyPlan, Plan, plan_job
from recon.pipeline.progress import Advance, no_progress
from recon.pipeline.slab_buffers import Deliver, SlabBuffers
from recon.pipeline.solver_planner import SolverPlan
from recon.pipeline.spill import SpilledViews
from recon.pipeline.sweeps import Sweep
from recon.prepare.preparation import Preparation
from recon.prepare.row_stream import cut

# Given views, rows and the rows in a block, it yields those blocks of attenuation.
_Blocks = Callable[[slice, range, int], Iterator[Array]]


def run_to(deliver: Deliver, job: Job, plan: AnyPlan, context: Context, advance: Advance) -> None:
    """Call `deliver`, maybe in another thread, with slices of the output's type numbered from 0."""

    def encode(first: int, slices: Array) -> None:
        encoded = job.encoding.encode_and_note(first, slices, context.damage)
        deliver(first - job.slices.start, encoded)

    if isinstance(plan, SolverPlan):
        solve_to(encode, job, plan, context, advance)
        return
    with ExitStack() as reading:
        sweeper = _Sweeper(
            job, plan, context, *reading.enter_context(_prepared(job, plan, context))
        )
        with closing(SlabBuffers(encode, context.device, job, plan)) as buffers:
            sweeper.run(advance, buffers.buffer_for, buffers)
            reading.close()
            with context.phase("writing"):
                buffers.drain()


def run_in_place(
    volume: Array,
    job: Job,
    plan: AnyPlan,
    context: Context,
    advance: Advance,
    algorithm: Algorithm | None = None,
) -> None:
    """Compute each slab where it belongs in `volume`, a float32 array on the device.

    `algorithm` is the job's, if it has been allocated for this plan before.
    """

    def place_of(slab: range) -> Array:
        return volume[slab.start - job.slices.start : slab.stop - job.slices.start]

    def copy(first: int, slices: Array) -> None:
        place_of(range(first, first + len(slices)))[...] = slices

    if isinstance(plan, SolverPlan):
        solve_to(copy, job, plan, context, advance)
        return
    with _prepared(job, plan, context) as source:
        _Sweeper(job, plan, context, *source, algorithm).run(advance, place_of)


def to_device_array(job: Job, context: Context, advance: Advance = no_progress) -> Array:
    """The job's float32 volume on the device, ready in the order of the current stream."""
    device = context.device
    check_volume_fits(job, 4, device.memory_limit(None))
    volume = device.xp.empty(job.shape, np.float32)
    limit = device.memory_limit(job.request.options.memory_limit)
    plan = plan_job(job, context, [job.slices], buffered=False, limit=limit)
    run_in_place(volume, job, plan, context, advance)
    return volume


def check_volume_fits(job: Job, itemsize: int, free: int) -> None:
    if (size := itemsize * math.prod(job.shape)) > free:
        raise InputError(
            f"a volume of {job.shape} takes {format_size(size)}, too much for the "
            f"{format_size(free)} of memory at hand: give an output path, or select slices"
        )


@contextmanager
def _prepared(job: Job, plan: Plan, context: Context) -> Iterator[tuple[Preparation, _Blocks]]:
    """The source of the sweeps' blocks. What it needs only at first is freed before any buffer."""
    preparation, stack, device = (
        job.calibrated(context),
        job.request.selection.projections,
        context.device,
    )
    if preparation.calibration and plan.buffers:
        device.trim()

    def read() -> Array:
        with context.phase("reading"):
            return next(stream)

    with closing(context.loader.stream(stack, plan.keys(preparation), plan.read_limit)) as stream:
        if not plan.spill:
            yield preparation, functools.partial(preparation.blocks, read)
            return
        with context.phase("computing"):
            blocks = preparation.blocks(read, *plan.spill)
            spilled = SpilledViews(plan.spill, job.geometry.columns, blocks, device)
    del blocks
    device.trim()
    yield preparation, spilled.blocks


class _Sweeper:
    """Passes each sweep's blocks to the algorithm, and adds them to the sweep's slabs."""

    def __init__(
        self,
        job: Job,
        plan: Plan,
        context: Context,
        preparation: Preparation,
        blocks: _Blocks,
        algorithm: Algorithm | None = None,
    ) -> None:
        self._plan, self._context, self._preparation, self._blocks = (
            plan,
            context,
            preparation,
            blocks,
        )
        self._job = job
        if algorithm:
            algorithm.restart()
        else:
            algorithm = job.algorithm(context.device)
            algorithm.allocate(plan.sizes)
        self._algorithm = algorithm
        self._mask = None if (mask := job.circle_mask) is None else context.device.put(mask)
        self._open_side = job.geometry.open_side

    def run(
        self,
        advance: Advance,
        buffer_for: Callable[[range], Array],
        buffers: SlabBuffers | None = None,
    ) -> None:
        context, sweeps, outs = self._context, self._plan.sweeps, {}
        visits = Counter(slab for sweep in sweeps for slab in sweep.slabs)
        with context.phase("computing"):
            for sweep in sweeps:
                for number, slab in enumerate(self._ready_slabs(sweep)):
                    if slab not in outs:
                        with context.phase("writing"):
                            outs[slab] = buffer_for(slab)
                        self._algorithm.begin(outs[slab])
                    with context.device.nvtx_range("back-projecting"):
                        self._algorithm.project(slab, sweep.views, outs[slab])
                    if number < sweep.finished:
                        self._finish(slab, outs.pop(slab), buffers)
                    advance(len(slab) / visits[slab])
            self._preparation.collect_damage(context.damage, self._open_side)

    def _ready_slabs(self, sweep: Sweep) -> Iterator[range]:
        """Each of the sweep's slabs, once the algorithm has the rows that it needs."""
        views, rows, slabs, _ = sweep
        length, group = self._plan.sizes.block, range(views.start, views.stop)
        blocks, waiting, added = (
            self._blocks(views, rows, length),
            iter(cut(rows, length)),
            rows.start,
        )
        for slab in slabs:
            while added < rows.stop and (
                slab is slabs[-1] or added < self._job.needs(slab, group).rows.stop
            ):
                part = next(waiting)
                with self._context.device.nvtx_range("correcting and filtering"):
                    self._algorithm.add(next(blocks), views, part)
                added = part.stop
            yield slab

    def _finish(self, slab: range, values: Array, buffers: SlabBuffers | None) -> None:
        if self._mask is not None:
            values *= self._mask
        if buffers:
            # The journal must know of a slab's damage before it records the slab.
            self._preparation.collect_damage(self._context.damage, self._open_side)
            buffers.finished(slab, values)
            # Otherwise the GPU's time would be counted as the next wait for a buffer.
            self._context.device.synchronize()
