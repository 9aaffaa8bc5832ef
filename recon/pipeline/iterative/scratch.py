"""A solver's arrays on disk. Each is records in a scratch file: slices, or rows of a few views."""

import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from gdsbatch.toolkit import Array, Device, Record, ScratchFile
from recon.algorithms.solvers.base import FieldKind
from recon.algorithms.solvers.tiling import VIEWS_TOGETHER, spans

# Some of a field's records, as `FieldLayout.records` counts them.
_Place = tuple[slice, slice]


class FieldLayout(NamedTuple):
    kind: FieldKind
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.kind.dtype).itemsize

    @property
    def record(self) -> Record:
        shape = (VIEWS_TOGETHER, self.shape[2]) if self.kind.is_data else self.shape[1:]
        return Record(shape, self.kind.dtype)

    @property
    def records(self) -> tuple[int, int]:
        """Groups of views, and rows; or slices, and 1."""
        first, second = self.shape[:2]
        return (math.ceil(first / VIEWS_TOGETHER), second) if self.kind.is_data else (first, 1)

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.records) * self.record.stride


class DiskField:
    """A `Field` in a scratch file, which takes two copies' room if it is state.

    Writes never touch the copy that the last checkpoint named, so a kill cannot spoil that one.
    """

    def __init__(self, file: ScratchFile, offset: int, layout: FieldLayout, device: Device) -> None:
        self._file, self._offset, self._layout, self._xp = file, offset, layout, device.xp
        self._record = layout.record
        # The copy that holds each record, or -1 for zeros; and the copy that writes go to.
        self._copies, self._target = np.full(layout.records, -1, np.int8), 0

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
        pieces = list(self._pieces(key, out))
        batches = (self._offsets(place) for place, _ in pieces)
        with closing(self._file.reading(batches, self._record)) as read:
            for records, (_, part) in zip(read, pieces, strict=True):
                for values, held in self._matched(part, records):
                    values[...] = held

    def __setitem__(self, key: Any, values: Array) -> None:
        assert values.shape == self._shape_at(key)
        for place, part in self._pieces(key, values):
            self._copies[place] = self._target
            with self._file.writing(self._offsets(place), self._record) as records:
                for given, held in self._matched(part, records):
                    held[...] = given

    def _ranges(self, key: Any) -> list[range]:
        key = key if isinstance(key, tuple) else (key, slice(None))
        return [range(length)[part] for length, part in zip(self._layout.shape, key, strict=False)]

    def _shape_at(self, key: Any) -> tuple[int, ...]:
        return *map(len, self._ranges(key)), *self._layout.shape[2:]

    def _pieces(self, key: Any, values: Array) -> Iterator[tuple[_Place, Array]]:
        """As many records at a time as a buffer of the file holds, and their part of the values."""
        (outer, rows), most = self._ranges(key), self._file.staging // self._record.stride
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
            return [(values, records)]
        # Only the scan's last group of views may be short.
        groups = records.reshape(-1, values.shape[1], *self._record.shape).swapaxes(1, 2)
        whole, rest = divmod(len(values), VIEWS_TOGETHER)
        pairs = [(values[: len(values) - rest].reshape(groups[:whole].shape), groups[:whole])]
        return [*pairs, (values[-rest:], groups[-1, :rest])] if rest else pairs

    def _offsets(self, place: _Place) -> np.ndarray:
        """Those of records that are zeros are negative."""
        copies = self._copies[place].astype(np.int64)
        outer, inner = (np.arange(n)[at] for n, at in zip(self._copies.shape, place, strict=True))
        numbers = outer[:, None] * self._copies.shape[1] + inner + copies * self._copies.size
        return np.where(copies < 0, -1, self._offset + numbers * self._record.stride).ravel()


def _shifted(part: slice, by: int) -> slice:
    return slice(part.start + by, part.stop + by)
