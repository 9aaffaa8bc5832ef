"""The functions that take a scan: `reconstruct` and `find_center`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from gdsbatch import InputError
from gdsbatch.toolkit import PendingOutput, lazy_module, user_path
from recon.app.entry_points import ScanOrPath, entry_point, parse_keywords
from recon.jobs.cluster import connected
from recon.jobs.opening import open_for
from recon.jobs.resumable import ResumableRun
from recon.pipeline.aligning import aligned
from recon.pipeline.in_memory import reconstruct_in_memory
from recon.pipeline.request import open_request
from recon.pipeline.result import Result
from recon.prepare.center import locate_center
from recon.prepare.center_search import CenterEstimate
from recon.prepare.steps import Step
from recon.scans.readers.bruker import CONNECTED, connected_scans
from recon.scans.scan import Scan, open_scan
from recon.settings.keywords import CenterKeywords, ReconstructKeywords
from recon.settings.messages import Messages
from recon.settings.options import ALL_GROUPS, CENTER_OPTIONS, SCAN_GROUPS, specs
from recon.settings.signatures import takes_options

_joining = lazy_module("recon.app.connected")


@entry_point
@takes_options()
def reconstruct(
    scan: ScanOrPath,
    output: str | os.PathLike[str] | None = None,
    *,
    steps: Sequence[Step] = (),
    client: Any = None,
    **options: Unpack[ReconstructKeywords],
) -> Result:
    """Reconstruct a scan to a file, a folder or an array. A job that was stopped continues.

    Parameters
    ----------
    scan
        A `Scan`, or the path of one.
    output
        A `.h5`, `.tif`, `.zarr` or `.npy`, or a folder for TIFF slices. With None, the volume is
        returned in `result.volume`.
    steps
        Your own corrections.
    client
        A `distributed.Client` whose workers share the job.

    Returns
    -------
    Result
        What was done. Its attributes are the keys of `recon run --json`.

    Examples
    --------
    >>> result = recon.reconstruct("scan.h5", "volume.zarr", rings="all")
    >>> image = recon.reconstruct("scan.h5", slices="500:501", center=result.center).volume[0]
    """
    if client is not None and not hasattr(client, "scheduler_info"):
        raise InputError(f"client must be a distributed.Client, not {type(client).__name__}")
    parsed = parse_keywords(options, ALL_GROUPS, scan, steps)
    if output is not None:
        return reconstruct_to_disk(scan, output, parsed, Messages(), steps, client)
    if client or parsed.keys() & {"workers", "scheduler"}:
        raise InputError("workers write their own slices, so they need an output path")
    if parsed.get("compress"):
        raise InputError("`compress=` needs an output named .zarr")
    request, context, _ = open_for(None, scan, parsed, Messages(), steps)
    return reconstruct_in_memory(request, context)


def reconstruct_to_disk(
    scan: ScanOrPath,
    output: str | os.PathLike[str],
    options: dict[str, Any],
    messages: Messages,
    steps: Sequence[Step] = (),
    client: Any = None,
) -> Result:
    # Only a check, before any work. A `Path` would lose the final slash that asks for a folder.
    user_path(output, "the output")
    is_path = isinstance(scan, str | os.PathLike)
    if parts := is_path and connected_scans(user_path(scan, "the scan")):

        def one(part: Path, volume: Path, own: dict[str, Any]) -> Result:
            opened = open_scan(part, **{key: own[key] for key in own.keys() & specs(SCAN_GROUPS)})
            opened._source.warnings[:] = [w for w in opened._source.warnings if CONNECTED not in w]
            return reconstruct_to_disk(
                Scan(opened._source, **opened._given), volume, own, messages, steps, client
            )

        return _joining.reconstruct_connected(parts, output, options, messages, one)
    if options.get("follow"):
        # A mistake in the output should not come to light only when the scan has ended.
        whole = {name: options.get(name, False) for name in ("overwrite", "compress")}
        PendingOutput(output, **whole).check_replaceable()
    with connected(options, client) as offered:
        request, context, workers = open_for(offered, scan, options, messages, steps)
        run = ResumableRun(request, context, output, workers)
        return run.finish(run.compute())


@entry_point
@takes_options()
def find_center(scan: ScanOrPath, **options: Unpack[CenterKeywords]) -> float:
    """Find the rotation axis. It warns when it is unsure.

    Parameters
    ----------
    scan
        A `Scan`, or the path of one.

    Returns
    -------
    float
        The column of the file that the axis projects onto, with pixel centres at integers.

    Examples
    --------
    >>> center = recon.find_center("scan.h5")
    >>> recon.reconstruct("scan.h5", "volume.h5", center=center)
    """
    parsed = parse_keywords(options, CENTER_OPTIONS, scan)
    return estimate_center(scan, parsed, Messages()).center


def estimate_center(
    scan: ScanOrPath, options: dict[str, Any], messages: Messages
) -> CenterEstimate:
    request, context = open_request(scan, options, messages)
    with context.device.computing():
        return locate_center(aligned(request, context).selection, context.loader, messages)
