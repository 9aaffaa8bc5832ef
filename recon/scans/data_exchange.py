"""Data Exchange: HDF5 with `data`, `data_white`, `data_dark` and `theta` in one group."""

import posixpath
from pathlib import Path

import h5py
import numpy as np

from gdsbatch.layouts.hdf5 import find_dataset, hdf5_layout, open_hdf5
from recon.angles import Stored
from recon.parsing import millimetres_in
from recon.scans.source import Source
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


def read_data_exchange(path: Path, dataset: str | None) -> Source:
    notes: list[str] = []
    with open_hdf5(path) as file:
        found = find_dataset(file, dataset)
        # Behind a link, a dataset reports its name in the other file.
        name = dataset or ("/exchange/data" if "/exchange/data" in file else found.name)
        flats, darks, theta = (
            posixpath.join(posixpath.dirname(name), sibling) for sibling in (FLATS, DARKS, ANGLES)
        )
        angles = None
        if theta in file and (stored := find_dataset(file, theta)).size:
            angles = Stored(stored[()], _units(stored), f"{path}::{theta}")
        lengths = {key: _length(file, places, notes) for key, places in LENGTHS.items()}
        present = [
            each for each in (flats, darks) if each in file and find_dataset(file, each).size
        ]

    def stack(inner: str) -> Stack:
        layout = hdf5_layout(path, inner)
        return Stack(layout, layout.name)

    return Source(
        projections=stack(name),
        path=path.resolve(),
        flats=(stack(flats),) if flats in present else (),
        darks=(stack(darks),) if darks in present else (),
        angles=angles,
        notes=tuple(notes),
        **lengths,
    )


def _units(dataset: h5py.Dataset) -> str | None:
    stored = np.ravel(dataset.attrs.get("units", dataset.attrs.get("unit", [])))
    unit = stored[0] if len(stored) else ""
    return (unit.decode(errors="replace") if isinstance(unit, bytes) else str(unit)) or None


def _length(file: h5py.File, places: tuple[str, ...], notes: list[str]) -> float | None:
    for place in places:
        dataset = file.get(place)
        if not isinstance(dataset, h5py.Dataset) or dataset.dtype.kind not in "iuf":
            continue
        value = float(np.ravel(dataset[()])[0]) if dataset.size == 1 else np.nan
        if not 0 < value < np.inf:
            continue
        if scale := millimetres_in(_units(dataset) or ""):
            return value * scale
        notes.append(f"{place} is {value:g} with no known unit, so it is not used")
    return None
