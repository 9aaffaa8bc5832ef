"""`recon.align` and `recon align`: a scan's centre, roll, tilt and shifts, from its views."""

import json
import os
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from gdsbatch import InputError, StorageError
from gdsbatch.toolkit import console, html_table, reported_as, user_path, write_whole
from recon.app.entry_points import ScanOrPath, entry_point, parse_keywords
from recon.pipeline.aligning import with_values
from recon.pipeline.context import Context
from recon.pipeline.request import JobRequest, open_request
from recon.prepare.alignment.automatic import FINDABLE, find_alignment
from recon.prepare.center import locate_center
from recon.prepare.sense import found_sense
from recon.settings.keywords import CenterKeywords
from recon.settings.messages import Messages, with_flags
from recon.settings.options import CENTER_OPTIONS
from recon.settings.parsing import Automatic
from recon.settings.signatures import takes_options


@dataclass(frozen=True)
class Alignment:
    """What `align` found. Every attribute but `shifts` is a key of `recon align --json`."""

    center: float
    # Degrees.
    detector_roll: float
    axis_tilt: float
    # The shifts' root mean square, in columns and in rows.
    shifts_rms: tuple[float, float]
    # From 0 to 1, for each of these that was sought: center, column_shifts, row_shifts,
    # detector_roll and axis_tilt.
    confidence: dict[str, float]
    warnings: list[str]
    # The column and the row by which each of the file's views is displaced, as (views, 2).
    shifts: np.ndarray = field(repr=False)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that apply it, for `reconstruct`, `preview` or `fbp`."""
        return {name: getattr(self, name) for name in ("center", *FINDABLE)}

    def as_json(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}

    def _table(self) -> list[tuple[str, str]]:
        values = {
            "center": f"{self.center:g}",
            "detector_roll": f"{self.detector_roll:g} degrees",
            "axis_tilt": f"{self.axis_tilt:g} degrees",
            "column_shifts": f"{self.shifts_rms[0]:.2f} pixels rms",
            "row_shifts": f"{self.shifts_rms[1]:.2f} pixels rms",
        }
        remarks = {name: f"confidence {value:.2f}" for name, value in self.confidence.items()}
        return [
            (name.replace("_", " "), f"{value} ({remarks.get(name, 'given')})")
            for name, value in values.items()
        ]

    def _repr_html_(self) -> str:
        return html_table("Alignment", self._table(), self.warnings)


@entry_point
@takes_options()
def align(scan: ScanOrPath, **options: Unpack[CenterKeywords]) -> Alignment:
    """Find a scan's centre, roll, tilt and shifts, without markers. It warns when it is unsure.

    Any of them that is given as a number or a table is held fixed.

    Parameters
    ----------
    scan
        A `Scan`, or the path of one.

    Returns
    -------
    Alignment
        With `center`, `detector_roll`, `axis_tilt`, `shifts` and their `confidence`. What the views
        do not clearly show is left at zero.

    Examples
    --------
    >>> found = recon.align("scan.h5")
    >>> recon.reconstruct("scan.h5", "volume.h5", **found.options)
    """
    parsed = parse_keywords(options, CENTER_OPTIONS, scan)
    return _alignment(*open_request(scan, parsed, Messages()))


def _alignment(request: JobRequest, context: Context) -> Alignment:
    selection, loader, messages = request.selection, context.loader, context.messages
    given = selection.scan._given
    wanted = [name for name in FINDABLE if isinstance(given.get(name, Automatic()), Automatic)]
    if selection.scan.rows == 1:
        wanted = [name for name in wanted if name == "shifts"]
    if not wanted:
        raise InputError("nothing is left to find; leave out `shifts=`, or use `recon center`")
    with context.device.computing():
        selection = with_values(selection, found_sense(selection, loader, messages))
        found = find_alignment(selection, wanted, loader, messages)
        center, confidence = selection.options.center, found.confidence
        if center is None and found.center is not None:
            center, confidence = found.center, {"center": confidence["column_shifts"]} | confidence
        elif center is None:
            upright = with_values(selection, {name: getattr(found, name) for name in wanted})
            center, agreement = locate_center(upright, loader, messages)
            confidence = {"center": agreement} | confidence
    columns, rows = np.sqrt((found.shifts[selection.views] ** 2).mean(axis=0)).round(3).tolist()
    roll, tilt = found.detector_roll, found.axis_tilt
    return Alignment(
        center, roll, tilt, (columns, rows), confidence, messages.warnings, found.shifts
    )


def align_command(scan: str, output: str | None, options: dict[str, Any], as_json: bool) -> None:
    request, context = open_request(scan, options, Messages(console.warn))
    path = None if output is None else _checked_output(output, request)
    found = _alignment(request, context)
    if path:
        lines = ["column,row", *(f"{column:.4f},{row:.4f}" for column, row in found.shifts), ""]
        with reported_as(StorageError, f"write {path}"):
            write_whole(path, "\n".join(lines).encode())
    if as_json:
        print(json.dumps(with_flags({"output": output} | found.as_json())))
    elif not request.options.quiet:
        print(*(f"{name:<16}{value}" for name, value in found._table()), sep="\n")


def _checked_output(output: str, request: JobRequest) -> Path:
    """Any fault shows before the scan is read."""
    path = user_path(output, "the output")
    if path.suffix.lower() not in (".csv", ".txt"):
        raise InputError(f"the shifts are written as text, so {path} should end in .csv")
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        fault = "is a folder" if os.path.isdir(path) else "is in a folder that does not exist"
        raise InputError(f"{path} {fault}; choose another `output=`")
    if os.path.exists(path) and not request.options.overwrite:
        raise InputError(
            f"{path} exists; replace it with `overwrite=True`, or choose another `output=`"
        )
    return path
