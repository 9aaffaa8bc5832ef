"""Zarr 2 and 3, sharded or not: the library reads the metadata, and the engines the chunks."""

import functools
import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr

from gdsbatch.formats.codecs.host import Numcodec
from gdsbatch.formats.crosscheck import crosschecked, disagreement
from gdsbatch.formats.layout import (
    Extents,
    Fallback,
    Layout,
    choose_dataset,
    chunk_numbers,
    count_chunks,
)
from gdsbatch.formats.names import MOST_FILES
from gdsbatch.formats.selection import Selection
from gdsbatch.runtime.errors import InputError, reported_as, unreadable
from gdsbatch.runtime.files import File

_METADATA = ("zarr.json", ".zarray")
_LINKED_FOLDERS = {"the reading of Zarr chunks in linked folders": 1}
_ABSENT = np.uint64(2**64 - 1)


def find_array(path: Path, name: str | None) -> str:
    """The array's path in the store. By default an image's finest level, else as for HDF5."""
    with unreadable(path, "a Zarr store"):
        root = zarr.open(path, mode="r")
        if isinstance(root, zarr.Array):
            if name and name.strip("/"):
                raise InputError(f'{path} is one array, so it has no `dataset="{name}"`')
            return ""
        attributes = root.attrs.get("ome", root.attrs)
        if not name and "multiscales" in attributes:
            name = attributes["multiscales"][0]["datasets"][0]["path"]
        if isinstance(root.get((name or "exchange/data").strip("/")), zarr.Array):
            return (name or "exchange/data").strip("/")
        members = root.members(max_depth=8)
        shapes = {key: node.shape for key, node in members if isinstance(node, zarr.Array)}
    return choose_dataset(path, name, shapes)


def zarr_layout(path: Path, name: str | None) -> Layout:
    folder = path / find_array(path, name)
    with unreadable(folder, "a Zarr array"):
        # Before it is read, so that a later change cannot go unnoticed.
        home = [File.at(folder / each) for each in _METADATA if (folder / each).exists()][:1]
        array = zarr.open_array(folder, mode="r")
        shards = array.shards or array.chunks
        count_chunks(array.shape, array.chunks, str(folder))
        coordinates, files, is_linked = _stored_files(folder, array, shards)
        numbers = chunk_numbers(coordinates, array.shape, shards)
        extents = Extents.of(numbers, 0, [file.size for file in files], range(len(files)))
        layout = Layout(str(folder), array.shape, array.dtype, shards, (*files, *home), extents)
        revisions = _LINKED_FOLDERS if is_linked else {}
        layout = replace(layout, fill=array.fill_value or 0, holes="fill", revisions=revisions)
        metadata = array.metadata.to_dict()
        read = functools.partial(_read_with_zarr, folder.absolute())
        try:
            direct = _with_codecs(layout, metadata, coordinates)
        except NotImplementedError as error:
            return replace(layout, fallback=Fallback(read, "zarr", f"the codec {error}"))
    whole = direct.chunk_bytes
    if len(wrong := np.flatnonzero(direct.extents.size != whole)) and not direct.filters:
        file = direct.files[direct.extents.file[wrong[0]]]
        raise InputError(f"{file.path} is cut short or damaged: a chunk should have {whole} bytes")
    return crosschecked(direct, array.__getitem__, disagreement(read, "zarr"), whole)


def read_small(folder: Path, most: int) -> tuple[np.ndarray, dict[str, Any]]:
    """The values and the attributes of an array of at most `most` elements."""
    if math.prod(zarr_layout(folder, None).shape) > most:
        raise InputError(f"{folder} has over {most} elements, which is the limit")
    with unreadable(folder, "a Zarr array"):
        array = zarr.open_array(folder, mode="r")
        return array[...], dict(array.attrs)


def _stored_files(
    folder: Path, array: Any, chunks: tuple[int, ...]
) -> tuple[np.ndarray, list[File], bool]:
    """The chunk files that exist, their places in the grid, and whether any is in a linked folder.

    The folder is listed, since the full grid may be far larger than what is stored.
    """
    places, files, any_linked = [], [], False
    shape, key_of = array.shape, array.metadata.encode_chunk_key
    for key, path, is_linked in _entries(folder, key_of((0,) * len(shape)).split("/")):
        place = tuple(map(int, re.findall("[0-9]+", key)))[: len(shape)]
        # The library reads only the names that it would write, so any other file is a stray.
        if len(place) < len(shape) or key != key_of(place):
            continue
        if all(n * width < extent for n, width, extent in zip(place, chunks, shape, strict=True)):
            places.append(place)
            files.append(File.at(path))
            any_linked |= is_linked
        if len(files) > MOST_FILES:
            raise InputError(f"{folder} has over {MOST_FILES} files, which is the limit")
    return np.array(places, np.int64).reshape(len(files), len(shape)), files, any_linked


def _entries(
    folder: Path, example: list[str], prefix: str = "", is_linked: bool = False
) -> Iterator[tuple[str, str, bool]]:
    """The key and path of each file as deep as the key `example`, and whether a link led to it.

    A folder that cannot be listed is an error. Passing over it would turn its chunks into fill.
    """
    with reported_as(InputError, f"list the chunks in {folder}"):
        entries = list(os.scandir(folder))
    for entry in entries:
        if len(example) == 1:
            yield prefix + entry.name, entry.path, is_linked
        elif (entry.name == example[0] or entry.name.isdecimal()) and not entry.is_file():
            inside = f"{prefix}{entry.name}/"
            yield from _entries(Path(entry), example[1:], inside, is_linked or entry.is_symlink())


def _with_codecs(layout: Layout, metadata: dict[str, Any], coordinates: np.ndarray) -> Layout:
    if metadata["zarr_format"] == 2:
        codecs = [*(metadata["filters"] or ()), *filter(None, [metadata["compressor"]])]
        order = tuple(range(len(layout.shape)))[:: -1 if metadata["order"] == "F" else 1]
        return replace(layout, order=order, filters=tuple(map(_numcodec, codecs)))
    codecs = metadata["codecs"]
    if len(codecs) == 1 and codecs[0]["name"] == "sharding_indexed":
        layout = _unsharded(layout, codecs[0]["configuration"], coordinates)
        codecs = codecs[0]["configuration"]["codecs"]
    if codecs[0]["name"] == "transpose":
        layout = replace(layout, order=tuple(codecs[0]["configuration"]["order"]))
        codecs = codecs[1:]
    if codecs[0]["name"] != "bytes":
        raise NotImplementedError(codecs[0]["name"])
    is_big = codecs[0].get("configuration", {}).get("endian") == "big"
    filters = []
    for codec in codecs[1:]:
        # Zarr's own compressors need no settings to decode.
        is_foreign = codec["name"].startswith("numcodecs.")
        settings = codec.get("configuration", {}) if is_foreign else {}
        filters.append(_numcodec({**settings, "id": codec["name"].removeprefix("numcodecs.")}))
    stored = layout.stored.newbyteorder(">" if is_big else "<")
    return replace(layout, stored=stored, filters=tuple(filters))


def _numcodec(settings: dict[str, Any]) -> Numcodec:
    if settings["id"] == "pickle":
        raise InputError("a Zarr array with the pickle codec could run any code, so it is not read")
    if settings["id"] not in numcodecs.registry.codec_registry:
        raise NotImplementedError(settings["id"])
    return Numcodec(json.dumps(settings))


def _unsharded(layout: Layout, settings: dict[str, Any], shards: np.ndarray) -> Layout:
    """The layout of the chunks inside the shards, from each shard's index."""
    chunks, plain = tuple(settings["chunk_shape"]), settings["index_codecs"][0]
    checks = [codec["name"] for codec in settings["index_codecs"][1:]]
    if checks not in ([], ["crc32c"]) or plain.get("configuration") != {"endian": "little"}:
        raise NotImplementedError("of its shards' index")
    grid = np.array(layout.chunks) // chunks
    length = 16 * count_chunks(layout.chunks, chunks, layout.name) + 4 * len(checks)
    rows = [np.zeros((0, 3 + len(grid)), np.int64)]
    for number, (file, shard) in enumerate(zip(layout.files, shards, strict=False)):
        with unreadable(file.path, "a whole shard"), file.path.open("rb") as opened:
            opened.seek(0 if settings["index_location"] == "start" else file.size - length)
            data = opened.read(length)
            data = numcodecs.get_codec({"id": "crc32c"}).decode(data) if checks else data
            index = np.frombuffer(data, "<u8").reshape(*grid, 2)
            inner = np.argwhere(index[..., 0] != _ABSENT)
            inner = inner[((shard * grid + inner) * chunks < layout.shape).all(axis=1)]
            entries = index[tuple(inner.T)]
            if (entries.astype(float).sum(axis=1) > file.size).any():
                raise ValueError("its index points past its end")
        columns = entries.astype(np.int64), np.full(len(inner), number), shard * grid + inner
        rows.append(np.column_stack(columns))
    table = np.concatenate(rows)
    extents = Extents.of(chunk_numbers(table[:, 3:], layout.shape, chunks), *table.T[:3])
    return replace(layout, chunks=chunks, extents=extents)


def _read_with_zarr(folder: Path, selection: Selection) -> np.ndarray:
    with unreadable(folder, "a Zarr array"):
        array = zarr.open_array(folder, mode="r")
        values = array.oindex[tuple(axis.indices() for axis in selection.axes)]
    return values.reshape(selection.shape)
