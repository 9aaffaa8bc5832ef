"""Tescan's and XRE's `Acquisition settings XRE.txt`, or `data settings XRE.txt`."""

import re
from pathlib import Path

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import names, series_layout
from recon.scans.contents import ScanContents, ScanLocation, StoredAngles
from recon.scans.readers.scanner import Settings, find_frames, folded, numbered_files
from recon.scans.stacks import Stack
from recon.settings.options import LARGEST_SIZE, MOST_VIEWS

_NAMES = ("acquisition settings xre.txt", "data settings xre.txt")
_PREFIXES = {"flats": "io", "darks": "di"}


def _settings_file(location: ScanLocation) -> Path | None:
    path = location.path
    if location.raw or not path.is_dir():
        return path if folded(path.name).endswith("xre.txt") else None
    found = {name.lower(): name for name in location.listing}
    return next((path / found[name] for name in _NAMES if name in found), None)


def sniff(location: ScanLocation) -> bool:
    return bool(_settings_file(location))


def read(location: ScanLocation) -> ScanContents:
    path = _settings_file(location)
    assert path
    scan = Settings(path, "Acquisition settings", "Data set settings")
    camera, geometry = Settings(path, "Camera settings"), Settings(path, "CT-parameters IN")
    key = "total projections" if scan.text("total projections") else "number projections"
    views = scan.count(key, MOST_VIEWS)
    whole = camera.count("Rows", LARGEST_SIZE), camera.count("Columns", LARGEST_SIZE)
    imported = _imported_shape(scan, whole)
    prefix = scan.text("File base name") or scan.text("basename") or "scan_"
    others = {kind: numbered_files(path.parent, each)[0] for kind, each in _PREFIXES.items()}
    contents = find_frames(
        scan,
        path.parent,
        prefix.rstrip("_"),
        (views, *imported),
        range(views, views + 2),
        first=0,
        uncropped=whole,
        known=[file for files in others.values() for file in files.values()],
    )
    contents.is_sense_open = True
    for kind, found in others.items():
        if files := list(found.values()):
            name = f"the {kind} beside the views ({names.some(files, 2)})"
            setattr(contents, kind, (Stack(series_layout(files, name)),))
    contents.angles = _angles(scan, geometry, views, contents)
    _read_geometry(geometry, contents)
    if contents.projections.shape[1:] != imported:
        _for_whole_frames(camera, contents)
    _report_ignored_settings(scan, contents)
    return contents


def _imported_shape(scan: Settings, whole: tuple[int, int]) -> tuple[int, int]:
    """The frame's rows and columns once the scanner's program has cropped and binned it."""
    corners = [int(each) for each in re.findall(r"\d{1,9}", scan.text("import ROI"))]
    left, top, right, bottom = corners if len(corners) == 4 else (0, 0, *whole[::-1])
    if not (left < right and top < bottom):
        raise InputError(f"{scan.path}: import ROI must be left, top, right and bottom")
    binning = max(round(scan.number("import binning", 1)), 1)
    return max((bottom - top) // binning, 1), max((right - left) // binning, 1)


def _angles(scan: Settings, geometry: Settings, views: int, contents: ScanContents) -> StoredAngles:
    start = geometry.number("Start angle", 0)
    if (per_turn := scan.number("projs_per_360", 0)) > 0:
        step, origin, warnings = 360 / per_turn, scan.origin("projs_per_360"), []
    else:
        step, origin = (
            (geometry.number("Last angle") - start) / views,
            geometry.origin("Last angle"),
        )
        warnings = [f"{scan.path.name} has no projs_per_360, so Last angle is taken as excluded"]
    sense = -1 if geometry.number("Direction", 0) else 1
    angles = sense * (start + step * np.arange(len(contents.projections)))
    return StoredAngles(angles, "deg", origin, warnings)


def _read_geometry(geometry: Settings, contents: ScanContents) -> None:
    contents.set("beam", "cone", geometry.path.name)
    geometry.copy_length("SOD", contents, "source_to_axis")
    to_detector = geometry.copy_length("SDD", contents, "source_to_detector")
    pixel = geometry.copy_length("Pixel size", contents, "pixel_size")
    # These count from the frame's edge, and we count from the middle of its first pixel.
    if (row := geometry.number("VC", 0)) > 0:
        contents.set("center_row", row - 0.5, geometry.origin("VC"))
    if (column := geometry.number("COR", 0)) > 0:
        contents.stated_center = round(column - 0.5, 2)
        aside = abs(geometry.number("HC", column) - column)
        # The detector is taken to face the axis. Here that moves its edge by over half a pixel.
        if pixel and to_detector:
            turn, half = aside * pixel / to_detector, contents.projections.shape[2] / 2
            if turn * half * half * pixel / to_detector > 0.5:
                contents.warnings.append(
                    f"the beam's centre, {geometry.origin('HC')}, lies {aside:.0f} columns from "
                    "the axis. Unless `vectors=` gives that, it blurs the slices' edges"
                )
    geometry.warn_unapplied("Tilt", contents, "`detector_roll=` sets the roll")


def _for_whole_frames(camera: Settings, contents: ScanContents) -> None:
    """The geometry is for cropped or binned frames, but the files hold the camera's own."""
    contents.settings.pop("center_row", None)
    contents.stated_center = None
    camera.copy_length("Binned pixelsize (mm)", contents, "pixel_size")
    contents.warnings.append(
        f"{camera.path.name} crops or bins the frames on import, but they are read whole, so its "
        "COR and VC are not used; `center_row=` sets the central ray's row"
    )


def _report_ignored_settings(scan: Settings, contents: ScanContents) -> None:
    path = scan.path
    if Settings(path, "Scan info").word("Succeeded") == "false":
        contents.warnings.append(f"{path.name} says that the scan did not succeed")
        if contents.projections.gap:
            contents.projections.gap = "the rest of an aborted scan"
    if scan.word("use slope/offset") == "true":
        contents.warnings.append(f"the Slope and Offset in {path.name} are not applied")
    if scan.word("Vertical mode") not in ("", "cone beam") or scan.number("nr of sections", 1) > 1:
        contents.refusal = f"{path} is of a helical or stacked scan; only a circle is read from it"
