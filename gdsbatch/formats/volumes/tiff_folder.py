"""A folder of TIFFs, one per slice. Each is written in one piece: header block, pixels, padding."""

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
    unless_damaged,
)
from gdsbatch.runtime.durable import TEMPORARY, write_whole
from gdsbatch.runtime.many_files import reserve_all
from gdsbatch.runtime.sizes import BLOCK, MIB, round_up

RECORD = "gdsbatch.json"


def slice_names(first: int, count: int) -> list[str]:
    return [f"slice_{index:05d}.tif" for index in range(first, first + count)]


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
        return volume.shape[0] * (BLOCK + round_up(volume.slice_bytes)) + MIB

    def lay_out(self, path: Path, volume: Description) -> None:
        path.mkdir()
        # Write the record first: it identifies the other files as this program's.
        self.amend(path, volume)
        reserve_all(self.places(path, volume).paths, BLOCK + round_up(volume.slice_bytes))

    def places(self, path: Path, volume: Description) -> SliceMap:
        paths = (path / name for name in slice_names(volume.first_slice, volume.shape[0]))
        return file_per_slice(paths, volume.shape, volume.dtype, _header(volume))

    def read_record(self, path: Path) -> dict[str, Any] | None:
        with unless_damaged():
            return own_record((path / RECORD).read_bytes())
        return None

    def amend(self, path: Path, volume: Description) -> None:
        write_whole(path / RECORD, json.dumps(volume.record(), indent=2).encode() + b"\n")

    def own_names(self, record: dict[str, Any] | None) -> set[str]:
        names = [RECORD, *slice_names(record["first_slice"], record["shape"][0])] if record else []
        return {RECORD + TEMPORARY, *names}
