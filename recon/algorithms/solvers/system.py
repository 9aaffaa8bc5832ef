"""The equations A x = b, applied a piece at a time so that they fit in memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np

from gdsbatch.toolkit import Array, device_of
from recon.algorithms.projection.base import Pair, Part
from recon.algorithms.solvers.tiling import Block, Tiling, bands_of, blocks_of, parts_of, spans

T = TypeVar("T")
# Slices as a field counts them, and the calls of the projector for them.
_Slab = tuple[slice, list[Part]]


class Field(Protocol):
    """An array that is too large to use whole. A device's own array is one too.

    A volume is indexed by a slice of its slices, and data by slices of its views and rows. The
    result may be a view or a copy, so change it only on the way to assigning it back.
    """

    def __getitem__(self, key: Any) -> Array: ...

    def __setitem__(self, key: Any, values: Array) -> None: ...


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
    def blocks(self) -> list[Block]:
        return blocks_of(self.whole, self.tiling.block_lines)

    @cached_property
    def _slabs(self) -> list[_Slab]:
        return self._slabs_of(self.whole)

    @cached_property
    def _bands(self) -> list[tuple[Part, list[_Slab]]]:
        bands = bands_of(self.pair, self.whole, self.tiling.band_lines)
        return [(band, self._slabs_of(band)) for band in bands]

    def _slabs_of(self, band: Part) -> list[_Slab]:
        slabs = []
        for slab in spans(len(band.slices), self.tiling.slab):
            # The largest part comes first, so that the others can use its memory again.
            parts = parts_of(self.pair, band, slab, self.tiling.views)
            in_order = sorted(parts, key=lambda part: -len(part.views) * len(part.rows))
            slabs.append((_within(band.slices[slab], self.whole.slices), in_order))
        return slabs

    def _trim(self) -> None:
        if self.tiling.is_tight:
            self.pair.device.trim()

    def _each(self, slabs: list[_Slab]) -> Iterator[_Slab]:
        for each in slabs:
            self._trim()
            yield each
        self._trim()

    def map_shadow(self, use: Callable[[Block, Array], T], volume: Field) -> list[T]:
        """Call `use` with each block of A volume and its values, which it may change.

        The whole of the shadow is never stored, which spares memory or the disk.
        """
        results = []
        for band, slabs in self._bands:
            self._trim()
            shadow = self._shadow_on(band, slabs, volume)
            for views, rows in blocks_of(band, self.tiling.block_lines):
                part = Part(band.slices, band.views[views], band.rows[rows])
                results.append(use(_block_of(part, self.whole), shadow[views, rows]))
            del shadow
        self._trim()
        return results

    def _shadow_on(self, band: Part, slabs: list[_Slab], volume: Field) -> Array:
        xp, columns = self.pair.device.xp, self.pair.geometry.columns
        total = xp.zeros((len(band.views), len(band.rows), columns), np.float32)
        for slab, parts in self._each(slabs):
            values = volume[slab]
            for part in parts:
                shadow = xp.empty((len(part.views), len(part.rows), columns), np.float32)
                self.pair.forward(values, part, shadow)
                # `+=` would assign the sum back, for which CuPy makes a copy.
                xp.add(own := total[_block_of(part, band)], shadow, out=own)
                del shadow
            del values
        return total

    def back_project(self, data: Field, out: Field) -> None:
        """out = A' data."""
        xp, shape = self.pair.device.xp, self.pair.geometry.grid.slice_shape
        is_held = isinstance(out, xp.ndarray)
        for slab, parts in self._each(self._slabs):
            total = out[slab] if is_held else xp.empty((slab.stop - slab.start, *shape), np.float32)
            if not parts:
                total.fill(0)
            more = xp.empty_like(total) if len(parts) > 1 else None
            for part in parts:
                is_first = part is parts[0]
                block = xp.ascontiguousarray(data[_block_of(part, self.whole)])
                self.pair.adjoint(block, part, total if is_first else more)
                if not is_first:
                    total += more
                del block
            out[slab] = total
            del total, more


def _within(some: range, whole: range) -> slice:
    return slice(some.start - whole.start, some.stop - whole.start)


def _block_of(part: Part, whole: Part) -> Block:
    return _within(part.views, whole.views), _within(part.rows, whole.rows)
