"""Comparing a few elements of a layout with what the format's own library reads.

A layout is our own reading of a file's index. If that is wrong, for a kind of file that we have
not met, the values look plausible and nothing else would notice.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gdsbatch.formats.codecs import decode
from gdsbatch.formats.layout import Fallback, Layout
from gdsbatch.runtime.sizes import MIB

# The most that is decoded to check one array. It takes a few milliseconds.
_BUDGET = MIB
# About how many times faster bytes are read than decompressed.
_READING_SPEEDUP = 8
# Where the samples lie, as a fraction of the stored chunks and of the elements in that chunk.
_SAMPLES = (0.62, 1.0, 0.27)


def crosschecked(
    layout: Layout, element: Callable[[tuple[int, ...]], Any], library: Fallback, unit: int
) -> Layout:
    """`layout`, or one that `library` reads if the two disagree.

    `element` reads one element through the library, which takes `unit` bytes of the array to do
    so. The larger that is, the fewer elements are compared.
    """
    if layout.fallback or not layout.shape or not math.prod(layout.shape):
        return layout
    cost = unit if layout.filters else unit // _READING_SPEEDUP
    for chunk, fraction in _samples(layout, _BUDGET // max(cost, 1)):
        index = _index_in(layout, chunk, fraction)
        try:
            # Ours comes first, since a library may not survive a chunk that our decoders reject.
            ours = _element(layout, chunk, index)
            theirs = np.asarray(element(index), layout.dtype)
        except Exception:  # Each library has errors of its own.
            # A damaged chunk is reported when it is read. The others can still be used.
            continue
        if not np.array_equal(ours, theirs, equal_nan=True):
            return replace(layout, filters=(), order=(), flips_sign=False, fallback=library)
    return layout


def disagreement(read: Callable[..., np.ndarray], library: str) -> Fallback:
    """The fallback for an array that fails the comparison."""
    return Fallback(read, library, f"a way of storing that gdsbatch reads otherwise than {library}")


def _samples(layout: Layout, most: int) -> Iterator[tuple[int, float]]:
    """The chunks to look into, by number, and how far into each."""
    stored = layout.extents.chunk
    for fraction in _SAMPLES[:most] if len(stored) else ():
        yield int(stored[round(fraction * (len(stored) - 1))]), fraction
    for hole in layout.some_holes(min(most, 1)):
        yield int(hole), _SAMPLES[0]


def _index_in(layout: Layout, chunk: int, fraction: float) -> tuple[int, ...]:
    corner = np.array(np.unravel_index(chunk, layout.grid)) * layout.chunks
    inside = np.minimum(layout.chunks, layout.shape - corner)
    into = np.unravel_index(round(fraction * (int(inside.prod()) - 1)), inside)
    return tuple((corner + into).tolist())


def _element(layout: Layout, chunk: int, index: tuple[int, ...]) -> np.ndarray:
    """The element that the engines would deliver."""
    (place,), (is_stored,) = layout.find(np.array([chunk]))
    if not is_stored:
        return np.array(layout.fill, layout.dtype)
    _, file, offset, size, skipped = (int(column[place]) for column in layout.extents)
    order, width = list(layout.order or range(len(index))), layout.stored.itemsize
    chunks = np.array(layout.chunks)
    start = width * int(np.ravel_multi_index((index % chunks)[order], chunks[order]))
    path = layout.files[file].path
    if not layout.filters:
        value = np.fromfile(path, layout.stored, 1, offset=offset + start)[0]
        return value ^ (1 << (8 * width - 1)) if layout.flips_sign else value
    data = np.fromfile(path, np.uint8, size, offset=offset)
    plain = decode(data, layout.filters, skipped, layout.chunk_bytes)
    return plain[start : start + width].view(layout.stored)[0]
