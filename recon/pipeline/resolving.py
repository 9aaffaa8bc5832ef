"""From a request to a job: finding the centre, and the range of an integer output."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gdsbatch import InputError, to_numpy
from recon.algorithms.solvers.choice import SOLVERS
from recon.pipeline.aligning import aligned, with_values
from recon.pipeline.context import Context
from recon.pipeline.encoding import Encoding, span_of
from recon.pipeline.footprint import Footprint
from recon.pipeline.hardening import found_hardening
from recon.pipeline.iterative.problem import notes_on, problem_of
from recon.pipeline.job import Job, plain_job
from recon.pipeline.planner import refusal_for_memory
from recon.pipeline.request import JobRequest
from recon.pipeline.streaming import to_device_array
from recon.prepare.alignment.quick_check import check_views
from recon.prepare.center import check_assumed_sense, limit_to_search, locate_center
from recon.prepare.survey import Survey, survey_scan
from recon.settings.messages import Messages
from recon.settings.parsing import Automatic

_log = logging.getLogger(__name__)

# The slices that an automatic range is taken from: fewer where each needs many rows.
_SAMPLES, _COSTLY_SAMPLES = 7, 3


def resolve(
    request: JobRequest,
    context: Context,
    center: float | None = None,
    span: Sequence[float] | None = None,
    found: Mapping[str, Any] | None = None,
    is_first: bool = False,
) -> Job:
    """`center`, `span` and `found` are an earlier run's choices, which are then not made again.

    `is_first` has the views checked even though the request is already aligned.
    """
    is_first |= center is None and found is None and request.found is None
    request = aligned(request, context, found)
    options = request.options
    if center is None and options.center is not None:
        center = options.center
        check_assumed_sense(request.selection, center, context.loader, context.messages)
    elif center is None:
        center = automatic_center(request, context)
    if isinstance(options.beam_hardening, Automatic):
        values = {"beam_hardening": list(found_hardening(request, center, context))}
        selection = with_values(request.selection, values)
        request = replace(request, selection=selection, found={**(request.found or {}), **values})
    job = plain_job(request, center, context.messages)
    if is_first:
        check_views(request.selection, center, context.loader, context.messages)
    if options.iterates:
        job = _with_problem(job, context)
    if job.encoding.dtype.kind == "u" and not job.encoding.span:
        low, high = span or _sampled_span(job, context)
        job = replace(job, encoding=Encoding(job.encoding.dtype, (low, high)))
    _log.info("job: %s %s, centre %s", job.shape, options.dtype, center)
    return job


def automatic_center(request: JobRequest, context: Context) -> float:
    """Find the centre. If memory is short, the refusal advises a limit for the whole job."""
    selection, device = request.selection, context.device
    try:
        with device.nvtx_range("finding the centre"):
            center = locate_center(selection, context.loader, context.messages).center
    except InputError:
        if context.loader.limit >= (needed := limit_to_search(selection, context.loader)):
            raise
        # An axis at the detector's edge takes the most memory, where it is possible at all.
        quiet, columns = Messages(show=None), selection.columns
        try:
            job = plain_job(request, columns.start, quiet)
        except InputError:
            job = plain_job(request, columns[len(columns) // 2], quiet)
        raise _refusal(job, context, needed) from None
    device.trim()
    return center


def _with_problem(job: Job, context: Context) -> Job:
    request, geometry, device = job.request, job.geometry, context.device
    uses_counts = SOLVERS[request.options.algorithm].uses_counts
    row = Footprint(job, device, [job.slices[:1]], False, False, 0)
    views = len(geometry.path)
    if context.loader.limit < (needed := 2 * (row.preparing(views, 1) + row.reading(views, 1))):
        raise _refusal(job, context, needed)
    with device.nvtx_range("surveying the scan"):
        survey = survey_scan(
            job.preparation(device), context.loader, uses_counts, geometry.open_side
        )
    device.trim()
    _log.info("%s", survey)
    problem = problem_of(geometry, request.all_slices, request.options, survey)
    for note in notes_on(problem, request.slices, request.options):
        context.messages.note(note)
    return replace(job, problem=problem)


def _refusal(job: Job, context: Context, needed: int) -> InputError:
    """For want of memory before the survey, so it allows for a sample of any size."""
    if (request := job.request).options.iterates:
        worst = Survey(None, 1, 1, 1, 1, is_wide=True, is_tall=True)
        job = replace(
            job, problem=problem_of(job.geometry, request.all_slices, request.options, worst)
        )
    return refusal_for_memory(job, context, needed)


def _sampled_span(job: Job, context: Context) -> tuple[float, float]:
    is_cheap = job.geometry.slices_are_rows and not job.problem
    count, samples = _SAMPLES if is_cheap else _COSTLY_SAMPLES, []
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
