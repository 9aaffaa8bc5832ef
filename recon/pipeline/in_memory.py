"""A whole reconstruction into a NumPy array."""

import math

import numpy as np

from gdsbatch import to_numpy
from gdsbatch.toolkit import CPU, Array
from recon.pipeline.checks import check_finished, check_route
from recon.pipeline.context import Context
from recon.pipeline.dispatch import job_of, plan_of, run_to
from recon.pipeline.job import Job
from recon.pipeline.progress import progress
from recon.pipeline.request import JobRequest
from recon.pipeline.result import Result, result_of
from recon.pipeline.series import SeriesPlan
from recon.pipeline.streaming import check_volume_fits, run_in_place


def reconstruct_in_memory(request: JobRequest, context: Context) -> Result:
    return compute_in_memory(request, context)[1]


def compute_in_memory(request: JobRequest, context: Context) -> tuple[Job, Result]:
    with context.device.computing():
        check_route(request, context, None)
        job, is_gpu = job_of(request, context), context.device.is_gpu
        dtype, free = job.encoding.dtype, CPU.memory_limit(None)
        check_volume_fits(job, dtype.itemsize, free)
        # On the CPU, the volume and the buffers share one memory.
        limit = None if is_gpu else free - dtype.itemsize * math.prod(job.shape)
        plan = plan_of(job, context, [job.slices], is_gpu or dtype != np.float32, limit=limit)
        if request.options.dry_run:
            return job, result_of(job, plan, context)
        volume = np.empty(job.shape, dtype)

        def deliver(start: int, slices: Array) -> None:
            volume[start : start + len(slices)] = to_numpy(slices)

        with progress(len(job.slices), request.options.quiet) as advance:
            if plan.buffers or isinstance(plan, SeriesPlan):
                run_to(deliver, job, plan, context, advance)
            else:
                run_in_place(volume, job, plan, context, advance)
        check_finished(job, context)
        return job, result_of(job, plan, context, volume=volume.reshape(job.stored_shape))
