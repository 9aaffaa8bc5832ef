"""A copy of a volume in another format or type, or of a part of it, or with coarser voxels."""

import functools
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gdsbatch import InputError, to_numpy
from gdsbatch.toolkit import Array, device_of
from recon.pipeline.encoding import Encoding, span_of
from recon.settings.messages import Messages
from recon.settings.options import WRITING_OPTIONS
from recon.settings.parsing import text_of, within
from recon.settings.records import Record, lasting
from recon.volumes.volume import StoredVolume
from recon.volumes.writing import VolumeOutput, Written

CONVERT_OPTIONS = ("dataset", "slices", "region", "bin", *WRITING_OPTIONS)
# The slices that an automatic range is taken from.
_SAMPLES = 7


@dataclass(frozen=True)
class _Part:
    """The voxels to copy from each time point. Cubes with an edge of `bin` fill the box exactly."""

    # () for a single volume, or the number of time points.
    times: tuple[int, ...]
    box: tuple[range, ...]
    bin: int

    @classmethod
    def of(cls, source: StoredVolume, options: Mapping[str, Any], messages: Messages) -> "_Part":
        (*times, slices, height, width), factor = source.shape, options.get("bin", 1)
        ys, xs = options.get("region", (None, None))
        box = (
            within(options.get("slices"), slices, "`slices=`", "slices"),
            within(ys, height, "`region=`", "rows"),
            within(xs, width, "`region=`", "columns"),
        )
        if min(lengths := [len(each) for each in box]) < factor:
            shown = " x ".join(map(str, lengths))
            raise InputError(f"{shown} voxels are too few for `bin={factor}`, which averages cubes")
        spare = zip(("slice", "row", "column"), (n % factor for n in lengths), strict=True)
        if left := [f"{n} {name}{'s' * (n > 1)}" for name, n in spare if n]:
            messages.note(f"`bin={factor}` leaves out {', '.join(left)} at the far end")
        return cls(tuple(times), tuple(r[: len(r) // factor * factor] for r in box), factor)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.times, *(len(each) // self.bin for each in self.box)

    def key(self, time: tuple[int, ...], first: int, count: int) -> tuple[Any, ...]:
        """The index of the voxels that make up to `count` slices of the copy."""
        slices = self.box[0][first * self.bin : (first + count) * self.bin]
        return *time, *(slice(each.start, each.stop) for each in (slices, *self.box[1:]))

    def slabs(self, length: int) -> Iterator[tuple[Any, ...]]:
        for time in np.ndindex(self.times):
            yield from (self.key(time, n, length) for n in range(0, self.shape[-3], length))

    def samples(self) -> Iterator[tuple[Any, ...]]:
        """Slices through the depth of the first, middle and last time points."""
        times, depth = [*np.ndindex(self.times)], self.shape[-3]
        places = sorted({depth * (n + 1) // (_SAMPLES + 1) for n in range(_SAMPLES)})
        for time in sorted({times[0], times[len(times) // 2], times[-1]}):
            yield from (self.key(time, place, 1) for place in places)


def convert_volume(
    source: StoredVolume,
    path: str | os.PathLike[str],
    options: Mapping[str, Any],
    messages: Messages,
) -> Written:
    """`options` are parsed `CONVERT_OPTIONS`."""
    part, dtype = _Part.of(source, options, messages), np.dtype(options.get("dtype", source.dtype))
    span = options.get("output_range")
    if span and dtype.name not in ("uint16", "uint8"):
        raise InputError(f'`output_range=` is for `dtype="uint16"` or uint8, not {dtype}')
    with VolumeOutput(path, [source], options, messages) as output:
        written = math.prod(part.shape[-2:])
        read, size = written * part.bin**3, source.dtype.itemsize
        # The slab as it was read, and then as floats, or its sums along one axis after another.
        work = read * size + (4 * read if part.bin == 1 else 16 * read // part.bin)
        length = output.slab_length(read, work, written)
        if dtype.kind == "u" and not span:
            span = source.span if dtype == source.dtype else _span_for(dtype, source, part, output)
        keeps_numbers = (dtype, span) == (source.dtype, source.span)
        convert = functools.partial(_numbers if keeps_numbers else _values, source, part.bin)

        def slabs() -> Iterator[Array]:
            with output.reading(source) as array:
                yield from map(convert, array.stream(part.slabs(length)))

        first = (source.record.get("first_slice", 0) + part.box[0].start) // part.bin
        details = _details(source, part)
        return output.write(slabs(), part.shape, Encoding(dtype, span), details, first)


def _span_for(
    dtype: np.dtype, source: StoredVolume, part: _Part, output: VolumeOutput
) -> tuple[float, float]:
    """The range for another integer type: one that loses nothing, or else that of a few slices."""
    if source.span:
        return source.span
    if np.can_cast(source.dtype, dtype):
        return 0.0, float(np.iinfo(dtype).max)
    with output.reading(source) as array:
        samples = [to_numpy(_values(source, part.bin, s)) for s in array.stream(part.samples())]
    # Values that are not finite are refused later, with a count of them all.
    return span_of([np.nan_to_num(each, posinf=0, neginf=0) for each in samples])


def _cube_means(stored: Array, factor: int) -> Array:
    """Sums along one axis at a time, each a few passes over an array that keeps shrinking."""
    exact = np.promote_types(stored.dtype, np.float32)
    # Float32 counts whole numbers exactly only up to 2^24.
    exact = np.dtype(np.float64) if stored.dtype.kind != "f" and factor > 6 else exact
    for axis in range(3):
        parts = [stored[(slice(None),) * axis + (slice(n, None, factor),)] for n in range(factor)]
        stored = parts[0].astype(exact, order="C")
        for each in parts[1:]:
            stored += each
    stored /= factor**3
    return stored


def _numbers(source: StoredVolume, factor: int, stored: Array) -> Array:
    """A slab of the copy, in the source's own type and range."""
    if factor == 1:
        return stored
    means = _cube_means(stored, factor)
    if source.dtype.kind != "f":
        device_of(means).xp.rint(means, out=means)
    return means.astype(source.dtype, copy=False)


def _values(source: StoredVolume, factor: int, stored: Array) -> Array:
    """A slab of the copy, as physical values."""
    return source.values_of(stored if factor == 1 else _cube_means(stored, factor))


def _details(source: StoredVolume, part: _Part) -> Record:
    record, voxel = source.record, source.voxel * part.bin
    slices, *region = (slice(each.start, each.stop) for each in part.box)
    conversion = {
        "source": str(source.path),
        "slices": text_of(slices),
        "region": text_of(tuple(region)),
        "bin": part.bin,
    }
    return lasting(record) | {
        "converted": conversion | {"earlier": record.get("converted")},
        "origin": source.origin_at(*(each.start + (part.bin - 1) / 2 for each in part.box)),
        "voxel_size" if record.get("voxel_size") else "voxel_pixels": voxel,
    }
