"""From a request to a job: finding the centre, and the range of an integer output."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from gdsbatch import InputError, to_numpy
from recon.pipeline.context import Context
from recon.pipeline.encoding import Encoding, span_of
from recon.pipeline.job import Job
from recon.pipeline.request import JobRequest
from recon.pipeline.streaming import to_device_array
from recon.pipeline.volume_geometry import build_geometry
from recon.prepare.center import locate_center
from recon.settings.messages import Messages

_log = logging.getLogger(__name__)

# The slices that an automatic range is taken from: fewer where each needs many rows.
_SAMPLES, _COSTLY_SAMPLES = 7, 3


def resolve(
    request: JobRequest,
    context: Context,
    center: float | None = None,
    span: Sequence[float] | None = None,
) -> Job:
    """`center` and `span` are the choices of an earlier run, which are then not made again."""
    options = request.options
    center = options.center if center is None else center
    if center is None:
        with context.device.nvtx_range("finding the centre"):
            center = locate_center(request.selection, context.loader, context.messages).center
        context.device.trim()
    geometry = build_geometry(request.selection, center, context.messages)
    job = Job(request, center, geometry, Encoding(np.dtype(options.dtype), options.output_range))
    if job.encoding.dtype.kind == "u" and not job.encoding.span:
        low, high = span or _sampled_span(job, context)
        job = replace(job, encoding=Encoding(job.encoding.dtype, (low, high)))
    _log.info("job: %s %s, centre %s", job.shape, options.dtype, center)
    return job


def _sampled_span(job: Job, context: Context) -> tuple[float, float]:
    count, samples = _SAMPLES if job.geometry.slices_are_rows else _COSTLY_SAMPLES, []
    for place in sorted({len(job.slices) * (n + 1) // (count + 1) for n in range(count)}):
        # A sample slice may lie outside the beam. The run itself will report any other fault.
        quiet = Context(context.loader, Messages(show=None), context.clock)
        with suppress(InputError):
            sample = job.for_slices(job.slices[place : place + 1])
            samples.append(to_numpy(to_device_array(sample, quiet)))
        context.device.trim()
    if not samples:
        # This raises the error that every sample met, if it is not particular to those slices.
        to_device_array(job.for_slices(job.slices[:1]), context)
        raise InputError("no sample slice could be reconstructed; give `output_range=`")
    return span_of(samples)
