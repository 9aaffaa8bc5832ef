"""HDF5's virtual datasets, resolved to their sources' bytes."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gdsbatch.formats.layout import MOST_CHUNKS, Extents, Layout
from gdsbatch.formats.mosaic import Piece, assemble, piece_of
from gdsbatch.runtime.errors import InputError


def resolve(dataset: h5py.Dataset, whole: Layout, opened: Callable[[Path, str], Layout]) -> Layout:
    """The layout of a virtual dataset in terms of its source files, where one layout can say it.

    Otherwise h5py reads it. Either way every source is opened first, because h5py would silently
    return fill values for a missing one.
    """
    if max(whole.shape, default=0) > MOST_CHUNKS:
        raise InputError(f"{whole.name} has an axis of over {MOST_CHUNKS}, which is the limit")
    home, files = Path(dataset.file.filename), dict.fromkeys(whole.files)
    pieces: list[Piece | None] = []
    is_mapped = np.zeros(whole.shape[:1], bool)
    for file_name, name, space, target, bounds in _mappings(dataset):
        layout = opened(_locate(file_name, home, whole.name), name)
        files |= dict.fromkeys(layout.files)
        source = _indices(space, layout.shape)
        if source is None or target is None:
            is_mapped[bounds] = True
            pieces.append(None)
            continue
        if (axis := _unlimited_axis(space)) is not None and len(source) == len(target):
            length = min(len(source[axis]), len(target[axis]))
            source[axis], target[axis] = source[axis][:length], target[axis][:length]
        pieces.append(piece := piece_of(layout, source, target))
        is_mapped[tuple((piece.target if piece else target)[:1])] = True
    whole = replace(whole, files=tuple(files), holes="gaps")
    if all(pieces) and (direct := assemble(whole, [piece for piece in pieces if piece])):
        return direct
    chunks = (1, *whole.chunks[1:])[: len(whole.shape)]
    return replace(whole, chunks=chunks, extents=Extents.of(np.flatnonzero(is_mapped), 0, 0))


def _mappings(dataset: h5py.Dataset) -> Iterator[tuple[str, str, Any, Any, tuple[slice, ...]]]:
    """For each source: its file, dataset name and selection, and the target indices.

    If the target is irregular its indices are None, and the last item bounds it on the first axis.
    """
    for space, file_name, name, source in dataset.virtual_sources():
        target, axis = _indices(space, dataset.shape), _unlimited_axis(space)
        if target is None:
            first, last = space.get_select_bounds() or ((0,), (-1,))
            yield file_name, name, source, None, (slice(first[0], last[0] + 1),)
        elif axis is None or "%b" not in file_name + name:
            yield file_name.replace("%%", "%"), name.replace("%%", "%"), source, target, ()
        else:
            # One mapping for a series of sources, numbered by block.
            block = space.get_regular_hyperslab()[3][axis]
            for number in range(len(target[axis]) // block):
                part = [*target[:axis], target[axis][number * block :][:block], *target[axis + 1 :]]
                names = (each.replace("%b", str(number)) for each in (file_name, name))
                yield next(names), next(names), source, part, ()


def _is_regular(space: Any) -> bool:
    return space.get_select_type() == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab()


def _unlimited_axis(space: Any) -> int | None:
    runs = zip(*space.get_regular_hyperslab()[2:], strict=True) if _is_regular(space) else ()
    return next((axis for axis, run in enumerate(runs) if h5py.h5s.UNLIMITED in run), None)


def _indices(space: Any, shape: tuple[int, ...]) -> list[np.ndarray] | None:
    """A selection's indices along each axis, or None if it is not their outer product."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        runs = [(0, 1, 1, extent) for extent in shape]
    elif _is_regular(space):
        runs = list(zip(*space.get_regular_hyperslab(), strict=True))
    else:
        return None
    axes = []
    for (start, stride, count, block), extent in zip(runs, shape, strict=False):
        is_unlimited = h5py.h5s.UNLIMITED in (count, block)
        count = len(range(start, extent, stride)) if count == h5py.h5s.UNLIMITED else count
        block = max(extent - start, 0) if block == h5py.h5s.UNLIMITED else block
        if count * block > MOST_CHUNKS:
            return None
        indices = np.add.outer(start + stride * np.arange(count), np.arange(block)).ravel()
        axes.append(indices[indices < extent] if is_unlimited else indices)
    return axes if len(runs) == len(shape) else None


def _locate(name: str, home: Path, label: str) -> Path:
    if name == ".":
        return home
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(home.parent))
    places = [Path(prefix, Path(name).name) for prefix in prefixes.split(":") if prefix]
    for place in (home.parent / name, *places, home.parent / Path(name).name, Path(name)):
        if place.exists():
            return place
    raise InputError(f"{label} takes its data from {name}, which is missing")
