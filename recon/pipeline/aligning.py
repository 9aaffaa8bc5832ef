"""The parts of a request's geometry that come from its views: `auto`, and stated movement."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from recon.pipeline.context import Context
from recon.pipeline.request import JobRequest
from recon.prepare.alignment.automatic import FINDABLE, Findings, find_alignment
from recon.prepare.alignment.stated import stated_movement
from recon.prepare.sense import found_sense, turned_back
from recon.scans.selection import ScanSelection
from recon.settings.options import Options
from recon.settings.parsing import Automatic


def aligned(
    request: JobRequest, context: Context, found: Mapping[str, Any] | None = None
) -> JobRequest:
    """The request with numbers for all of its geometry, but perhaps the centre.

    `found` is the `found` of an earlier result, whose search is then not made again.
    """
    if request.found is not None:
        return request
    if found is None:
        found = dict(found_sense(request.selection, context.loader, context.messages))
        selection = with_values(request.selection, found)
        found |= stated_movement(selection, context.loader, context.messages)
    if wanted := [name for name in automatic_options(request.options) if name not in found]:
        selection = with_values(request.selection, found)
        findings = find_alignment(selection, wanted, context.loader, context.messages)
        context.messages.note(summary_of(findings))
        found = {**found, **{name: getattr(findings, name) for name in (*wanted, "center")}}
    # As plain numbers, they can be kept in a journal.
    found = {name: np.asarray(value).tolist() for name, value in found.items()}
    if found:
        export = request.export
        request = replace(
            JobRequest.of(with_values(request.selection, found), request.steps), export=export
        )
    return replace(request, found=found)


def automatic_options(options: Options) -> list[str]:
    return [name for name in FINDABLE if isinstance(getattr(options, name), Automatic)]


def with_values(selection: ScanSelection, found: Mapping[str, Any]) -> ScanSelection:
    """The found values take the place of those that the user left open."""
    given = selection.scan._given
    values: dict[str, Any] = {
        name: np.array(value) if isinstance(value, list) else value
        for name, value in found.items()
        if given.get(name) is None or isinstance(given[name], Automatic)
    }
    if "beam_hardening" in values:
        values["beam_hardening"] = tuple(found["beam_hardening"])
    if values.get("reverse_angles") and not selection.options.reverse_angles:
        selection = turned_back(selection)
    return replace(selection, options=replace(selection.options, **values))


def summary_of(found: Findings) -> str:
    confidence, parts = found.confidence, []
    if "column_shifts" in confidence:
        columns, rows = np.sqrt((found.shifts**2).mean(axis=0))
        size = f"shifts of {columns:.2f} columns and {rows:.2f} rows rms"
        parts.append(
            f"{size if found.shifts.any() else 'no shifts'} "
            f"(confidence {confidence['column_shifts']:.2f} and {confidence['row_shifts']:.2f})"
        )
    for name in ("detector_roll", "axis_tilt"):
        if name in confidence:
            parts.append(f"`{name}={getattr(found, name):g}` (confidence {confidence[name]:.2f})")
    return "alignment found " + ", ".join(parts)
