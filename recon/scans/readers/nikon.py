"""Nikon's `.xtekct`. Its signs are taken as the Core Imaging Library's reader takes them."""

import math
import re
from pathlib import Path, PureWindowsPath

import numpy as np

from gdsbatch import InputError
from recon.scans.angles import StoredAngles
from recon.scans.contents import ScanContents
from recon.scans.readers.scanner import Settings, frames_of
from recon.settings.parsing import millimetres_in
from recon.settings.text import read_text

# A tilt that moves the edge of the field by more rows than this spoils the image.
_MOST_TILT = 4


def read_nikon(path: Path) -> ScanContents:
    settings = Settings(path, "XTekCT", "CTPro")
    shape = settings.shape("Projections", "DetectorPixelsY", "DetectorPixelsX")
    inner = PureWindowsPath(settings.text("InputFolderName"))
    folder = path.parent if inner.is_absolute() else path.parent.joinpath(*inner.parts)
    prefix = (settings.text("InputName") or settings.text("Name") or path.stem) + settings.text(
        "InputSeparator"
    ).rstrip("_")
    # The scanner may keep one more frame, which closes the turn.
    source = frames_of(settings, folder, prefix, shape, range(shape[0], shape[0] + 2))
    source.angles = _angles(settings, source)
    if (level := settings.number("WhiteLevel", 0)) > 0:
        source.set("flat_value", level, settings.origin("WhiteLevel"))
    if not (scale := millimetres_in(settings.text("Units") or "mm")):
        raise InputError(f"{path}: the unit {settings.text('Units')!r} is unknown")
    source.set("beam", "cone", path.name)
    to_axis = settings.copy_length("SrcToObject", source, "source_to_axis", scale)
    to_detector = settings.copy_length("SrcToDetector", source, "source_to_detector", scale)
    pixel = settings.copy_length("DetectorPixelSizeX", source, "pixel_size", scale)
    if pixel and to_axis and to_detector:
        source.check_square(
            pixel, settings.number("DetectorPixelSizeY", 0) * scale or pixel, str(path)
        )
        _place_axis(settings, source, pixel / scale, to_detector / to_axis)
    _name_what_is_not_applied(settings, source)
    return source


def _angles(settings: Settings, source: ScanContents) -> StoredAngles:
    """Negated, since the sample turns clockwise but frames are seen from behind the detector."""
    path, views = settings.path, len(source.projections)
    turned, origin = (
        settings.number("AngularStep") * np.arange(views),
        settings.origin("AngularStep"),
    )
    wanted = settings.text("AngleFile_Use").lower()
    tables = path.with_suffix(".ang"), *sorted(path.parent.glob("*_ctdata.txt"))
    table = next(filter(Path.is_file, tables), None)
    if table and wanted != "false":
        measured = _angle_table(table)
        if len(measured) - views not in (0, 1):
            raise InputError(f"{table} has {len(measured)} angles, but there are {views} views")
        if len(measured) > views:
            source.notes.append(f"{table.name} has one angle more than the views; it is dropped")
        turned, origin = measured[:views], str(table)
    elif wanted == "true":
        source.warnings.append(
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
            if len(cells) < 2 or not re.fullmatch(
                r"[-+]?[0-9]+\.?[0-9]*([eE][-+]?[0-9]+)?", cells[1]
            ):
                raise InputError(f"{path}, line {number}: {line!r} is not a count and an angle")
            angles.append(float(cells[1]))
    return np.array(angles)


def _place_axis(
    settings: Settings, source: ScanContents, pixel: float, magnification: float
) -> None:
    """Newer files place the axis at the object; older ones at the detector's top and bottom."""
    _, rows, columns = source.projections.shape
    top, bottom = (settings.number(f"CentreOfRotation{end}", 0) for end in ("Top", "Bottom"))
    if offset := settings.number("ObjectOffsetX", 0) * magnification or (top + bottom) / 2:
        source.stated_center = round((columns - 1) / 2 + offset / pixel, 2)
    key, roll = "ObjectRoll", -settings.number("ObjectRoll", 0)
    if not roll:
        key, roll = (
            "CentreOfRotationTop and Bottom",
            math.degrees(math.atan2(top - bottom, rows * pixel)),
        )
    if abs(roll) > 45:
        source.refusal = (
            f"{settings.origin(key)} is a roll of {roll:g} degrees, over the limit of 45"
        )
    elif roll and rows > 1:
        source.set("detector_roll", roll, settings.origin(key))


def _name_what_is_not_applied(settings: Settings, source: ScanContents) -> None:
    if tilt := settings.number("ObjectTilt", 0):
        message = f"{settings.origin('ObjectTilt')}, {tilt:g} degrees, is not applied"
        source.warnings.append(message)
        if math.radians(abs(tilt)) * source.projections.shape[2] / 2 > _MOST_TILT or abs(tilt) > 2:
            source.refusal = f"{message}, and so large a tilt would spoil the image"
    mends = {
        "DetectorOffsetX": "the automatic centre allows for it",
        "DetectorOffsetY": "--center-row sets the central ray's row",
        "ObjectOffsetY": "--source-to-axis sets the distance",
    }
    for key, mend in mends.items():
        if value := settings.number(key, 0):
            source.warnings.append(f"{settings.origin(key)}, {value:g}, is not applied; {mend}")
    if any(settings.number(key, 0) for key in ("CoefX2", "CoefX3", "CoefX4", "Scattering")):
        source.notes.append("the scanner's beam hardening and scatter settings are not applied")
