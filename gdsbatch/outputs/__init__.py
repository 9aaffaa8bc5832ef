"""Output formats. Each lays out empty files, and says where every slice's bytes belong."""

import os
from pathlib import Path

from gdsbatch.errors import InputError
from gdsbatch.outputs.base import Format


def format_for(path: str | os.PathLike[str]) -> Format:
    suffix = "" if os.fspath(path).endswith("/") else Path(path).suffix.lower()
    if suffix in (".h5", ".hdf5", ".hdf"):
        from gdsbatch.outputs.hdf5 import Hdf5Format

        return Hdf5Format()
    if not suffix:
        from gdsbatch.outputs.tiff_folder import TiffFolderFormat

        return TiffFolderFormat()
    raise InputError(
        f"cannot write {path}: {suffix} is not an output format. Use .h5 for HDF5, "
        "or no suffix or a trailing / for a folder of TIFFs"
    )
