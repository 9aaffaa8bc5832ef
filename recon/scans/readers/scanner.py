"""What laboratory scanners' folders have in common: a file of settings beside numbered TIFFs."""

import math
import os
import re
import unicodedata
from collections.abc import Callable, Collection
from pathlib import Path

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import Extents, Layout, names, series_layout
from recon.scans.contents import ScanContents, ScanLocation
from recon.scans.stacks import Stack
from recon.settings.options import LARGEST_SIZE, MOST_VIEWS
from recon.settings.text import read_text

# Measured angles may stray this many degrees from even steps, or two steps if that is more.
_MOST_ANGLE_ERROR = 1.0


def settings_files(
    location: ScanLocation, suffix: str, is_ours: Callable[[Path], bool] = bool
) -> list[Path]:
    """The file itself if it has this suffix, or such files in a folder that `is_ours` accepts."""
    if not (path := location.path).is_dir():
        return [path] if path.suffix.lower() == suffix else []
    files = sorted(path / name for name in location.listing if name.lower().endswith(suffix))
    found = [file for file in files if not file.name.startswith(".") and is_ours(file)]
    # The scanner's own reconstruction leaves a copy of the settings, named `*_rec`.
    found = [file for file in found if not file.stem.lower().endswith("_rec")] or found
    if len(found) > 1:
        raise InputError(f"{path} holds several scans' settings; name one: {names.some(found)}")
    return found


def file_beside(path: Path, suffix: str) -> Path | None:
    """The file with the same name but this suffix, in any case."""
    wanted = folded(path.stem + suffix)
    return next((path.parent / n for n in os.listdir(path.parent) if folded(n) == wanted), None)


def to_number(text: str) -> float:
    """NaN if the text is not a number."""
    try:
        # Scanners write no thousands separator, but some use the locale's decimal comma.
        return float(text.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return math.nan


def folded(text: str) -> str:
    """Text as it is compared: in lower case, and with one form for each letter and space."""
    return unicodedata.normalize("NFKC", text).lower()


def _normalised(key: str) -> str:
    return re.sub(r"[^a-z0-9]", "", re.sub("[μ\ufffd]", "u", folded(key)))


def _without_remark(value: str) -> str:
    return re.split(r"[;#]|//", value, maxsplit=1)[0].strip(" \t\"'")


class Settings:
    """The `key=value` lines of an INI file's `sections`, or of a file that has none.

    Keys match by their letters and digits alone.
    """

    def __init__(self, path: Path, *sections: str) -> None:
        self.path = path
        # The corrections to this class that have changed a value read so far.
        self.revisions: dict[str, int] = {}
        self._values: dict[str, list[str]] = {}
        is_wanted, wanted = not sections, set(map(_normalised, sections))
        for line in map(str.strip, read_text(path, "a scanner's settings").splitlines()):
            key, equals, value = line.partition("=")
            if line.startswith("[") and "=" not in _without_remark(line):
                is_wanted = _normalised(line.split("]")[0]) in wanted
            elif is_wanted and equals and not line.startswith((";", "#")):
                self._values.setdefault(_normalised(key), []).append(value.strip())

    def text(self, key: str) -> str:
        values = self._values.get(_normalised(key), [""])
        if len(set(values)) > 1:
            raise InputError(f"{self.path} gives {key} twice, as {values[0]} and {values[-1]}")
        quoted = re.fullmatch(r"""(["'])(.*?)\1\s*([;#].*)?""", values[0])
        return quoted[2] if quoted else values[0]

    def word(self, key: str) -> str:
        """A keyword or a number, in lower case. Unlike a name, it may have a remark after it."""
        word = _without_remark(folded(self.text(key))).rstrip(".")
        if word.isalpha() and word != self._values[_normalised(key)][0].lower():
            self.revisions["a scanner's keyword is understood in quotes or before a remark"] = 1
        return word

    def number(self, key: str, default: float | None = None) -> float:
        if not (text := self.word(key)) and default is not None:
            return default
        if not abs(value := to_number(text)) < 1e12:
            fault = f"{self.text(key)!r}, not a number" if text else "missing"
            raise InputError(f"{self.path}: {key} is {fault}")
        return value

    def count(self, key: str, most: int) -> int:
        if not (1 <= (value := self.number(key)) <= most and value.is_integer()):
            raise InputError(f"{self.path}: {key} is {value:g}; it must be from 1 to {most}")
        return int(value)

    def origin(self, key: str) -> str:
        return f"{key} in {self.path.name}"

    def copy_length(
        self, key: str, contents: ScanContents, name: str, scale: float = 1.0
    ) -> float | None:
        """Set the option `name` to the length under `key`, if there is a positive one."""
        if (value := self.number(key, 0) * scale) <= 0:
            return None
        contents.set(name, value, self.origin(key))
        return value

    def warn_unapplied(self, key: str, contents: ScanContents, remedy: str) -> None:
        """Warn of an angle that is not 0, and whose sign and meaning are not confirmed."""
        if value := self.number(key, 0):
            contents.unapplied[key] = value
            contents.warnings.append(f"{self.origin(key)}, {value:g}, is not applied; {remedy}")

    def shape(self, views: str, rows: str, columns: str) -> tuple[int, int, int]:
        sides = self.count(rows, LARGEST_SIZE), self.count(columns, LARGEST_SIZE)
        return self.count(views, MOST_VIEWS), *sides


def compare_with_steps(
    measured: np.ndarray, views: np.ndarray, source: str, step: float, origin: str
) -> list[str]:
    """A warning if the measured angles of these views are not those that `step` planned."""
    if not step:
        return []
    turned = np.unwrap(measured, period=360)
    error, reversed_error = (np.ptp(sense * turned - step * views) for sense in (1, -1))
    allowed = max(2 * abs(step), _MOST_ANGLE_ERROR)
    if error <= allowed:
        return []
    planned = f"{origin}, {step:g} degrees a view"
    if reversed_error <= allowed:
        return [
            f"the angles in {source} turn the other way than {planned}. They are used; "
            "if the image is blurred or mirrored, give `reverse_angles=True`"
        ]
    return [
        f"the angles in {source} stray by {error:.3g} degrees from {planned}. They are "
        "used; if they belong to another scan, give `angles=`"
    ]


def numbered_files(
    folder: Path, prefix: str, kind: str = "tiff"
) -> tuple[dict[int, Path], list[Path]]:
    """The images that are named `prefix` and a number, by that number; and the other images."""
    numbered: dict[int, Path] = {}
    others = []
    endings = "|".join(map(re.escape, names.IMAGE_ENDINGS[kind]))
    pattern = re.compile(rf"{re.escape(folded(prefix))}_?([0-9]{{1,9}})(?:{endings})")
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        if names.image_format(name) != kind or name.startswith("."):
            continue
        if not (number := pattern.fullmatch(folded(name))):
            others.append(folder / name)
        elif numbered.setdefault(int(number[1]), folder / name).name != name:
            raise InputError(f"{folder / name} and {numbered[int(number[1])]} have the same number")
    return numbered, others


def without_frames(path: Path, shape: tuple[int, int, int], reason: str) -> ScanContents:
    """A scan that can be described from its settings file, but not reconstructed."""
    absent = Layout(str(path), shape, np.dtype(np.uint16), shape, (), Extents.of([], [], []))
    refusal = f"the frames of {path} are missing: {reason}"
    return ScanContents(Stack(absent), path, refusal=refusal, notes=[refusal])


def find_frames(
    settings: Settings,
    folder: Path,
    prefix: str,
    shape: tuple[int, int, int],
    counts: range,
    *,
    first: int = 1,
    uncropped: tuple[int, int] | None = None,
    known: Collection[Path] = (),
) -> ScanContents:
    """Find the views: the TIFFs in `folder` that are named `prefix` and a number, from `first`.

    `shape` is what the settings state, though the frames may be `uncropped`. `counts` are the
    numbers of files that agree with it. Other TIFFs that are not `known` are listed in a note.
    """
    numbered, others = numbered_files(folder, prefix)
    name = str(settings.path)
    if not numbered:
        return without_frames(settings.path, shape, f"{folder} holds no {prefix}*.tif")
    first = min(*numbered, first)
    numbers = range(first, max(max(numbered) + 1, first + counts[0]))
    if len(numbers) not in counts:
        raise InputError(
            f"{name} is for {shape[0]} views, but the frames are numbered {first} to {numbers[-1]}"
        )
    missing = next((f"number {n} of {prefix}*.tif" for n in numbers if n not in numbered), None)
    stack = Stack(series_layout([numbered.get(number) for number in numbers], name), gap=missing)
    if stack.shape[1:] not in (shape[1:], uncropped) or len(stack) != len(numbers):
        raise InputError(
            f"{name} is for {shape[0]} frames of {shape[1]} x {shape[2]}, but the files hold "
            f"{len(stack)} of {stack.shape[1]} x {stack.shape[2]}"
        )
    left_out = sorted({*others} - {*known})
    notes = [f"the views are {prefix}*.tif; left out: {names.some(left_out)}"] if left_out else []
    return ScanContents(stack, settings.path, notes=notes, is_sense_assumed=True)
