"""Running a plan: reading ahead, computing and writing behind, all at once."""

import math
from collections.abc import Callable
from contextlib import closing

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import Array, format_size
from recon.algorithms.base import Algorithm
from recon.pipeline.context import Context
from recon.pipeline.job import Job
from recon.pipeline.planner import Plan, plan_job
from recon.pipeline.progress import Advance, no_progress
from recon.pipeline.slab_buffers import Deliver, SlabBuffers
from recon.prepare.preparation import Preparation
from recon.prepare.row_stream import cut


def run_to(deliver: Deliver, job: Job, plan: Plan, context: Context, advance: Advance) -> None:
    """Call `deliver` in another thread, with slices of the output's type, numbered from 0."""

    def encode(first: int, slices: Array) -> None:
        encoded, clipped = job.encoding.encode(slices)
        context.damage.note("clipped", range(first, first + len(slices)), clipped)
        deliver(first - job.slices.start, encoded)

    preparation, algorithm = _start(job, plan, context)
    with closing(SlabBuffers(encode, context.device, job, plan)) as buffers:
        _run_sweeps(plan, preparation, algorithm, context, advance, buffers.buffer_for, buffers)
        with context.phase("writing"):
            buffers.drain()


def run_in_place(volume: Array, job: Job, plan: Plan, context: Context, advance: Advance) -> None:
    """Compute each slab where it belongs in `volume`, a float32 array on the device."""

    def place_of(slab: range) -> Array:
        return volume[slab.start - job.slices.start : slab.stop - job.slices.start]

    _run_sweeps(plan, *_start(job, plan, context), context, advance, place_of)


def to_device_array(job: Job, context: Context) -> Array:
    """The job's float32 volume on the device, ready in the order of the current stream."""
    device = context.device
    check_volume_fits(job, 4, device.memory_limit(None))
    volume = device.xp.empty(job.shape, np.float32)
    limit = device.memory_limit(job.request.options.memory_limit)
    plan = plan_job(job, context, [job.slices], buffered=False, limit=limit)
    run_in_place(volume, job, plan, context, no_progress)
    return volume


def check_volume_fits(job: Job, itemsize: int, free: int) -> None:
    if (size := itemsize * math.prod(job.shape)) > free:
        raise InputError(
            f"a volume of {job.shape} takes {format_size(size)}, too much for the "
            f"{format_size(free)} of memory at hand: give an output path, or select slices"
        )


def calibrated(job: Job, context: Context) -> Preparation:
    """The job's preparation, with its flats and darks read and averaged."""
    preparation, rows = job.preparation(context.device), job.geometry.needs(job.slices).rows
    with context.device.nvtx_range("averaging flats"):
        preparation.calibrate(rows, context.loader, context.messages, job.usable)
    return preparation


def _start(job: Job, plan: Plan, context: Context) -> tuple[Preparation, Algorithm]:
    """Average the flats first, so that the memory for that is free again before any buffer."""
    preparation, algorithm = calibrated(job, context), job.algorithm(context.device)
    if preparation.calibration and plan.buffers:
        context.device.trim()
    algorithm.allocate(plan.sizes)
    return preparation, algorithm


def _run_sweeps(
    plan: Plan,
    preparation: Preparation,
    algorithm: Algorithm,
    context: Context,
    advance: Advance,
    buffer_for: Callable[[range], Array],
    buffers: SlabBuffers | None = None,
) -> None:
    geometry, selection, device = algorithm.geometry, preparation.selection, context.device
    mask = device.put(geometry.grid.circle_mask()) if selection.options.circle_mask else None
    is_right = geometry.circle.center > (geometry.columns - 1) / 2
    open_side = int(is_right) if geometry.is_offset else None
    stream = context.loader.stream(selection.projections, plan.keys(preparation), plan.read_limit)

    def read() -> Array:
        with context.phase("reading"):
            return next(stream)

    with closing(stream), context.phase("computing"):
        for views, rows, slabs in plan.sweeps:
            blocks = preparation.blocks(read, views, rows, plan.sizes.block)
            waiting, added = iter(cut(rows, plan.sizes.block)), rows.start
            for slab in slabs:
                needed = geometry.needs(slab)
                while added < needed.rows.stop:
                    part = next(waiting)
                    with device.nvtx_range("correcting and filtering"):
                        algorithm.add(next(blocks), views, part)
                    added = part.stop
                if views.start == needed.views.start:
                    with context.phase("writing"):
                        out = buffer_for(slab)
                with device.nvtx_range("back-projecting"):
                    algorithm.project(slab, views, out)
                if views.stop == needed.views.stop:
                    if mask is not None:
                        out *= mask
                    if buffers:
                        # The journal must know of a slab's damage before it records the slab.
                        preparation.collect_damage(context.damage, open_side)
                        buffers.finished(slab, out)
                if buffers:
                    # Otherwise the GPU's time would be counted as the next wait for a buffer.
                    device.synchronize()
                advance(len(slab) * (views.stop - views.start) / len(needed.views))
        preparation.collect_damage(context.damage, open_side)
