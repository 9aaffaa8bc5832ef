"""A scan that `recon export` wrote, in any output format. Its record says all that a run needs."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch import InputError, toolkit
from gdsbatch.toolkit import Layout, format_for, open_layout, series_layout, slice_names
from recon.scans.contents import ScanContents, ScanLocation, StoredAngles
from recon.scans.exported import ORDERS, RECORD_KEY, Exported
from recon.scans.hdf5_metadata import text_of
from recon.scans.stacks import Stack
from recon.settings.config import parse_options
from recon.settings.options import IMAGE_GROUPS

# An output's name for each kind of container, which may have been renamed since.
_NAMES = {"zarr": "a.zarr", "series": "a/", "tiff": "a.tif", "npy": "a.npy"}
_ORIGIN = "the export's record"


def sniff(location: ScanLocation) -> bool:
    return location.wanted == "view" and _record(location) is not None


def read(location: ScanLocation) -> ScanContents:
    path, record = location.path, _record(location) or {}
    if path.suffix == ".partial":
        raise InputError(f"{path} is an unfinished export; run the export again to finish it")
    exported = Exported.from_record(record[RECORD_KEY], str(path))
    stack = Stack(_layout(location, record))
    if list(stack.stored_shape) != record["shape"]:
        raise InputError(
            f"{stack.name} is {stack.stored_shape}, but was exported as {tuple(record['shape'])}, "
            "so its angles and geometry no longer fit"
        )
    return contents_of(stack, exported, path)


def contents_of(stack: Stack, exported: Exported, path: Path | None = None) -> ScanContents:
    contents = ScanContents(stack, path, exported=exported)
    stated = {"values": exported.stage, "axes": ORDERS[exported.order], **exported.geometry}
    for name, value in parse_options(stated, IMAGE_GROUPS).items():
        contents.set(name, np.array(value) if isinstance(value, list) else value, _ORIGIN)
    if exported.angles is not None:
        contents.angles = StoredAngles(np.array(exported.angles), "deg", _ORIGIN)
        contents.set("angle_unit", "deg", _ORIGIN)
    done = [f"`{name}={value!r}`".replace("'", '"') for name, value in exported.applied.items()]
    done += [f"`bin={exported.binning}`"] * (exported.binning > 1)
    done += [f"the step {name}" for name in exported.steps]
    already = f", with {', '.join(done)} already applied" if done else ""
    contents.notes.append(f"an exported scan of {exported.stage} by {exported.order}{already}")
    return contents


def settled_options(path: Path) -> set[str]:
    """`Exported.settled` for the scan at this path. Empty unless it is an exported one."""
    record = _record(ScanLocation(path))
    return Exported.from_record(record[RECORD_KEY], str(path)).settled if record else set()


def _record(location: ScanLocation) -> dict[str, Any] | None:
    """None for any other file. One that cannot be opened is for its own reader to explain."""
    record = None
    with suppress(InputError, OSError, ValueError):
        if location.container == "hdf5":
            record = _hdf5_record(location.path)
        elif name := _NAMES.get(location.container):
            record = format_for(name).read_record(location.path)
    return record if record and RECORD_KEY in record else None


def _hdf5_record(path: Path) -> dict[str, Any] | None:
    """Opened as any scan is, so that it may be open in the user's own program too."""
    with toolkit.open_hdf5(path) as file:
        if text_of(file.attrs.get("program")) != "gdsbatch" or RECORD_KEY not in file.attrs:
            return None
        return {
            RECORD_KEY: json.loads(file.attrs[RECORD_KEY]),
            "shape": file.attrs["shape"].tolist(),
            "dataset": text_of(file.attrs["dataset"]),
        }


def _layout(location: ScanLocation, record: dict[str, Any]) -> Layout:
    path, container = location.path, location.container
    if container == "series" and not location.dataset:
        names = slice_names(record["first_slice"], record["shape"][0])
        return series_layout([path / name for name in names], str(path))
    own = {"hdf5": record.get("dataset"), "zarr": "0"}.get(container)
    return open_layout(path, location.dataset or own)
