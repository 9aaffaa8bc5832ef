"""ESRF's series of EDF files, with the `.info` that describes the scan."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import names, series_frames, series_layout, stack_frames
from recon.scans.contents import ScanContents, ScanLocation, StoredAngles
from recon.scans.readers.images import motor_angles
from recon.scans.readers.scanner import (
    Settings,
    compare_with_steps,
    numbered_files,
    settings_files,
    without_frames,
)
from recon.scans.stacks import Stack
from recon.settings.options import LARGEST_SIZE, MOST_VIEWS

# The beamline's averages come first, and are used in place of the frames they were made from.
# A flat's last number is the view that follows it.
_FLATS = (r"refhst_?(\d{1,9})?", r"ref\w*?(?:\d_(\d{1,9}))?")
_DARKS = (r"dark(?:hst\d*)?", r"dark.*")


def _is_info(path: Path) -> bool:
    try:
        return bool(Settings(path).text("TOMO_N"))
    except InputError:
        return False


def sniff(location: ScanLocation) -> bool:
    # Frames that were converted to TIFF often keep the `.info` beside them.
    return bool(settings_files(location, ".info", _is_info)) and (
        not location.listing or names.main_format(location.listing) in ("edf", None)
    )


def read(location: ScanLocation) -> ScanContents:
    (path,) = settings_files(location, ".info", _is_info)
    info = Settings(path)
    views = info.count("TOMO_N", MOST_VIEWS)
    numbered, others = numbered_files(path.parent, info.text("Prefix") or path.stem, "edf")
    if not numbered:
        numbered, others = numbered_files(path.parent, path.stem, "edf")
    if not (files := {number: file for number, file in numbered.items() if number < views}):
        where = f"{path.parent} holds no {path.stem}*.edf"
        if not info.text("Dim_1"):
            raise InputError(f"the frames of {path} are missing: {where}")
        plane = info.count("Dim_2", LARGEST_SIZE), info.count("Dim_1", LARGEST_SIZE)
        contents, measured = without_frames(path, (views, *plane), where), None
    else:
        contents, measured = _open_views(path, files, views)
        if extra := [file for number, file in numbered.items() if number >= views]:
            contents.notes.append(f"left out, as views for alignment: {names.some(extra)}")
        _open_flats_and_darks(others, info, contents)
    contents.angles = _angles(info, measured, contents.projections)
    info.copy_length("PixelSize", contents, "pixel_size", 1e-3)
    info.copy_length("Distance", contents, "propagation_distance")
    # A few beamlines write eV.
    info.copy_length("Energy", contents, "energy", 1e-3 if info.number("Energy", 0) > 1000 else 1)
    return contents


def _open_views(
    path: Path, files: Mapping[int, Path], views: int
) -> tuple[ScanContents, StoredAngles | None]:
    frames = series_frames([files.get(number) for number in range(views)], str(path))
    if len(frames) != views:
        raise InputError(f"{path} is for {views} views, but their files hold {len(frames)} frames")
    gap = next((f"number {n} of {path.stem}*.edf" for n in range(views) if n not in files), None)
    if gap and max(files) + 1 == len(files):
        gap = f"the rest of an aborted scan, from {gap},"
    stack = Stack(stack_frames(frames, str(path)), gap=gap)
    return ScanContents(stack, path), motor_angles(frames)


def _angles(info: Settings, measured: StoredAngles | None, views: Stack) -> StoredAngles | None:
    """The motor's angles, or even steps where the headers do not follow the motor."""
    step, origin = info.number("ScanRange", 0) / len(views), info.origin("ScanRange")
    if not measured:
        return StoredAngles(step * np.arange(len(views)), "deg", origin) if step else None
    taken, headers = np.flatnonzero(views.written()), "the frames' headers"
    measured.warnings.extend(
        compare_with_steps(measured.values[taken], taken, headers, step, origin)
    )
    return measured


def _matching(files: list[Path], patterns: tuple[str, ...]) -> dict[Path, re.Match[str]]:
    """The files whose names fit the first pattern that any fits."""
    for pattern in patterns:
        stems = {file: file.name.lower().partition(".edf")[0] for file in files}
        found = {file: re.fullmatch(pattern, stem) for file, stem in stems.items()}
        if matches := {file: match for file, match in found.items() if match}:
            return matches
    return {}


def _stack(files: list[Path], kind: str) -> Stack:
    return Stack(series_layout(files, f"the {kind} beside the views ({names.some(files, 2)})"))


def _open_flats_and_darks(files: list[Path], info: Settings, contents: ScanContents) -> None:
    groups: dict[float | None, list[Path]] = defaultdict(list)
    for file, match in _matching(files, _FLATS).items():
        groups[int(match[1]) - 0.5 if match[1] else None].append(file)
    contents.flats = tuple(_stack(each, "flats").part(None, at) for at, each in groups.items())
    if darks := list(_matching(files, _DARKS)):
        contents.darks = (_stack(darks, "darks"),)
        is_raw = darks[0].name.lower().startswith("darkend")
        if is_raw and len(contents.darks[0]) == 1 < (count := info.number("DARK_N", 1)):
            contents.warnings.append(
                f"{darks[0].name} is the only dark, and may be the sum of the {count:g} that were "
                "taken; if so, give their mean with `darks=`"
            )
    used = {*darks, *(file for each in groups.values() for file in each)}
    if left_out := [file for file in files if file not in used]:
        contents.notes.append(f"left out: {names.some(left_out)}")
