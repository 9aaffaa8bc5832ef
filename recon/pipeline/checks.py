"""Checks before and after a run: the route to the storage, changed inputs, and damaged data."""

import logging
from pathlib import Path

from gdsbatch import InputError, StorageError
from gdsbatch.toolkit import choose_engine, gds_mode
from recon.pipeline.context import Context
from recon.pipeline.job import Job
from recon.pipeline.request import JobRequest
from recon.prepare.plausibility.views import judge_views
from recon.prepare.ring_stage import warn_of_ring_removal
from recon.settings.messages import listed

_log = logging.getLogger(__name__)

_MUCH_CLIPPED = 0.01


class InputChangedError(StorageError):
    """What has been computed may mix the old input with the new."""


def routes(
    request: JobRequest, context: Context, output: Path | None
) -> dict[Path, tuple[str, str]]:
    """The engine and the GDS mode for the scan and then for the output, where those are files."""
    inputs, found = [file.path for file in request.selection.projections.files[:1]], {}
    for path in filter(None, [*inputs, output]):
        engine = choose_engine(context.loader.engine, context.device, path)
        found[path] = engine, gds_mode(engine, context.device, path)
    return found


def check_route(request: JobRequest, context: Context, output: Path | None) -> None:
    _log.info("route: %s on %s, to %s", request.selection.name, context.device, output or "memory")
    if not request.options.require_gds:
        return
    if request.options.compress:
        raise InputError("`require_gds=True`: `compress=` writes from host memory; leave one out")
    for path, (engine, mode) in routes(request, context, output).items():
        if mode != "direct":
            raise InputError(
                f"`require_gds=True`: GDS is {mode} for {path} with the {engine} engine on "
                f"{context.device}; `gdsbatch doctor {path.parent}` says why"
            )


def check_finished(job: Job, context: Context) -> None:
    """Fail if an input has changed or the volume is not finite, and warn of faults in the data."""
    samples = job.request.selection.scan._source.samples
    for file in job.request.selection.files:
        # Views that are added to a scan leave those before them as they were.
        if not (file.is_unchanged() or samples.has_only_grown(file.path)):
            raise InputChangedError(f"{file.path} changed after it was opened; open it again")
    log = context.damage
    judge_views(log, job.request.selection, context.messages)
    warn_of_ring_removal(log, job.request.selection, context.messages)
    if len(slices := log.places("not finite")):
        raise InputError(
            f"{log.total('not finite')} values in slices {listed(slices)} are not finite, so "
            "there is no volume; check the scale of the data, and the units of `pixel_size=`"
        )
    for kind in log.kinds():
        if kind.startswith("step "):
            count = log.total(kind)
            context.messages.warn(f"{kind} returned {count} unusable values, now interpolated")
    clipped, span = context.damage.total("clipped"), job.encoding.span
    is_much = job.clipped_fraction(context.damage) > _MUCH_CLIPPED
    if clipped and not span:
        context.messages.warn(f"{clipped} values are too large for float16, and are clipped")
    elif is_much and not job.request.options.output_range:
        context.messages.warn(
            f"{clipped} values lie outside the automatic range {span}, and are clipped; "
            "`output_range=` sets it"
        )
