"""A folder of TIFFs, one per slice. Each is written in one piece: header block, pixels, padding."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from gdsbatch.errors import InputError
from gdsbatch.outputs.base import Description, SliceMap, reserve, sync
from gdsbatch.sizes import BLOCK, MIB, round_up

RECORD = "gdsbatch.json"


def _names(first: int, count: int) -> list[str]:
    return [f"slice_{index:05d}.tif" for index in range(first, first + count)]


class _Head(io.BytesIO):
    """A file that forgets what lies past its first block."""

    def write(self, data: Any) -> int:
        if self.tell() < BLOCK:
            return super().write(data)
        self.seek(len(data), io.SEEK_CUR)
        return len(data)


def _header(volume: Description) -> bytes:
    voxel = volume.details.get("voxel_size")
    scale = {"resolution": (10 / voxel,) * 2, "resolutionunit": "CENTIMETER"} if voxel else {}
    head = _Head()
    with tifffile.TiffWriter(head, bigtiff=volume.slice_bytes >= (1 << 32) - MIB) as writer:
        place = writer.write(
            shape=volume.shape[1:],
            dtype=volume.dtype,
            photometric="minisblack",
            rowsperstrip=volume.shape[1],
            metadata=None,
            software="gdsbatch",
            align=BLOCK,
            returnoffset=True,
            **scale,  # type: ignore[arg-type]
        )
    if place != (BLOCK, volume.slice_bytes):
        raise OSError(f"tifffile placed the pixels at {place}, not after one block")
    return head.getvalue()[:BLOCK].ljust(BLOCK, b"\0")


class TiffFolderFormat:
    is_folder = True

    def space(self, volume: Description) -> int:
        if len(volume.shape) != 3 or volume.dtype.kind == "b":
            raise InputError(
                f"a folder of TIFFs holds numbers on three axes, not {volume.shape} {volume.dtype}"
            )
        return volume.shape[0] * (BLOCK + round_up(volume.slice_bytes)) + MIB

    def lay_out(self, path: Path, volume: Description) -> SliceMap:
        path.mkdir()
        # The record comes first: it is what shows that the other files are this program's.
        (path / RECORD).write_text(json.dumps(volume.record(), indent=2) + "\n")
        sync(path / RECORD)
        count = volume.shape[0]
        paths = tuple(path / name for name in _names(volume.first_slice, count))
        for each in paths:
            reserve(each, BLOCK + round_up(volume.slice_bytes))
        return SliceMap(
            shape=volume.shape,
            dtype=volume.dtype,
            paths=paths,
            files=np.arange(count),
            offsets=np.zeros(count, np.int64),
            slices_per_slot=1,
            padded=True,
            header=_header(volume),
        )

    def read_record(self, path: Path) -> dict[str, Any] | None:
        try:
            record = json.loads((path / RECORD).read_bytes())
        except (OSError, ValueError):
            return None
        return record if isinstance(record, dict) and record.get("program") == "gdsbatch" else None

    def own_names(self, record: dict[str, Any]) -> set[str]:
        return {RECORD, *_names(record["first_slice"], record["shape"][0])}
