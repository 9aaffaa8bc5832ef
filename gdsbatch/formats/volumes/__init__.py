"""Output formats. Each creates empty files, and says where every slice's bytes belong."""

import os
from pathlib import Path

from gdsbatch.formats.volumes.base import Format
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.lazy import lazy_module

# Each format's module imports its library, so only the one that is used is loaded.
_zarr = lazy_module(f"{__name__}.ome_zarr")
_FORMATS = {
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), (lazy_module(f"{__name__}.hdf5"), "Hdf5Format")),
    **dict.fromkeys((".tif", ".tiff"), (lazy_module(f"{__name__}.bigtiff"), "BigTiffFormat")),
    ".zarr": (_zarr, "OmeZarrFormat"),
    ".npy": (lazy_module(f"{__name__}.npy"), "NpyFormat"),
    "": (lazy_module(f"{__name__}.tiff_folder"), "TiffFolderFormat"),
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
    module, name = (_zarr, "BloscZarrFormat") if compress else _FORMATS[suffix]
    return getattr(module, name)()
