"""Choosing a dataset of an HDF5 file, and making its layout."""

import functools
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gdsbatch.formats.codecs import Filter
from gdsbatch.formats.codecs.bitshuffle import HEADER, Bitshuffle
from gdsbatch.formats.codecs.host import Decompress, Fletcher32, Unshuffle
from gdsbatch.formats.crosscheck import crosschecked, disagreement
from gdsbatch.formats.hdf5.chunks import check_lookups, with_chunks
from gdsbatch.formats.hdf5.files import explained, open_file, open_hdf5, read_indices
from gdsbatch.formats.hdf5.tree import MOST_DEPTH, follow, walk
from gdsbatch.formats.hdf5.virtual import check_open_files, resolve
from gdsbatch.formats.layout import Extents, Fallback, Layout, check_dtype, choose_dataset
from gdsbatch.formats.selection import Selection
from gdsbatch.runtime.errors import InputError, StorageError, reported_as
from gdsbatch.runtime.files import File
from gdsbatch.runtime.lazy import lazy_module, load

hdf5plugin = lazy_module("hdf5plugin")

_SHUFFLE, _FLETCHER32, _BITSHUFFLE = 2, 3, 32008
_COMPRESSORS = {
    1: "deflate",
    307: "bz2",
    32000: "lzf",
    32001: "blosc",
    32004: "lz4h5",
    32015: "zstd",
}
_INSIDE_BITSHUFFLE = {0: None, 2: "lz4", 3: "zstd"}


def find_dataset(file: h5py.File, name: str | None) -> h5py.Dataset:
    """The named dataset; with no name, `/exchange/data` or else the file's only dataset."""
    return _find(file, name)[1]


def _find(file: h5py.File, name: str | None) -> tuple[str, h5py.Dataset]:
    """The dataset with its path in `file`. Behind an external link, its own name is another."""
    wanted = name or "/exchange/data"
    if wanted.encode(errors="replace").decode() != wanted:
        raise InputError(f"`dataset=` must be a name in UTF-8, not {wanted!a}")
    with suppress(KeyError):
        if isinstance(found := follow(file, wanted), h5py.Dataset):
            return wanted, found
    nodes, whole = walk(file), Path("/", wanted)
    for step in map(str, (whole, *whole.parents)):
        if isinstance(link := nodes.get(step), h5py.ExternalLink):
            raise InputError(
                f"{file.filename}: {step} links to {link.path} in {link.filename}, "
                "which is missing or unreadable"
            )
    first_paths: dict[h5py.Dataset, str] = {}
    for path, node in nodes.items():
        if isinstance(node, h5py.Dataset):
            first_paths.setdefault(node, path)
    shapes = {path: node.shape or () for node, path in first_paths.items()}
    stacks = [path for path, shape in shapes.items() if len(shape) == 3]
    if not name and len(stacks) == 1 and len(shapes) > 1:
        # If the only 3-D dataset has missing sources, raise that error, which is more useful.
        hdf5_layout(Path(file.filename), stacks[0])
    chosen = choose_dataset(file.filename, name, shapes)
    return chosen, follow(file, chosen)


def hdf5_layout(path: Path, name: str | None) -> Layout:
    # Without a cache of chunks, HDF5 reads one element of an unfiltered chunk on its own.
    with open_hdf5(path, rdcc_nbytes=0) as file:
        place, dataset = _find(file, name)
        layout, is_comparable = _Layouts().make(path, place, dataset, name or dataset.name, 0)
        # HDF5's plugins and our own kernels take too long to load for a comparison.
        if not is_comparable or not all(map(_is_built_in, layout.filters)):
            return layout
        library = disagreement(functools.partial(_read, path.absolute(), place), "h5py")
        unit = layout.chunk_bytes if layout.filters else layout.stored.itemsize
        checked = crosschecked(layout, dataset.__getitem__, library, unit)
    if checked is not layout:
        check_open_files(checked)
    return checked


class _Layouts:
    """Makes the layouts of a dataset and of its sources, each once however often it is mapped."""

    def __init__(self) -> None:
        self._made: dict[tuple[Path, str], Layout] = {}

    def make(
        self, path: Path, place: str, dataset: h5py.Dataset, name: str, depth: int
    ) -> tuple[Layout, bool]:
        """The layout, and whether h5py's reading can be compared with it."""
        library = functools.partial(_read, path.absolute(), place)
        layout = own_layout(dataset, f"{path}::{name}", library)
        if not dataset.is_virtual:
            return layout, True
        if depth == MOST_DEPTH:
            raise InputError(f"{layout.name} nests virtual datasets over {MOST_DEPTH} deep")
        return resolve(dataset, layout, functools.partial(self._sources, depth=depth + 1))

    def _sources(self, path: Path, names: Iterable[str], depth: int) -> dict[str, Layout]:
        with explained(path):
            before, file = File.at(path), open_file(path)
            try:
                for name in names:
                    if (path, name) not in self._made:
                        layout, _ = self.make(path, *_find(file, name), name, depth)
                        self._made[path, name] = layout.read_since(before)
            except BaseException:
                file.close()
                raise
        # The file closes as its last reference goes. `close` would visit every open h5py object.
        return {name: self._made[path, name] for name in names}


def own_layout(dataset: h5py.Dataset, label: str, library: Any) -> Layout:
    shape, dtype = dataset.shape, dataset.dtype
    if shape is None:
        raise InputError(f"{label} is empty")
    check_dtype(dtype, label)
    # Behind an external link, the offsets belong to the linked file.
    home = File.at(dataset.file.filename)
    settings = dataset.id.get_create_plist()
    # Where HDF5 is told never to fill, h5py gives zeros whatever the fill value.
    is_filled = settings.get_fill_time() != h5py.h5d.FILL_TIME_NEVER or dataset.is_virtual
    fill = dataset.fillvalue if is_filled else dtype.type(0)
    chunks = dataset.chunks or tuple(max(n, 1) for n in shape)
    layout = Layout(label, shape, dtype, chunks, (home,), Extents.of([], [], []), fill=fill)
    filters = [settings.get_filter(index) for index in range(settings.get_nfilters())]
    supported = [_filter_for(code, values, dtype) for code, _, values, _ in filters]
    foreign = [each for each, known in zip(filters, supported, strict=True) if not known]
    reason = _why_not_direct(dataset, foreign, label)
    if dataset.chunks:
        layout = with_chunks(layout, dataset, len(filters))
    # get_offset() is not None for an unwritten dataset after a user block, so ask for the size.
    elif dataset.is_virtual or dataset.id.get_storage_size():
        layout = replace(
            layout, extents=Extents.of([0], dataset.id.get_offset() or 0, dataset.nbytes)
        )
    extents = layout.extents
    if not reason and (extents.size > home.size - extents.offset).any():
        raise InputError(f"{label} is cut short: its data run past the end of {home.path}")
    if dataset.chunks:
        check_lookups(layout, dataset)
    if reason:
        # h5py always read these rightly, so no correction of ours applies.
        return replace(layout, fallback=Fallback(library, "h5py", reason), revisions={})
    known = tuple(filter(None, supported))
    return replace(layout, filters=_with_stored_block_size(known, home, extents))


def _is_built_in(undo: Filter) -> bool:
    """Whether h5py has this filter without a plugin."""
    compressors = Decompress("deflate"), Decompress("lzf")
    return isinstance(undo, Unshuffle | Fletcher32) or undo in compressors


def _filter_for(code: int, values: tuple[int, ...], dtype: np.dtype) -> Filter | None:
    if code == _BITSHUFFLE:
        item, elements, inside = (*values, 0, 0, 0, 0, 0)[2:5]
        is_known = item and elements % 8 == 0 and inside in _INSIDE_BITSHUFFLE
        return Bitshuffle.of(item, elements, _INSIDE_BITSHUFFLE[inside]) if is_known else None
    if code in _COMPRESSORS:
        return Decompress(_COMPRESSORS[code])
    simple: dict[int, Filter] = {_SHUFFLE: Unshuffle(dtype.itemsize), _FLETCHER32: Fletcher32()}
    return simple.get(code)


def _with_stored_block_size(
    filters: tuple[Filter, ...], file: File, extents: Extents
) -> tuple[Filter, ...]:
    """A detector that writes chunks directly need not use the block size that it declares."""
    filtered = extents.offset[(extents.skipped == 0) & (extents.size >= HEADER.size)]
    match filters:
        case (Bitshuffle(inside="lz4") as only,) if len(filtered):
            header = np.fromfile(file.path, np.uint8, HEADER.size, offset=filtered[0])
            return (only.with_header(header),)
    return filters


def _why_not_direct(dataset: h5py.Dataset, foreign: list[Any], label: str) -> str | None:
    """Why h5py must read the dataset, or None. `foreign` are the filters that we cannot undo."""
    for code, _, _, name in foreign:
        if not h5py.h5z.filter_avail(code):
            with suppress(ImportError):
                load(hdf5plugin)  # Importing it registers its filters.
        if not h5py.h5z.filter_avail(code):
            raise InputError(
                f"{label} needs HDF5 filter {code} ({name.decode(errors='replace') or 'unnamed'}), "
                "which is not installed; point HDF5_PLUGIN_PATH at it"
            )
    if foreign:
        return f"HDF5 filter {foreign[0][0]}"
    if dataset.is_virtual:
        return "a virtual dataset whose parts differ in type, filters or shape"
    if dataset.external or dataset.id.get_create_plist().get_layout() == h5py.h5d.COMPACT:
        return "compact or external storage"
    if dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype, logical=True):
        return "a number format that needs converting"
    is_old = h5py.version.hdf5_version_tuple < (1, 14, 4)
    if is_old and dataset.chunks and dataset.file.userblock_size:
        return "chunks after a user block, whose addresses this HDF5 version misreports"
    return None


def _read(path: Path, name: str, selection: Selection) -> np.ndarray:
    with open_hdf5(path) as file, reported_as(StorageError, f"read {path}::{name}"):
        values = read_indices(follow(file, name), [axis.indices() for axis in selection.axes])
    return values.reshape(selection.shape)
