"""The logs of ISIS's IMAT: a line for each frame, with its angle and the beam monitor's counts.

Mon Mar  4 09:00:00 2024   Projection:  7  angle: 2.8   Monitor 3 before:  900   Monitor 3 after:  1040
Mon Mar  4 09:00:00 2024,Projection,7,angle: 2.8,Monitor 3 before: 900,Monitor 3 after: 1040
Mon Mar  4 09:00:00 2024,Projection,7,2.8,900,1040
"""  # noqa: E501

import re
from typing import NamedTuple

import numpy as np

from gdsbatch import InputError

# A line for a view, or else for a flat or a dark, which has no angle.
_ROW = re.compile(r'(?<![a-z])(projection|radiography|dark field)"?\s*+[:,;\t][\s",;]*+(?=\d)')
_LABEL = re.compile(r"angle\s*+:|monitor\s*+\d*+\s*+(?:before|after)\s*+:")
_TIME = re.compile(r"\d:\d\d")


class ImatLog(NamedTuple):
    """The rows of one kind of frame, in the order of their numbers."""

    numbers: np.ndarray
    # None in a log of flats.
    degrees: np.ndarray | None
    # What the monitor counted during each exposure. None unless all counts are positive.
    counts: np.ndarray | None


def parse_log(text: str, origin: str) -> ImatLog | None:
    """None if the text is not such a log."""
    rows: dict[str, list[list[float]]] = {}
    lines = text.lower().replace("\u2212", "-").splitlines()
    for number, line in enumerate(lines, 1):
        found = _ROW.search(line)
        if found and (_TIME.search(line, 0, found.start()) or _LABEL.search(line)):
            width = 4 if found[1] == "projection" else 3
            values = _numbers(line[found.end() :], is_csv=found[0].rstrip(' "').endswith(","))
            if len(values) not in (width - 2, width) or not np.isfinite(values).all():
                raise InputError(f"{origin}, line {number}: a number is missing, or is damaged")
            rows.setdefault(found[1], []).append([*values, 0, 0][:width])
        elif number > 100 and not rows:
            break
    if not (chosen := rows.get("projection") or rows.get("radiography")):
        return None
    table = np.array(sorted(chosen))
    if len(twice := np.flatnonzero(np.diff(table[:, 0]) == 0)):
        raise InputError(f"{origin} has two lines for frame {table[twice[0], 0]:g}; keep one")
    counts = table[:, -1] - table[:, -2]
    degrees = table[:, 1] if "projection" in rows else None
    return ImatLog(table[:, 0], degrees, counts if (counts > 0).all() else None)


def _numbers(text: str, is_csv: bool) -> list[float]:
    # Where commas do not part the cells, they may mark decimals.
    text = text if is_csv else re.sub(r"(?<=\d),(?=\d)", ".", text)
    cells = re.findall(r'[^\s,;"]+', _LABEL.sub(" ", text))
    try:
        return [float(cell) for cell in cells]
    except ValueError:
        return []
