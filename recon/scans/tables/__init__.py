"""Tables with a row of numbers for each view, such as angles, as people and programs save them.

`lines.py` turns text into lines and numbers. `headed.py` finds the wanted columns by their
headings, and `plain.py` by their count where no heading names them. `imat.py` reads the logs
of one instrument.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gdsbatch import InputError, toolkit
from gdsbatch.toolkit import MIB, unreadable, user_path
from recon.scans.hdf5_metadata import unit_of
from recon.scans.tables.columns import ANGLE, LENGTH_UNITS, Column, Table
from recon.scans.tables.headed import read_headed
from recon.scans.tables.imat import parse_log
from recon.scans.tables.lines import MOST_ROWS, split_lines
from recon.scans.tables.plain import read_plain
from recon.settings.text import read_text

__all__ = ["ANGLE", "LENGTH_UNITS", "Column", "Table", "read_table"]

_LARGEST_FILE = 16 * MIB
_HDF5_SUFFIXES = (".h5", ".hdf", ".hdf5", ".nx", ".nxs")


def read_table(
    path: str | os.PathLike[str], columns: Sequence[Column] | int, *, allow_nan: bool = False
) -> Table:
    """Read some columns from a text file, a `.npy` file or `FILE::/dataset`.

    `columns` describes each wanted column, or only counts them if their names do not matter. In
    text, a heading may pick them from a wider table, and a column of counts may come before them.

    >>> read_table("shifts.csv", [Column("column", "columns?|x"), Column("row", "rows?|y")]).values
    array([[0.5, -1.0], ...
    """
    wanted = [Column("number")] * columns if isinstance(columns, int) else list(columns)
    name, _, dataset = os.fspath(path).partition("::")
    name = str(user_path(name, f"the file of {wanted[0].noun}s"))
    if dataset:
        with toolkit.open_hdf5(Path(name)) as file:
            stored = toolkit.find_dataset(file, dataset)
            table = _of_array(stored, len(wanted), unit_of(stored) or None, f"{name}::{dataset}")
    elif name.lower().endswith(".npy"):
        with unreadable(name, "a .npy file"):
            table = _of_array(np.load(name, mmap_mode="r"), len(wanted), None, name)
    elif name.lower().endswith(_HDF5_SUFFIXES):
        raise InputError(f"say which dataset holds the {wanted[0].noun}s, as in {name}::/dataset")
    else:
        text = read_text(Path(name), f"a list of {wanted[0].noun}s", _LARGEST_FILE)
        if wanted == [ANGLE] and (log := parse_log(text, name)) and log.degrees is not None:
            return Table(log.degrees[:, None], ("deg",), name)
        lines = split_lines(text, name)
        table = read_headed(lines, wanted, name) or read_plain(lines, wanted, name)
    if not allow_nan and len(bad := np.argwhere(~np.isfinite(table.values))):
        raise InputError(f"{table.origin}: row {bad[0, 0]} holds {table.values[tuple(bad[0])]}")
    return table


def _of_array(stored: np.ndarray, width: int, unit: str | None, origin: str) -> Table:
    """A stored array as a table. It is read only after its shape is checked."""
    shape = [size for size in stored.shape or () if size != 1]
    fits = len(shape) <= 1 if width == 1 else len(shape) <= 2 and shape[-1:] == [width]
    if (
        stored.dtype.kind not in "iuf"
        or not fits
        or not 0 < (stored.size or 0) <= MOST_ROWS * width
    ):
        count = "a number" if width == 1 else f"{width} numbers"
        raise InputError(
            f"{origin} must be {count} for each view, not {stored.shape} of {stored.dtype}"
        )
    return Table(np.array(stored[()], np.float64).reshape(-1, width), (unit,) * width, origin)
