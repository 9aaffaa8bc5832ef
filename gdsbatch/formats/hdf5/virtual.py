"""HDF5's virtual datasets, resolved to their sources' bytes."""

import functools
import os
import resource
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from gdsbatch.formats.hdf5.files import locate, open_hdf5, read_indices
from gdsbatch.formats.hdf5.tree import follow
from gdsbatch.formats.layout import MOST_CHUNKS, Extents, Layout
from gdsbatch.formats.mosaic import Piece, assemble, piece_of, unwritten_frames
from gdsbatch.formats.selection import Selection
from gdsbatch.runtime.errors import InputError, StorageError, reported_as

# With the usual limit on open files, HDF5 gives fill values for sources beyond about this many.
_USUAL_MOST_FILES = 1000
_MANY_SOURCES = {"the reading of a virtual dataset with more sources than can be open at once": 1}

# A regular selection: its start, stride, count and block along each axis. `...` is everything,
# and None is any other selection.
_Runs = Any


class _Mapping(NamedTuple):
    """A source's file, dataset and selection, and the indices that it fills along each axis."""

    file: str
    name: str
    source: _Runs
    # None if the selection is irregular. Then `bounds` encloses it on the first axis.
    target: list[np.ndarray] | None
    bounds: tuple[slice, ...] = ()


def resolve(
    dataset: h5py.Dataset,
    whole: Layout,
    layouts_in: Callable[[Path, Collection[str]], dict[str, Layout]],
) -> tuple[Layout, bool]:
    """The layout of a virtual dataset, and whether HDF5's reading can be compared with it.

    The engines read it where one layout can describe the sources, and otherwise h5py does. Either
    way every source is opened first, because h5py would silently give fill values for a lost one.
    """
    if max(whole.shape, default=0) > MOST_CHUNKS:
        raise InputError(f"{whole.name} has an axis of over {MOST_CHUNKS}, which is the limit")
    home, mappings = Path(dataset.file.filename).absolute(), list(_mappings(dataset))
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for mapping in mappings:
        names[mapping.file][mapping.name] = None
    found = {file: home if file == "." else locate(file, home, "HDF5_VDS_PREFIX") for file in names}
    paths = {file: path or _beside(home, file, whole.name) for file, path in found.items()}
    layouts = {file: layouts_in(paths[file], names[file]) for file in names}
    in_order = dict.fromkeys((mapping.file, mapping.name) for mapping in mappings)
    sources = [layouts[file][name] for file, name in in_order]
    files = dict.fromkeys([*whole.files, *(file for each in sources for file in each.files)])
    revisions = {what: number for each in sources for what, number in each.revisions.items()}
    whole = replace(whole, files=tuple(files), holes="gaps", revisions=revisions)

    pieces = [_piece(mapping, layouts[mapping.file][mapping.name]) for mapping in mappings]
    regular = [piece for piece in pieces if piece]
    layout = assemble(whole, regular) if all(pieces) else None
    layout = layout or _by_frames(whole, mappings, pieces)
    moved = [file for file, path in found.items() if not path]
    if not layout.fallback:
        # HDF5 does not find a moved source, and reads on past the end of a short one.
        return layout, not moved and not any(piece.is_short for piece in regular)
    if not all(pieces):
        if moved:
            raise InputError(f"{whole.name} takes its data from {moved[0]}, which is missing")
        check_open_files(whole)
        return layout, False
    for source in sources:
        check_open_files(source)
    places = [(paths[mapping.file], mapping.name) for mapping in mappings]
    fallback = layout.fallback._replace(read=_PieceReader(whole, places, regular))
    revisions = _MANY_SOURCES if len(files) > _USUAL_MOST_FILES else {}
    return replace(layout, fallback=fallback, revisions=revisions), False


def _beside(home: Path, name: str, label: str) -> Path:
    """A source that was copied beside the virtual dataset's file, out of its folder."""
    if not (place := home.parent / Path(name).name).exists():
        raise InputError(f"{label} takes its data from {name}, which is missing")
    return place


def _piece(mapping: _Mapping, layout: Layout) -> Piece | None:
    source, target = _indices(mapping.source, layout.shape), mapping.target
    if source is None or target is None:
        return None
    if (axis := _unlimited_axis(mapping.source)) is not None and len(source) == len(target):
        length, target = min(len(source[axis]), len(target[axis])), list(target)
        source[axis], target[axis] = source[axis][:length], target[axis][:length]
    return piece_of(layout, source, target)


def _by_frames(whole: Layout, mappings: list[_Mapping], pieces: list[Piece | None]) -> Layout:
    """A layout for h5py to read, whose extents only show which frames were written."""
    is_written = np.zeros(whole.shape[:1], bool)
    for mapping, piece in zip(mappings, pieces, strict=True):
        target = piece.target if piece else mapping.target
        is_written[mapping.bounds if target is None else tuple(target[:1])] = True
    for piece in filter(None, pieces if whole.shape else ()):
        is_written[unwritten_frames(piece)] = False
    chunks = (1, *whole.chunks[1:])[: len(whole.shape)]
    return replace(whole, chunks=chunks, extents=Extents.of(np.flatnonzero(is_written), 0, 0))


def check_open_files(layout: Layout) -> None:
    """Refuse what HDF5 must read from more files than it can open, since it would not say so."""
    if len(layout.files) == 1:
        return
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    # A tenth is left for the files that are opened later, such as the output.
    needed = (len(layout.files) + len(os.listdir("/proc/self/fd"))) * 10 // 9
    if needed > limit:
        raise InputError(
            f"{layout.name} is mapped in a way that only HDF5 can read, and it would keep all "
            f"{len(layout.files)} files open. The limit is {limit}; "
            f"raise it with `ulimit -n {2 * needed}`"
        )


class _PieceReader:
    """Reads a virtual dataset through h5py, one source file at a time.

    HDF5 would keep them all open, and give fill values for any that it fails to open.
    """

    def __init__(
        self, whole: Layout, places: Sequence[tuple[Path, str]], pieces: Sequence[Piece]
    ) -> None:
        self._dtype, self._fill = whole.dtype, whole.fill
        self._parts = [
            (place, piece)
            for place, piece in zip(places, pieces, strict=True)
            if all(map(len, piece.target))
        ]
        # The first and the last index that each piece fills, as (pieces, axes, 2).
        ends = [[(each[0], each[-1]) for each in piece.target] for _, piece in self._parts]
        self._ends = np.array(ends, np.int64).reshape(len(ends), len(whole.shape), 2)

    def __call__(self, selection: Selection) -> np.ndarray:
        wanted = [axis.indices() for axis in selection.axes]
        values = np.full([len(each) for each in wanted], self._fill, self._dtype)
        is_near = np.ones(len(self._parts), bool)
        for axis, indices in enumerate(map(np.sort, wanted)):
            first, last = self._ends[:, axis].T
            is_near &= indices.searchsorted(first) < indices.searchsorted(last, "right")
        # In the order of the mappings, so that the last of two that overlap wins, as in HDF5.
        for number in np.flatnonzero(is_near):
            self._copy(*self._parts[number], wanted, values)
        return values.reshape(selection.shape)

    def _copy(
        self, place: tuple[Path, str], piece: Piece, wanted: list[np.ndarray], values: np.ndarray
    ) -> None:
        into, taken = [], []
        for indices, source, target in zip(wanted, piece.source, piece.target, strict=True):
            at = np.minimum(target.searchsorted(indices), len(target) - 1)
            into.append(hits := np.flatnonzero(target[at] == indices))
            taken.append(source[at[hits]])
        if not all(map(len, into)):
            return
        path, name = place
        own = [indices for axis, indices in enumerate(taken) if axis not in piece.added]
        with open_hdf5(path) as file, reported_as(StorageError, f"read {path}::{name}"):
            part = read_indices(follow(file, name).astype(self._dtype), own)
        values[np.ix_(*into)] = np.expand_dims(part, piece.added)


def _mappings(dataset: h5py.Dataset) -> Iterator[_Mapping]:
    # One at a time, since `virtual_sources` holds two open HDF5 objects for each mapping.
    settings, shape = dataset.id.get_create_plist(), dataset.shape
    for number in range(settings.get_virtual_count()):
        names = settings.get_virtual_filename(number), settings.get_virtual_dsetname(number)
        space = settings.get_virtual_vspace(number)
        if space.get_select_type() == h5py.h5s.SEL_NONE:
            continue
        source, runs = _runs(settings.get_virtual_srcspace(number)), _runs(space)
        target, axis = _indices(runs, shape), _unlimited_axis(runs)
        if target is None:
            first, last = space.get_select_bounds() or ((0,), (-1,))
            yield _Mapping(*_numbered(names, 0), source, None, (slice(first[0], last[0] + 1),))
        elif axis is None or _numbered(names, 0) == _numbered(names, 1):
            yield _Mapping(*_numbered(names, 0), source, target)
        else:
            # One mapping for a series of sources, numbered by block.
            block = runs[axis][3]
            for index in range(len(target[axis]) // block):
                part = [*target[:axis], target[axis][index * block :][:block], *target[axis + 1 :]]
                yield _Mapping(*_numbered(names, index), source, part)


def _numbered(names: tuple[str, str], block: int) -> tuple[str, str]:
    """A source's file and dataset, in whose names %b is the block's number and %% is %."""
    file, name = ("%".join(s.replace("%b", str(block)) for s in n.split("%%")) for n in names)
    return file, name


def _runs(space: Any) -> _Runs:
    kind = space.get_select_type()
    if kind == h5py.h5s.SEL_HYPERSLABS and space.is_regular_hyperslab():
        return tuple(zip(*space.get_regular_hyperslab(), strict=True))
    return ... if kind == h5py.h5s.SEL_ALL else None


def _unlimited_axis(runs: _Runs) -> int | None:
    listed = runs if isinstance(runs, tuple) else ()
    return next((axis for axis, run in enumerate(listed) if h5py.h5s.UNLIMITED in run[2:]), None)


def _indices(runs: _Runs, shape: tuple[int, ...]) -> list[np.ndarray] | None:
    """A selection's indices along each axis, or None if it is not their outer product."""
    runs = [(0, 1, 1, extent) for extent in shape] if runs is ... else runs
    if runs is None or len(runs) != len(shape):
        return None
    axes = []
    for (start, stride, count, block), extent in zip(runs, shape, strict=True):
        is_unlimited = h5py.h5s.UNLIMITED in (count, block)
        count = len(range(start, extent, stride)) if count == h5py.h5s.UNLIMITED else count
        block = max(extent - start, 0) if block == h5py.h5s.UNLIMITED else block
        if count * block > MOST_CHUNKS:
            return None
        indices = _run_indices(start, stride, count, block)
        axes.append(indices[indices < extent] if is_unlimited else indices)
    return axes


# Thousands of sources of whole frames then share their indices of rows and of columns.
@functools.lru_cache(maxsize=16)
def _run_indices(start: int, stride: int, count: int, block: int) -> np.ndarray:
    return np.add.outer(start + stride * np.arange(count), np.arange(block)).ravel()
