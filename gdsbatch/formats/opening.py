"""Recognising a file's format, and getting its `Layout` from that format's module."""

import os
from pathlib import Path

from gdsbatch.formats.flat import Raw, mrc_layout, npy_layout, raw_layout
from gdsbatch.formats.frames import file_layout
from gdsbatch.formats.layout import Layout
from gdsbatch.formats.names import Series, choose_series, image_format, is_series, list_files, some
from gdsbatch.formats.series import frame_finder, series_layout
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.files import File
from gdsbatch.runtime.lazy import lazy_module
from gdsbatch.runtime.tracebacks import warn_user

hdf5 = lazy_module("gdsbatch.formats.hdf5")
txrm = lazy_module("gdsbatch.formats.txrm")
zarr = lazy_module("gdsbatch.formats.zarr")

_MRC_SUFFIXES = (".mrc", ".mrcs", ".st", ".ali", ".rec", ".map")
_ZEISS_SUFFIXES = (".txrm", ".xrm", ".txm")
_RAW_SUFFIXES = (".raw", ".bin", ".dat", ".vol", ".img")


def format_of(path: Path, raw: Raw | None = None) -> str:
    """`zarr`, `series`, `raw`, `tiff`, `fits`, `edf`, `txrm`, `npy`, `mrc`, or else `hdf5`."""
    if any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup")):
        return "zarr"
    if is_series(path):
        return "series"
    suffix = path.suffix.lower()
    if raw or suffix in _RAW_SUFFIXES:
        return "raw"
    known = dict.fromkeys(_MRC_SUFFIXES, "mrc") | dict.fromkeys(_ZEISS_SUFFIXES, "txrm")
    return image_format(path) or ("npy" if suffix == ".npy" else known.get(suffix, "hdf5"))


def open_layout(path: Path, dataset: str | None = None, raw: Raw | None = None) -> Layout:
    """The layout of the array at `path`. Only the library for its format is imported."""
    before = File.at(path) if os.path.isfile(path) else None
    layout = _read_layout(path, dataset, raw)
    return layout.read_since(before) if before else layout


def _read_layout(path: Path, dataset: str | None, raw: Raw | None) -> Layout:
    kind = format_of(path, raw)
    if kind == "hdf5":
        return _hdf5_layout(path, dataset)
    if kind == "zarr":
        return zarr.zarr_layout(path, dataset)
    if dataset:
        raise InputError(f"`dataset=` is for HDF5 and Zarr, and {path} is neither")
    if kind == "raw":
        return raw_layout(path, raw)
    if kind in ("npy", "mrc"):
        return npy_layout(path) if kind == "npy" else mrc_layout(path)
    if kind == "txrm":
        return txrm.txrm_layout(path)
    if kind != "series":
        return file_layout(frame_finder(kind)(path), str(path))
    images, _ = list_files(path, any_suffix=bool(raw))
    return series_layout(_whole_series(images, path).files, str(path), raw)


def _hdf5_layout(path: Path, dataset: str | None) -> Layout:
    """A dataset or, where there is none to choose, the series of datasets in a group."""
    try:
        return hdf5.hdf5_layout(path, dataset)
    except InputError:
        with hdf5.open_hdf5(path) as file:
            if found := hdf5.frame_group(file, dataset):
                group, names = found
                label = f"{path}::{group}"
                series = _whole_series([Path(name) for name in names], Path(label))
                return hdf5.group_layout(file, group, list(map(str, series.files)), label)
        raise


def _whole_series(images: list[Path], path: Path) -> Series:
    series = choose_series(images, path)
    if strays := sorted(set(images) - set(series.files)):
        warn_user(f"not a part of {series.pattern}, so left out: {some(strays)}")
    for doubt in series.warnings:
        warn_user(doubt)
    if missing := series.first_gap:
        raise InputError(f"the series {path} has a gap: {missing} is missing")
    return series
