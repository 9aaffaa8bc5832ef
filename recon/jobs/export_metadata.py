"""What an exported HDF5 file holds for other programs, as Data Exchange or as NXtomo."""

from __future__ import annotations

import posixpath
from typing import Any

import numpy as np

from gdsbatch.toolkit import lazy_module
from recon.scans.exported import ORDERS, Exported
from recon.scans.readers.data_exchange import LENGTHS

h5py: Any = lazy_module("h5py")

_ENTRY = "/entry0000"
NXTOMO_VIEWS = f"{_ENTRY}/instrument/detector/data"
_CLASSES = {
    "instrument": "NXinstrument",
    "instrument/beam": "NXbeam",
    "instrument/detector": "NXdetector",
    "instrument/source": "NXsource",
    "sample": "NXsample",
    "data": "NXdata",
}
_AXES = {"views": "theta", "rows": "y", "columns": "x"}
# The geometry that neither standard has an agreed place for.
ONLY_IN_RECORD = ("detector_roll", "axis_tilt", "shifts", "heights", "vectors")


def dataset_attributes(exported: Exported) -> dict[str, str]:
    axes = ":".join(_AXES[axis] for axis in ORDERS[exported.order])
    return {"axes": axes, "long_name": exported.stage, "interpretation": "image"}


def _put(group: h5py.Group, values: dict[str, tuple[Any, str]]) -> None:
    """Each value that is known, with its unit."""
    for name, (value, unit) in values.items():
        if value is not None:
            group[name] = value
            group[name].attrs["units"] = unit


def add_data_exchange(file: h5py.File, exported: Exported, degrees: np.ndarray) -> None:
    known = exported.geometry.get
    file["implements"] = "exchange:measurement"
    _put(file, {"/exchange/theta": (degrees, "degrees")})
    _put(file, {places[0]: (known(name), "mm") for name, places in LENGTHS.items()})
    _put(file, {"/measurement/instrument/monochromator/energy": (known("energy"), "keV")})


def add_nxtomo(file: h5py.File, exported: Exported, degrees: np.ndarray, title: str) -> None:
    """Every frame is a view, since the flats and darks have been applied."""
    entry = file.create_group(_ENTRY)
    file.attrs["default"] = posixpath.basename(_ENTRY)
    entry.attrs.update(NX_class="NXentry", definition="NXtomo", default="data", version=2.1)
    entry.attrs["NeXus_Coordinate_System"] = "McStas"
    for name, kind in _CLASSES.items():
        entry.create_group(name).attrs["NX_class"] = kind
    entry["definition"] = "NXtomo"
    entry["title"] = entry["sample/name"] = title.encode(errors="backslashreplace").decode()
    entry["instrument/detector/image_key"] = np.zeros(len(degrees), np.int32)
    entry["instrument/detector/image_key_control"] = np.zeros(len(degrees), np.int32)
    _put(entry, {"sample/rotation_angle": (degrees, "degree"), **_nxtomo_geometry(exported)})
    entry["data"].attrs["signal"] = "data"
    for name in ("instrument/detector/data", "instrument/detector/image_key"):
        entry["data"][posixpath.basename(name)] = h5py.SoftLink(f"{_ENTRY}/{name}")
    entry["data/rotation_angle"] = h5py.SoftLink(f"{_ENTRY}/sample/rotation_angle")


def _nxtomo_geometry(exported: Exported) -> dict[str, tuple[Any, str]]:
    known = exported.geometry.get
    pixel, to_axis, to_detector = map(known, ("pixel_size", "source_to_axis", "source_to_detector"))
    behind, at_sample = known("propagation_distance"), pixel
    if to_axis and to_detector:
        behind, at_sample = to_detector - to_axis, pixel and pixel * to_axis / to_detector
    return {
        "instrument/beam/incident_energy": (known("energy"), "keV"),
        # The source is upstream, where NeXus's z is negative.
        "instrument/source/distance": (to_axis and -to_axis, "mm"),
        "instrument/detector/distance": (behind, "mm"),
        "instrument/detector/x_pixel_size": (pixel, "mm"),
        "instrument/detector/y_pixel_size": (pixel, "mm"),
        "instrument/detector/x_rotation_axis_pixel_position": (known("center"), "pixel"),
        "instrument/detector/y_rotation_axis_pixel_position": (known("center_row"), "pixel"),
        "sample/x_pixel_size": (at_sample, "mm"),
        "sample/y_pixel_size": (at_sample, "mm"),
    }
