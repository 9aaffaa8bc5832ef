"""The equations A x = b, cut into pieces that fit in memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from gdsbatch.toolkit import Array, device_of, round_down, round_up
from recon.algorithms.projection.base import Pair, Part

# A block of the data begins at a multiple of this many views.
VIEWS_TOGETHER = 8


class Field(Protocol):
    """An array that is too large to use whole. A device's own array is one too.

    A volume is indexed by a slice of its slices, and data by slices of its views and rows. The
    result may be a view or a copy, so change it only on the way to assigning it back.
    """

    def __getitem__(self, key: Any) -> Array: ...

    def __setitem__(self, key: Any, values: Array) -> None: ...

    def fill(self, value: int) -> None: ...


class Scaled:
    """A `Field` of float32 that is stored in one of float16, for values up to about `size`.

    Those from 256 times that size down to a millionth of it keep all of their 11 bits.
    """

    def __init__(self, halves: Field, size: float) -> None:
        self._halves, self._unit = halves, 2.0 ** (math.frexp(size)[1] - 8)

    def __getitem__(self, key: Any) -> Array:
        halves = self._halves[key]
        return device_of(halves).xp.multiply(halves, self._unit, dtype=np.float32)

    def __setitem__(self, key: Any, values: Array) -> None:
        halves = device_of(values).xp.empty(values.shape, np.float16)
        self._halves[key] = device_of(values).xp.multiply(values, 1 / self._unit, out=halves)

    def fill(self, value: int) -> None:
        assert value == 0
        self._halves.fill(0)


class Tiling(NamedTuple):
    """The slices and views of one call of the projector, and the pieces for all other work."""

    slab: int
    views: int
    thin_slab: int
    block_views: int
    block_rows: int
    # Whether a GPU's freed memory must be handed back before pieces of another size are made.
    is_tight: bool = False


def spans(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def parts_of(pair: Pair, whole: Part, slab: slice, group: int) -> Iterator[Part]:
    """The blocks of the data that a slab's shadow falls on, for groups of this many views."""
    first = whole.views.start
    for views in spans(len(whole.views), group):
        slices, seen, rows = pair.part(whole.slices[slab], whole.views[views])
        rows = range(max(rows.start, whole.rows.start), min(rows.stop, whole.rows.stop))
        if seen and rows:
            start = round_down(seen.start - first, VIEWS_TOGETHER)
            stop = round_up(seen.stop - first, VIEWS_TOGETHER)
            yield Part(slices, whole.views[start:stop], rows)


@dataclass(frozen=True)
class System:
    """`whole` is the slices, views and rows in use. Fields count from its start."""

    pair: Pair
    whole: Part
    tiling: Tiling
    # Those of the slices that are not padding, counted as in a field.
    shown: slice

    @cached_property
    def thin_slabs(self) -> list[slice]:
        return spans(len(self.whole.slices), self.tiling.thin_slab)

    @cached_property
    def blocks(self) -> list[tuple[slice, slice]]:
        return [
            (views, rows)
            for views in spans(len(self.whole.views), self.tiling.block_views)
            for rows in spans(len(self.whole.rows), self.tiling.block_rows)
        ]

    @cached_property
    def _slabs(self) -> list[tuple[slice, list[Part]]]:
        slabs = spans(len(self.whole.slices), self.tiling.slab)
        parts = (parts_of(self.pair, self.whole, slab, self.tiling.views) for slab in slabs)
        # The largest part comes first, so that the others can use its memory again.
        in_order = (sorted(each, key=lambda p: -len(p.views) * len(p.rows)) for each in parts)
        return list(zip(slabs, in_order, strict=True))

    def _each_slab(self) -> Iterator[tuple[slice, list[Part]]]:
        trim = self.pair.device.trim if self.tiling.is_tight else lambda: None
        for each in self._slabs:
            trim()
            yield each
        trim()

    def _key(self, part: Part) -> tuple[slice, ...]:
        pairs = zip(part[1:], self.whole[1:], strict=True)
        return tuple(slice(own.start - of.start, own.stop - of.start) for own, of in pairs)

    def project(self, volume: Field, out: Field) -> None:
        """out = A volume."""
        xp, columns = self.pair.device.xp, self.pair.geometry.columns
        out.fill(0)
        for slab, parts in self._each_slab():
            values = volume[slab]
            for part in parts:
                shadow = xp.empty((len(part.views), len(part.rows), columns), np.float32)
                self.pair.forward(values, part, shadow)
                out[self._key(part)] += shadow
                del shadow
            del values

    def back_project(self, data: Field, out: Field) -> None:
        """out = A' data."""
        xp, shape = self.pair.device.xp, self.pair.geometry.grid.slice_shape
        is_held = isinstance(out, xp.ndarray)
        for slab, parts in self._each_slab():
            total = out[slab] if is_held else xp.empty((slab.stop - slab.start, *shape), np.float32)
            if not parts:
                total.fill(0)
            more = xp.empty_like(total) if len(parts) > 1 else None
            for part in parts:
                is_first = part is parts[0]
                block = xp.ascontiguousarray(data[self._key(part)])
                self.pair.adjoint(block, part, total if is_first else more)
                if not is_first:
                    total += more
                del block
            out[slab] = total
            del total, more
