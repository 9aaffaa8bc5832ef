"""Tables without a heading that names the wanted columns: only those, and perhaps a count."""

import re
from collections.abc import Sequence

import numpy as np

from gdsbatch import InputError
from recon.scans.tables.columns import (
    ANGLE,
    COUNTER_NAMES,
    Column,
    Table,
    ambiguous,
    is_counter,
    may_be_degrees,
)
from recon.scans.tables.lines import (
    MOST_ROWS,
    MOST_TITLES,
    UNIT,
    Line,
    is_number,
    join_units,
    numbers_in,
)

_EDGES = " \t,;:|[]"
# A comma marks decimals where something else parts the cells.
_OTHER_MARK = re.compile(r"[;:\t|]|[^\s,] ++[-+.\d]")
_QUOTED_THOUSANDS = re.compile(r'"([-+]?\d{1,3}),(\d{3}\.\d*+)"')
_QUOTED_DECIMAL = re.compile(r'"([-+]?\d++),(\d++[^",]*+)"')
# The name of a view's file serves as its count.
_FILE_NAME = re.compile(r"^[^\s,;]{0,255}?(?<!\d)(\d{1,9})\.tiff?\b")
_COMMA_PAIR = re.compile(rf"([-+]?\d++(?:,\d++)?)(e[-+]?\d++)?\s*+(?:{UNIT})?")
_DAMAGED_CELL = re.compile(r"n/?a|#.*|\([\d.,]+\)|[\d.,]+-|(?:about|approx\.?|ca\.?|~) ?[-\d.,]+")
_DECIMAL_COMMA = {"a lone decimal comma is not read as parting a count from a value": 1}


def read_plain(lines: list[Line], wanted: Sequence[Column], origin: str) -> Table:
    noun = wanted[0].noun
    start = next((n for n, line in enumerate(lines[:MOST_TITLES]) if _is_row(line)), None)
    if start is None:
        count = "one number" if len(wanted) == 1 else f"{len(wanted)} numbers"
        raise InputError(f"{origin} holds no {noun}s: it needs {count} on each line")
    titles = [line.uncommented.strip(_EDGES + '"') for line in lines[:start]]
    body = [line for line in lines[start:] if line.data]
    if start and _is_damaged_row(lines[start - 1], body[0]):
        raise lines[start - 1].error(origin, f"is not a row of numbers, so it gives no {noun}")
    # One list in brackets, as Python prints it, may run over several lines.
    is_list = body[0].data.count("[") == 1 and not any("[" in line.data for line in body[1:])
    # A table with too many columns is refused, and its first rows show that well enough.
    if not is_list and len(_cells(_bare(body[0].data), True)) > len(wanted) + 1:
        body = body[:3]
    texts = [_bare(line.data) for line in body]

    has_decimal_commas = any(map(_OTHER_MARK.search, texts))
    revisions: dict[str, int] = {}
    if len(wanted) == 1 and all(map(_COMMA_PAIR.fullmatch, texts)):
        pairs = [_COMMA_PAIR.sub(r"\1\2", text) for text in texts]
        has_decimal_commas, revisions = _judge_lone_commas(pairs, noun, origin)
    rows = [_cells(text, has_decimal_commas) for text in texts]
    if sum(map(len, rows)) > MOST_ROWS * (len(wanted) + (len(rows) > 1)):
        raise InputError(f"{origin} has over {MOST_ROWS} {noun}s, the limit for a table")
    for line, row in zip(body, rows, strict=True):
        if not all(map(is_number, row)):
            raise line.error(origin, f"is not a row of numbers, so it gives no {noun}")
        if len(row) != len(rows[0]) and not (is_list and len(wanted) == 1):
            raise line.error(
                origin, f"has {len(row)} numbers, but the first row has {len(rows[0])}"
            )
    if len(wanted) == 1 and (len(rows) == 1 or is_list):
        rows = [[cell] for row in rows for cell in row]

    columns = [numbers_in(cells, origin) for cells in zip(*rows, strict=True)]
    is_counted = titles and re.fullmatch(rf"(?:{COUNTER_NAMES})\.?", titles[-1])
    if is_counted and len(columns) == 1 and is_counter(columns[0][0]):
        raise InputError(f"{origin} has only a column of counts, {titles[-1]!r}, and no {noun}s")
    columns = _without_counter(columns, wanted, origin)
    units = tuple(
        column.unit_in(unit, *titles[-1:], " ".join(titles))
        for column, (_, unit) in zip(wanted, columns, strict=True)
    )
    values = np.stack([values for values, _ in columns], axis=1)
    return Table(values, units, origin, revisions=revisions)


def _bare(text: str) -> str:
    text = _QUOTED_THOUSANDS.sub(r"\1\2", text)
    text = _QUOTED_DECIMAL.sub(r"\1.\2", text).replace('"', "").strip(_EDGES)
    return join_units(_FILE_NAME.sub(r"\1", text))


def _cells(text: str, has_decimal_commas: bool) -> list[str]:
    marks = r"[\s;:|]+" if has_decimal_commas else r"[\s,]+"
    return re.split(marks, text, maxsplit=MOST_ROWS)


def _is_row(line: Line) -> bool:
    """Whether a line holds only numbers, other than those that pandas gives unnamed columns."""
    cells = re.split(r"[\s;:|,]+", _bare(line.data[:4096]), maxsplit=64)[:64]
    is_numbered = cells == [str(n) for n in range(len(cells))]
    if is_numbered and (line.data.startswith((",", ";")) or len(cells) > 3):
        return False
    return all(map(is_number, cells))


def _is_damaged_row(line: Line, following: Line) -> bool:
    """Whether what passed for the last title is rather the first row, with a fault in it."""
    text = line.data.strip(_EDGES + '"')
    counts = [re.match(r"\s*(\d{1,9})[,;:\t]", each.data) for each in (line, following)]
    is_counted = counts[0] and counts[1] and int(counts[0][1]) + 1 == int(counts[1][1])
    return bool(is_counted or _DAMAGED_CELL.fullmatch(text))


def _judge_lone_commas(texts: list[str], noun: str, origin: str) -> tuple[bool, dict[str, int]]:
    """Whether lines such as "1,5" are decimals and not pairs, and the revision that decided so."""
    if len(texts) == 1 or not all("," in text and "e" not in text for text in texts):
        return True, {}
    before, after = zip(*(text.split(",") for text in texts), strict=True)
    firsts, seconds = np.array(before, float), np.array(after, float)
    decimals = np.array([text.replace(",", ".") for text in texts], float)
    if not np.isfinite([firsts, seconds]).all():
        return True, {}
    has_counter = is_counter(firsts) and np.ptp(seconds) > 0
    is_sorted = (np.diff(seconds) > 0).all() or (np.diff(seconds) < 0).all()
    steps = np.diff(decimals)
    is_steady = np.allclose(steps, np.median(steps), rtol=0.2, atol=0)

    # Programs write decimals to one length, or else drop trailing zeros. Few pad a whole number.
    has_zeros = any(len(digits) > 1 and digits.endswith("0") for digits in after)
    may_be_decimals = not has_zeros or len(set(map(len, after))) == 1
    is_padded = any(len(digits) > 1 and digits.startswith("0") for digits in after)
    may_be_pairs = (has_counter or is_sorted) and not (is_padded and is_steady)
    if may_be_decimals and may_be_pairs:
        if is_steady == is_sorted or is_padded:
            readings = {"with decimal commas": decimals, f"as a count and the {noun}": seconds}
            remedy = f"Use a decimal point, or put the heading index,{noun} over two columns"
            raise ambiguous(origin, readings, remedy)
        may_be_decimals = is_steady
    return may_be_decimals, _DECIMAL_COMMA if may_be_decimals and has_counter else {}


def _without_counter(
    columns: list[tuple[np.ndarray, str]], wanted: Sequence[Column], origin: str
) -> list[tuple[np.ndarray, str]]:
    """Drop a first column that counts the rows, if there is one column too many."""
    if len(columns) == len(wanted):
        return columns
    counts, unit = columns[0]
    if len(columns) == len(wanted) + 1 and is_counter(counts) and not unit:
        others, their_unit = columns[1]
        if wanted != [ANGLE] or their_unit or not may_be_degrees(counts, others):
            return columns[1:]
    if len(wanted) > 1:
        raise InputError(f"{origin} has {len(columns)} columns, but needs {len(wanted)}")
    readings = {f"in column {n}": values for n, (values, _) in enumerate(columns[:3], 1)}
    remedy = f"Keep one column, or add a heading that names one of them {wanted[0].noun}"
    raise ambiguous(origin, readings, remedy)
