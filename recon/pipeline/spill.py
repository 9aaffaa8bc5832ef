"""An earlier pass by rows, for corrections that need all views when the sweeps take only some."""

import math
import os
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gdsbatch import StorageError, to_numpy
from gdsbatch.toolkit import Array, Device, format_size, reported_as
from recon.prepare.row_stream import cut


class Spill(NamedTuple):
    """The views and rows that are kept, and the rows in each block of that pass."""

    views: slice
    rows: range
    block: int


class SpilledViews:
    """Corrected views in a file that has no name, so that it goes however the process ends."""

    def __init__(self, spill: Spill, columns: int, blocks: Iterator[Array], device: Device) -> None:
        self._spill, self._device = spill, device
        shape = spill.views.stop - spill.views.start, len(spill.rows), columns
        size, folder = 4 * math.prod(shape), tempfile.gettempdir()
        action = (
            f"keep {format_size(size)} of corrected views in {folder} (TMPDIR chooses the place)"
        )
        with reported_as(StorageError, action), tempfile.TemporaryFile() as file:
            # Without this, a full disk would end the process with SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)
            self._views = np.memmap(file, np.float32, "r+", shape=shape)
        for rows, block in zip(cut(range(shape[1]), spill.block), blocks, strict=True):
            self._views[:, rows.start : rows.stop] = to_numpy(block)

    def blocks(self, views: slice, rows: range, length: int) -> Iterator[Array]:
        first, top = self._spill.views.start, self._spill.rows.start
        group = self._views[views.start - first : views.stop - first]
        for part in cut(rows, length):
            yield self._device.put(np.array(group[:, part.start - top : part.stop - top]))
