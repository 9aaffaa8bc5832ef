"""`export`: a scan's corrected views, for other programs or for later runs."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack, cast

from gdsbatch import InputError
from gdsbatch.toolkit import user_path
from recon.app.entry_points import ScanOrPath, entry_point, parse_keywords
from recon.jobs.export_metadata import ONLY_IN_RECORD
from recon.jobs.recording import NXTOMO_SUFFIXES
from recon.jobs.resumable import ResumableRun
from recon.pipeline.context import Context
from recon.pipeline.export_record import record_of
from recon.pipeline.exporting import ExportJob
from recon.pipeline.in_memory import compute_in_memory
from recon.pipeline.request import Export, JobRequest, open_request
from recon.pipeline.result import Result
from recon.prepare.steps import Step
from recon.scans.exported import ORDERS, STAGES
from recon.scans.readers.export import contents_of
from recon.scans.scan import Scan
from recon.scans.stacks import Stack
from recon.settings.keywords import ExportKeywords
from recon.settings.messages import Messages
from recon.settings.options import EXPORT_OPTIONS
from recon.settings.signatures import takes_options


@entry_point
@takes_options()
def export(
    scan: ScanOrPath,
    output: str | os.PathLike[str] | None = None,
    *,
    stage: Literal["attenuation", "transmission"] | None = None,
    order: Literal["views", "rows"] = "views",
    steps: Sequence[Step] = (),
    **options: Unpack[ExportKeywords],
) -> Result | Scan:
    """Write a scan's corrected views or sinograms, with their geometry.

    Parameters
    ----------
    scan
        A `Scan`, or the path of one.
    output
        A `.nxs` for NXtomo, or any format of a volume. With None, a `Scan` in memory is returned.
    stage
        What the values are. By default attenuation, or for NXtomo transmission.
    order
        "views" stores (views, rows, columns), and "rows" stores sinograms.
    steps
        Your own corrections.

    Returns
    -------
    Result or Scan
        What was written, or without an output the corrected scan.

    Examples
    --------
    >>> recon.export("scan.h5", "corrected.nxs", rings="all")
    >>> recon.reconstruct("corrected.nxs", "volume.h5")
    """
    parsed = parse_keywords(options, EXPORT_OPTIONS, scan, steps)
    if output is not None:
        return export_to_disk(scan, output, stage, order, parsed, Messages(), steps)
    if parsed.get("compress") or parsed.get("dry_run"):
        raise InputError("`compress=` and `dry_run=` need an output")
    job, result = compute_in_memory(
        *_opened(scan, stage or STAGES[0], order, parsed, Messages(), steps)
    )
    stack = Stack(result.volume, f"the export of {job.request.selection.name}")
    return Scan(contents_of(stack, record_of(cast(ExportJob, job))))


def export_to_disk(
    scan: ScanOrPath,
    output: str | os.PathLike[str],
    stage: str | None,
    order: str,
    options: dict[str, Any],
    messages: Messages,
    steps: Sequence[Step] = (),
) -> Result:
    user_path(output, "the output")
    is_nxtomo = Path(output).suffix.lower() in NXTOMO_SUFFIXES
    if is_nxtomo and order == "rows":
        raise InputError('NXtomo holds views, so `order="rows"` needs another format, such as .h5')
    request, context = _opened(scan, stage or STAGES[is_nxtomo], order, options, messages, steps)
    run = ResumableRun(request, context, output, suffix=".h5" if is_nxtomo else None)
    computed = run.compute()
    geometry = record_of(cast(ExportJob, computed.job)).geometry
    if unseen := [f"`{name}=`" for name in ONLY_IN_RECORD if name in geometry]:
        messages.note(
            f"{', '.join(unseen)} is recorded but not applied; other programs will miss it"
        )
    return run.finish(computed)


def _opened(
    scan: ScanOrPath,
    stage: str,
    order: str,
    options: dict[str, Any],
    messages: Messages,
    steps: Sequence[Step],
) -> tuple[JobRequest, Context]:
    for name, value, known in (("stage", stage, STAGES), ("order", order, tuple(ORDERS))):
        if not isinstance(value, str) or value not in known:
            raise InputError(f"`{name}=` must be {' or '.join(known)}, not {value!r}")
    request, context = open_request(scan, options, messages, steps)
    return replace(request, export=Export(stage, order)), context
