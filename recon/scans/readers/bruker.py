"""Bruker SkyScan's `.log`. The signs of its angles and offsets follow TIGRE's reader."""

import os
import re
from pathlib import Path

import numpy as np

from gdsbatch import InputError
from recon.scans.contents import ScanContents, ScanLocation, StoredAngles
from recon.scans.readers.scanner import Settings, find_frames, settings_files

CONNECTED = "connected scans"


def _settings(path: Path) -> Settings:
    return Settings(path, "System", "Acquisition")


def _is_bruker_log(path: Path) -> bool:
    try:
        return bool(_settings(path).text("Object to Source (mm)"))
    except InputError:
        return False


def sniff(location: ScanLocation) -> bool:
    return bool(settings_files(location, ".log", _is_bruker_log))


def connected_scans(path: Path) -> list[Path]:
    """The logs of a sample's heights, NAME~00.log and so on, given their folder or NAME.log."""
    folder, stem = (path, ".+") if path.is_dir() else (path.parent, re.escape(path.stem))
    if not (path.is_dir() or path.suffix.lower() == ".log") or not os.access(folder, os.R_OK):
        return []
    named = (name for name in os.listdir(folder) if re.fullmatch(rf"(?i){stem}~\d+\.log", name))
    logs = [log for name in sorted(named) if _is_bruker_log(log := folder / name)]
    if len(logs) < 2 or len({log.stem.rpartition("~")[0] for log in logs}) > 1:
        return []
    if (count := _settings(logs[0]).number("Number of connected scans", 1)) != len(logs):
        raise InputError(
            f"{logs[0]} is one of {count:g} connected scans, but there are {len(logs)}"
        )
    return logs


def read(location: ScanLocation) -> ScanContents:
    (path,) = settings_files(location, ".log", _is_bruker_log)
    settings = _settings(path)
    shape = settings.shape("Number of Files", "Number of Rows", "Number of Columns")
    prefix = settings.text("Filename Prefix") or path.stem
    # Some versions count one file that is not a view.
    counts = range(max(shape[0] - 1, 1), shape[0] + 1)
    contents = find_frames(settings, path.parent, prefix, shape, counts)
    if (direction := settings.word("Rotation Direction")) not in ("", "cc", "ccw", "cw"):
        origin = settings.origin("Rotation Direction")
        contents.warnings.append(f"{origin} is {direction!r}, not CW or CC; it is taken as CC")
    sense = -1 if direction == "cw" else 1
    step = sense * settings.number("Rotation Step (deg)")
    origin = settings.origin("Rotation Step")
    contents.angles = StoredAngles(step * np.arange(len(contents.projections)), "deg", origin)

    contents.set("beam", "cone", path.name)
    to_axis = settings.copy_length("Object to Source (mm)", contents, "source_to_axis")
    to_detector = settings.copy_length("Camera to Source (mm)", contents, "source_to_detector")
    if to_axis and to_detector:
        # The image's pixel size is calibrated, and the camera's only nominal.
        scale = to_detector / to_axis / 1000
        settings.copy_length("Image Pixel Size (um)", contents, "pixel_size", scale)
    if line := settings.number("Optical Axis (line)", 0):
        # Lines count from the bottom.
        contents.set("center_row", shape[1] - 0.5 - line, settings.origin("Optical Axis"))
    _set_white_level(settings, contents)
    _report_ignored_settings(settings, contents)
    contents.revisions |= settings.revisions
    return contents


def _set_white_level(settings: Settings, contents: ScanContents) -> None:
    if settings.word("Flat Field Correction").startswith("off"):
        contents.notes.append("the scanner did not correct these frames, so they need `flats=`")
    elif (level := settings.number("Reference Intensity", 0)) > 0:
        contents.set("flat_value", level, settings.origin("Reference Intensity"))
    elif 1 <= (depth := settings.number("Depth (bits)", 16)) <= 32:
        contents.set("flat_value", 2**depth - 1, settings.origin("Depth"))
        contents.notes.append(
            "the log gives no white level, so full scale is taken; `air_columns=` measures it"
        )


def _report_ignored_settings(settings: Settings, contents: ScanContents) -> None:
    path = settings.path
    if (count := settings.number("Number of connected scans", 1)) > 1:
        contents.warnings.append(
            f"{path.name} is one of {count:g} {CONNECTED}, and is reconstructed alone; "
            "`recon run` joins them if it is given their folder"
        )
    if rotation := settings.number("Image Rotation", 0):
        contents.warnings.append(
            f"{settings.origin('Image Rotation')}, {rotation:g} degrees, is not applied; "
            "if the scanner has not straightened the frames, set `detector_roll=`"
        )
    if any(path.parent.glob("*_TS.csv")):
        contents.warnings.append("the thermal shifts in the _TS.csv file are not applied")
    trajectory = settings.text("Scanning Trajectory")
    if trajectory and settings.word("Scanning Trajectory") != "round":
        contents.refusal = f"{path} has a {trajectory} trajectory; only a round one is supported"
