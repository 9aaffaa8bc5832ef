"""A folder of TIFFs, one per slice. Each is written in one piece: header block, pixels, padding.

A series has a subfolder for each time point, which is such a folder itself.
"""

import dataclasses
import io
import json
from pathlib import Path
from typing import Any

import tifffile

from gdsbatch.formats.volumes.base import (
    Description,
    Format,
    SliceMap,
    check_is_image_stack,
    file_per_slice,
    own_record,
    slice_names,
    slices_of,
    time_point_names,
    unless_damaged,
)
from gdsbatch.runtime.durable import TEMPORARY, sync, write_whole
from gdsbatch.runtime.many_files import reserve_all
from gdsbatch.runtime.sizes import BLOCK, MIB, round_up

RECORD = "gdsbatch.json"


def _slice_paths(record: dict[str, Any]) -> list[str]:
    names = slice_names(record["first_slice"], len(slices_of(record)))
    folders = time_point_names(record.get("time_points", 0))
    return [f"{folder}/{name}" for folder in folders for name in names] or names


def _write_record(folder: Path, volume: Description) -> None:
    write_whole(folder / RECORD, json.dumps(volume.record(), indent=2).encode() + b"\n")


class _Head(io.BytesIO):
    """An in-memory file that discards whatever is written past its first block."""

    def write(self, data: Any) -> int:
        if self.tell() < BLOCK:
            return super().write(data)
        self.seek(len(data), io.SEEK_CUR)
        return len(data)


def page_options(volume: Description) -> dict[str, Any]:
    """Keywords for tifffile that give each slice one block-aligned strip, and its resolution."""
    options: dict[str, Any] = {"dtype": volume.dtype, "photometric": "minisblack"}
    # The tags hold a ratio of 32-bit integers. Any other size is left to the record.
    if (voxel := volume.details.get("voxel_size")) and 2**-31 < 10 / voxel < 2**31:
        options |= {"resolution": (10 / voxel,) * 2, "resolutionunit": "CENTIMETER"}
    return {**options, "rowsperstrip": volume.shape[1], "align": BLOCK, "software": "gdsbatch"}


def _header(volume: Description) -> bytes:
    head, options = _Head(), page_options(volume)
    with tifffile.TiffWriter(head, bigtiff=volume.slice_bytes >= (1 << 32) - MIB) as writer:
        place = writer.write(shape=volume.shape[1:], metadata=None, returnoffset=True, **options)
    if place != (BLOCK, volume.slice_bytes):
        raise OSError(f"tifffile placed the pixels at {place}, not after one block")
    return head.getvalue()[:BLOCK].ljust(BLOCK, b"\0")


class TiffFolderFormat(Format):
    is_folder = True

    def space(self, volume: Description) -> int:
        check_is_image_stack(volume, "a folder of TIFFs")
        slices = volume.shape[0] * (BLOCK + round_up(volume.slice_bytes))
        return slices + 3 * BLOCK * volume.time_points + MIB

    def lay_out(self, path: Path, volume: Description) -> None:
        path.mkdir()
        # Write the record first: it identifies the other files as this program's.
        self.amend(path, volume)
        reserve_all(self.places(path, volume).paths, BLOCK + round_up(volume.slice_bytes))
        for name in time_point_names(volume.time_points):
            sync(path / name)

    def places(self, path: Path, volume: Description) -> SliceMap:
        paths = (path / name for name in _slice_paths(volume.record()))
        return file_per_slice(paths, volume.shape, volume.dtype, _header(volume))

    def read_record(self, path: Path) -> dict[str, Any] | None:
        with unless_damaged():
            return own_record((path / RECORD).read_bytes())
        return None

    def amend(self, path: Path, volume: Description) -> None:
        _write_record(path, volume)
        one = dataclasses.replace(volume, shape=volume.stored_shape[-3:], time_points=0)
        for number, name in enumerate(time_point_names(volume.time_points)):
            (path / name).mkdir(exist_ok=True)
            details = one.details | {"time_point": number}
            _write_record(path / name, dataclasses.replace(one, details=details))

    def own_names(self, record: dict[str, Any] | None) -> set[str]:
        if not record:
            return {RECORD + TEMPORARY}
        names = {RECORD, RECORD + TEMPORARY, *_slice_paths(record)}
        for folder in time_point_names(record.get("time_points", 0)):
            names |= {folder, f"{folder}/{RECORD}", f"{folder}/{RECORD}{TEMPORARY}"}
        return names
