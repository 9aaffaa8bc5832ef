"""Nikon's `.xtekct`. The signs of its angles and offsets follow the Core Imaging Library."""

import math
import os
from pathlib import Path, PureWindowsPath

import numpy as np

from gdsbatch import InputError
from recon.scans.contents import ScanContents, ScanLocation, StoredAngles
from recon.scans.readers.scanner import (
    Settings,
    compare_with_steps,
    find_frames,
    folded,
    settings_files,
)
from recon.scans.tables import ANGLE, read_table
from recon.settings.parsing import millimetres_in

# A tilt that moves the edge of the field by more rows than this spoils the image.
_MOST_TILT = 4
_OWN_FILE = {"Nikon's angle file is found by the scan's name, in any case": 1}


def sniff(location: ScanLocation) -> bool:
    return bool(settings_files(location, ".xtekct"))


def read(location: ScanLocation) -> ScanContents:
    (path,) = settings_files(location, ".xtekct")
    settings = Settings(path, "XTekCT", "CTPro")
    shape = settings.shape("Projections", "DetectorPixelsY", "DetectorPixelsX")
    inner = PureWindowsPath(settings.text("InputFolderName"))
    folder = path.parent if inner.is_absolute() else path.parent.joinpath(*inner.parts)
    prefix = settings.text("InputName") or settings.text("Name") or path.stem
    prefix += settings.text("InputSeparator").rstrip("_")
    # The scanner may keep one more frame, which closes the turn.
    contents = find_frames(settings, folder, prefix, shape, range(shape[0], shape[0] + 2))
    contents.angles = _angles(settings, contents)
    if (level := settings.number("WhiteLevel", 0)) > 0:
        contents.set("flat_value", level, settings.origin("WhiteLevel"))
    if not (scale := millimetres_in(settings.word("Units") or "mm")):
        raise InputError(f"{path}: the unit {settings.text('Units')!r} is unknown")
    contents.set("beam", "cone", path.name)
    to_axis = settings.copy_length("SrcToObject", contents, "source_to_axis", scale)
    to_detector = settings.copy_length("SrcToDetector", contents, "source_to_detector", scale)
    pixel = settings.copy_length("DetectorPixelSizeX", contents, "pixel_size", scale)
    if pixel and to_axis and to_detector:
        pixel_height = settings.number("DetectorPixelSizeY", 0) * scale or pixel
        contents.check_square(pixel, pixel_height, str(path))
        _place_axis(settings, contents, pixel / scale, to_detector / to_axis)
    _report_ignored_settings(settings, contents, scale)
    contents.revisions |= settings.revisions
    return contents


def _angles(settings: Settings, contents: ScanContents) -> StoredAngles:
    """The measured angles, or else even steps.

    They are negated: the sample turns clockwise, but the frames are seen from behind the detector.
    """
    path, stack = settings.path, contents.projections
    start, wanted = settings.number("InitialAngle", 0), settings.word("AngleFile_Use")
    file = _angle_file(path) if wanted != "false" else None
    if not file:
        turned = settings.number("AngularStep") * np.arange(len(stack))
        absent = f"{path} asks for an angle file, but has none; steps are taken as even"
        origin = settings.origin("AngularStep")
        return StoredAngles(-(start + turned), "deg", origin, [absent] * (wanted == "true"))

    table, views = read_table(file, [ANGLE]), np.arange(len(stack))
    measured = table.values[:, 0]
    if stack.gap and len(measured) == len(views) - len(stack.unwritten()):
        views = np.setdiff1d(views, stack.unwritten())
    if len(measured) - len(views) not in (0, 1):
        raise InputError(f"{file} has {len(measured)} angles, but there are {len(views)} views")
    if len(measured) > len(views):
        contents.notes.append(f"{file.name} has one angle more than the views; it is dropped")
    measured = measured[: len(views)]
    planned = settings.number("AngularStep", 0), settings.origin("AngularStep")
    warnings = table.warnings + compare_with_steps(measured, views, file.name, *planned)
    is_usual = file in (
        path.with_suffix(".ang"),
        min(path.parent.glob("*_ctdata.txt"), default=None),
    )
    return StoredAngles(
        -(start + measured), "deg", str(file), warnings, {} if is_usual else _OWN_FILE
    )


def _angle_file(settings: Path) -> Path | None:
    """The scan's `.ang` or `_ctdata.txt`, with its name in any case."""
    names = sorted(name for name in os.listdir(settings.parent) if not name.startswith("."))
    tables = {
        folded(name): name for name in names if name.lower().endswith((".ang", "_ctdata.txt"))
    }
    stem = folded(settings.stem)
    choices = f"{stem}.ang", f"{stem}_ctdata.txt", *(n for n in tables if n.endswith(".txt"))
    return next((settings.parent / tables[name] for name in choices if name in tables), None)


def _place_axis(
    settings: Settings, contents: ScanContents, pixel: float, magnification: float
) -> None:
    """Read the stated centre and the detector's roll.

    Newer files give the axis's offset and roll at the object. Older ones give its offsets at the
    top and bottom of the detector.
    """
    _, rows, columns = contents.projections.shape
    top, bottom = (settings.number(f"CentreOfRotation{end}", 0) for end in ("Top", "Bottom"))
    if offset := settings.number("ObjectOffsetX", 0) * magnification or (top + bottom) / 2:
        contents.stated_center = round((columns - 1) / 2 + offset / pixel, 2)
    key, roll = "ObjectRoll", -settings.number("ObjectRoll", 0)
    if not roll:
        key = "CentreOfRotationTop and Bottom"
        roll = math.degrees(math.atan2(top - bottom, rows * pixel))
    if abs(roll) > 45:
        contents.refusal = (
            f"{settings.origin(key)} is a roll of {roll:g} degrees, over the limit of 45"
        )
    elif roll and rows > 1:
        contents.set("detector_roll", roll, settings.origin(key))


def _report_ignored_settings(settings: Settings, contents: ScanContents, scale: float) -> None:
    if tilt := settings.number("ObjectTilt", 0):
        message = f"{settings.origin('ObjectTilt')}, {tilt:g} degrees, is not applied"
        contents.warnings.append(message)
        contents.unapplied["ObjectTilt"] = tilt
        rows_moved = math.radians(abs(tilt)) * contents.projections.shape[2] / 2
        if rows_moved > _MOST_TILT or abs(tilt) > 2:
            contents.refusal = f"{message}, and so large a tilt would spoil the image"
    remedies = {
        "DetectorOffsetX": "the automatic centre allows for it",
        "DetectorOffsetY": "`center_row=` sets the central ray's row",
        "ObjectOffsetY": "`source_to_axis=` sets the distance",
    }
    for key, remedy in remedies.items():
        if value := settings.number(key, 0):
            contents.unapplied[key] = value * scale
            contents.warnings.append(f"{settings.origin(key)}, {value:g}, is not applied; {remedy}")
    if any(settings.number(key, 0) for key in ("CoefX2", "CoefX3", "CoefX4", "Scattering")):
        contents.notes.append("the scanner's beam hardening and scatter settings are not applied")
