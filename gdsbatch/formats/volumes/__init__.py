"""Output formats. Each lays out empty files, and says where every slice's bytes belong."""

import os
from importlib import import_module
from pathlib import Path

from gdsbatch.formats.volumes.base import Format
from gdsbatch.runtime.errors import InputError

# Each is imported when it is needed, with its library.
_FORMATS = {
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), "hdf5.Hdf5Format"),
    **dict.fromkeys((".tif", ".tiff"), "bigtiff.BigTiffFormat"),
    ".zarr": "ome_zarr.OmeZarrFormat",
    ".npy": "npy.NpyFormat",
    "": "tiff_folder.TiffFolderFormat",
}


def format_for(path: str | os.PathLike[str], compress: bool = False) -> Format:
    suffix = Path(path).suffix.lower()
    # A shell completes an existing Zarr's name with a slash.
    if os.fspath(path).endswith("/") and suffix != ".zarr":
        suffix = ""
    if suffix not in _FORMATS:
        raise InputError(
            f"cannot write {path}: {suffix} is not an output format. Use .h5, .tif, .zarr or .npy, "
            "or no suffix or a trailing / for a folder of TIFFs"
        )
    if compress and suffix != ".zarr":
        raise InputError(f"`compress=True` needs an output named .zarr, not {path}")
    module, name = ("ome_zarr.BloscZarrFormat" if compress else _FORMATS[suffix]).split(".")
    return getattr(import_module(f"{__name__}.{module}"), name)()
