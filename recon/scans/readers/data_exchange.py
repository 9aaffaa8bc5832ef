"""Data Exchange: HDF5 with `data`, `data_white`, `data_dark` and `theta` in one group."""

import posixpath
from pathlib import Path

import h5py

from gdsbatch.toolkit import find_dataset, hdf5_layout
from recon.scans.contents import ScanContents
from recon.scans.readers.metadata import find_quantity, kiloelectronvolts_in, stored_angles, text_of
from recon.scans.stacks import Stack

FLATS, DARKS, ANGLES = "data_white", "data_dark", "theta"

# Where each length may be, best first. The camera's own pixel size is not among them, since it
# leaves out the optics. The format has no place for a cone beam's distances, so those are ours.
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


def siblings(name: str) -> list[str]:
    return [posixpath.join(posixpath.dirname(name), each) for each in (FLATS, DARKS, ANGLES)]


def read_data_exchange(file: h5py.File, path: Path, dataset: str | None) -> ScanContents:
    found = find_dataset(file, dataset)
    # Behind a link, a dataset reports its name in the other file.
    name = dataset or ("/exchange/data" if "/exchange/data" in file else None)
    flats, darks, theta = siblings(name or found.name)
    stacks = [
        (Stack(hdf5_layout(path, each)),) if each in file and find_dataset(file, each).size else ()
        for each in (flats, darks)
    ]
    source = ScanContents(Stack(hdf5_layout(path, name)), path, stacks[0], stacks[1])
    if theta in file and (angles := find_dataset(file, theta)).size:
        source.angles = stored_angles(angles, f"{path}::{theta}")
    for key, places in LENGTHS.items():
        if length := find_quantity(file, places, source):
            source.set(key, *length)
    if energy := find_quantity(file, [_ENERGY], source, kiloelectronvolts_in):
        source.set("energy", *energy)
    axes = text_of(found.attrs.get("axes")).split(":")
    if sorted(axes) == sorted(_AXES) and axes != list(_AXES) and found.ndim == 3:
        source.set("axes", tuple(_AXES[axis] for axis in axes), "the dataset's axes attribute")
    return source
