"""Finding a numbered series among the files of a folder or a pattern."""

import glob
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gdsbatch.formats.numbering import Field, Group, group_names
from gdsbatch.runtime.errors import InputError, reported_as
from gdsbatch.runtime.lazy import lazy_module

tiff = lazy_module("gdsbatch.formats.tiff")

TIFF_SUFFIXES = (".tif", ".tiff", ".btf")
# The formats that a series may be in, and how their files' names end.
IMAGE_ENDINGS = {
    "tiff": TIFF_SUFFIXES,
    "fits": (".fits", ".fit", ".fts", ".fits.gz", ".fits.fz"),
    "edf": (".edf", ".edf.gz"),
}
MOST_FILES = 1 << 20

_DIGITS = re.compile(r"([0-9]+)")
# The name of a stack's later part.
_PART = re.compile(
    r"(?P<stem>.+?)(?:[-_ @.(]+(?:x|file|part)?|(?<![0-9]))(?P<number>[0-9]+)\)?"
    r"(?P<suffix>(?:\.ome)?\.[a-z]+)",
    re.IGNORECASE,
)
_MOST_JOINED = 8


@dataclass
class Series:
    """Files in the order of their index, with None for each number that is missing."""

    files: list[Path | None]
    # The names, with * for the numbers that change.
    pattern: str
    first_gap: str | None = None
    # The files that were left out, series by series.
    others: list[list[Path]] = field(default_factory=list)
    # Every number that changes in the names, with a value for each file that exists.
    fields: list[Field] = field(default_factory=list)
    # The fields that could as well be the index, but give another order.
    rivals: list[Field] = field(default_factory=list)
    # Whether the index gives another order than the first number in the names does.
    is_reordered: bool = False
    # Whether it is one stack, whose first file has no number.
    is_split: bool = False
    # Doubts about which files belong to it.
    doubts: list[str] = field(default_factory=list)

    @property
    def order_warning(self) -> str:
        """What to say if nothing else decides between the index and its `rivals`."""
        return (
            f"two numbers in the names {self.pattern} count the files, in different orders; "
            "the first is taken as the index"
        )

    @property
    def warnings(self) -> list[str]:
        return self.doubts + [self.order_warning] * bool(self.rivals)


def image_format(path: Path | str) -> str | None:
    """The key of `IMAGE_ENDINGS` that a file's name shows, if any."""
    name = str(path).lower()
    return next((kind for kind, ends in IMAGE_ENDINGS.items() if name.endswith(ends)), None)


def main_format(names: Iterable[str]) -> str | None:
    """The format of the series among files with these names. None if there are no images."""
    counts = Counter(image_format(name) for name in names if not name.startswith("."))
    del counts[None]
    # Where frames have been converted to TIFF, those are meant, though some flats may be left out.
    return max(counts, key=lambda kind: counts[kind] * (2 if kind == "tiff" else 1), default=None)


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
    endings = IMAGE_ENDINGS[main_format(file.name for file in found) or "tiff"]
    for file in found:
        is_image = file.is_file() if any_suffix else file.name.lower().endswith(endings)
        (images if is_image and not file.name.startswith(".") else others).append(file)
    if not images:
        inner = [each.name for each in others if each.is_dir()][:4]
        raise InputError(
            f"{path} {'holds' if path.is_dir() else 'matches'} no "
            + ("files" if any_suffix else "TIFF files, nor FITS or EDF")
            + (f"; name one of its folders, such as {', '.join(inner)}" if inner else "")
        )
    return images, others


def choose_series(files: Sequence[Path], where: Path) -> Series:
    """The largest series. A few other files are ignored, but a second large series is an error."""
    if split := _split_stack(files):
        return split
    group, *rest = sorted(group_names(files), key=lambda each: -len(each.names))
    count, strays = len(group.names), sum(len(each.names) for each in rest)
    if rest and (len(rest[0].names) >= max(count / 2, 2) or strays >= count):
        largest = [group, *rest][:4]
        listed = ", ".join(f"{each.pattern} ({len(each.names)} files)" for each in largest)
        raise InputError(f"{where} holds more than one series: {listed}. Give one as a pattern")
    series = _in_order(group, where)
    series.others.extend([name.file for name in each.names] for each in rest)
    first = next(filter(None, series.files))
    if (part := _PART.fullmatch(first.name)) and int(part["number"]) > 0:
        for file in (each[0] for each in series.others if each[0].name == _unnumbered(part)):
            series.doubts.append(
                f"{file.name} has no number, so it is left out of {series.pattern}; "
                "if it is the first frame, give it the number before the others"
            )
    return series


def _in_order(group: Group, where: Path) -> Series:
    files = [name.file for name in group.names]
    if not group.indices:
        return Series([*files], group.pattern)
    index = group.indices[0]
    files, places = [files[n] for n in index.order], index.places()
    if places[-1] >= min(2 * len(files) + 8, MOST_FILES):
        widest = index.steps.index(max(index.steps))
        raise InputError(
            f"the numbers of {where} are uneven, with a gap from {files[widest].name} to "
            f"{files[widest + 1].name}; number the files in steps of one"
        )
    at = dict(zip(places, files, strict=True))
    series = Series([at.get(place) for place in range(places[-1] + 1)], group.pattern)
    if None in series.files:
        before = series.files.index(None) - 1
        step = index.steps[before] / (places[before + 1] - places[before])
        series.first_gap = f"number {sorted(index.values)[before] + step:.12g} of {group.pattern}"

    def reordered(number: Field) -> Field:
        return replace(number, values=[number.values[n] for n in index.order])

    series.fields = [reordered(each) for each in group.fields if each.side is None]
    series.rivals = [
        reordered(each)
        for each in group.indices
        if each.is_counter and each.rank == index.rank and each.order != index.order
    ]
    leading = group.fields[0]
    series.is_reordered = leading.place != index.place and leading.order != index.order
    # A time of day changes often. A number that changes only a few times is more likely a scan's.
    others = zip(*(f.values for f in series.fields if f.place != index.place), strict=True)
    runs = [len(list(run)) for _, run in itertools.groupby(others)]
    if 1 < len(runs) <= min(_MOST_JOINED, len(files) // 4):
        series.doubts.append(
            f"{group.pattern} is taken as one series, though the names change from "
            f"{files[runs[0] - 1].name} to {files[runs[0]].name}; "
            "if these are several scans, give one as a pattern"
        )
    return series


def _unnumbered(part: re.Match[str]) -> str:
    return part["stem"] + part["suffix"]


def _split_stack(files: Sequence[Path]) -> Series | None:
    """A stack that a camera went on with in further files: "a.tif", "a_1.tif", "a_2.tif"."""
    if not any(image_format(file.name) == "tiff" for file in files):
        return None
    by_name = {(str(file.parent), file.name): file for file in files}
    stacks: dict[Path, dict[int, Path]] = defaultdict(dict)
    for file in files:
        part = _PART.fullmatch(file.name)
        if part and (head := by_name.get((str(file.parent), _unnumbered(part)))):
            stacks[head][int(part["number"])] = file
    if len(stacks) != 1:
        return None
    ((head, parts),) = stacks.items()
    others = sorted(set(files) - {head, *parts.values()})
    if len(others) > len(parts) or head.suffix.lower() not in TIFF_SUFFIXES:
        return None
    # The file without a number may instead be a preview, or the same frames as one stack.
    first, second = (len(tiff.tiff_frames(file)) for file in (head, parts[min(parts)]))
    if first == 1 or (len(parts) > 1 and second == 1):
        return None
    if len(parts) > 1 and first == sum(len(tiff.tiff_frames(file)) for file in parts.values()):
        return None
    # Some programs count the file without a number, and so go on from 2.
    numbers = itertools.count(min(*parts, 2))
    if gap := next((n for n, had in zip(numbers, sorted(parts), strict=False) if n != had), None):
        raise InputError(f"the stack that begins with {head} has a gap: part {gap} is missing")
    series = Series([head, *(parts[n] for n in sorted(parts))], f"{head.name} and its parts")
    series.others, series.is_split = [[file] for file in others], True
    if min(parts) == 2 and re.search(r"[-_@]0*2(\.ome)?$", parts[2].stem):
        series.doubts.append(f"{head.name} goes on in {parts[2].name}; part 1 may be missing")
    return series
