"""HDF5 output: h5py writes the metadata, and the engines write the slices into the space left."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gdsbatch.formats.volumes.base import Description, Format, SliceMap, one_slot
from gdsbatch.runtime.durable import reserve, sync
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.sizes import BLOCK, MIB, round_up

# Padding smaller slices would waste too much space, and HDF5 allows no larger chunk.
_PADDED_SLICES = range(2 * BLOCK, 1 << 32)


def _has_padded_slots(volume: Description) -> bool:
    return volume.slice_bytes % BLOCK != 0 and volume.slice_bytes in _PADDED_SLICES


class Hdf5Format(Format):
    def space(self, volume: Description) -> int:
        if not volume.dataset.strip("/."):
            raise InputError(f"{volume.dataset!r} is not a name for an HDF5 dataset")
        # A padded slice is a chunk, and each chunk has an entry in the index.
        padded = round_up(volume.slice_bytes) + 128
        return volume.shape[0] * (padded if _has_padded_slots(volume) else volume.slice_bytes) + MIB

    def lay_out(self, path: Path, volume: Description) -> None:
        padded = _has_padded_slots(volume)
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        # With any higher threshold, HDF5 would put small metadata in the slices' padding.
        aligned = {"alignment_threshold": 1, "alignment_interval": BLOCK}
        with h5py.File(path, "w", libver="earliest", locking=False, **aligned) as file:
            for key, value in volume.record().items():
                plain = value is not None and not isinstance(value, dict)
                file.attrs[key] = value if plain else json.dumps(value)
            if volume.decorate:
                volume.decorate(file)
            dataset = file.create_dataset(
                volume.dataset,
                volume.shape,
                volume.dtype,
                chunks=(1, *volume.shape[1:]) if padded else None,
                fill_time="never",
                dcpl=settings,
            )
            if units := volume.details.get("units"):
                dataset.attrs["units"] = units
            if voxel := volume.details.get("voxel_size"):
                dataset.attrs["element_size_um"] = [voxel * 1000] * 3
        reserve(path, round_up(path.stat().st_size))

    def places(self, path: Path, volume: Description) -> SliceMap:
        with h5py.File(path, "r", locking=False) as file:
            dataset = file[volume.dataset]
            if not dataset.chunks:
                return one_slot(path, volume, dataset.id.get_offset())
            offsets = _chunk_offsets(dataset)
        return SliceMap(volume.shape, volume.dtype, (path,), 0 * offsets, offsets, 1, padded=True)

    def read_record(self, path: Path) -> dict[str, Any] | None:
        try:
            with h5py.File(path, "r", locking=False) as file:
                if str(file.attrs.get("program")) != "gdsbatch":
                    return None
                return {key: _from_attribute(value) for key, value in file.attrs.items()}
        except (OSError, KeyError):
            return None

    def amend(self, path: Path, volume: Description) -> None:
        with h5py.File(path, "r+", locking=False) as file:
            for key, value in volume.record().items():
                if isinstance(value, float):
                    file.attrs.modify(key, value)
        sync(path)


def _from_attribute(value: Any) -> Any:
    if not isinstance(value, str):
        return np.asarray(value).tolist()
    with suppress(ValueError):
        return json.loads(value) if value == "null" or value.startswith("{") else value
    return value


def _chunk_offsets(dataset: h5py.Dataset) -> np.ndarray:
    offsets = np.zeros(len(dataset), np.int64)
    dataset.id.chunk_iter(lambda chunk: offsets.put(chunk.chunk_offset[0], chunk.byte_offset))
    if not offsets.all() or (offsets % BLOCK).any():
        raise OSError("HDF5 did not give every slice an aligned place")
    return offsets
