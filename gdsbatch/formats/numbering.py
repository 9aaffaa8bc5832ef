"""The numbers in a set of file names, and which of them puts the files in order."""

import itertools
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gdsbatch.runtime.errors import InputError

# A dash after a letter or digit parts two words. Elsewhere it is a minus sign.
_NUMBER = re.compile(r"((?:(?<![^\W_])[-+])?[0-9]+(?:[.,p][0-9]+)?)")
_DECIMAL_MARK = re.compile("[.,p]")
_DEGREES = re.compile(r"[_ ]?(deg|°)", re.IGNORECASE)


class Name(NamedTuple):
    file: Path
    # The stem, split so that the odd places hold its numbers.
    parts: list[str]


@dataclass(frozen=True)
class Field:
    """A number that changes from name to name, with a value for each name."""

    values: list[float]
    # Its place in `Name.parts`.
    place: int
    is_whole: bool
    is_degrees: bool = False
    # For the digits on one side of a point, as in "sample2.0001": 0 is before it and 1 after.
    side: int | None = None

    @cached_property
    def steps(self) -> list[float]:
        return [b - a for a, b in itertools.pairwise(sorted(self.values))]

    @cached_property
    def is_counter(self) -> bool:
        """Whether it counts in ones, in any order, and perhaps with gaps."""
        is_dense = sum(self.steps) < 2 * len(self.values) + 8
        return self.is_whole and is_dense and statistics.median_low(self.steps) == 1

    @cached_property
    def order(self) -> list[int]:
        return sorted(range(len(self.values)), key=self.values.__getitem__)

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """The field with the highest rank is the most likely to be the index."""
        is_plain = self.is_whole and self.side is None and not self.is_degrees
        return self.is_counter, is_plain, -sum(self.steps) if self.is_counter else 0

    def places(self) -> list[int]:
        """Where the sorted values lie in a series of even steps, from 0."""
        if self.is_whole:
            step = float(math.gcd(*map(int, self.steps)))
        else:
            step = statistics.median_low(self.steps)
        counts = [each / step for each in self.steps]
        # Measured or golden angles have no even step, so a gap in them cannot be seen.
        is_even = all(abs(each - max(round(each), 1)) < 0.25 for each in counts)
        return [0, *itertools.accumulate(round(each) if is_even else 1 for each in counts)]


class Group(NamedTuple):
    """Names that differ only in their numbers, and the fields that can order them, best first."""

    names: list[Name]
    fields: list[Field]
    indices: list[Field]

    @property
    def pattern(self) -> str:
        """The names, with * for the numbers that change."""
        (file, parts), changing = self.names[0], {field.place for field in self.fields}
        return "".join("*" if n in changing else each for n, each in enumerate(parts)) + file.suffix


def group_names(files: Sequence[Path]) -> list[Group]:
    """Sort files into series. In each, some number is different in every name."""
    alike: dict[tuple[str, ...], list[Name]] = defaultdict(list)
    for file in files:
        parts = _NUMBER.split(file.stem)
        alike[str(file.parent), *(part.casefold() for part in parts[::2])].append(Name(file, parts))
    groups, waiting = [], list(alike.values())
    while waiting:
        names = waiting.pop()
        fields = list(_fields(names))
        if not fields and len(names) > 1:
            raise InputError(f"{names[0].file} and {names[1].file.name} have the same number")
        indices = sorted((f for f in fields if all(f.steps)), key=lambda f: f.rank, reverse=True)
        if fields and not indices:
            waiting += _split(names, fields[0].values)
        elif indices and any(odd := _stray_decimals(names, indices[0])):
            waiting += _split(names, odd)
        else:
            groups.append(Group(names, fields, indices))
    return groups


def _split(names: list[Name], keys: Sequence[float]) -> list[list[Name]]:
    parts = defaultdict(list)
    for name, key in zip(names, keys, strict=True):
        parts[key].append(name)
    return list(parts.values())


def _stray_decimals(names: list[Name], index: Field) -> list[bool]:
    """True for a name such as "p_180.5" among many with whole numbers. Empty if there is none."""
    has_point = [bool(_DECIMAL_MARK.search(name.parts[index.place])) for name in names]
    return has_point if sum(has_point) <= len(names) / 10 else []


def _fields(names: list[Name]) -> Iterator[Field]:
    first = names[0].parts
    for place in range(1, len(first), 2):
        texts = [name.parts[place] for name in names]
        if all(text.startswith("-") for text in texts):
            texts = [text[1:] for text in texts]
        sides = [_DECIMAL_MARK.split(text) for text in texts]
        is_whole = all(len(each) == 1 for each in sides)
        # Whole numbers stay exact, since a time in nanoseconds has too many digits for a float.
        values = [int(each[0]) if is_whole else float(".".join(each)) for each in sides]
        if len(set(values)) == 1:
            continue
        is_degrees = bool(_DEGREES.match(first[place + 1]))
        yield Field(values, place, is_whole, is_degrees)
        if all(len(each) == 2 for each in sides):
            for side in (0, 1):
                half = Field([int(each[side]) for each in sides], place, True, is_degrees, side)
                if all(half.steps) and (half.is_counter or len({e[1 - side] for e in sides}) == 1):
                    yield half
