"""Nikon's `.xtekct`. The signs of its angles and offsets follow the Core Imaging Library."""

import math
import re
from pathlib import Path, PureWindowsPath

import numpy as np

from gdsbatch import InputError
from recon.scans.contents import ScanContents, ScanLocation, StoredAngles
from recon.scans.readers.scanner import Settings, find_frames, settings_files
from recon.settings.parsing import millimetres_in
from recon.settings.text import read_text

# A tilt that moves the edge of the field by more rows than this spoils the image.
_MOST_TILT = 4
_NUMBER = r"[-+]?[0-9]+\.?[0-9]*([eE][-+]?[0-9]+)?"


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
    if not (scale := millimetres_in(settings.text("Units") or "mm")):
        raise InputError(f"{path}: the unit {settings.text('Units')!r} is unknown")
    contents.set("beam", "cone", path.name)
    to_axis = settings.copy_length("SrcToObject", contents, "source_to_axis", scale)
    to_detector = settings.copy_length("SrcToDetector", contents, "source_to_detector", scale)
    pixel = settings.copy_length("DetectorPixelSizeX", contents, "pixel_size", scale)
    if pixel and to_axis and to_detector:
        pixel_height = settings.number("DetectorPixelSizeY", 0) * scale or pixel
        contents.check_square(pixel, pixel_height, str(path))
        _place_axis(settings, contents, pixel / scale, to_detector / to_axis)
    _report_ignored_settings(settings, contents)
    return contents


def _angles(settings: Settings, contents: ScanContents) -> StoredAngles:
    """The measured angles, or else even steps.

    They are negated: the sample turns clockwise, but the frames are seen from behind the detector.
    """
    path, views = settings.path, len(contents.projections)
    turned = settings.number("AngularStep") * np.arange(views)
    origin = settings.origin("AngularStep")
    wanted = settings.text("AngleFile_Use").lower()
    tables = path.with_suffix(".ang"), *sorted(path.parent.glob("*_ctdata.txt"))
    table = next(filter(Path.is_file, tables), None)
    if table and wanted != "false":
        measured = _angle_table(table)
        if len(measured) - views not in (0, 1):
            raise InputError(f"{table} has {len(measured)} angles, but there are {views} views")
        if len(measured) > views:
            contents.notes.append(f"{table.name} has one angle more than the views; it is dropped")
        turned, origin = measured[:views], str(table)
    elif wanted == "true":
        contents.warnings.append(
            f"{path} asks for an angle file, but has none; steps are taken as even"
        )
    return StoredAngles(-(turned + settings.number("InitialAngle", 0)), "deg", origin)


def _angle_table(path: Path) -> np.ndarray:
    """The second column under the title `Angle`."""
    lines = read_text(path, "a list of angles").splitlines()
    title = next((number for number, line in enumerate(lines) if "angle" in line.lower()), -1)
    angles: list[float] = []
    for number, line in enumerate(lines[title + 1 :], title + 2):
        if cells := re.findall(r"[^\s:;]+", line.replace(",", ".")):
            if len(cells) < 2 or not re.fullmatch(_NUMBER, cells[1]):
                raise InputError(f"{path}, line {number}: {line!r} is not a count and an angle")
            angles.append(float(cells[1]))
    return np.array(angles)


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


def _report_ignored_settings(settings: Settings, contents: ScanContents) -> None:
    if tilt := settings.number("ObjectTilt", 0):
        message = f"{settings.origin('ObjectTilt')}, {tilt:g} degrees, is not applied"
        contents.warnings.append(message)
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
            contents.warnings.append(f"{settings.origin(key)}, {value:g}, is not applied; {remedy}")
    if any(settings.number(key, 0) for key in ("CoefX2", "CoefX3", "CoefX4", "Scattering")):
        contents.notes.append("the scanner's beam hardening and scatter settings are not applied")
