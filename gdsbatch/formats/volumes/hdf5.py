"""HDF5 output: h5py writes the metadata, and the engines write the slices into the space left."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gdsbatch.formats.volumes.base import Description, Format, SliceMap, one_slot, unless_damaged
from gdsbatch.runtime.durable import reserve, sync
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.sizes import BLOCK, MIB, round_up

# Padding smaller slices would waste too much space, and HDF5 allows no larger chunk.
_PADDED_SLICES = range(2 * BLOCK, 1 << 32)
_MOST_AXES = 32


@contextmanager
def _opened(path: Path, mode: str, **settings: Any) -> Iterator[h5py.File]:
    """HDF5 reports a failed system call as a dump of its own state. Only the cause is kept."""
    try:
        with h5py.File(path, mode, locking=False, **settings) as file:
            yield file
    except (OSError, RuntimeError, ValueError, KeyError) as error:
        if not (found := re.search(r"errno = ([1-9]\d*)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1]))) from error


def _is_dataset_name(name: object) -> bool:
    if not isinstance(name, str) or not name.isprintable() or name.endswith("/"):
        return False
    return bool(name) and not {".", ".."} & set(name.removeprefix("./").split("/"))


def _has_padded_slots(volume: Description) -> bool:
    return volume.slice_bytes % BLOCK != 0 and volume.slice_bytes in _PADDED_SLICES


class Hdf5Format(Format):
    def space(self, volume: Description) -> int:
        if not _is_dataset_name(volume.dataset):
            raise InputError(f"{volume.dataset!r} is not a name for an HDF5 dataset")
        if len(volume.shape) > _MOST_AXES:
            raise InputError(f"HDF5 holds up to {_MOST_AXES} axes, not {len(volume.shape)}")
        # A padded slice is a chunk, and each chunk has an entry in the index.
        padded = round_up(volume.slice_bytes) + 128
        return volume.shape[0] * (padded if _has_padded_slots(volume) else volume.slice_bytes) + MIB

    def lay_out(self, path: Path, volume: Description) -> None:
        shape, leading = volume.stored_shape, (1, 1) if volume.time_points else (1,)
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        # With any higher threshold, HDF5 would put small metadata in the slices' padding.
        aligned = {"alignment_threshold": 1, "alignment_interval": BLOCK}
        with _opened(path, "w", libver="earliest", **aligned) as file:
            for key, value in volume.record().items():
                file.attrs[key] = _as_attribute(value)
            if volume.decorate:
                volume.decorate(file)
            dataset = file.create_dataset(
                volume.dataset,
                shape,
                volume.dtype,
                chunks=(*leading, *volume.shape[1:]) if _has_padded_slots(volume) else None,
                fill_time="never",
                dcpl=settings,
            )
            dataset.attrs.update(volume.attributes)
            if units := volume.details.get("units"):
                dataset.attrs["units"] = units
            if voxel := volume.details.get("voxel_size"):
                dataset.attrs["element_size_um"] = [voxel * 1000] * 3
        reserve(path, round_up(path.stat().st_size))

    def places(self, path: Path, volume: Description) -> SliceMap:
        with _opened(path, "r") as file:
            dataset = file[volume.dataset]
            if not dataset.chunks:
                return one_slot(path, volume, dataset.id.get_offset())
            offsets = _chunk_offsets(dataset)
        return SliceMap(volume.shape, volume.dtype, (path,), 0 * offsets, offsets, 1, padded=True)

    def read_record(self, path: Path) -> dict[str, Any] | None:
        with unless_damaged(), _opened(path, "r") as file:
            if str(file.attrs.get("program")) == "gdsbatch":
                return {key: _from_attribute(value) for key, value in file.attrs.items()}
        return None

    def amend(self, path: Path, volume: Description) -> None:
        with _opened(path, "r+") as file:
            for key, value in volume.record().items():
                if key not in file.attrs or _from_attribute(file.attrs[key]) != value:
                    file.attrs[key] = _as_attribute(value)
        sync(path)


def _as_attribute(value: Any) -> Any:
    if isinstance(value, str):
        # HDF5's text is UTF-8, and a file's name need not be.
        return value.encode(errors="backslashreplace").decode()
    is_texts = isinstance(value, list) and all(isinstance(each, str) for each in value)
    return json.dumps(value) if value is None or isinstance(value, dict) or is_texts else value


def _from_attribute(value: Any) -> Any:
    if not isinstance(value, str):
        return np.asarray(value).tolist()
    if value in ("null", "[]") or value.startswith(("{", '["')):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _chunk_offsets(dataset: h5py.Dataset) -> np.ndarray:
    offsets = np.zeros(np.floor_divide(dataset.shape, dataset.chunks), np.int64)

    def note(chunk: Any) -> None:
        # A chunk is one slice, so where it begins is also its place in the grid of chunks.
        offsets[chunk.chunk_offset] = chunk.byte_offset

    dataset.id.chunk_iter(note)
    if not offsets.all() or (offsets % BLOCK).any():
        raise OSError("HDF5 did not give every slice an aligned place")
    return offsets.ravel()
