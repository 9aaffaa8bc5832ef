"""What laboratory scanners' folders have in common: a file of settings beside numbered TIFFs."""

import math
import os
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import Extents, Layout, names, series_layout
from recon.scans.contents import ScanContents, ScanLocation
from recon.scans.stacks import Stack
from recon.settings.options import LARGEST_SIZE, MOST_VIEWS
from recon.settings.text import read_text


def settings_files(
    location: ScanLocation, suffix: str, is_ours: Callable[[Path], bool] = bool
) -> list[Path]:
    """The file itself if it has this suffix, or such files in a folder that `is_ours` accepts."""
    if not (path := location.path).is_dir():
        return [path] if path.suffix.lower() == suffix else []
    listed = os.listdir(path) if location.container == "series" and not location.raw else []
    files = sorted(path / name for name in listed if name.lower().endswith(suffix))
    found = [file for file in files if not file.name.startswith(".") and is_ours(file)]
    # The scanner's own reconstruction leaves a copy of the settings, named `*_rec`.
    found = [file for file in found if not file.stem.lower().endswith("_rec")] or found
    if len(found) > 1:
        raise InputError(f"{path} holds several scans' settings; name one: {names.some(found)}")
    return found


def folded(text: str) -> str:
    """Text as it is compared: in lower case, and with one form for each letter and space."""
    return unicodedata.normalize("NFKC", text).lower()


def _normalised(key: str) -> str:
    return re.sub(r"[^a-z0-9]", "", re.sub("[μ\ufffd]", "u", folded(key)))


def _without_remark(value: str) -> str:
    return re.split(r"[;#]|//", value, maxsplit=1)[0].strip(" \t\"'")


class Settings:
    """The `key=value` lines of an INI file's `sections`. Keys match by letters and digits alone."""

    def __init__(self, path: Path, *sections: str) -> None:
        self.path = path
        # The corrections to this class that have changed a value read so far.
        self.revisions: dict[str, int] = {}
        self._values: dict[str, list[str]] = {}
        is_wanted, wanted = False, set(map(_normalised, sections))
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
        try:
            # Scanners write no thousands separator, but some use the locale's decimal comma.
            value = float(text.replace(",", ".").replace("\u2212", "-"))
        except ValueError:
            value = math.nan
        if not abs(value) < 1e12:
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

    def shape(self, views: str, rows: str, columns: str) -> tuple[int, int, int]:
        sides = self.count(rows, LARGEST_SIZE), self.count(columns, LARGEST_SIZE)
        return self.count(views, MOST_VIEWS), *sides


def find_frames(
    settings: Settings, folder: Path, prefix: str, shape: tuple[int, int, int], counts: range
) -> ScanContents:
    """Find the views: the TIFFs in `folder` that are named `prefix` and a number.

    `shape` is what the settings state, and `counts` the numbers of files that agree with it.
    Without any such file, the scan can still be described, but not reconstructed.
    """
    numbered: dict[int, Path] = {}
    left_out = []
    pattern = re.compile(re.escape(folded(prefix)) + "_?([0-9]{1,9})")
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        stem, suffix = os.path.splitext(name)
        number = pattern.fullmatch(folded(stem))
        if suffix.lower() not in names.TIFF_SUFFIXES or name.startswith("."):
            continue
        if not number:
            left_out.append(folder / name)
        elif numbered.setdefault(int(number[1]), folder / name).name != name:
            raise InputError(f"{folder / name} and {numbered[int(number[1])]} have the same number")
    name = str(settings.path)
    if not numbered:
        absent = Layout(name, shape, np.dtype(np.uint16), shape, (), Extents.of([], [], []))
        refusal = f"the frames of {name} are missing: {folder} holds no {prefix}*.tif"
        return ScanContents(Stack(absent), settings.path, refusal=refusal, notes=[refusal])
    first = min(*numbered, 1)
    numbers = range(first, max(max(numbered) + 1, first + counts[0]))
    if len(numbers) not in counts:
        raise InputError(
            f"{name} is for {shape[0]} views, but the frames are numbered {first} to {numbers[-1]}"
        )
    missing = next((f"number {n} of {prefix}*.tif" for n in numbers if n not in numbered), None)
    stack = Stack(series_layout([numbered.get(number) for number in numbers], name), gap=missing)
    if stack.shape[1:] != shape[1:] or len(stack) != len(numbers):
        raise InputError(
            f"{name} is for {shape[0]} frames of {shape[1]} x {shape[2]}, but the files hold "
            f"{len(stack)} of {stack.shape[1]} x {stack.shape[2]}"
        )
    notes = [f"the views are {prefix}*.tif; left out: {names.some(left_out)}"] if left_out else []
    return ScanContents(stack, settings.path, notes=notes, is_sense_assumed=True)
