"""Whether a scan that may still be growing has ended, and holds all of its views."""

import os
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch.toolkit import CPU, names
from recon.geometry.weights import coverage
from recon.prepare.preparation import Preparation
from recon.scans.angles import is_range
from recon.scans.loading import FrameLoader
from recon.scans.scan import Scan
from recon.scans.selection import ScanSelection
from recon.settings.messages import Messages

_ROWS = 16
# The last view may differ from the first by this many times as much as neighbours do.
_CLOSING = 5

Signature = frozenset[tuple[str, int, int, int]]


def signature_of(path: Path, scan: Scan | None) -> Signature:
    """It changes when the scan's files do. It is polled, as no event crosses a network."""
    found = {path, *(file.path for file in scan._projections.files)} if scan else {path}
    with suppress(OSError):
        if path.is_dir():
            found |= {*path.glob("*"), *path.glob("*/*")}
        elif names.is_series(path):
            found |= set(names.matches(path))
    stats = set()
    for each in found:
        with suppress(OSError):
            status = os.stat(each)
            stats.add((os.path.abspath(each), status.st_ino, status.st_size, status.st_mtime_ns))
    return frozenset(stats)


def why_partial(selection: ScanSelection) -> str | None:
    """For a scan whose number of views was not known beforehand: why it seems to lack some."""
    scan, options = selection.scan, selection.options
    if scan.angles is None:
        return None
    angles = np.radians(scan.angles)
    fan = 2 * np.arctan(scan.columns / 2 / (selection.source or np.inf))
    period = 2 * np.pi if selection.source or options.axis_tilt else np.pi
    needed = 2 * np.pi if options.axis_tilt or options.offset_scan == "on" else np.pi + fan
    if (arc := coverage(angles, max(period, needed)).length) < needed - np.radians(0.1):
        return (
            f"its {scan.views} views cover {np.degrees(arc):.0f} of the "
            f"{np.degrees(needed):.0f} degrees that it needs"
        )
    if not is_range(options.angles):
        return None
    if scan._source.is_being_written:
        return "its writer has not closed it, and a range of angles does not count the views"
    if not _closes(selection):
        return (
            f"a range of angles does not count the views, and the last of its {scan.views} is "
            "not like the first, or its mirror image"
        )
    return None


def _closes(selection: ScanSelection) -> bool:
    """Whether the views end where half a turn or a whole one would."""
    scan = selection.scan
    assert scan.angles is not None
    half_turns = np.ptp(scan.angles) / 180 * scan.views / (scan.views - 1)
    if scan.views < 4 or abs(half_turns - round(half_turns)) > 2 * half_turns / scan.views:
        return False
    first, second, last_but_one, last = _attenuation(
        selection, [0, 1, scan.views - 2, scan.views - 1]
    )
    neighbours = max(np.mean((first - second) ** 2), np.mean((last - last_but_one) ** 2))
    if round(half_turns) % 2 == 0:
        return bool(np.mean((first - last) ** 2) <= _CLOSING * neighbours)
    # The axis is not known yet, so every place in the middle quarter is tried, by half pixels.
    width, mirrored = first.shape[1], last[:, ::-1]
    reach, between = width // 4, (mirrored + np.roll(mirrored, 1, axis=1)) / 2
    differences = (
        np.mean(
            (first - np.roll(view, shift, axis=1))[:, max(shift, 0) + 1 : width + min(shift, 0)]
            ** 2
        )
        for view in (mirrored, between)
        for shift in range(-reach, reach + 1)
    )
    return bool(min(differences) <= _CLOSING * neighbours)


def _attenuation(selection: ScanSelection, views: list[int]) -> np.ndarray:
    """The middle rows of these views, with no correction but the flats."""
    plain: dict[str, Any] = {"rings": "none", "phase": "none", "detector_roll": 0.0}
    options = replace(selection.options, **plain)
    selection = replace(selection, options=options, views=np.array(views), angles=np.zeros(4))
    preparation, loader = (
        Preparation(selection, CPU, 0),
        FrameLoader(CPU, "posix", CPU.memory_limit(None)),
    )
    rows = range(selection.binned_shape[0])[max(selection.binned_shape[0] - _ROWS, 0) // 2 :][
        :_ROWS
    ]
    preparation.calibrate(rows, loader, Messages(show=None))
    keys = preparation.keys(every := slice(0, len(views)), rows, _ROWS)
    with closing(loader.stream(selection.projections, keys, loader.limit)) as stream:
        return next(preparation.blocks(stream.__next__, every, rows, _ROWS))
