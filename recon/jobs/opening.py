"""Opening a job's scan, for workers or for one process, once any following of it has ended."""

from collections.abc import Sequence
from typing import Any

from gdsbatch.toolkit import CPU
from recon.algorithms.solvers.choice import SOLVERS
from recon.jobs.cluster import Workers
from recon.jobs.following import Follower
from recon.pipeline.context import Context
from recon.pipeline.request import JobRequest, open_request
from recon.prepare.steps import Step
from recon.settings.messages import Messages
from recon.settings.parsing import Automatic


def open_for(
    workers: Workers | None,
    scan: Any,
    options: dict[str, Any],
    messages: Messages,
    steps: Sequence[Step] = (),
) -> tuple[JobRequest, Context, Workers | None]:
    """`open_request`, and the workers if they can share the job. This process then uses no GPU."""
    follower = Follower(scan, options, may_hold=not workers) if options.get("follow") else None
    scan = follower.wait(messages) if follower else scan
    if workers:
        request, context = open_request(scan, options, messages, steps, CPU)
        if not request.options.iterates or _has_independent_slices(request):
            return request, context, workers
        messages.note(
            "iterating joins these slices, so one process is used. Workers can share only "
            '`algorithm="sirt"` with a number of `iterations=`, for a parallel beam on a circle'
        )
    request, context = open_request(scan, options, messages, steps)
    return request, follower.serve(context, request.selection.scan) if follower else context, None


def _has_independent_slices(request: JobRequest) -> bool:
    """Known before the centre is. A roll and shifts are undone before the solver sees them."""
    options, orbit = request.options, request.trajectory.orbit
    is_plain = orbit.is_circle and not (orbit.source or request.trajectory.path)
    is_plain = is_plain and not isinstance(options.axis_tilt, Automatic)
    return is_plain and SOLVERS[options.algorithm].keeps_slices_apart and bool(options.iterations)
