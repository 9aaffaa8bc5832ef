"""Beamline 8.3.2 of the Advanced Light Source, in its two layouts of HDF5.

The old one is a group with a dataset for each frame. The new one is Data Exchange with units of
its own, which it does not state.
"""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from gdsbatch import InputError, toolkit
from recon.scans.contents import ScanContents, ScanLocation, StoredAngles
from recon.scans.hdf5_metadata import numbers_of, text_of, unit_of
from recon.scans.readers import data_exchange
from recon.scans.readers.scanner import to_number
from recon.scans.stacks import Stack
from recon.settings.options import MOST_VIEWS

_PIXEL = "/measurement/instrument/detector/pixel_size"
_ENERGY = "/measurement/instrument/monochromator/energy"
_COUNT, _ARC = "/process/acquisition/rotation/num_angles", "/process/acquisition/rotation/range"
_CYCLE = "/process/acquisition/flat_fields/i0cycle"
# The kind of frame, its repeat, and the view at which it was taken.
_FRAME = re.compile(r".*?(bak|drk|)_([0-9]{1,9})_([0-9]{1,9})\.tif", re.IGNORECASE)


def sniff(location: ScanLocation) -> bool:
    if location.container != "hdf5":
        return False
    with toolkit.open_hdf5(location.path) as file:
        return _is_new(file) or _old_group(file, location) is not None


def read(location: ScanLocation) -> ScanContents:
    with toolkit.open_hdf5(location.path) as file:
        if group := _old_group(file, location):
            return _read_old(file, *group, location)
        contents = data_exchange.read(location)
        _add_new_fields(file, contents)
    return contents


def _typical(file: Any, name: str) -> float:
    """The median of a field's positive values, or 0. Some are stored for every frame."""
    values = numbers_of(file.get(name))
    if values is None or not len(values := values[(values > 0) & (values < np.inf)]):
        return 0.0
    return float(np.median(values))


def _is_new(file: Any) -> bool:
    """Other beamlines keep the camera's pixel there, in µm, and their energy in keV."""
    if _PIXEL not in file or data_exchange.VIEWS not in file:
        return False
    if not _typical(file, _PIXEL) or unit_of(file[_PIXEL]) not in ("", "mm"):
        return False
    return _CYCLE in file or (_typical(file, _ENERGY) > 1000 and _typical(file, _PIXEL) < 1)


def _add_new_fields(file: Any, contents: ScanContents) -> None:
    for name, place, scale in (("pixel_size", _PIXEL, 1.0), ("energy", _ENERGY, 1e-3)):
        if name not in contents.settings and (value := _typical(file, place)):
            contents.set(name, value * scale, place)
            contents.setting_revisions[name] = {f"the {name} of an ALS scan is used": 1}
            contents.notes = [note for note in contents.notes if not note.startswith(place)]
    planned, views = round(_typical(file, _COUNT)), len(contents.projections)
    if views < planned:
        aborted = f"{contents.path} has {views} of its {planned} views; it may have been aborted"
        contents.warnings.append(aborted)
        contents.refusal = None if contents.angles else aborted
    elif not contents.angles and views == planned and (arc := _typical(file, _ARC)):
        contents.angles = StoredAngles(np.linspace(0, arc, views), "deg", _ARC)


def _old_group(file: Any, location: ScanLocation) -> tuple[str, list[str]] | None:
    found = toolkit.frame_group(file, location.dataset)
    return found if found and "nangles" in file[found[0]].attrs else None


def _read_old(file: Any, group: str, members: list[str], location: ScanLocation) -> ScanContents:
    label, attributes = f"{location.path}::{group}", file[group].attrs

    def number(name: str) -> float:
        value = to_number(text_of(attributes.get(name)).strip())
        return value if np.isfinite(value) else 0.0

    def stack_of(frames: list[Any], name: str) -> Stack:
        return Stack(toolkit.group_layout(file, group, frames, name))

    if not (1 <= (planned := number("nangles")) <= MOST_VIEWS and planned.is_integer()):
        raise InputError(f"{label}: nangles must be a number from 1 to {MOST_VIEWS}")
    count = int(planned)
    kinds: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
    for found in filter(None, map(_FRAME.fullmatch, members)):
        kinds[found[1].lower()][int(found[3]), int(found[2])] = found[0]
    frames = [kinds[""].pop((view, 0), None) for view in range(count)]
    contents = ScanContents(stack_of(frames, label), location.path)
    if None in frames:
        first = frames.index(None)
        is_aborted = not any(frames[first:])
        contents.projections.gap = "the rest of an aborted scan" if is_aborted else f"view {first}"
    if kinds[""]:
        contents.warnings.append(f"{len(kinds[''])} frames beyond the {count} views are left out")

    if flats := sorted(kinds["bak"].items()):
        stack = stack_of([name for _, name in flats], f"the flats in {label}")
        taken = np.array([view for (view, _), _ in flats])
        # The flats that are named for the last view follow it, and the others precede theirs.
        places = np.where(taken < count - 1, taken, count) - 0.5
        contents.flats = tuple(
            stack.part(np.flatnonzero(places == at), float(at)) for at in np.unique(places)
        )
    if darks := sorted(kinds["drk"].values()):
        contents.darks = (stack_of(darks, f"the darks in {label}"),)

    if number("multiRev"):
        contents.notes.append("the angles of an interlaced scan (multiRev) are not in the file")
    elif arc := number("arange"):
        contents.angles = StoredAngles(np.linspace(0, arc, count), "deg", f"arange in {group}")
    for name, key, scale in (("pixel_size", "pxsize", 1.0), ("energy", "senergy", 1e-3)):
        if number(key) > 0:
            contents.set(name, number(key) * scale, f"{key} in {group}")
    if number("usebrightexpose"):
        contents.warnings.append(
            "the flats have an exposure of their own, which is not allowed for; "
            "`air_columns=` corrects the level"
        )
    return contents
