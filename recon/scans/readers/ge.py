"""GE's and Waygate's `.pca`, with the positions of each view in the `.pcj` beside it."""

import re
from pathlib import Path

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import MIB
from recon.scans.contents import ScanContents, ScanLocation, StoredAngles
from recon.scans.readers.scanner import (
    Settings,
    compare_with_steps,
    file_beside,
    find_frames,
    settings_files,
    to_number,
)
from recon.settings.options import LARGEST_SIZE, MOST_VIEWS
from recon.settings.text import read_text

_LARGEST_LOG = 16 * MIB
# The columns of the `.pcj` that are read: the view's number, its angle, and the stage's position.
_NUMBER, _ANGLE, _STAGE = "imgnr", "rs", ("xs", "ys", "zs")


def sniff(location: ScanLocation) -> bool:
    return bool(settings_files(location, ".pca"))


def read(location: ScanLocation) -> ScanContents:
    (path,) = settings_files(location, ".pca")
    # Other sections have keys of the same names.
    scan, image = Settings(path, "CT"), Settings(path, "Image")
    views = scan.count("NumberImages", MOST_VIEWS)
    shape = views, image.count("DimY", LARGEST_SIZE), image.count("DimX", LARGEST_SIZE)
    contents = find_frames(scan, path.parent, path.stem, shape, range(views, views + 2))
    contents.is_sense_open = True
    if len(contents.projections) > views:
        contents.projections = contents.projections.part(np.arange(views))
        contents.notes.append("the last frame, which closes the turn, is left out")
    if (done := scan.number("NrImgDone", views)) < views:
        contents.notes.append(f"the scan was aborted: {scan.origin('NrImgDone')} is {done:g}")
        if contents.projections.gap:
            contents.projections.gap = f"the rest of a scan that was aborted at view {done:g}"
    if (level := image.number("FreeRay", 0)) > 0:
        contents.set("flat_value", level, image.origin("FreeRay"))
    _read_geometry(Settings(path, "Geometry", "Detector"), contents)
    _read_angles(scan, contents)
    _report_ignored_settings(path, image, contents)
    return contents


def _read_geometry(settings: Settings, contents: ScanContents) -> None:
    contents.set("beam", "cone", settings.path.name)
    to_axis = settings.copy_length("FOD", contents, "source_to_axis")
    to_detector = settings.copy_length("FDD", contents, "source_to_detector")
    pitch = settings.copy_length("PixelsizeX", contents, "pixel_size")
    if pitch and (height := settings.number("PixelsizeY", 0)) > 0:
        contents.check_square(pitch, height, str(settings.path))
    if pitch and to_axis and to_detector and (voxel := settings.number("VoxelSizeX", 0)) > 0:
        # The pitch is that of unbinned pixels, so only the voxel's size shows the binning.
        ratio = voxel * to_detector / to_axis / pitch
        binning = max(round(ratio), 1)
        if binning > 1:
            origin = f"{settings.origin('PixelsizeX')}, binned by {binning}"
            contents.set("pixel_size", pitch * binning, origin)
        if abs(ratio / binning - 1) > 0.005:
            contents.warnings.append(
                f"{settings.origin('VoxelSizeX')} implies pixels of {ratio * pitch:.4g} mm, but "
                f"{pitch * binning:g} mm is used; if that is wrong, give `pixel_size=`"
            )
    if offset := settings.number("CalibValue", 0):
        contents.state_center_offset(offset)
    settings.warn_unapplied("DetectorRot", contents, "`detector_roll=` sets the roll")
    settings.warn_unapplied("Tilt", contents, "`axis_tilt=` sets the tilt")


def _read_angles(scan: Settings, contents: ScanContents) -> None:
    views = np.arange(len(contents.projections))
    step = scan.number("RotationSector") / len(views)
    contents.angles = StoredAngles(step * views, "deg", scan.origin("RotationSector"))
    if not (log := file_beside(scan.path, ".pcj")):
        return
    positions = _positions(log)
    if not np.array_equal(positions[_NUMBER][: len(views)], views + 1):
        contents.angles.warnings.append(
            f"{log.name} does not list the views 1 to {len(views)}, so steps are taken as even"
        )
        return
    measured = positions[_ANGLE][: len(views)]
    warnings = compare_with_steps(measured, views, log.name, step, scan.origin("RotationSector"))
    contents.angles = StoredAngles(measured, "deg", f"RS in {log.name}", warnings)
    for name in positions.keys() & _STAGE:
        contents.unapplied[f"{name.upper()} in {log.name}"] = positions[name][: len(views)]


def _positions(path: Path) -> dict[str, np.ndarray]:
    """The columns that are read, by their headings in lower case."""
    lines = enumerate(read_text(path, "a .pcj file", _LARGEST_LOG).lower().splitlines(), 1)
    heading = next((line for _, line in lines if re.match(rf"\W*{_NUMBER}\b", line)), "")
    names = re.findall(r"\w+", heading)
    if _ANGLE not in names:
        raise InputError(f"{path} has no heading with ImgNr and RS; remove it to use even steps")
    wanted = {name: names.index(name) for name in (_NUMBER, _ANGLE, *_STAGE) if name in names}
    # Beside any other mark, a comma marks decimals.
    cell = re.compile(r'[^\s;",]+' if "," in heading else r'[^\s;"]+')
    rows = []
    for number, line in lines:
        if not re.match(r'[\s"]*\d', line):
            continue
        cells = [*cell.findall(line), *[""] * len(names)]
        rows.append([to_number(cells[place]) for place in wanted.values()])
        if not np.isfinite(rows[-1]).all():
            raise InputError(f"{path}, line {number}: a position is missing, or is not a number")
    return dict(zip(wanted, np.reshape(rows, (-1, len(wanted))).T, strict=True))


def _report_ignored_settings(path: Path, image: Settings, contents: ScanContents) -> None:
    if Settings(path, "Trajectory").number("Active", 0):
        contents.refusal = f"{path} has a trajectory of its own; only a circle is read from it"
    if Settings(path, "Multiscan").number("Active", 0):
        contents.warnings.append(
            f"{path.name} is one part of a multiscan; the parts are not joined"
        )
    image.warn_unapplied("Rotation", contents, "the frames are taken as upright")
    # The scanner undoes the detector's shifts by cropping, so such frames are narrower than it.
    width = image.number("Right", 0) + 1 - image.number("Left", 0)
    if Settings(path, "DetectorShift").number("Enable", 0) and width == image.number("DimX"):
        contents.warnings.append(
            "the detector was shifted between views, and the frames are as wide as it is, so that "
            "may not have been undone; if edges are blurred, give `shifts=`"
        )
