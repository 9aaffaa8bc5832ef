"""Neutron scans from ISIS's IMAT: a series of FITS or TIFF files, and a log of their angles."""

import os
from pathlib import Path

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import MIB, names
from recon.scans.contents import ScanContents, ScanLocation, StoredAngles
from recon.scans.lighting import MONITOR
from recon.scans.readers import images
from recon.scans.stacks import Stack
from recon.scans.tables.imat import PROBE, ImatLog, is_log, parse_log
from recon.settings.text import read_text

_SUFFIXES = (".txt", ".log", ".csv")
_LARGEST_LOG = 16 * MIB
# A folder with more text files than this is not searched for a log.
_MOST_TEXTS = 32


def _is_log(path: Path, kind: str) -> bool:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            start = file.read(PROBE).lower()
    except OSError:
        return False
    return is_log(start) and kind in start


def _logs_of(folder: Path, kind: str = "projection") -> list[Path]:
    """The logs in a folder of frames, or else those beside it that are named after it."""
    whole = Path(os.path.abspath(folder))
    for place, prefix in ((folder, ""), (whole.parent, whole.name.lower())):
        listed = sorted(os.listdir(place)) if os.access(place, os.R_OK) else []
        texts = [place / n for n in listed if n.lower().endswith(_SUFFIXES) and n[0] != "."]
        if prefix:
            texts = [file for file in texts if _is_named_after(file, prefix)]
        if len(texts) <= _MOST_TEXTS and (logs := [each for each in texts if _is_log(each, kind)]):
            return logs
    return []


def _is_named_after(log: Path, folder: str) -> bool:
    """As IMAT names them, "Tomo_log.txt" and "TomoIMAT0123_log.txt" belong to "Tomo"."""
    stem = log.stem.lower()
    return stem == folder or stem.startswith((f"{folder}_log", f"{folder}imat"))


def _logs(location: ScanLocation) -> list[Path]:
    if (path := location.path).suffix.lower() in _SUFFIXES and path.is_file():
        return [path] if _is_log(path, "projection") else []
    if not images.sniff(location) or location.raw:
        return []
    return _logs_of(path if path.is_dir() else path.parent) if path.parent.is_dir() else []


def sniff(location: ScanLocation) -> bool:
    return bool(_logs(location))


def read(location: ScanLocation) -> ScanContents:
    logs = _logs(location)
    if location.path in logs:
        contents = images.read(location._replace(path=_frames_of(location.path)))
        contents.path = location.path
    else:
        contents = images.read(location)
    apply_logs(logs, contents)
    return contents


def _frames_of(log: Path) -> Path:
    """The folder of frames that is named as the log is, or else the log's own."""
    beside = sorted(each for each in log.parent.iterdir() if each.is_dir())
    folder = next((each for each in beside if _is_named_after(log, each.name.lower())), log.parent)
    if not names.main_format(os.listdir(folder)):
        raise InputError(f"the frames of {log} are missing: {folder} holds no FITS or TIFF files")
    return folder


def _read_log(path: Path) -> ImatLog | None:
    return parse_log(read_text(path, "an IMAT log", _LARGEST_LOG), str(path))


def logs_in(folder: Path) -> list[Path]:
    return [log for log in _logs_of(folder) if log.parent == folder]


def apply_logs(logs: list[Path], contents: ScanContents) -> None:
    """Take the angles and the monitor's counts. Where they do not fit, a note says why."""
    stack = contents.projections
    try:
        found = {path: log for path in logs if (log := _read_log(path)) and log.degrees is not None}
    except InputError as error:
        contents.notes.append(f"the log's angles cannot be read: {error}")
        return
    if len({log.degrees.tobytes() for log in found.values() if log.degrees is not None}) > 1:
        contents.notes.append(f"the angles could be those in any of {names.some(list(found))}")
        return
    for path, (numbers, degrees, counts) in list(found.items())[:1]:
        assert degrees is not None
        # A file that was deleted may have lost its line too.
        places, present = numbers - numbers[0], np.flatnonzero(stack.written())
        if not any(np.array_equal(places, each) for each in (np.arange(len(stack)), present)):
            contents.notes.append(
                f"{path.name} has {len(numbers)} angles, numbered {numbers[0]:g} to "
                f"{numbers[-1]:g}, but there are {len(present)} frames; the scan may have been "
                "aborted"
            )
            return
        contents.angles = StoredAngles(degrees, "deg", path.name)
        if counts is not None:
            stack.lighting[MONITOR] = np.interp(np.arange(len(stack)), places, counts)


def light_flats(flats: Stack, folder: Path) -> None:
    """Give a folder's flats the monitor's counts, if they have a log of their own."""
    for path in _logs_of(folder, "radiography")[:1]:
        if (log := _read_log(path)) and log.counts is not None and len(log.counts) == len(flats):
            flats.lighting[MONITOR] = log.counts
