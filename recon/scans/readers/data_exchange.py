"""Data Exchange: HDF5 with `data`, `data_white`, `data_dark` and `theta` in one group."""

import posixpath
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch import toolkit
from gdsbatch.toolkit import open_layout
from recon.scans.contents import ScanContents, ScanLocation
from recon.scans.hdf5_metadata import (
    find_quantity,
    kiloelectronvolts_in,
    numbers_of,
    seconds_in,
    stored_angles,
    text_of,
    unit_of,
)
from recon.scans.lighting import TIME
from recon.scans.stacks import Stack

VIEWS = "/exchange/data"
FLATS, DARKS, ANGLES = "data_white", "data_dark", "theta"

# Where each length may be, best first. The camera's own pixel size is not among them, since it
# leaves out the optics. The format has no place for a cone beam's distances, so we chose those two.
LENGTHS = {
    "pixel_size": (
        "/measurement/instrument/detector/actual_pixel_size_x",
        "/measurement/instrument/detection_system/objective/resolution",
        "/measurement/instrument/objective/resolution",
    ),
    "source_to_axis": ("/measurement/instrument/geometry/source_to_axis",),
    "source_to_detector": ("/measurement/instrument/geometry/source_to_detector",),
}
_ENERGY = "/measurement/instrument/monochromator/energy"
_AXES = {"theta": "views", "y": "rows", "x": "columns"}
_DETECTOR, _ACQUISITION = "/measurement/instrument/detector", "/process/acquisition"
# The level that stands for flats or darks where none were taken.
_LEVELS = {
    kind: (f"{_ACQUISITION}/{kind}_fields/{kind}_field_value", f"{_DETECTOR}/{kind}_field_value")
    for kind in ("flat", "dark")
}
_EXPOSURE = f"{_DETECTOR}/exposure_time"
_FLAT_EXPOSURES = (
    f"{_DETECTOR}/exposure_time_flat",
    f"{_ACQUISITION}/flat_fields/flat_exposure_time",
    f"{_DETECTOR}/brightfield_exposure_time",
)
# "Same" here means that the flats' own exposure time was not in use.
_FLAT_EXPOSURE_SWITCHES = (
    f"{_DETECTOR}/different_flat_exposure",
    f"{_ACQUISITION}/flat_fields/different_flat_exposure",
)


def sniff(location: ScanLocation) -> bool:
    """Any HDF5 file is accepted, since everything but the views is optional."""
    return location.container == "hdf5"


def read(location: ScanLocation) -> ScanContents:
    path = location.path
    with toolkit.open_hdf5(path) as file:
        # A file that was given for its flats or darks need hold no views.
        own = dict(zip(("flat", "dark"), siblings(VIEWS), strict=False)).get(location.wanted, VIEWS)
        if not location.dataset and VIEWS not in file and own in file:
            return ScanContents(Stack(open_layout(path, own)), path)
        views = toolkit.find_dataset(file, location.dataset)
        # `views.name` comes last: behind an external link, it is the name in the other file.
        name = location.dataset or (VIEWS if VIEWS in file else views.name)

        def has_data(sibling: str) -> bool:
            return sibling in file and bool(toolkit.find_dataset(file, sibling).size)

        contents = open_stacks(path, name, has_data)
        if has_data(theta := siblings(name)[2]):
            contents.angles = stored_angles(file[theta], f"{path}::{theta}")
        for key, places in LENGTHS.items():
            if length := find_quantity(file, places, contents):
                contents.set(key, *length)
        if energy := find_quantity(file, [_ENERGY], contents, kiloelectronvolts_in):
            contents.set("energy", *energy)
        _read_exposures(file, contents)
        if location.wanted == "view":
            _read_levels(file, name, contents)
        axes = text_of(views.attrs.get("axes")).split(":")
        if sorted(axes) == sorted(_AXES) and axes != list(_AXES) and views.ndim == 3:
            contents.set("axes", tuple(map(_AXES.get, axes)), "the dataset's axes attribute")
    return contents


def _read_exposures(file: Any, contents: ScanContents) -> None:
    """Give the views and flats their exposure times, if the file states them."""
    switches = (text_of(file.get(each)).lower() for each in _FLAT_EXPOSURE_SWITCHES)
    places = [] if {"same", "0"} & set(switches) else _FLAT_EXPOSURES
    # A time without a unit has that of the others.
    stated = (unit_of(node) for each in (_EXPOSURE, *places) if (node := file.get(each)))
    usual = next(filter(None, stated), "")
    of_views, of_flats = (
        find_quantity(file, each, contents, lambda unit: seconds_in(unit or usual))
        for each in ([_EXPOSURE], [*places, _EXPOSURE])
    )
    if of_views and of_flats:
        for stack in (contents.projections, *contents.flats):
            seconds, _ = of_views if stack is contents.projections else of_flats
            # Which of the stored axes counts the frames is not known yet.
            stack.lighting[TIME] = np.broadcast_to(seconds, max(stack.stored_shape))


def _read_levels(file: Any, views: str, contents: ScanContents) -> None:
    """Use a constant flat or dark where the file has no such frames, or only one of zeros."""
    for kind, name in zip(_LEVELS, siblings(views), strict=False):
        stated = ((numbers_of(file.get(place)), place) for place in _LEVELS[kind])
        found = [(v[0], place) for v, place in stated if v is not None and 0 < v[0] < np.inf]
        if not found:
            continue
        if stacks := getattr(contents, f"{kind}s"):
            stacks[0].check_size()
            if len(stacks[0]) > 1 or np.any(file[name][()]):
                continue
        level, place = found[0]
        setattr(contents, f"{kind}s", ())
        contents.set(f"{kind}_value", float(level), place)
        contents.setting_revisions[f"{kind}_value"] = {f"a constant {kind} in the file is used": 1}
        contents.notes.append(f"the file has no {kind} frames, but states a {kind} of {level:g}")


def siblings(name: str) -> list[str]:
    """The names of the flats, darks and angles that belong with the views in `name`."""
    return [posixpath.join(posixpath.dirname(name), each) for each in (FLATS, DARKS, ANGLES)]


def open_stacks(path: Path, name: str, exists: Callable[[str], bool]) -> ScanContents:
    """The views in the dataset `name`, with the flats and darks beside it that `exists` finds."""
    flats, darks = (
        (Stack(open_layout(path, each)),) if exists(each) else () for each in siblings(name)[:2]
    )
    return ScanContents(Stack(open_layout(path, name)), path, flats, darks)
