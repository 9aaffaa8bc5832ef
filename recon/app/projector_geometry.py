"""From a projector's arguments, or from a scan, to the geometry of the views as they are stored."""

import math
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from gdsbatch import InputError
from recon.app.entry_points import ScanOrPath
from recon.geometry.geometry import Geometry
from recon.pipeline.request import JobRequest, open_request
from recon.pipeline.resolving import resolve
from recon.pipeline.volume_geometry import build_geometry
from recon.scans.scan import Scan
from recon.scans.selection import select
from recon.settings.messages import Messages
from recon.settings.options import LARGEST_SIZE, MOST_VIEWS

# Like an iterative method, a projector needs no orbit.
_ANY_PATH = {"values": "attenuation", "algorithm": "cgls"}


def stated_geometry(
    angles: Any, views: int | None, rows: int, columns: int, parsed: dict[str, Any]
) -> tuple[Geometry, range]:
    """The geometry and the slices that `fbp` would use for views of this size."""
    listed = parsed.get("vectors", angles)
    if listed is None:
        raise InputError("a projector needs `angles=` or `vectors=`")
    if views is None:
        is_array = getattr(listed, "ndim", 0) or isinstance(listed, list | tuple | range)
        if not is_array:
            raise InputError("give the number of views as `views=`, or an array with one for each")
        views = len(listed)
    sizes = {"views": views, "rows": rows, "columns": columns}
    for name, size in sizes.items():
        most = MOST_VIEWS if name == "views" else LARGEST_SIZE
        if not isinstance(size, Integral) or not 1 <= int(size) <= most:
            raise InputError(f"`{name}=` must be a count from 1 to {most} here, not {size!r}")

    # These views take no memory, and are never read.
    blank, messages = Scan(np.broadcast_to(np.float32(0), (*sizes.values(),))), Messages()
    blank._projections.name = "the projector"
    selection = select(blank, parsed | _ANY_PATH | {"angles": angles}, messages)
    request = JobRequest.of(selection, ())
    for warning in request.trajectory.warnings:
        messages.warn(warning)
    known = request.options.center, request.trajectory.center, (columns - 1) / 2
    center = next(each for each in known if each is not None)
    return _as_stored(request, center, Messages(show=None)), request.slices


def scan_geometry(scan: ScanOrPath, parsed: dict[str, Any]) -> tuple[Geometry, range]:
    """The geometry and the slices that `reconstruct` would use."""
    everything, of_weights = Messages(show=None), Messages(show=None)
    request, context = open_request(scan, parsed, everything)
    with context.device.computing():
        job = resolve(request, context)
    geometry, shown = _as_stored(job.request, job.center, of_weights), Messages()
    # A missing arc spoils filtered back-projection, but a projector is right for any views.
    for warning in everything.warnings:
        if warning not in of_weights.warnings:
            shown.warn(warning)
    return geometry, job.slices


def _as_stored(request: JobRequest, center: float, messages: Messages) -> Geometry:
    """A reconstruction turns rolled views upright. Here the rays are rolled to meet them."""
    selection, trajectory = request.selection, request.trajectory
    geometry = build_geometry(selection, trajectory, request.extent, center, messages)
    if not trajectory.roll:
        return geometry
    if geometry.rows == 1:
        raise InputError("`detector_roll=` needs more than one row")
    column, row = trajectory.pivot or (center, selection.center_row)
    column = geometry.orbit.center + (column - center) / request.options.bin
    pivot = column, (row + 0.5) / selection.row_bin - 0.5
    return replace(geometry, path=geometry.path.unrolled(pivot, -math.radians(trajectory.roll)))
