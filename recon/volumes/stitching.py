"""Joining volumes that were scanned at several heights, with a blend where they overlap."""

import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gdsbatch import InputError, to_numpy
from gdsbatch.toolkit import Array, device_of
from recon.pipeline.encoding import Encoding, span_of
from recon.prepare.row_stream import cut
from recon.settings.messages import Messages
from recon.settings.options import WRITING_OPTIONS
from recon.settings.records import lasting
from recon.volumes import matching
from recon.volumes.matching import Join
from recon.volumes.volume import StoredVolume
from recon.volumes.writing import VolumeOutput, Written

STITCH_OPTIONS = ("dataset", *WRITING_OPTIONS)
# The shared slices that are compared at full size, and the slices that a range is taken from.
_COMPARED, _SAMPLES = 5, 5
_UNLIKE_VALUES = 0.1


class UnmatchedError(InputError):
    """Two volumes share no slices that could be found."""


@dataclass(frozen=True, repr=False)
class Stitched(Written):
    """For each volume after the first: the slices that it shares, and its shift as (y, x)."""

    overlaps: list[int]
    shifts: list[tuple[int, int]]

    def _lines(self) -> list[str]:
        joins = zip(self.overlaps, self.shifts, strict=True)
        texts = (f"{count} slices" + f", shifted by {shift}" * any(shift) for count, shift in joins)
        return [*super()._lines(), f"overlaps: {'; '.join(texts)}"]


def stitch_volumes(
    sources: Sequence[StoredVolume],
    path: str | os.PathLike[str],
    overlaps: Sequence[int | None],
    options: Mapping[str, Any],
    messages: Messages,
) -> Stitched:
    """An overlap of None is found. `options` are parsed `STITCH_OPTIONS`."""
    _check_alike(sources)
    top, dtype = sources[0], np.dtype(options.get("dtype", sources[0].dtype))
    if "dtype" not in options and dtype.name not in ("float16", "uint16", "uint8"):
        dtype = np.dtype(np.float32)
    if (span := options.get("output_range")) and dtype.kind != "u":
        raise InputError(f'`output_range=` is for `dtype="uint16"` or uint8, not {dtype}')
    with VolumeOutput(path, sources, options, messages) as output:
        voxels = math.prod(top.shape[1:])
        reader = _Reader(output, output.slab_length(voxels, 28 * voxels, voxels, readers=2))
        pairs = zip(itertools.pairwise(sources), overlaps, strict=True)
        joins = [_join(*pair, overlap, reader, messages) for pair, overlap in pairs]
        counts = [0, *(join.overlap for join in joins), 0]
        for source, before, after in zip(sources, counts, counts[1:], strict=False):
            if before + after > source.shape[0]:
                raise InputError(f"the others cover all of {source.path}, so leave it out")
        shifts = np.cumsum([(0, 0), *(join.shift for join in joins)], axis=0).tolist()
        if dtype.kind == "u" and not span:
            span = _span_of(sources, dtype, reader)
        shape = sum(source.shape[0] for source in sources) - sum(counts), *top.shape[1:]
        found: dict[str, Any] = {
            "overlaps": counts[1:-1],
            "shifts": [tuple(each) for each in shifts[1:]],
        }
        details = lasting(top.record) | {
            "stitched": {"sources": [str(source.path) for source in sources], **found},
            "warnings": [each for source in sources for each in source.record.get("warnings", ())],
        }
        slabs = _slabs(sources, counts, shifts, reader)
        written = output.write(slabs, shape, Encoding(dtype, span), details)
    return Stitched(**vars(written), **found)


def _check_alike(sources: Sequence[StoredVolume]) -> None:
    if len(sources) < 2:
        raise InputError("stitching takes at least two volumes, the top one first")
    for source in sources:
        if len(source.shape) != 3:
            raise InputError(f"{source.path} is a series; only single volumes are stitched")
    for first, second in itertools.pairwise(sources):
        facts: dict[str, tuple[Any, Any]] = {"slices of": (first.shape[1:], second.shape[1:])}
        if first.record and second.record:
            facts["units of"] = first.record.get("units"), second.record.get("units")
            if not math.isclose(first.voxel, second.voxel, rel_tol=1e-3):
                facts["voxels of"] = first.voxel, second.voxel
        for name, (one, other) in facts.items():
            if one != other:
                raise InputError(f"{first.path} has {name} {one}, but {second.path} of {other}")


@dataclass
class _Reader:
    output: VolumeOutput
    length: int

    def __post_init__(self) -> None:
        self._thumbnails: dict[int, np.ndarray] = {}

    def slabs(
        self, source: StoredVolume, slices: range, shift: Sequence[int] = (0, 0)
    ) -> Iterator[Array]:
        """Physical values on the device, moved back by the shift."""
        keys = (slice(part.start, part.stop, part.step) for part in cut(slices, self.length))
        with self.output.reading(source, readers=2) as array:
            for stored in array.stream(keys):
                yield _moved_back(source.values_of(stored), shift)

    def on_host(self, source: StoredVolume, slices: range) -> np.ndarray:
        return np.concatenate([to_numpy(each) for each in self.slabs(source, slices)])

    def thumbnails(self, source: StoredVolume) -> np.ndarray:
        if id(source) not in self._thumbnails:
            slabs = self.slabs(source, range(source.shape[0]))
            self._thumbnails[id(source)] = np.concatenate([_shrunk(each) for each in slabs])
        return self._thumbnails[id(source)]


def _shrunk(slices: Array) -> np.ndarray:
    count, *plane = slices.shape
    down, across = (math.ceil(n / matching.THUMBNAIL) for n in plane)
    height, width = plane[0] // down, plane[1] // across
    squares = slices[:, : height * down, : width * across].reshape(
        count, height, down, width, across
    )
    return np.nan_to_num(to_numpy(squares.mean(axis=2).mean(axis=3)))


def _moved_back(slices: Array, shift: Sequence[int]) -> Array:
    """What comes in from beyond the slices is zero."""
    if not any(shift):
        return slices
    moved = device_of(slices).xp.zeros_like(slices)
    sizes = zip(shift, slices.shape[1:], strict=True)
    targets, origins = zip(
        *((slice(max(-s, 0), n - max(s, 0)), slice(max(s, 0), n + min(s, 0))) for s, n in sizes),
        strict=True,
    )
    moved[:, *targets] = slices[:, *origins]
    return moved


def _join(
    upper: StoredVolume,
    lower: StoredVolume,
    overlap: int | None,
    reader: _Reader,
    messages: Messages,
) -> Join:
    both, height = f"{upper.path} and {lower.path}", upper.shape[0]
    if overlap is None:
        thumbnails = reader.thumbnails(upper), reader.thumbnails(lower)
        if (overlap := matching.find_overlap(*thumbnails)) is None:
            advice = "give `overlap=` if the sample hardly changes along its axis"
            if matching.find_overlap(*thumbnails[::-1]):
                advice = "they match in the other order, and the top one must come first"
            raise UnmatchedError(f"{both} do not clearly match at any overlap; {advice}")
    if overlap > min(height, lower.shape[0]):
        raise InputError(f"{both} have too few slices for an overlap of {overlap}")
    if not overlap:
        return Join(0, (0, 0))
    # The slices at a volume's very ends are its worst.
    middle = range(overlap)[overlap // 4 : overlap - overlap // 4]
    shared = middle[:: math.ceil(len(middle) / _COMPARED)]
    above = range(shared.start + height - overlap, shared.stop + height - overlap, shared.step)
    first, second = (
        np.nan_to_num(reader.on_host(*each)) for each in ((upper, above), (lower, shared))
    )
    shift = matching.find_shift(first, second)
    # Both lose the margin that the shift leaves empty.
    first = _moved_back(_moved_back(first, np.negative(shift).tolist()), shift)
    match, scale = matching.likeness(_shrunk(first), _shrunk(_moved_back(second, shift)))
    if match < matching.LEAST_LIKENESS:
        raise UnmatchedError(
            f"{both} do not match where they would overlap by {overlap} slices: they correlate by "
            f"only {match:.2f}. Check their order, and that the sample was not turned"
        )
    if abs(scale - 1) > _UNLIKE_VALUES:
        messages.warn(f"the values of {both} differ by {scale - 1:+.0%} where they overlap")
    return Join(overlap, shift)


def _span_of(
    sources: Sequence[StoredVolume], dtype: np.dtype, reader: _Reader
) -> tuple[float, float]:
    spans = []
    for source in sources:
        if source.span or np.can_cast(source.dtype, dtype):
            spans.append(source.span or (0.0, float(np.iinfo(dtype).max)))
            continue
        step = math.ceil(source.shape[0] / _SAMPLES)
        samples = reader.on_host(source, range(step // 2, source.shape[0], step))
        spans.append(span_of(list(np.nan_to_num(samples, posinf=0, neginf=0))))
    return min(low for low, _ in spans), max(high for _, high in spans)


def _slabs(
    sources: Sequence[StoredVolume], counts: list[int], shifts: list[list[int]], reader: _Reader
) -> Iterator[Array]:
    for n, source in enumerate(sources):
        height, shared = source.shape[0], counts[n + 1]
        yield from reader.slabs(source, range(counts[n], height - shared), shifts[n])
        if not shared:
            continue
        # The weights are flat at both ends, where a cone beam's slices are worst.
        weights = np.sin(np.pi / 2 * (np.arange(shared, dtype=np.float32) + 0.5) / shared) ** 2
        fading = reader.slabs(source, range(height - shared, height), shifts[n])
        rising = reader.slabs(sources[n + 1], range(shared), shifts[n + 1])
        for part, old, new in zip(cut(range(shared), reader.length), fading, rising, strict=True):
            new -= old
            new *= reader.output.device.put(weights[part.start : part.stop, None, None])
            new += old
            yield new
