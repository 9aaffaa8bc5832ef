"""Choosing the reader for a path."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import Raw, format_of, list_files, open_layout, reported_as, some
from recon.scans.angles import StoredAngles
from recon.scans.contents import ScanContents
from recon.scans.readers.bruker import is_bruker_log, read_bruker
from recon.scans.readers.images import calibration_frames, read_series
from recon.scans.readers.nikon import read_nikon
from recon.scans.stacks import Stack
from recon.settings.options import MOST_VIEWS, Options

# The options that say which bytes are the projections.
OPENING = ("dataset", "raw_shape", "raw_dtype", "raw_offset")


def read_source(path: Path, options: Options) -> ScanContents:
    raw = Raw.of(options.raw_shape, options.raw_dtype, options.raw_offset)
    kind = format_of(path, raw)
    with reported_as(InputError, f"read {path}"):
        if kind == "series" and path.is_dir() and not raw:
            path = _settings_in(path) or path
        if path.suffix.lower() in (".xtekct", ".log") and not path.is_dir():
            return (read_bruker if path.suffix.lower() == ".log" else read_nikon)(path)
    if kind == "hdf5":
        return _read_hdf5(path, options.dataset)
    if kind == "zarr":
        return _read_zarr(path, options.dataset)
    if kind == "series" and not options.dataset:
        return read_series(path, raw)
    return ScanContents(Stack(open_layout(path, options.dataset, raw)), path)


def _settings_in(folder: Path) -> Path | None:
    files = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    found = [file for file in files if file.suffix.lower() == ".xtekct"]
    found = found or [f for f in files if f.suffix.lower() == ".log" and is_bruker_log(f)]
    # The scanner's own reconstruction leaves a copy of the log.
    found = [file for file in found if not file.stem.lower().endswith("_rec")] or found
    if len(found) > 1:
        raise InputError(f"{folder} holds several scans' settings; name one: {some(found)}")
    return found[0] if found else None


def _read_hdf5(path: Path, dataset: str | None) -> ScanContents:
    from gdsbatch.toolkit import open_hdf5
    from recon.scans.readers.data_exchange import read_data_exchange, siblings
    from recon.scans.readers.nexus import read_nexus

    with open_hdf5(path) as file:
        name = dataset or "/exchange/data"
        is_exchange = name in file and any(each in file for each in siblings(name)[:2])
        source = None if is_exchange else read_nexus(file, path, dataset)
        return source or read_data_exchange(file, path, dataset)


def _read_zarr(path: Path, dataset: str | None) -> ScanContents:
    """An array, with its flats, darks and angles where Data Exchange would have them."""
    from gdsbatch.toolkit import find_array, read_small, zarr_layout
    from recon.scans.readers.data_exchange import siblings

    name = find_array(path, dataset)
    flats, darks, theta = (path / each for each in siblings(name))
    stacks = [(Stack(zarr_layout(each, None)),) if each.is_dir() else () for each in (flats, darks)]
    source = ScanContents(Stack(zarr_layout(path / name, None)), path, stacks[0], stacks[1])
    if theta.is_dir():
        values, attributes = read_small(theta, 2 * MOST_VIEWS)
        source.angles = StoredAngles(values, str(attributes.get("units", "")), str(theta))
    return source


def open_frames(given: Any, kind: str, options: Options, frame: tuple[int, ...]) -> Stack:
    """Flats or darks from an array, a file, `FILE::/dataset`, a folder or a pattern."""
    if not isinstance(given, str | os.PathLike):
        return Stack(given, f"the array given as {kind}s")
    name, _, inner = os.fspath(given).partition("::")
    path, raw = Path(name), None
    if options.raw_dtype and (format_of(path) == "raw" or not _holds_tiffs(path)):
        raw = Raw((-1, *frame), np.dtype(options.raw_dtype), options.raw_offset or 0)
    found = format_of(path, raw)
    if found == "series":
        return calibration_frames(path, kind, raw)
    if found in ("hdf5", "zarr") and not inner:
        source = read_source(path, Options())
        if stacks := source.flats if kind == "flat" else source.darks:
            frames = np.concatenate([stack.frames for stack in stacks])
            return stacks[0].part(frames)
        return source.projections
    return Stack(open_layout(path, inner or None, raw))


def _holds_tiffs(path: Path) -> bool:
    """False only for a folder or a pattern of other files."""
    try:
        return format_of(path) != "series" or bool(list_files(path))
    except InputError:
        return False
