"""Zeiss's `.txrm`, `.xrm` and `.txm`: a compound file with one stream of raw pixels a frame."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch.formats.layout import Extents, Fragments, Layout
from gdsbatch.formats.names import MOST_FILES
from gdsbatch.runtime.errors import InputError, unreadable
from gdsbatch.runtime.files import File
from gdsbatch.runtime.lazy import lazy_module

ole = lazy_module("gdsbatch.formats.ole")

_TYPES = {3: "u1", 5: "<u2", 10: "<f4"}
_FRAMES_IN_A_FOLDER = 100


@contextmanager
def open_txrm(path: Path) -> Iterator["Txrm"]:
    with unreadable(path, "a Zeiss file"), ole.Compound(File.at(path)) as streams:
        yield Txrm(streams, str(path))


def txrm_layout(path: Path) -> Layout:
    with open_txrm(path) as file:
        layout = file.views()
    if (taken := len(layout.extents.chunk)) < layout.shape[0]:
        raise InputError(f"{path} was aborted: it has {taken} of its {layout.shape[0]} frames")
    return layout


class Txrm:
    """The numbers and frames in an open file."""

    def __init__(self, streams: Any, name: str) -> None:
        self._streams, self.name = streams, name

    def size(self, name: str) -> int:
        """The bytes in a stream, or 0 if it is absent."""
        return entry.size if (entry := self._streams.entry(name)) else 0

    def floats(self, name: str, most: int = 1) -> np.ndarray:
        return self._streams.numbers(name, "<f4", most).astype(np.float64)

    def integer(self, *names: str) -> int | None:
        """The number in the first of these streams that exists."""
        found = (self._streams.numbers(name, "<i4", 1) for name in names)
        return next((int(each[0]) for each in found if len(each)), None)

    def views(self) -> Layout:
        """The planned frames. After an abort, those that were not taken have no extent."""
        count, rows, columns = map(self._count, ("NoOfImages", "ImageHeight", "ImageWidth"))
        taken = self.integer("ImageInfo/ImagesTaken")
        names = [
            f"ImageData{n // _FRAMES_IN_A_FOLDER + 1}/Image{n + 1}"
            for n in range(count if taken is None else min(taken, count))
        ]
        stored = self.type_of(self.integer("ImageInfo/DataType"))
        return self.layout(names, (count, rows, columns), stored, self.name)

    def type_of(self, code: int | None) -> np.dtype:
        if code not in _TYPES:
            raise InputError(f"{self.name} has DataType {code}; 5 is uint16, and 10 is float32")
        return np.dtype(_TYPES[code])

    def _count(self, key: str) -> int:
        if not 0 < (count := self.integer(f"ImageInfo/{key}") or 0) <= MOST_FILES:
            raise InputError(
                f"{self.name}: ImageInfo/{key} is {count or 'missing'}; "
                f"it must be from 1 to {MOST_FILES}"
            )
        return count

    def layout(
        self, names: Sequence[str], shape: tuple[int, int, int], stored: np.dtype, label: str
    ) -> Layout:
        """These streams, as the first frames of an array. An absent one leaves a hole."""
        size = math.prod(shape[1:]) * stored.itemsize
        present = {number: name for number, name in enumerate(names) if self.size(name)}
        for name in present.values():
            if self.size(name) != size:
                raise InputError(
                    f"{self.name} is damaged: {name} has {self.size(name)} bytes, but "
                    f"{shape[1]} x {shape[2]} of {stored.name} take {size}"
                )
        parts = [self._streams.extents(name) for name in present.values()]
        offsets, sizes = np.concatenate([np.zeros((0, 2), np.int64), *parts]).T
        order = np.argsort(offsets)
        if (np.diff(offsets[order]) < sizes[order][:-1]).any():
            raise InputError(f"{self.name} is damaged: the chains of two frames share sectors")
        extents = Extents.of(list(present), [each[0, 0] for each in parts], size)
        layout = Layout(label, shape, stored, (1, *shape[1:]), (self._streams.file,), extents)
        if len(offsets) == len(parts):
            return layout
        return replace(layout, fragments=Fragments(np.cumsum(sizes) - sizes, offsets))
