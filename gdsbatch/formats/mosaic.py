"""Combining regions of several arrays into one layout, as a virtual dataset does.

Where the sources' chunks do not line up, uncompressed ones are cut into finer chunks that do.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gdsbatch.formats.layout import MOST_CHUNKS, Extents, Layout


class Piece(NamedTuple):
    """A region of one source. Along each axis, rising indices `source` go to `target`."""

    layout: Layout
    source: list[np.ndarray]
    target: list[np.ndarray]
    # The axes of length 1 that the source was given, to match the target.
    added: tuple[int, ...] = ()
    # Whether the source is shorter than was planned, which leaves a hole.
    is_short: bool = False


def piece_of(layout: Layout, source: list[np.ndarray], target: list[np.ndarray]) -> Piece | None:
    """Match a source's axes to the target's, adding axes of length 1. None if the shapes differ."""
    shape, chunks, source = list(layout.shape), list(layout.chunks), list(source)
    added = []
    for axis, indices in enumerate(target):
        is_longer = axis >= len(source) or len(source[axis]) > 1
        if len(source) < len(target) and len(indices) == 1 and is_longer:
            shape.insert(axis, 1)
            chunks.insert(axis, 1)
            source.insert(axis, np.zeros(1, np.int64))
            added.append(axis)
    if [len(each) for each in source] != [len(each) for each in target]:
        return None
    target, is_short = list(target), False
    for axis, extent in enumerate(shape):
        inside = source[axis].searchsorted(extent)
        is_short |= bool(inside < len(source[axis]))
        source[axis], target[axis] = source[axis][:inside], target[axis][:inside]
    layout = replace(layout, shape=tuple(shape), chunks=tuple(chunks))
    return Piece(layout, source, target, tuple(added), is_short)


def unwritten_frames(piece: Piece) -> np.ndarray:
    """The target's indices on its first axis for which the source lacks a chunk."""
    layout = piece.layout
    if layout.holes != "lost" or len(layout.extents.chunk) == math.prod(layout.grid):
        return np.zeros(0, np.int64)
    layers, *others = (
        each // width for each, width in zip(piece.source, layout.chunks, strict=True)
    )
    needed = np.ravel_multi_index(np.ix_(layers, *map(np.unique, others)), layout.grid)
    is_stored = layout.find(needed.ravel())[1].reshape(needed.shape)
    return piece.target[0][~is_stored.all(axis=tuple(range(1, needed.ndim)))]


def assemble(whole: Layout, pieces: Sequence[Piece]) -> Layout | None:
    """`whole` with the pieces' extents, or None if one layout cannot describe them."""
    pieces = [piece for piece in pieces if all(map(len, piece.source))]
    if not pieces:
        return replace(whole, extents=Extents.of([], [], []), fallback=None)
    first = pieces[0].layout
    kinds = {(p.layout.stored, p.layout.filters, bool(p.layout.fallback)) for p in pieces}
    chunks, is_intact = _common_chunks(whole.shape, pieces)
    if len(kinds) > 1 or first.dtype != whole.dtype or (first.filters and not is_intact):
        return None
    if math.prod(-(-n // c) for n, c in zip(whole.shape, chunks, strict=True)) > MOST_CHUNKS:
        return None
    files = {file: number for number, file in enumerate(whole.files)}
    tables, numbers = [], {}
    for piece in pieces:
        part = _piece_extents(piece, whole.shape, chunks)
        if piece.layout.fill != whole.fill and len(part.chunk) < _count(piece, chunks):
            return None
        # A source of many files may be mapped many times, and its pieces share the one tuple.
        if (source := id(piece.layout.files)) not in numbers:
            numbers[source] = np.array([files[file] for file in piece.layout.files])
        tables.append(part._replace(file=numbers[source][part.file]))
    chunk, file, offset, size, skipped = map(np.concatenate, zip(*tables, strict=True))
    extents = Extents.of(chunk, offset, size, file, skipped)
    if not np.diff(extents.chunk).all():
        return None
    # Even when a library must read it, the extents still show which parts were written.
    fallback = None
    if first.fallback and whole.fallback:
        fallback = whole.fallback._replace(reason=first.fallback.reason)
    whole = replace(whole, stored=first.stored, filters=first.filters, fallback=fallback)
    return replace(whole, chunks=chunks, extents=extents)


def _common_chunks(shape: tuple[int, ...], pieces: Sequence[Piece]) -> tuple[tuple[int, ...], bool]:
    """The largest chunk shape that is contiguous in every source, and whether it is their own."""
    chunks = [1] * len(shape)
    for axis in reversed(range(len(shape))):
        widths = {piece.layout.chunks[axis] for piece in pieces}
        common, is_intact = 0, len(widths) == 1
        for layout, source, target, *_ in pieces:
            into, to = source[axis] % layout.chunks[axis], target[axis]
            follows = (np.diff(source[axis]) == 1) & (np.diff(to) == 1) & (into[1:] > 0)
            starts, lasts = to[np.append(True, ~follows)], to[np.append(~follows, True)]
            edges = np.concatenate([starts, lasts + 1])
            common = int(np.gcd.reduce(edges[edges < shape[axis]], initial=common))
            is_intact &= bool((into == to % layout.chunks[axis]).all())
        if not is_intact or common % min(widths):
            chunks[axis] = common or shape[axis]
            return tuple(chunks), False
        chunks[axis] = min(widths)
    return tuple(chunks), True


def _count(piece: Piece, chunks: tuple[int, ...]) -> int:
    return math.prod(int((to % c == 0).sum()) for to, c in zip(piece.target, chunks, strict=True))


def _piece_extents(piece: Piece, shape: tuple[int, ...], chunks: tuple[int, ...]) -> Extents:
    layout = piece.layout
    ours = theirs = into = np.zeros(1, np.int64)
    for axis, (source, target) in enumerate(zip(piece.source, piece.target, strict=True)):
        width, is_corner = layout.chunks[axis], target % chunks[axis] == 0
        source, target = source[is_corner], target[is_corner]
        ours = np.add.outer(ours * -(-shape[axis] // chunks[axis]), target // chunks[axis]).ravel()
        theirs = np.add.outer(theirs * -(-layout.shape[axis] // width), source // width).ravel()
        into = np.add.outer(into * width, source % width).ravel()
    place, is_stored = layout.find(theirs)
    _, file, offset, size, skipped = (column[place[is_stored]] for column in layout.extents)
    if not layout.filters:
        size = np.full_like(size, math.prod(chunks) * layout.stored.itemsize)
    offset = offset + into[is_stored] * layout.stored.itemsize
    return Extents(ours[is_stored], file, offset, size, skipped)
