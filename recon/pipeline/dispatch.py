"""Resolving, planning and running any kind of job: one volume, a series of them, or an export."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from recon.pipeline import streaming
from recon.pipeline.context import Context
from recon.pipeline.exporting import ExportJob, plan_export
from recon.pipeline.iterative.state import Checkpoint
from recon.pipeline.job import Job
from recon.pipeline.planner import AnyPlan, plan_job
from recon.pipeline.progress import Advance
from recon.pipeline.request import JobRequest
from recon.pipeline.resolving import resolve
from recon.pipeline.series import SeriesJob, SeriesPlan, plan_series, resolve_series, run_series
from recon.pipeline.slab_buffers import Deliver

JobPlan = AnyPlan | SeriesPlan


def job_of(
    request: JobRequest,
    context: Context,
    center: float | None = None,
    span: Sequence[float] | None = None,
    found: Mapping[str, Any] | None = None,
) -> Job:
    """As `resolve`."""
    if request.options.series:
        return resolve_series(request, context, center, span, found)
    job = resolve(request, context, center, span, found)
    return ExportJob.of(job, context.device, *request.export) if request.export else job


def plan_of(
    job: Job,
    context: Context,
    spans: list[range],
    buffered: bool,
    has_pyramid: bool = False,
    limit: int | None = None,
    scratch: Checkpoint | Path | None = None,
) -> JobPlan:
    """As `plan_job`."""
    if isinstance(job, ExportJob):
        return plan_export(job, context, spans, buffered, has_pyramid, limit)
    if isinstance(job, SeriesJob):
        # A series is resumed by its finished slices alone.
        folder = scratch.path.parent if isinstance(scratch, Checkpoint) else scratch
        limit = min(limit or context.loader.limit, context.loader.limit)
        return plan_series(job, context, spans, has_pyramid, limit, folder)
    return plan_job(job, context, spans, buffered, has_pyramid, limit, scratch)


def run_to(deliver: Deliver, job: Job, plan: JobPlan, context: Context, advance: Advance) -> None:
    """As `streaming.run_to`."""
    if isinstance(plan, SeriesPlan):
        run_series(deliver, plan, context, advance)
    else:
        streaming.run_to(deliver, job, plan, context, advance)
