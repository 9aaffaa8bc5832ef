"""A solver's arrays on disk. Each is records in a scratch file: slices, or rows of a few views."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gdsbatch.toolkit import Array, Device, ScratchFile, round_up
from recon.algorithms.solvers.base import FieldKind
from recon.algorithms.solvers.system import VIEWS_TOGETHER, spans


class FieldLayout(NamedTuple):
    kind: FieldKind
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.kind.dtype).itemsize

    @property
    def record(self) -> tuple[int, ...]:
        return (VIEWS_TOGETHER, self.shape[2]) if self.kind.is_data else self.shape[1:]

    @property
    def records(self) -> tuple[int, int]:
        """Groups of views, and rows; or slices, and 1."""
        first, second = self.shape[:2]
        return (math.ceil(first / VIEWS_TOGETHER), second) if self.kind.is_data else (first, 1)

    @property
    def stride(self) -> int:
        return round_up(math.prod(self.record) * np.dtype(self.kind.dtype).itemsize)

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.records) * self.stride


class DiskField:
    """A `Field` in a scratch file, which takes two copies' room if it is state.

    Writes never touch the copy that the last checkpoint named, so a kill cannot spoil that one.
    """

    def __init__(self, file: ScratchFile, offset: int, layout: FieldLayout, device: Device) -> None:
        self._file, self._offset, self._layout, self._xp = file, offset, layout, device.xp
        # The copy that holds each record, or -1 for zeros; and the copy that writes go to.
        self._copies, self._target = np.full(layout.records, -1, np.int8), 0

    def fill(self, value: int) -> None:
        assert value == 0
        self._copies.fill(-1)

    def protect(self) -> int:
        """Call it once every record has been written anew. Returns the copy that holds them."""
        assert (self._copies == self._target).all()
        self._target = 1 - self._target
        return 1 - self._target

    def adopt(self, copy: int) -> None:
        """Take the values that an earlier `protect` left in this copy."""
        self._copies.fill(copy)
        self._target = 1 - copy

    def __getitem__(self, key: Any) -> Array:
        out = self._xp.empty(self._shape_at(key), self._layout.kind.dtype)
        self.read_into(out, key)
        return out

    def read_into(self, out: Array, key: Any) -> None:
        for place, part in self._pieces(key, out):
            copies = self._copies[place]
            records = self._xp.zeros((*copies.shape, *self._layout.record), out.dtype)
            if (is_stored := copies.ravel() >= 0).all():
                self._file.read(self._offsets(place, copies), self._as_bytes(records))
            elif is_stored.any():
                stored = self._as_bytes(records)[: int(is_stored.sum())].copy()
                self._file.read(self._offsets(place, copies)[is_stored], stored)
                self._as_bytes(records)[self._xp.asarray(is_stored)] = stored
            for values, held in self._matched(part, records):
                values[...] = held

    def __setitem__(self, key: Any, values: Array) -> None:
        assert values.shape == self._shape_at(key)
        for place, part in self._pieces(key, values):
            shape = *self._copies[place].shape, *self._layout.record
            records = self._xp.zeros(shape, self._layout.kind.dtype)
            for given, held in self._matched(part, records):
                held[...] = given
            self._copies[place] = self._target
            self._file.write(self._offsets(place, self._copies[place]), self._as_bytes(records))

    def _ranges(self, key: Any) -> list[range]:
        key = key if isinstance(key, tuple) else (key, slice(None))
        return [range(length)[part] for length, part in zip(self._layout.shape, key, strict=False)]

    def _shape_at(self, key: Any) -> tuple[int, ...]:
        return *map(len, self._ranges(key)), *self._layout.shape[2:]

    def _pieces(self, key: Any, values: Array) -> Iterator[tuple[tuple[slice, slice], Array]]:
        """As many records at a time as the file's buffer holds, and their part of the values."""
        (outer, rows), most = self._ranges(key), self._file.staging // self._layout.stride
        if not self._layout.kind.is_data:
            for some in spans(len(outer), most):
                yield (_shifted(some, outer.start), slice(None)), values[some]
            return
        first, rest = divmod(outer.start, VIEWS_TOGETHER)
        assert not rest
        assert outer.stop % VIEWS_TOGETHER == 0 or outer.stop == self._layout.shape[0]
        for groups in spans(math.ceil(len(outer) / VIEWS_TOGETHER), max(most // len(rows), 1)):
            views = slice(groups.start * VIEWS_TOGETHER, groups.stop * VIEWS_TOGETHER)
            for some in spans(len(rows), most):
                yield (_shifted(groups, first), _shifted(some, rows.start)), values[views, some]

    def _matched(self, values: Array, records: Array) -> list[tuple[Array, Array]]:
        """Views of the values, each with the view of the records that has the same shape."""
        if not self._layout.kind.is_data:
            return [(values, records[:, 0])]
        each = (values[n::VIEWS_TOGETHER] for n in range(VIEWS_TOGETHER))
        return [(views, records[: len(views), :, n]) for n, views in enumerate(each)]

    def _offsets(self, place: tuple[slice, slice], copies: np.ndarray) -> np.ndarray:
        outer, inner = (np.arange(n)[at] for n, at in zip(self._copies.shape, place, strict=True))
        numbers = outer[:, None] * self._copies.shape[1] + inner
        numbers += copies.astype(np.int64) * self._copies.size
        return self._offset + numbers.ravel() * self._layout.stride

    @staticmethod
    def _as_bytes(records: Array) -> Array:
        return records.reshape(math.prod(records.shape[:2]), -1).view(np.uint8)


def _shifted(part: slice, by: int) -> slice:
    return slice(part.start + by, part.stop + by)
