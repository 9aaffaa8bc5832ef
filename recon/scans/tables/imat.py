"""The logs of ISIS's IMAT: a line for each frame, with its angle and the beam monitor's counts.

After the time, a line goes on in one of three ways. The last needs the log's heading.

    Projection:  7  angle: 2.8   Monitor 3 before:  900   Monitor 3 after:  1040
    Projection,7,angle: 2.8,Monitor 3 before: 900,Monitor 3 after: 1040
    Projection,7,2.8,900,1040
"""

import csv
import itertools
import math
import re
import unicodedata
from typing import NamedTuple

import numpy as np

from gdsbatch import InputError

# A flat's line says "Radiography", and has no angle.
_KIND = re.compile(r"(?<![a-z])(projection|radiography)(?![a-z])")
# Each field's word in the heading, and the label that may stand before its value.
_FIELDS = {
    "counter": re.compile(r"(?:projection|radiography)\s*+:\s*+(\S*)"),
    "angle": re.compile(r"angle\s*+:\s*+(\S*)"),
    "before": re.compile(r"before\s*+:\s*+(\S*)"),
    "after": re.compile(r"after\s*+:\s*+(\S*)"),
}
_LABELLED = re.compile(r"(?:projection|radiography)\W++\d++\W++(?:angle|monitor[\w\s]*+)\s*+:")
# A log shows what it is within this many characters.
PROBE = 4096


class ImatLog(NamedTuple):
    """The lines of the views, or else of the flats, in the order of their numbers."""

    numbers: np.ndarray
    # None in a log of flats.
    degrees: np.ndarray | None
    # What the monitor counted during each exposure. None unless all counts are positive.
    counts: np.ndarray | None


def is_log(text: str) -> bool:
    start = text[:PROBE].lower()
    return bool(_LABELLED.search(start)) or ("image counter" in start and "image type" in start)


def parse_log(text: str, origin: str) -> ImatLog | None:
    """None if the text is not such a log, or lists no frame."""
    if not is_log(text):
        return None
    lines = unicodedata.normalize("NFKC", text).lower().replace("\u2212", "-").splitlines()
    rows: dict[str, list[list[float]]] = {"projection": [], "radiography": []}
    heading: list[str] = []
    for number, line in enumerate(lines, 1):
        if "image counter" in line:
            heading = _cells(line)
        elif (kind := _KIND.search(line)) and (fields := _fields(_cells(line), heading)):
            needed = ["counter", "angle"] if kind[1] == "projection" else ["counter"]
            values = {name: _number(text) for name, text in fields.items()}
            for name in (*needed, *values):
                if not math.isfinite(values.get(name, math.nan)):
                    raise InputError(f"{origin}, line {number}: there is no number for '{name}'")
            rows[kind[1]].append([values.get(name, 0) for name in _FIELDS])
    if not (chosen := rows["projection"] or rows["radiography"]):
        return None
    numbers, degrees, before, after = np.array(sorted(chosen)).T
    if len(twice := numbers[1:][np.diff(numbers) == 0]):
        raise InputError(f"{origin} has two lines for frame {twice[0]:g}; keep one")
    counts = after - before if (after > before).all() else None
    return ImatLog(numbers, degrees if rows["projection"] else None, counts)


def _cells(line: str) -> list[str]:
    """A line whose kind is followed by a colon is one cell, and its commas may mark decimals."""
    if _FIELDS["counter"].search(line) or len(line) > PROBE:
        return [line]
    mark = next((mark for mark in ";\t" if mark in line), ",")
    return [cell.strip() for cell in next(csv.reader([line], delimiter=mark))]


def _fields(cells: list[str], heading: list[str]) -> dict[str, str]:
    """The text of each field, by its label or else by the heading. A title has none."""
    fields = {}
    for name, label in _FIELDS.items():
        labelled = (found[1] for cell in cells if (found := label.search(cell)))
        headed = (cell for title, cell in zip(heading, cells, strict=False) if name in title)
        if (text := next(labelled, None if len(cells) == 1 else next(headed, None))) is not None:
            fields[name] = text
    # Without a heading, the number follows the kind.
    for cell, following in itertools.pairwise(cells if fields else ()):
        if _KIND.fullmatch(cell):
            fields.setdefault("counter", following)
    return fields


def _number(text: str) -> float:
    try:
        return float(text.strip(',;"').replace(",", "."))
    except ValueError:
        return math.nan
