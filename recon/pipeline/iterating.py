"""Running an iterative method: loading the corrected views, iterating, and handing over slices."""

import logging
import math
from contextlib import closing

import numpy as np

from gdsbatch.toolkit import Array, format_size
from recon.algorithms.projection.choice import choose_pair
from recon.algorithms.solvers.base import Solver
from recon.algorithms.solvers.system import Field, System
from recon.pipeline.context import Context
from recon.pipeline.iterative.residuals import note_misfits
from recon.pipeline.iterative.state import State
from recon.pipeline.job import Job
from recon.pipeline.progress import Advance
from recon.pipeline.slab_buffers import Deliver
from recon.pipeline.solver_planner import SolverPlan, Task, layouts_of
from recon.prepare.plausibility.views import dim_views
from recon.prepare.row_stream import cut
from recon.prepare.weighing import counted_blocks, weights_of

_log = logging.getLogger(__name__)


def solve_to(
    deliver: Deliver, job: Job, plan: SolverPlan, context: Context, advance: Advance
) -> None:
    """Call `deliver` with float32 slices that it may change, under their numbers in the volume."""
    problem = job.problem
    assert problem
    for task in plan.tasks:
        slices, spans = task.part.slices, [(each.start, each.stop) for each in task.part]
        with State(layouts_of(job, task.part), plan.placement, spans, context) as state:
            first = problem.lead - slices.start
            shown = slice(max(first, 0), first + problem.all_slices)
            system = System(
                choose_pair(problem.geometry, context.device), task.part, plan.tiling, shown
            )
            _load(state, system, job, plan, task, context)
            context.device.trim()
            solver = problem.solver(system, state.fields, problem.tuning, state.history)
            _iterate(solver, state, sum(map(len, task.spans)), job, context, advance)
            note_misfits(context.damage, slices, state.history.misfits)
            del solver, system
            with context.phase("writing"):
                _hand_over(deliver, state.fields["volume"], job, plan, task, context)


def _load(
    state: State, system: System, job: Job, plan: SolverPlan, task: Task, context: Context
) -> None:
    """Read the scan once, and fill the fields "measured" and "weights"."""
    assert job.problem
    measured, weights, selection = (
        state.fields["measured"],
        state.fields["weights"],
        job.request.selection,
    )
    preparation = job.calibrated(context, task.rows)
    views, rows, keys = task.part.views, task.rows, plan.keys(preparation, [task])

    def read() -> Array:
        with context.phase("reading"):
            return next(stream)

    stream = context.loader.stream(selection.projections, keys, plan.read_limit)
    with closing(stream), context.phase("computing"):
        some = slice(views.start, views.stop)
        blocks = counted_blocks(preparation, read, some, rows, plan.block)
        first = rows.start + job.problem.extra_rows - task.part.rows.start
        real = range(first, first + len(rows))
        for part in cut(real, plan.block):
            key = slice(None), slice(part.start, part.stop)
            measured[key], signal = next(blocks)
            weights[key] = weights_of(signal, job.problem.full_counts)
        for row in (*range(first), *range(real.stop, len(task.part.rows))):
            end = real[0] if row < first else real[-1]
            for field in (measured, weights):
                field[:, row : row + 1] = field[:, end : end + 1]
        preparation.collect_damage(context.damage, job.geometry.open_side)

        # Views that hold only noise are known only now.
        is_lit = ~np.isin(selection.views[some], dim_views(context.damage, selection))
        for block in system.blocks:
            if not is_lit[block[0]].all():
                weights[block] *= context.device.put(is_lit[block[0], None, None])


def _iterate(
    solver: Solver, state: State, slices: int, job: Job, context: Context, advance: Advance
) -> None:
    history, wanted = solver.history, job.request.options.iterations
    total, moved = wanted or solver.most_iterations, 0
    most = wanted or f"at most {total}"
    with context.phase("computing"):
        solver.begin()
    advance(slices * history.iterations / total)
    while not solver.is_finished:
        before = state.bytes_moved
        with context.phase("computing"):
            solver.iterate()
        with context.phase("journal"):
            state.save_if_due()
        residual = math.sqrt(history.misfits[-1] / (history.misfits[0] or 1))
        text = f"iteration {history.iterations} of {most}, residual {residual:.4g}"
        moved = state.bytes_moved - before
        _log.info("%s; %s to and from scratch", text, format_size(moved))
        advance(slices / total, text)
    advance(slices * (1 - history.iterations / total))
    if not wanted and not history.has_settled:
        context.messages.note(f"stopped at {total} iterations; `iterations=` can ask for more")
    if moved and state.is_beyond_memory:
        times = moved / (4 * math.prod(job.shape))
        context.messages.note(
            f"an iteration moved {format_size(moved)} of scratch, {times:.3g} times the volume"
        )


def _hand_over(
    deliver: Deliver, volume: Field, job: Job, plan: SolverPlan, task: Task, context: Context
) -> None:
    assert job.problem
    start, mask = task.part.slices.start - job.problem.lead, job.circle_mask
    mask = None if mask is None else context.device.put(mask)
    for slab in (slab for span in task.spans for slab in cut(span, plan.tiling.thin_slab)):
        values = job.problem.cropped(volume[slab.start - start : slab.stop - start]).copy()
        if mask is not None:
            values *= mask
        deliver(slab.start, values)
    context.device.synchronize()
