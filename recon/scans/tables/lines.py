"""The lines of a table, and the numbers in its cells."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gdsbatch import InputError
from recon.scans.tables.columns import ANGLE_UNITS, LENGTH_UNITS, ambiguous
from recon.settings.options import MOST_VIEWS

# A table may have a row for every flat and dark too.
MOST_ROWS = 2 * MOST_VIEWS
# The numbers begin within this many lines of the top.
MOST_TITLES = 1000

# The last is what becomes of a degree sign in a file that is not UTF-8.
UNIT = "|".join([*ANGLE_UNITS.values(), *LENGTH_UNITS.values(), "m?s", "\ufffd"])
_CELL = re.compile(
    rf"([-+]?(?:(?:\d++(?:[.,]\d*+)?|[.,]\d++)(?:e[-+]?\d++)?|nan|inf))\s*+({UNIT})?"
)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([ ,.'])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+")
_SPACED_UNIT = re.compile(rf"(?<=\d) ++(?=(?:{UNIT})(?![^\s,;]))")
# A spreadsheet's error, such as #N/A, is a value and not a comment.
_COMMENT = re.compile(r"#(?!n/a|div/0|value!|ref!|num!|name\?)|^\s*+(?:%|//)")
_SUMMARY = re.compile(r"\W*(?:totals?|sum|mean|average|end)\b")


class Line(NamedTuple):
    number: int
    # In lower case, with plain digits, signs and spaces.
    text: str
    # The text before any comment. Empty if the whole line is one.
    data: str

    @property
    def uncommented(self) -> str:
        """The text without a leading comment mark, such as `savetxt` puts before a heading."""
        return self.text if self.data else self.text.strip().lstrip("#%/").lstrip(" ")

    def error(self, origin: str, fault: str) -> InputError:
        return InputError(f"{origin}, line {self.number}: {self.text[:80]!r} {fault}")


def split_lines(text: str, origin: str) -> list[Line]:
    """The lines that hold a letter or digit, without a last row of totals."""
    if text.count("\n") > MOST_ROWS + MOST_TITLES:
        raise InputError(f"{origin} has over {MOST_ROWS} lines, the limit for a table")
    text = re.sub("[°º˚](?![CF])", "deg", text)
    text = re.sub("[\u2212\u2013]", "-", unicodedata.normalize("NFKC", text)).lower()
    has_content = re.compile(r"^(?!```).*?[^\W_]").match
    lines = []
    for number, line in enumerate(text.split("\n"), 1):
        if has_content(line):
            data = _COMMENT.split(line, 1)[0]
            lines.append(Line(number, line, data if data.strip() else ""))
    while len(lines) > 1 and _SUMMARY.match(lines[-1].text):
        lines.pop()
    return lines


def join_units(text: str) -> str:
    """Close the space between a number and its unit, so that it does not part two cells."""
    return _SPACED_UNIT.sub("", text)


def is_number(cell: str) -> bool:
    return bool(_CELL.fullmatch(cell) or _THOUSANDS.fullmatch(cell))


def numbers_in(cells: Sequence[str], origin: str) -> tuple[np.ndarray, str]:
    """The values of a column whose cells all pass `is_number`, and the units written in them."""
    digits, units = [], set()
    for cell in cells:
        if found := _CELL.fullmatch(cell):
            digits.append(found[1])
            units.add(found[2] or "")
        else:
            digits.append(cell.replace(re.findall("[ ,.']", cell)[0], ""))
    if len(units := units - {""}) > 1:
        raise InputError(f"{origin} mixes the units {' and '.join(sorted(units))} in one column")
    values = np.array([float(each.replace(",", ".")) for each in digits])
    for mark in ",.":
        _refuse_thousands(digits, values, mark, origin)
    return values, "".join(units)


def _refuse_thousands(digits: list[str], values: np.ndarray, mark: str, origin: str) -> None:
    """After 360 and 720, "1,080" is more likely 1080 than 1.08."""
    is_marked = np.array([mark in each for each in digits])
    if not is_marked.any() or np.abs(values[~is_marked]).max(initial=0) < 500:
        return
    if all(re.fullmatch(r"[-+]?[1-9]\d?[.,]\d{3}", each) for each in digits if mark in each):
        marked = values[is_marked]
        readings = {f"if {mark!r} marks decimals": marked, "if it marks thousands": 1000 * marked}
        raise ambiguous(origin, readings, "Save it without a mark for thousands")
