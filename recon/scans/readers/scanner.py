"""What laboratory scanners' folders have in common: a file of settings beside numbered TIFFs."""

import math
import os
import re
from pathlib import Path

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import TIFF_SUFFIXES, Extents, Layout, series_layout, some
from recon.scans.contents import ScanContents
from recon.scans.stacks import Stack
from recon.settings.options import LARGEST_SIZE, MOST_VIEWS
from recon.settings.text import read_text


def _plain(key: str) -> str:
    return re.sub(r"[^a-z0-9]", "", key.lower().replace("µ", "u").replace("\ufffd", "u"))


class Settings:
    """`key=value` lines in some sections. Case, spaces and punctuation in keys do not count."""

    def __init__(self, path: Path, *sections: str) -> None:
        self.path = path
        self._values: dict[str, list[str]] = {}
        is_wanted = False
        for line in map(str.strip, read_text(path, "a scanner's settings").splitlines()):
            key, equals, value = line.partition("=")
            if line.startswith("[") and not equals:
                is_wanted = _plain(line.split("]")[0]) in map(_plain, sections)
            elif is_wanted and equals and not line.startswith((";", "#")):
                self._values.setdefault(_plain(key), []).append(value.strip())

    def text(self, key: str) -> str:
        values = self._values.get(_plain(key), [""])
        if len(set(values)) > 1:
            raise InputError(f"{self.path} gives {key} twice, as {values[0]} and {values[-1]}")
        return values[0]

    def number(self, key: str, default: float | None = None) -> float:
        if not (text := self.text(key)) and default is not None:
            return default
        try:
            # Scanners write no thousands' marks, but some follow the computer's decimal comma.
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not abs(value) < 1e12:
            raise InputError(
                f"{self.path}: {key} is {f'{text!r}, not a number' if text else 'missing'}"
            )
        return value

    def count(self, key: str, most: int) -> int:
        if not (1 <= (value := self.number(key)) <= most and value.is_integer()):
            raise InputError(f"{self.path}: {key} is {value:g}; it must be from 1 to {most}")
        return int(value)

    def origin(self, key: str) -> str:
        return f"{key} in {self.path.name}"

    def copy_length(
        self, key: str, source: ScanContents, name: str, scale: float = 1.0
    ) -> float | None:
        """Give `source` a length, unless it is absent or a placeholder."""
        if (value := self.number(key, 0) * scale) <= 0:
            return None
        source.set(name, value, self.origin(key))
        return value

    def shape(self, views: str, rows: str, columns: str) -> tuple[int, int, int]:
        sides = self.count(rows, LARGEST_SIZE), self.count(columns, LARGEST_SIZE)
        return self.count(views, MOST_VIEWS), *sides


def frames_of(
    settings: Settings, folder: Path, prefix: str, shape: tuple[int, int, int], counts: range
) -> ScanContents:
    """The TIFFs named `prefix` and a number, of which there should be one of `counts`."""
    numbered: dict[int, Path] = {}
    left_out = []
    for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
        stem, suffix = os.path.splitext(name)
        number = re.fullmatch(re.escape(prefix) + "_?([0-9]{1,9})", stem, re.IGNORECASE)
        if suffix.lower() not in TIFF_SUFFIXES or name.startswith("."):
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
    notes = [f"the views are {prefix}*.tif; left out: {some(left_out)}"] if left_out else []
    return ScanContents(stack, settings.path, notes=notes)
