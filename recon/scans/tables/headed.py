"""Tables in which a heading names each wanted column."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gdsbatch import InputError
from recon.scans.tables.columns import COUNTER_NAMES, Column, Table, ambiguous, has_word, is_counter
from recon.scans.tables.lines import MOST_TITLES, UNIT, Line, is_number, join_units, numbers_in

# What parts the cells, in the order tried. A space stands for any run of white space.
_MARKS = (";", "\t", "|", ",", " ")
_LONGEST_HEADING = 1 << 16
# Words that make a line a sentence, though it may have as many words as the table has columns.
_TITLE_WORDS = r"of|for|the|from|and|with|list|table|log|values|data|measured"
# The usual neighbours of a wanted column.
_NEIGHBOURS = rf"{COUNTER_NAMES}|time(?:stamp)?|t|exposure|current|counts?|monitor|intensity|[xyz]"
# A heading with one of these words is about the quantity, but does not hold it.
_DERIVED = r"index|idx|number|step|increment|speed|velocity|error|offset"
# Between two words of one name, as in "angle (deg)", "angle in deg" or "rotation angle".
_BEFORE_UNIT = rf"\s++(?=[(\[/]|in\s)|(?<=/)\s++|(?<=\bin)\s++|\s++(?=(?:{UNIT})(?!\S))"
_BEFORE_NOUN = r"\s++(?=(?:angle|time|number|index|no|position|current|name)\b)"


class _Heading(NamedTuple):
    """One way to read a line as a heading: its place, its names, and what parts the rows' cells."""

    place: int
    names: list[str]
    mark: str
    # Where the rows begin, which is after any row of units.
    first_row: int


def read_headed(lines: list[Line], wanted: Sequence[Column], origin: str) -> Table | None:
    """The wanted columns, or None if no line is a heading that names them all."""
    error = None
    for place in range(_end_of_titles(lines)):
        errors = []
        for heading in _headings(lines, place, wanted):
            try:
                return _read_under(heading, lines, wanted, origin)
            except InputError as refusal:
                errors.append(refusal)
        error = errors[0] if errors else error
    if error:
        raise error
    return None


def _end_of_titles(lines: list[Line]) -> int:
    """Where two lines of bare numbers first follow each other. A title may be one such line."""
    is_bare = [bool(re.fullmatch(r"[-+\d.,;:|\se]+", line.data)) for line in lines[:MOST_TITLES]]
    pairs = range(len(is_bare) - 1)
    return next((n for n in pairs if is_bare[n] and is_bare[n + 1]), len(pairs))


def _cells(text: str, mark: str) -> list[str]:
    if mark == " ":
        return [cell.strip('":') for cell in join_units(text).split()]
    if '"' not in text:
        return [cell.strip() for cell in text.split(mark)]
    try:
        cells = next(csv.reader([text], delimiter=mark, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _spaced_names(text: str) -> Iterator[list[str]]:
    """The ways to part a heading by its spaces, where a name may hold a space too."""
    if not has_word(_TITLE_WORDS, text.replace("_", "x")):
        joined = re.sub(_BEFORE_UNIT, "_", text.strip())
        yield re.split(r"\s{2,}", joined)
        yield re.findall(r'"[^"]*"|\S+', joined)
        yield text.split()
        yield re.sub(_BEFORE_NOUN, "_", joined).split()


def _places(names: list[str], column: Column) -> list[int]:
    """The columns that have the wanted name, or else those that have one of its units."""
    for pattern in (column.names, "|".join(column.units.values())):
        found = [n for n, name in enumerate(names) if has_word(pattern, name)]
        if found := [n for n in found if not has_word(_DERIVED, names[n])]:
            return found
    return []


def _headings(lines: list[Line], place: int, wanted: Sequence[Column]) -> Iterator[_Heading]:
    """The readings of a line as a heading that names the wanted columns and fits the next row."""
    text = lines[place].uncommented
    words = (each.names and "|".join([each.names, *each.units.values()]) for each in wanted)
    if len(text) > _LONGEST_HEADING or not all(has_word(each, text) for each in words):
        return
    below = lines[place + 1]
    is_units = not re.search(r"\d", below.text) and not has_word(wanted[0].names, below.text)
    rows = (n for n in range(place + 1 + is_units, len(lines)) if lines[n].data)
    if (first := next(rows, None)) is None or not re.search(r"\d", row := lines[first].data):
        return
    is_pair = bool("," in row and "." not in row and is_number(row.strip()))
    for mark in _MARKS:
        width = len(_cells(row, mark))
        for names, own_mark in _name_lists(text):
            if width < 2 or any(map(is_number, names)):
                continue
            # pandas and R leave out the name of their column of counts.
            has_counter = any(has_word(COUNTER_NAMES, name) for name in names)
            if mark in "\t " and len(names) == width - 1 and not has_counter:
                names = ["", *names] if _cells(row, mark)[0] in ("0", "1") else names
            if len(names) != width and (mark != own_mark or mark == " "):
                continue
            # Rows such as "12,5" may be decimals, under a title that happens to hold a comma.
            if is_pair and len(wanted) == 1 and not any(map(_is_neighbour, names)):
                continue
            if is_units and len(units := _cells(below.uncommented, own_mark)) == len(names):
                names = [f"{name} {unit}".strip() for name, unit in zip(names, units, strict=True)]
            if all(_places(names, column) for column in wanted):
                yield _Heading(place, names, mark, first)


def _name_lists(text: str) -> Iterator[tuple[list[str], str]]:
    """Each way to part a line into several names, and the mark that parts them."""
    marks = [mark for mark in _MARKS[:-1] if mark in text]
    yield from ((_cells(text, mark), mark) for mark in marks)
    if set(marks) <= {"\t"}:
        yield from ((names, " ") for names in _spaced_names(text) if len(names) > 1)


def _is_neighbour(name: str) -> bool:
    return name in ("", "#") or has_word(_NEIGHBOURS, name)


def _read_under(
    heading: _Heading, lines: list[Line], wanted: Sequence[Column], origin: str
) -> Table:
    names, repeated = heading.names, lines[heading.place].text
    body = [line for line in lines[heading.first_row :] if line.data and line.text != repeated]
    places = [_places(names, column) for column in wanted]
    needed = {n: column.noun for column, each in zip(wanted, places, strict=True) for n in each}
    # More cells than names may mean that decimal commas were split, or that the names are shifted.
    may_have_more = heading.mark != "," and has_word(COUNTER_NAMES, names[0])
    rows = []
    for line in body:
        cells = _cells(line.data, heading.mark)
        if heading.mark == " " and len(cells) != len(names):
            raise line.error(origin, f"has {len(cells)} cells under {len(names)} headings")
        cells += [""] * (len(names) - len(cells))
        for n, noun in needed.items():
            if (any(cells[len(names) :]) and not may_have_more) or not is_number(cells[n]):
                raise line.error(origin, f"has no {noun} under {names[n]}")
        rows.append(cells)

    read = {n: numbers_in([row[n] for row in rows], origin) for n in needed}
    chosen = [_choose({n: read[n][0] for n in each}, names, origin) for each in places]
    if len(set(chosen)) < len(chosen):
        raise InputError(f"{origin} needs a column for each of {', '.join(needed.values())}")
    if heading.mark == " " and len(names) == 2 and chosen == [0]:
        _refuse_title_over_counts(read[0][0], [row[1] for row in rows], names, origin)
    titles = [line.text for line in lines[: heading.place]]
    between = [line.text for line in lines[heading.place + 1 : heading.first_row]]
    units = tuple(
        column.unit_in(read[n][1], names[n], " ".join(between), " ".join(titles))
        for column, n in zip(wanted, chosen, strict=True)
    )
    values = np.stack([read[n][0] for n in chosen], axis=1)
    return Table(values, units, origin, _shuffled_counters(names, rows, origin))


def _choose(columns: dict[int, np.ndarray], names: list[str], origin: str) -> int:
    """Of several columns with a fitting name, the one that changes."""
    first, *others = [n for n, values in columns.items() if (values != values[0]).any()] or columns
    if rivals := [n for n in others if not np.array_equal(columns[n], columns[first], True)]:
        readings = {f"under {names[n]}": columns[n] for n in (first, *rivals[:2])}
        raise ambiguous(origin, readings, "Keep one of these columns")
    return first


def _refuse_title_over_counts(
    first: np.ndarray, second: list[str], names: list[str], origin: str
) -> None:
    """A title of two words, such as "Angles today", can pass for the heading of two columns."""
    is_count = is_counter(first) and first[0] in (0, 1)
    if is_count and not _is_neighbour(names[1]) and all(map(is_number, second)):
        readings = {
            f"if {' '.join(names)!r} is a heading": first,
            "if it is a title over counts and values": numbers_in(second, origin)[0],
        }
        raise ambiguous(origin, readings, "Keep only the column that is meant")


def _shuffled_counters(names: list[str], rows: list[list[str]], origin: str) -> list[str]:
    """A warning for each column that numbers the views in another order, as sorting leaves it."""
    warnings = []
    for n, name in enumerate(names):
        is_named = not name or has_word(COUNTER_NAMES, name)
        if is_named and all(row[n].isdecimal() for row in rows):
            counts = np.array([float(row[n]) for row in rows])
            if is_counter(np.sort(counts)) and not is_counter(counts):
                warnings.append(
                    f"{origin} is not in the order of its column {name or n + 1}. Its rows go with "
                    "the views from top to bottom; if that is wrong, sort it by that column"
                )
    return warnings
