"""Tables in which a heading names each wanted column."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gdsbatch import InputError
from recon.scans.tables.columns import (
    COUNTER_NAMES,
    Column,
    Table,
    ambiguous,
    has_word,
    is_counter,
    may_be_degrees,
)
from recon.scans.tables.lines import MOST_TITLES, UNIT, Line, is_number, join_units, numbers_in

_LONGEST_HEADING = 1 << 14
# Words that make a line a sentence, though it may have as many words as the table has columns.
_TITLE_WORDS = r"of|for|the|from|and|with|list|table|log|values|data|measured"
# The usual neighbours of a wanted column.
_NEIGHBOURS = rf"{COUNTER_NAMES}|time(?:stamp)?|t|exposure|current|counts?|monitor|intensity|[xyz]"
# A heading with one of these words is about the quantity, but does not hold it.
_DERIVED = r"index|idx|number|step|increment|speed|velocity|error|offset"
# Between two words of one name, as in "angle (deg)", "angle in deg" or "rotation angle".
_ALWAYS_INSIDE_NAME = r"(?<=rotation)\s++(?=angle)|(?<=\S)\s++(?=[(\[/])"
_INSIDE_NAME = (
    rf"(?<=\S)\s++(?=in\s|(?:{UNIT})(?!\S))|(?<=/)\s++|(?<=\bin)\s++|{_ALWAYS_INSIDE_NAME}"
)
_BEFORE_NOUN = r"(?<=\S)\s(?=(?:angle|time|number|index|no|position|current|name)\b)"
_HEADING_USED = {"a heading that is a comment, or is parted by spaces, is used": 1}


class _Heading(NamedTuple):
    """One way to read a line as a heading: its place, its names, and what parts the rows' cells."""

    place: int
    names: list[str]
    mark: str
    # Where the rows begin, which is after any row of units.
    first_row: int
    is_spaced: bool


def read_headed(lines: list[Line], wanted: Sequence[Column], origin: str) -> Table | None:
    """The wanted columns, or None if no line is a heading that names them all."""
    error = None
    # From the rows upwards, since a title above the heading may name the columns too.
    # A line with only their units, such as "-,deg,s", comes after those with their names.
    places = list(reversed(range(_end_of_titles(lines))))
    named = "|".join(filter(None, (wanted[0].names, _NEIGHBOURS)))
    for place in sorted(places, key=lambda n: not has_word(named, lines[n].text)):
        headings = _headings(lines, place, wanted)
        for heading in headings:
            try:
                table = _read_under(heading, lines, wanted, origin)
            except InputError as refusal:
                error = error or refusal
            else:
                _refuse_rivals(table, heading, headings, lines, wanted)
                return table
    if error:
        raise error
    return None


def _refuse_rivals(
    table: Table,
    chosen: _Heading,
    others: Iterator[_Heading],
    lines: list[Line],
    wanted: Sequence[Column],
) -> None:
    """Spaces may part a heading in two ways: "angle ring current" has two names, or three."""
    known = "|".join(filter(None, (_NEIGHBOURS, *(column.names for column in wanted))))
    if not chosen.is_spaced or all(not name or has_word(known, name) for name in chosen.names):
        return
    for heading in others if is_counter(table.values[:, 0]) else ():
        try:
            values = _read_under(heading, lines, wanted, table.origin).values
        except InputError:
            continue
        if not np.array_equal(values, table.values, equal_nan=True):
            readings = {
                f"under the headings {' | '.join(each.names).strip()}": found[:, 0]
                for each, found in ((chosen, table.values), (heading, values))
            }
            raise ambiguous(table.origin, readings, "Part the headings with commas or tabs")


def _end_of_titles(lines: list[Line]) -> int:
    """Where the rows begin: at the first lines that are alike, with numbers in the same cells.

    One such line may be a title, and so may any that begins with a word, as "Energy,20,keV" does.
    """
    shapes = [
        [is_number(cell) for cell in _cells(row, _row_marks(row)[0])]
        for row in (line.data[:_LONGEST_HEADING] for line in lines[:MOST_TITLES])
    ]
    for n, (shape, following) in enumerate(itertools.pairwise(shapes)):
        is_setting = re.match(r'[\s"]*+[^\W\d]++[\s",;:]', lines[n].data)
        if any(shape) and shape == following and not is_setting:
            return n
    return max(len(shapes) - 1, 0)


def _cells(text: str, mark: str) -> list[str]:
    """Split a line at `mark`. A space stands for any run of white space."""
    if mark == " ":
        return [cell.lstrip('"').rstrip('":,;') for cell in join_units(text).split()]
    if '"' not in text:
        return [cell.strip() for cell in text.split(mark)]
    try:
        cells = next(csv.reader([text], delimiter=mark, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _row_marks(row: str) -> list[str]:
    """What may part the cells of this row. Tabs may instead only line the cells up."""
    for mark in ";\t|":
        if mark in row.strip():
            return [mark, " "] if mark == "\t" else [mark]
    # In "1 0,5" the comma marks a decimal.
    is_spaced = all(map(is_number, _cells(row, " ")[1:] or [""])) and ", " not in row
    return ["," if "," in row and not is_spaced else " "]


def _spaced_names(text: str) -> Iterator[list[str]]:
    """The ways to part a heading by its spaces, where a name may hold a space too."""
    joined = re.sub(_INSIDE_NAME, "_", text.strip())
    yield re.split(r"\s{2,}|:\s+", joined)
    yield re.findall(r'"[^"]*"|\S+', joined)
    yield re.sub(_BEFORE_NOUN, "_", joined).split()
    yield re.sub(_ALWAYS_INSIDE_NAME, "_", text).split()


def _is_title(names: list[str], mark: str, is_pair: bool) -> bool:
    """Whether a line that `mark` parts into these names is rather a sentence about the table."""
    if any(map(is_number, names)):
        return True
    text, has_neighbour = " ".join(names), any(map(_is_neighbour, names))
    if mark == " ":
        is_label = not has_neighbour and bool(re.search(r"angles\b|file$", text))
        return is_pair or is_label or has_word(_TITLE_WORDS, text.replace("_", "x"))
    # Rows such as "12,5" may be decimals, under a title that happens to hold a comma.
    is_prose = mark == "," and bool(re.search(r"\b(of|for|from|in) | \d+\b", text))
    return not has_neighbour and (is_pair or is_prose)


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
    if not _may_be_heading(text, wanted):
        return
    below = lines[place + 1]
    is_units = not re.search(r"\d", below.text) and not has_word(wanted[0].names, below.text)
    later = range(place + 1 + is_units, len(lines))[:MOST_TITLES]
    first = next((n for n in later if lines[n].data), place)
    if lines[first].text == lines[place].text or not re.search(r"\d", row := lines[first].data):
        return
    is_pair = len(wanted) == 1 and "." not in row and is_number(row.strip())
    for mark, (names, own_mark) in itertools.product(_row_marks(row), _name_lists(text)):
        cells = _cells(row, mark)
        if len(cells) < 2 or _is_title(names, own_mark, is_pair):
            continue
        # pandas and R leave out the name of their column of counts.
        is_short = mark in "\t " and len(names) == len(cells) - 1 and cells[0] in ("0", "1")
        if is_short and not any(has_word(COUNTER_NAMES, name) for name in names):
            names = ["", *names]
        if len(names) != len(cells) and (mark != own_mark or mark == " "):
            continue
        if is_units and len(units := _cells(below.uncommented, own_mark)) == len(names):
            names = [f"{name} {unit}".strip() for name, unit in zip(names, units, strict=True)]
        if all(_places(names, column) for column in wanted):
            yield _Heading(place, names, mark, first, own_mark == " ")


def _may_be_heading(text: str, wanted: Sequence[Column]) -> bool:
    words = (each.names and "|".join([each.names, *each.units.values()]) for each in wanted)
    return len(text) <= _LONGEST_HEADING and all(has_word(each, text) for each in words)


def _name_lists(text: str) -> Iterator[tuple[list[str], str]]:
    """Each way to part a line into several names, and the mark that parts them."""
    marks = [mark for mark in ";\t|," if mark in text]
    # Beside any other mark, a comma is a part of a name.
    yield from ((_cells(text, mark), mark) for mark in marks if mark != "," or len(marks) == 1)
    if set(marks) <= {"\t"}:
        yield from ((names, " ") for names in _spaced_names(text) if len(names) > 1)


def _is_neighbour(name: str) -> bool:
    return name in ("", "#") or has_word(_NEIGHBOURS, name)


def _read_under(
    heading: _Heading, lines: list[Line], wanted: Sequence[Column], origin: str
) -> Table:
    names, repeated = heading.names, lines[heading.place].text
    below = itertools.islice(lines, heading.first_row, None)
    body = (line for line in below if line.data and line.text != repeated)
    places = [_places(names, column) for column in wanted]
    needed = {n: column.noun for column, each in zip(wanted, places, strict=True) for n in each}
    # More cells than names may mean that decimal commas were split, or that the names are shifted.
    may_have_more = heading.mark != "," and has_word(COUNTER_NAMES, names[0])
    columns: list[list[str]] = [[] for _ in names]
    for line in body:
        cells = _cells(line.data, heading.mark)
        if heading.mark == " " and len(cells) != len(names):
            raise line.error(origin, f"has {len(cells)} cells under {len(names)} headings")
        cells += [""] * (len(names) - len(cells))
        for n, noun in needed.items():
            if (any(cells[len(names) :]) and not may_have_more) or not is_number(cells[n]):
                raise line.error(origin, f"has no {noun} under {names[n]}")
        for texts, cell in zip(columns, cells, strict=False):
            texts.append(cell)

    read = {n: numbers_in(columns[n], origin) for n in needed}
    chosen = [_choose({n: read[n][0] for n in each}, names, origin) for each in places]
    if len(set(chosen)) < len(chosen):
        raise InputError(f"{origin} needs a column for each of {', '.join(needed.values())}")
    if heading.is_spaced and len(names) == 2 and len(chosen) == 1:
        _refuse_title(columns, names, chosen[0], origin)
    titles = [line.text for line in lines[: heading.place]]
    between = [line.text for line in lines[heading.place + 1 : heading.first_row]]
    units = tuple(
        column.unit_in(read[n][1], names[n], " ".join(between), " ".join(titles))
        for column, n in zip(wanted, chosen, strict=True)
    )
    values = np.stack([read[n][0] for n in chosen], axis=1)
    # Without its heading, such a table reads as a count and a value.
    is_easily_missed = heading.is_spaced or not lines[heading.place].data
    is_revised = is_easily_missed and len(names) == 2 and chosen == [0] and is_counter(values[:, 0])
    warnings = _shuffled_counters(names, columns, origin)
    return Table(values, units, origin, warnings, _HEADING_USED if is_revised else {})


def _choose(columns: dict[int, np.ndarray], names: list[str], origin: str) -> int:
    """Of several columns with a fitting name, the one that changes."""
    first, *others = [n for n, values in columns.items() if (values != values[0]).any()] or columns
    if rivals := [n for n in others if not np.array_equal(columns[n], columns[first], True)]:
        readings = {f"under {names[n]}": columns[n] for n in (first, *rivals[:2])}
        raise ambiguous(origin, readings, "Keep one of these columns")
    return first


def _refuse_title(columns: list[list[str]], names: list[str], chosen: int, origin: str) -> None:
    """Two words, such as "Angles today" or "Projection angles", can pass for two headings."""
    other = 1 - chosen
    if not all(map(is_number, columns[other])):
        return
    values = [numbers_in(cells, origin)[0] for cells in columns]
    takes_count = is_counter(values[chosen]) and values[chosen][0] in (0, 1) and not chosen
    lacks_count = has_word(COUNTER_NAMES, names[other]) and not is_counter(np.sort(values[other]))
    has_degrees_first = other == 0 and is_counter(values[0]) and may_be_degrees(*values)
    is_plural = names[chosen].endswith("s")
    if (is_plural and (lacks_count or has_degrees_first)) or (
        takes_count and not _is_neighbour(names[other])
    ):
        readings = {
            f"if {' '.join(names)!r} is a heading": values[chosen],
            "if it is a title": values[other],
        }
        raise ambiguous(origin, readings, "Keep only the column that is meant")


def _shuffled_counters(names: list[str], columns: list[list[str]], origin: str) -> list[str]:
    """A warning for each column that numbers the views in another order, as sorting leaves it."""
    warnings = []
    for n, name in enumerate(names):
        is_named = not name or has_word(COUNTER_NAMES, name)
        if is_named and all(map(str.isdecimal, columns[n])):
            counts = np.array(list(map(float, columns[n])))
            if is_counter(np.sort(counts)) and not is_counter(counts):
                warnings.append(
                    f"{origin} is not in the order of its column {name or n + 1}. Its rows go with "
                    "the views from top to bottom; if that is wrong, sort it by that column"
                )
    return warnings
