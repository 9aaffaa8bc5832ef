"""What is asked of a table, and what is read from it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gdsbatch import InputError

# Each unit, and a pattern for its spellings.
ANGLE_UNITS = {
    "deg": r"deg(?:rees?|s)?(?!\s*c\b)|grad",
    "rad": r"rad(?:ians?|s)?",
    "mdeg": r"mdeg|millidegrees?",
    "mrad": r"mrad|milliradians?",
}
LENGTH_UNITS = {
    "nm": "nm",
    "um": "[uμ]m|microns?",
    "mm": "mm",
    "cm": "cm",
    "m": "m",
    "pixel": "px|pixels?",
}
# The heading of a column that counts the rows.
COUNTER_NAMES = r"index|idx|id|view|frame|image|img|projection|proj|number|num|no|nr|n|i"
# Degrees. A column that spans less is unlikely to be the angles of a scan.
_LEAST_ARC = 90


def has_word(pattern: str, text: str) -> bool:
    """Whether `pattern` matches whole words of lower-case text. Digits and `_` part words."""
    return bool(pattern and re.search(rf"(?<![^\W\d_])(?:{pattern})(?![^\W\d_])", text))


class Column(NamedTuple):
    """A wanted column: a noun for messages, a pattern for its heading, and its possible units."""

    noun: str
    names: str = ""
    units: Mapping[str, str] = LENGTH_UNITS

    def unit_in(self, *texts: str) -> str | None:
        """The unit in the first of these texts that names exactly one."""
        for text in texts:
            found = [unit for unit, spelt in self.units.items() if has_word(spelt, text)]
            if len(found) == 1:
                return found[0]
        return None


ANGLE = Column("angle", r"angles?|angular|theta|θ|omega|ω|rotation|s?rot|winkel", ANGLE_UNITS)


@dataclass(frozen=True)
class Table:
    # Float64, as (rows, wanted columns).
    values: np.ndarray
    # For each column, the unit that the file states. From text, it is a key of `Column.units`.
    units: tuple[str | None, ...]
    origin: str
    warnings: list[str] = field(default_factory=list)
    # The corrections to this reader that change these values, as in `Layout.revisions`.
    revisions: dict[str, int] = field(default_factory=dict)


def is_counter(values: np.ndarray) -> bool:
    """Whether these are whole numbers that rise by one, but for a few deleted rows."""
    steps = np.diff(values)
    is_whole = np.isfinite(values).all() and (values == np.round(values)).all()
    return bool(is_whole and (steps > 0).all() and (steps != 1).sum() <= len(steps) / 10)


def _is_whole_scan(angles: np.ndarray) -> bool:
    """Whether these span half a turn or a turn, in degrees or radians, with or without its end."""
    spans = np.ptp(angles) * np.array([[1], [len(angles) / max(len(angles) - 1, 1)]])
    return bool(np.isclose(spans, [180, 360, np.pi, 2 * np.pi], rtol=0.01).any())


def may_be_degrees(counts: np.ndarray, others: np.ndarray) -> bool:
    """Whether a first column that rises by one is as likely to hold the angles as the second."""
    others = others[np.isfinite(others)]
    if counts[0] == 1 or len(others) < 3 or np.array_equal(counts, others):
        return False
    if counts[0] < 0:
        return True
    # A count and then the angles is the usual order, so any arc that could be a scan's is taken.
    span, is_radians = np.ptp(others), np.abs(others).max() <= 2.02 * np.pi and others.min() <= 0
    if (np.degrees(span) if is_radians else span) >= _LEAST_ARC:
        return False
    # Such as the seconds since the scan began.
    is_unlike_angles = span < 2 * np.pi and others.min() > 0
    return not _is_whole_scan(others) and (_is_whole_scan(counts) or is_unlike_angles)


def ambiguous(origin: str, readings: Mapping[str, np.ndarray], remedy: str) -> InputError:
    """A refusal that shows how each possible reading begins."""
    shown = "; or ".join(
        f"{how}, it gives {', '.join(f'{value:g}' for value in values[:3])}, ..."
        for how, values in readings.items()
    )
    return InputError(f"{origin} is ambiguous: {shown} {remedy}")
