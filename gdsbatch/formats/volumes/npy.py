"""NumPy's `.npy`. Its header allows no other keys, so the record follows the array as JSON."""

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch.formats.volumes.base import (
    Description,
    Format,
    SliceMap,
    one_slot,
    own_record,
    padded_record,
    unless_damaged,
)
from gdsbatch.runtime.durable import reserve, write_at
from gdsbatch.runtime.sizes import BLOCK, MIB


def _end_of_array(volume: Description) -> int:
    return BLOCK + volume.shape[0] * volume.slice_bytes


class NpyFormat(Format):
    def space(self, volume: Description) -> int:
        return _end_of_array(volume) + MIB

    def lay_out(self, path: Path, volume: Description) -> None:
        # NumPy pads its own headers to 64 bytes, and the slices should start on a block.
        fields = {"descr": volume.dtype.str, "fortran_order": False, "shape": volume.stored_shape}
        start = np.lib.format.magic(1, 0) + struct.pack("<H", BLOCK - 10)
        path.write_bytes((start + repr(fields).encode()).ljust(BLOCK - 1) + b"\n")
        reserve(path, _end_of_array(volume) + len(padded_record(volume)))
        self.amend(path, volume)

    def places(self, path: Path, volume: Description) -> SliceMap:
        return one_slot(path, volume, BLOCK)

    def read_record(self, path: Path) -> dict[str, Any] | None:
        with unless_damaged(), path.open("rb") as file:
            np.lib.format.read_magic(file)
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            file.seek(math.prod(shape) * dtype.itemsize, 1)
            return own_record(file.read(16 * MIB))
        return None

    def amend(self, path: Path, volume: Description) -> None:
        end = _end_of_array(volume)
        write_at(path, end, padded_record(volume, path.stat().st_size - end))
