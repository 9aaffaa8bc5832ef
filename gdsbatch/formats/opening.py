"""Recognising a file's format, and getting its `Layout` from that format's module."""

from pathlib import Path

from gdsbatch.formats.flat import Raw, mrc_layout, npy_layout, raw_layout
from gdsbatch.formats.layout import Layout
from gdsbatch.formats.names import TIFF_SUFFIXES, choose_series, is_series, list_files, some
from gdsbatch.formats.series import series_layout
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.lazy import lazy_module
from gdsbatch.runtime.tracebacks import warn_user

hdf5 = lazy_module("gdsbatch.formats.hdf5")
tiff = lazy_module("gdsbatch.formats.tiff")
zarr = lazy_module("gdsbatch.formats.zarr")

_MRC_SUFFIXES = (".mrc", ".mrcs", ".st", ".ali", ".rec", ".map")
_RAW_SUFFIXES = (".raw", ".bin", ".dat", ".vol", ".img")


def format_of(path: Path, raw: Raw | None = None) -> str:
    """`zarr`, `series`, `raw`, `tiff`, `npy`, `mrc`, or for any other name `hdf5`."""
    if any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup")):
        return "zarr"
    if is_series(path):
        return "series"
    suffix = path.suffix.lower()
    if raw or suffix in _RAW_SUFFIXES:
        return "raw"
    known = {".npy": "npy"} | dict.fromkeys(TIFF_SUFFIXES, "tiff")
    return "mrc" if suffix in _MRC_SUFFIXES else known.get(suffix, "hdf5")


def open_layout(path: Path, dataset: str | None = None, raw: Raw | None = None) -> Layout:
    """The layout of the array at `path`. Only the library for its format is imported."""
    kind = format_of(path, raw)
    if kind == "hdf5":
        return hdf5.hdf5_layout(path, dataset)
    if kind == "zarr":
        return zarr.zarr_layout(path, dataset)
    if dataset:
        raise InputError(f"`dataset=` is for HDF5 and Zarr, and {path} is neither")
    if kind == "raw":
        return raw_layout(path, raw)
    if kind in ("npy", "mrc"):
        return npy_layout(path) if kind == "npy" else mrc_layout(path)

    if kind == "tiff":
        return tiff.tiff_layout(path)
    images, _ = list_files(path, any_suffix=bool(raw))
    series = choose_series(images, path)
    if strays := sorted(set(images) - set(series.files)):
        warn_user(f"not a part of {series.pattern}, so left out: {some(strays)}")
    for doubt in series.warnings:
        warn_user(doubt)
    if missing := series.first_gap:
        raise InputError(f"the series {path} has a gap: {missing} is missing")
    return series_layout(series.files, str(path), raw)
