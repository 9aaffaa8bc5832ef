"""Finding a numbered series among the files of a folder or a pattern."""

import glob
import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gdsbatch.runtime.errors import InputError, reported_as

TIFF_SUFFIXES = (".tif", ".tiff", ".btf")
MOST_FILES = 1 << 20

_DIGITS = re.compile(r"([0-9]+)")


class Series(NamedTuple):
    """Files in the order of their numbers, with None for each number that is missing."""

    files: list[Path | None]
    numbers: range
    # The names, with * for the number.
    pattern: str

    def first_missing(self) -> str | None:
        if None not in self.files:
            return None
        return f"number {self.numbers[self.files.index(None)]} of {self.pattern}"


def is_series(path: Path) -> bool:
    """Whether the path is a folder or a glob pattern. An existing name is never a pattern."""
    return os.path.isdir(path) or (not os.path.lexists(path) and bool(_split_pattern(path)))


def _split_pattern(path: Path) -> tuple[Path, str] | None:
    """Split a glob pattern into its existing folder and the rest. None if it has no wildcard."""
    root = next(folder for folder in (*path.parents, Path()) if os.path.isdir(folder))
    rest = str(path.relative_to(root))
    return (root, rest) if re.search(r"[*?\[]", rest) else None


def matches(pattern: Path) -> list[Path]:
    root, rest = _split_pattern(pattern) or (Path(), glob.escape(str(pattern)))
    # Brackets are more often a part of the name than a set of characters.
    names = glob.glob(rest.replace("[", "[[]"), root_dir=root) or glob.glob(rest, root_dir=root)
    return sorted((root / name for name in names), key=natural_order)


def natural_order(path: Path) -> list[str | int]:
    parts = _DIGITS.split(str(path).casefold())
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]


def some(files: Sequence[Path], most: int = 5) -> str:
    """The first few file names, for a message."""
    rest = f" and {len(files) - most} more" if len(files) > most else ""
    return ", ".join(file.name for file in files[:most]) + rest


def list_files(path: Path, any_suffix: bool = False) -> tuple[list[Path], list[Path]]:
    """The images in a folder or a pattern, in numeric order, and what else is there."""
    with reported_as(InputError, f"list {path}"):
        found = sorted(path.iterdir(), key=natural_order) if path.is_dir() else matches(path)
    if len(found) > MOST_FILES:
        raise InputError(f"{path} has {len(found)} files; the limit is {MOST_FILES}")
    images: list[Path] = []
    others: list[Path] = []
    for file in found:
        is_image = file.is_file() if any_suffix else file.suffix.lower() in TIFF_SUFFIXES
        (images if is_image and not file.name.startswith(".") else others).append(file)
    if not images:
        inner = [each.name for each in others if each.is_dir()][:4]
        raise InputError(
            f"{path} {'holds' if path.is_dir() else 'matches'} no {'' if any_suffix else 'TIFF '}"
            "files" + (f"; name one of its folders, such as {', '.join(inner)}" if inner else "")
        )
    return images, others


def _group_into_series(files: Sequence[Path]) -> list[tuple[str, dict[int, Path]]]:
    """Group files into series: names that differ in one running number, and numbers tied to it."""
    alike: dict[tuple[str, ...], list[tuple[list[str], Path]]] = defaultdict(list)
    for file in files:
        parts = _DIGITS.split(file.stem)
        key = str(file.parent), *(part.casefold() for part in parts[::2])
        alike[key].append((parts, file))
    groups, waiting = [], list(alike.values())
    while waiting:
        names = waiting.pop()
        parts, first = names[0]
        places = range(1, len(parts), 2)
        place = next((n for n in places if len({int(p[n]) for p, _ in names}) > 1), None)
        if place is None:
            if len(names) > 1:
                raise InputError(f"{first} and {names[1][1].name} have the same number")
            groups.append((first.name, {0: first}))
            continue
        numbered = defaultdict(list)
        for name in names:
            numbered[int(name[0][place])].append(name)
        if len(numbered) < len(names):
            waiting += numbered.values()
            continue
        pattern = "".join(parts[:place]) + "*" + "".join(parts[place + 1 : place + 2])
        pattern += "*" * (place + 2 < len(parts)) + first.suffix
        groups.append((pattern, {number: name[0][1] for number, name in numbered.items()}))
    return groups


def choose_series(files: Sequence[Path], where: Path) -> Series:
    """The largest series. A few other files are ignored, but a second large series is an error."""
    (pattern, numbered), *rest = sorted(_group_into_series(files), key=lambda group: -len(group[1]))
    strays = sum(len(each) for _, each in rest)
    if rest and (len(rest[0][1]) >= max(len(numbered) / 2, 2) or strays >= len(numbered)):
        largest = [(pattern, numbered), *rest][:4]
        listed = ", ".join(f"{name} ({len(each)} files)" for name, each in largest)
        raise InputError(f"{where} holds more than one series: {listed}. Give one as a pattern")
    order = sorted(numbered)
    step = math.gcd(*(b - a for a, b in itertools.pairwise(order))) or 1
    if (order[-1] - order[0]) // step >= min(2 * len(order) + 8, MOST_FILES):
        before, after = max(itertools.pairwise(order), key=lambda pair: pair[1] - pair[0])
        raise InputError(
            f"the numbers of {where} are uneven, with a gap from {numbered[before].name} to "
            f"{numbered[after].name}; number the files in steps of one"
        )
    numbers = range(order[0], order[-1] + 1, step)
    return Series([numbered.get(number) for number in numbers], numbers, pattern)
