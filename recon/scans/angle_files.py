"""Reading a file of angles: an HDF5 dataset, a `.npy`, or text from a person or spreadsheet."""

import csv
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from gdsbatch import InputError, toolkit
from gdsbatch.toolkit import MIB, unreadable
from recon.scans.contents import StoredAngles
from recon.scans.hdf5_metadata import stored_angles
from recon.settings.text import read_text

_LARGEST_FILE = 16 * MIB
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_ANGLE = r"(?<![a-z])(angles?|theta|omega|rotation|deg|degrees|rad|radians)(?![a-z])"
_COUNTER = r"(index|view|frame|projection|number|no|nr|n)\.?"
_OTHER_SEPARATOR = r"[\d.]\s*[;:\t]|\d +[-+\d]"
# A table's heading lies within this many lines of the top.
_MOST_TITLES = 50


def read_angle_file(given: str | os.PathLike[str]) -> StoredAngles:
    """The angles in `FILE::/dataset`, in a `.npy` file, or in a text file."""
    name, _, dataset = os.fspath(given).partition("::")
    path = Path(name)
    if dataset:
        with toolkit.open_hdf5(path) as file:
            return stored_angles(toolkit.find_dataset(file, dataset), os.fspath(given))
    if name.lower().endswith(".npy"):
        with unreadable(name, "a .npy file"):
            return StoredAngles(np.load(name, mmap_mode="r"), None, name)
    text = read_text(path, "a list of angles", _LARGEST_FILE)
    lines = {
        number: line
        for number, raw in enumerate(text.splitlines(), 1)
        if (line := raw.split("#")[0].replace("\u2212", "-")).strip(' \t,;:"\xa0')
    }
    titles, values = _under_heading(lines, path) or _plain_list(lines, path)
    # A title line above the angles may name their unit.
    units = set(re.findall(r"(?<![a-z])(deg|rad)(?:rees?|ians?)?\b", titles.lower()))
    return StoredAngles(values, units.pop() if len(units) == 1 else None, name)


def _under_heading(lines: dict[int, str], path: Path) -> tuple[str, np.ndarray] | None:
    """The title lines and angles of a table, or None unless exactly one heading names an angle."""
    numbers, texts = list(lines), list(lines.values())
    for top, heading in enumerate(texts[: min(_MOST_TITLES, len(texts) - 1)]):
        mark, body = max(";\t,", key=heading.count), texts[top + 1 :]
        names = heading.lower().split(mark)
        named = [n for n, name in enumerate(names) if re.search(_ANGLE, name)]
        is_table = len(names) > 1 and mark in body[0] and re.search(r"\d", body[0])
        # Lines such as "12,5" may be decimals, under a title that happens to hold a comma.
        if len(named) != 1 or not is_table or all(re.fullmatch(r"-?\d+,\d+", e) for e in body):
            continue
        values = []
        for number, line in zip(numbers[top + 1 :], body, strict=True):
            cell = ""
            with suppress(csv.Error, IndexError):
                cells = next(csv.reader([line], delimiter=mark, skipinitialspace=True))
                cell = "" if any(cells[len(names) :]) else cells[named[0]].strip()
            if not re.fullmatch(_NUMBER, cell := cell.replace(",", ".")):
                raise InputError(
                    f"{path}, line {number}: {line!r} has no angle under {names[named[0]].strip()}"
                )
            values.append(float(cell))
        return " ".join([*texts[:top], names[named[0]]]), np.array(values)
    return None


def _plain_list(lines: dict[int, str], path: Path) -> tuple[str, np.ndarray]:
    """The title lines and angles of a list with one angle a line, after an optional index."""
    lines = {n: line.replace('"', "").strip(" \t,;:\xa0") for n, line in lines.items()}
    titles = []
    while lines and not re.fullmatch(r"[-+\d.,;:\seE]*\d[.,]?", next(iter(lines.values()))):
        titles.append(lines.pop(next(iter(lines))))
    if not lines:
        raise InputError(f"{path} holds no angles: it needs one number on each line")
    values = _angle_column(lines, path)
    if titles and re.fullmatch(_COUNTER, titles[-1].lower()) and (np.diff(values) == 1).all():
        raise InputError(f"{path} has only a column of counts, {titles[-1]!r}, and no angles")
    return " ".join(titles), values


def _angle_column(lines: dict[int, str], path: Path) -> np.ndarray:
    # A comma is a decimal mark where something else separates the columns.
    commas_are_decimal = any(re.search(_OTHER_SEPARATOR, line) for line in lines.values())
    rows: list[list[str]] = []
    for number, line in lines.items():
        cells = re.split(r"[\s;:,]+", line.replace(",", ".") if commas_are_decimal else line)
        if not all(re.fullmatch(_NUMBER, cell) for cell in cells):
            raise InputError(f"{path}, line {number}: {line!r} is not an angle")
        rows.append(cells)
    if len(rows) == 1 or all(len(row) == 1 for row in rows):
        return np.array(rows, float).ravel()
    if all(len(row) == 2 for row in rows):
        index, angles = np.array(rows, float).T
        # If the second column is constant, "0,5" and "1,5" could as well be 0.5 and 1.5.
        if (np.diff(index) == 1).all() and np.ptp(angles):
            return angles
    raise InputError(
        f"{path} is ambiguous: its lines, such as {list(lines.values())[-1]!r}, are neither one "
        "angle nor a count and an angle. Keep one angle a line, with a decimal point"
    )
