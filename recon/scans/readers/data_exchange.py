"""Data Exchange: HDF5 with `data`, `data_white`, `data_dark` and `theta` in one group."""

import posixpath
from collections.abc import Callable
from pathlib import Path

from gdsbatch import toolkit
from gdsbatch.toolkit import open_layout
from recon.scans.contents import ScanContents, ScanLocation
from recon.scans.hdf5_metadata import find_quantity, kiloelectronvolts_in, stored_angles, text_of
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


def sniff(location: ScanLocation) -> bool:
    """Any HDF5 file is accepted, since everything but the views is optional."""
    return location.container == "hdf5"


def read(location: ScanLocation) -> ScanContents:
    path = location.path
    with toolkit.open_hdf5(path) as file:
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
        axes = text_of(views.attrs.get("axes")).split(":")
        if sorted(axes) == sorted(_AXES) and axes != list(_AXES) and views.ndim == 3:
            contents.set("axes", tuple(map(_AXES.get, axes)), "the dataset's axes attribute")
    return contents


def siblings(name: str) -> list[str]:
    """The names of the flats, darks and angles that belong with the views in `name`."""
    return [posixpath.join(posixpath.dirname(name), each) for each in (FLATS, DARKS, ANGLES)]


def open_stacks(path: Path, name: str, exists: Callable[[str], bool]) -> ScanContents:
    """The views in the dataset `name`, with the flats and darks beside it that `exists` finds."""
    flats, darks = (
        (Stack(open_layout(path, each)),) if exists(each) else () for each in siblings(name)[:2]
    )
    return ScanContents(Stack(open_layout(path, name)), path, flats, darks)
