"""HDF5: h5py says where the bytes are, and the engines fetch them."""

import errno
import functools
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gdsbatch.formats.codecs import Filter
from gdsbatch.formats.codecs.bitshuffle import HEADER, Bitshuffle
from gdsbatch.formats.codecs.host import Decompress, Fletcher32, Unshuffle
from gdsbatch.formats.layout import (
    Extents,
    Fallback,
    Layout,
    check_dtype,
    choose_dataset,
    chunk_numbers,
    count_chunks,
)
from gdsbatch.formats.selection import Selection
from gdsbatch.formats.virtual import resolve
from gdsbatch.runtime.errors import Error, InputError, StorageError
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
# How deep groups, links and virtual datasets are followed, and how many objects are searched.
MOST_DEPTH, MOST_NODES = 16, 1 << 16


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open a file for reading, with an `InputError` that says why when that fails."""
    try:
        with h5py.File(path, "r") as file:
            yield file
    except Error:
        raise
    except (OSError, RuntimeError, KeyError) as error:
        number = getattr(error, "errno", None)
        if number == errno.EAGAIN:
            reason = "it is locked by a program that is still writing it"
        elif number:
            reason = os.strerror(number)
        elif not h5py.is_hdf5(path):
            reason = "it is not an HDF5 file, nor named .tif, .npy or .mrc (raw needs `raw_shape=`)"
        else:
            reason = f"it is damaged or incomplete ({error})"
        raise InputError(f"cannot read {path}: {reason}") from error


def find_dataset(file: h5py.File, name: str | None) -> h5py.Dataset:
    """The named dataset; with no name, `/exchange/data` or else the file's only dataset."""
    wanted = name or "/exchange/data"
    if isinstance(found := file.get(wanted), h5py.Dataset):
        return found
    nodes = walk(file)
    if isinstance(link := nodes.get("/" + wanted.strip("/")), h5py.ExternalLink):
        raise InputError(
            f"{file.filename}: {wanted} links to {link.path} in {link.filename}, "
            "which is missing or unreadable"
        )
    datasets = {node: path for path, node in reversed(nodes.items()) if hasattr(node, "shape")}
    shapes = {path: node.shape or () for node, path in reversed(datasets.items())}
    stacks = [path for path, shape in shapes.items() if len(shape) == 3]
    if not name and len(stacks) == 1 and len(shapes) > 1:
        # If the only 3-D dataset has missing sources, raise that error, which is more useful.
        hdf5_layout(Path(file.filename), stacks[0])
    return nodes[choose_dataset(file.filename, name, shapes)]


def walk(file: h5py.File) -> dict[str, Any]:
    """Every group and dataset by its path, following links. A broken link maps to itself."""
    nodes: dict[str, Any] = {}
    waiting, seen = deque([("", file["/"])]), set()
    while waiting:
        path, group = waiting.popleft()
        for key in group:
            try:
                node = group[key]
            except (KeyError, OSError, RuntimeError):
                node = _dangling(group, key)
            nodes[f"{path}/{key}"] = node
            if len(nodes) > MOST_NODES:
                raise InputError(f"{file.filename} has over {MOST_NODES} objects; use `dataset=`")
            is_new = isinstance(node, h5py.Group) and node not in seen
            if is_new and path.count("/") < MOST_DEPTH:
                seen.add(node)
                waiting.append((f"{path}/{key}", node))
    return nodes


def _dangling(group: h5py.Group, key: str) -> Any:
    """Follow a chain of soft links, and return the link that is broken."""
    link = None
    with suppress(KeyError, OSError, RuntimeError):
        for _ in range(MOST_DEPTH):
            if not isinstance(link := group.get(key, getlink=True), h5py.SoftLink):
                break
            key = link.path
    return link


def hdf5_layout(path: Path, name: str | None) -> Layout:
    @functools.cache
    def opened(path: Path, name: str | None, depth: int) -> Layout:
        with open_hdf5(path) as file:
            dataset = find_dataset(file, name)
            layout = _own_layout(dataset, f"{path}::{name or dataset.name}")
            if not dataset.is_virtual:
                return layout
            if depth == MOST_DEPTH:
                raise InputError(f"{layout.name} nests virtual datasets over {MOST_DEPTH} deep")
            return resolve(dataset, layout, functools.partial(opened, depth=depth + 1))

    return opened(path, name, 0)


def _own_layout(dataset: h5py.Dataset, label: str) -> Layout:
    if dataset.shape is None:
        raise InputError(f"{label} is empty")
    check_dtype(dataset.dtype, label)
    chunks = dataset.chunks or tuple(max(n, 1) for n in dataset.shape)
    count_chunks(dataset.shape, chunks, label)
    # Behind an external link, the offsets belong to the linked file.
    home = File.at(dataset.file.filename)
    settings = dataset.id.get_create_plist()
    filters = [settings.get_filter(index) for index in range(settings.get_nfilters())]
    supported = [_filter_for(code, values, dataset.dtype) for code, _, values, _ in filters]
    foreign = [each for each, known in zip(filters, supported, strict=True) if not known]
    reason = _why_not_direct(dataset, foreign, label)
    extents = _extents(dataset, chunks)
    if len(extents.chunk) and not reason and (extents.offset + extents.size).max() > home.size:
        raise InputError(f"{label} is cut short: its data run past the end of {home.path}")
    layout = Layout(
        label, dataset.shape, dataset.dtype, chunks, (home,), extents, fill=dataset.fillvalue
    )
    if reason:
        reader = functools.partial(_read_with_h5py, home.path, dataset.name)
        return replace(layout, fallback=Fallback(reader, "h5py", reason))
    known = tuple(filter(None, supported))
    return replace(layout, filters=_with_stored_block_size(known, home, extents))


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


def _extents(dataset: h5py.Dataset, chunks: tuple[int, ...]) -> Extents:
    rows: list[tuple[int, ...]] = []
    if dataset.chunks:
        dataset.id.chunk_iter(
            lambda c: rows.append((c.byte_offset, c.size, c.filter_mask, *c.chunk_offset))
        )
    # get_offset() is not None for an unwritten dataset after a user block, so ask for the size.
    elif dataset.id.get_storage_size() or dataset.is_virtual:
        rows.append((dataset.id.get_offset() or 0, dataset.nbytes, 0, *[0] * dataset.ndim))
    table = np.array(rows, np.int64).reshape(len(rows), 3 + dataset.ndim)
    chunk = chunk_numbers(table[:, 3:] // np.array(chunks, np.int64), dataset.shape, chunks)
    return Extents.of(chunk, table[:, 0], table[:, 1], skipped=table[:, 2])


def _read_with_h5py(path: Path, name: str, selection: Selection) -> np.ndarray:
    # h5py accepts only ascending indices, so read those and reorder.
    key: list[Any] = []
    reorder: list[Any] = []
    for axis in selection.axes:
        if len(axis.starts) == 1:
            start = int(axis.starts[0])
            key.append(slice(start, start + axis.length * axis.step, axis.step))
            reorder.append(slice(None, None, -1 if axis.reverse else 1))
        else:
            rising, order = np.unique(axis.indices(), return_inverse=True)
            key.append(rising)
            reorder.append(order)
    with open_hdf5(path) as file:
        try:
            values = np.asarray(file[name][tuple(key)])
        except OSError as error:
            raise StorageError(f"cannot read {path}::{name}: {error}") from error
    return values[tuple(reorder)].reshape(selection.shape)
