"""OME-Zarr 0.5: a chunk for each slice, and a pyramid that halves slices' height and width.

No level mixes slices, so that a slice can be written, or written again, on its own.
A series has a time axis before the others.
"""

import dataclasses
import itertools
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gdsbatch.formats.codecs import blosc
from gdsbatch.formats.volumes.base import (
    Description,
    Format,
    SliceMap,
    check_is_image_stack,
    file_per_slice,
    own_record,
    unless_damaged,
)
from gdsbatch.runtime.durable import TEMPORARY, sync, write_whole
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.many_files import reserve_all
from gdsbatch.runtime.sizes import BLOCK, MIB, format_size, round_up

_METADATA = "zarr.json"
# Levels are added until a slice is no wider than this.
_COARSEST = 256


def _level_shapes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    shapes = [tuple(shape)]
    while len(shapes) < 2 or max(shapes[-1][-2:]) > _COARSEST:
        shapes.append((*shape[:-2], *((n + 1) // 2 for n in shapes[-1][-2:])))
    return shapes


def _chunk_names(level: int, shape: tuple[int, ...]) -> list[str]:
    places = itertools.product(*(map(str, range(count)) for count in shape[:-2]))
    return [f"{level}/c.{'.'.join(place)}.0.0" for place in places]


def _multiscales(volume: Description) -> list[dict[str, Any]]:
    voxel = volume.details.get("voxel_size")
    unit, step = ({"unit": "millimeter"}, voxel) if voxel else ({}, 1.0)
    # The time between views is not known, so the time axis counts time points.
    time, datasets = bool(volume.time_points), []
    for level in range(len(_level_shapes(volume.shape))):
        across, shift = step * 2**level, step * (2**level - 1) / 2
        corner = [volume.first_slice * step, shift, shift]
        transformations = [
            {"type": "scale", "scale": [1.0] * time + [step, across, across]},
            {"type": "translation", "translation": [0.0] * time + corner},
        ]
        datasets.append({"path": str(level), "coordinateTransformations": transformations})
    axes = [{"name": "t", "type": "time"}] * time
    axes += [{"name": name, "type": "space", **unit} for name in "zyx"]
    return [{"name": "volume", "type": "mean", "axes": axes, "datasets": datasets}]


def _array_metadata(level: SliceMap, volume: Description) -> dict[str, Any]:
    """A level's `zarr.json`. Importing zarr for it would add a tenth to a job on fast storage."""
    codecs = [{"name": "bytes", "configuration": {"endian": sys.byteorder}}]
    if level.is_compressed:
        settings = blosc.settings(level.dtype) | {"blocksize": 0}
        codecs.append({"name": "blosc", "configuration": settings})
    leading, plane = volume.stored_shape[:-2], level.shape[1:]
    chunk = (1,) * len(leading) + plane
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": leading + plane,
        "data_type": level.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": level.dtype.type(0).item(),
        "codecs": codecs,
        "attributes": {},
        "dimension_names": list("tzyx"[-len(chunk) :]),
    }


class OmeZarrFormat(Format):
    is_folder, is_compressed = True, False
    notes = (
        "this is Zarr 3, which Fiji does not open; for Fiji, write a .tif or a folder of TIFFs",
    )

    def space(self, volume: Description) -> int:
        check_is_image_stack(volume, "an OME-Zarr")
        shapes = _level_shapes(volume.shape)
        return sum(z * round_up(y * x * volume.dtype.itemsize) for z, y, x in shapes) + MIB

    def lay_out(self, path: Path, volume: Description) -> None:
        path.mkdir()
        # Write the record first: it identifies the other files as this program's.
        self.amend(path, volume)
        for number, level in enumerate(self.places(path, volume).levels()):
            folder = path / str(number)
            folder.mkdir()
            write_whole(folder / _METADATA, json.dumps(_array_metadata(level, volume)).encode())
            reserve_all(() if level.is_compressed else level.paths, level.slice_bytes)
            sync(folder)

    def places(self, path: Path, volume: Description) -> SliceMap:
        places = None
        for level, shape in reversed(list(enumerate(_level_shapes(volume.shape)))):
            paths = (path / name for name in _chunk_names(level, volume.stored_shape))
            own = file_per_slice(paths, shape, volume.dtype)
            places = dataclasses.replace(own, coarser=places, is_compressed=self.is_compressed)
        assert places
        return places

    def read_record(self, path: Path) -> dict[str, Any] | None:
        with unless_damaged():
            return own_record((path / _METADATA).read_bytes(), "attributes", "gdsbatch")
        return None

    def amend(self, path: Path, volume: Description) -> None:
        ome = {"version": "0.5", "multiscales": _multiscales(volume)}
        attributes = {"ome": ome, "gdsbatch": volume.record()}
        group = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
        write_whole(path / _METADATA, json.dumps(group, indent=2).encode())

    def own_names(self, record: dict[str, Any] | None) -> set[str]:
        names = {_METADATA + TEMPORARY}
        for level, shape in enumerate(_level_shapes(record["shape"]) if record else ()):
            names |= {_METADATA, str(level), *_chunk_names(level, shape)}
            names |= {f"{level}/{_METADATA}", f"{level}/{_METADATA}{TEMPORARY}"}
        return names


class BloscZarrFormat(OmeZarrFormat):
    """Compressed OME-Zarr. A chunk's file exists only once it is complete."""

    is_compressed = True

    def space(self, volume: Description) -> int:
        """The worst-case size, when nothing compresses."""
        plain = super().space(volume)
        if volume.slice_bytes > blosc.LARGEST:
            raise InputError(
                f"`compress=True` takes slices of up to {format_size(blosc.LARGEST)}, and "
                f"these have {format_size(volume.slice_bytes)}"
            )
        return plain + BLOCK * volume.shape[0] * len(_level_shapes(volume.shape))

    def holds(self, places: SliceMap, indices: Iterable[int]) -> bool:
        folder = places.paths[0].parent
        return (folder / _METADATA).exists() and all(_is_whole(places.paths[n]) for n in indices)


def _is_whole(chunk: Path) -> bool:
    with chunk.open("rb") as file:
        return blosc.stated_length(file.read(blosc.HEADER)) == chunk.stat().st_size
