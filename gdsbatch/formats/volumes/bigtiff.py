"""One BigTIFF with contiguous pages. Its OME-XML gives viewers the voxel size."""

import json
from pathlib import Path
from typing import Any

import tifffile

from gdsbatch.formats.volumes.base import (
    Description,
    Format,
    SliceMap,
    check_is_image_stack,
    one_slot,
    own_record,
    padded_record,
    unless_damaged,
)
from gdsbatch.formats.volumes.tiff_folder import page_options
from gdsbatch.runtime.durable import reserve, sync
from gdsbatch.runtime.sizes import MIB

# In the range that TIFF leaves to programs' own use.
_RECORD_TAG = 65351


class BigTiffFormat(Format):
    def space(self, volume: Description) -> int:
        check_is_image_stack(volume, "a TIFF")
        return volume.shape[0] * (volume.slice_bytes + 512) + MIB

    def lay_out(self, path: Path, volume: Description) -> None:
        metadata: dict[str, Any] = {"axes": "TZYX" if volume.time_points else "ZYX"}
        if voxel := volume.details.get("voxel_size"):
            for axis in "XYZ":
                metadata |= {f"PhysicalSize{axis}": voxel * 1000, f"PhysicalSize{axis}Unit": "µm"}
        # OME has no name for the other types, so tifffile's own description holds their metadata.
        is_ome = volume.dtype.name not in ("float16", "int64", "uint64")
        options: dict[str, Any] = page_options(volume) | {"metadata": metadata}
        if not is_ome:
            # Left to write it, tifffile would take a last axis of 1 for the samples of a pixel.
            description = json.dumps({"shape": volume.stored_shape, **metadata})
            options |= {"metadata": None, "description": description}
        with tifffile.TiffWriter(path, bigtiff=True, ome=is_ome) as writer:
            tags = [(_RECORD_TAG, "s", 0, padded_record(volume), True)]
            writer.write(shape=volume.stored_shape, extratags=tags, **options)
        reserve(path, path.stat().st_size)

    def places(self, path: Path, volume: Description) -> SliceMap:
        with tifffile.TiffFile(path) as file:
            first = file.pages.first.dataoffsets[0]
            last = file.pages[volume.shape[0] - 1].dataoffsets[0]
        if last != first + (volume.shape[0] - 1) * volume.slice_bytes:
            raise OSError("tifffile did not place the slices one after another")
        return one_slot(path, volume, first)

    def read_record(self, path: Path) -> dict[str, Any] | None:
        with unless_damaged(), tifffile.TiffFile(path) as file:
            return own_record(file.pages.first.tags[_RECORD_TAG].value)
        return None

    def amend(self, path: Path, volume: Description) -> None:
        with tifffile.TiffFile(path, mode="r+") as file:
            tag = file.pages.first.tags[_RECORD_TAG]
            # A record that has outgrown its place goes to the end of the file.
            tag.overwrite(padded_record(volume, tag.count - 1).decode(), erase=False)
        sync(path)
