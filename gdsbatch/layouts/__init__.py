"""Layouts: where in which file each element of an array lies."""

from pathlib import Path

from gdsbatch.layouts.base import Layout


def open_layout(path: Path, dataset: str | None) -> Layout:
    from gdsbatch.layouts.hdf5 import hdf5_layout

    return hdf5_layout(path, dataset)
