"""Copying boxes from a staging buffer into the result arrays."""

import numpy as np

from gdsbatch.runtime.device import Device
from gdsbatch.runtime.kernels import Kernel, blocks_for
from gdsbatch.runtime.lazy import lazy_module

scatter_cpu = lazy_module("gdsbatch.read.scatter_cpu")
_SCATTER = Kernel(__file__, "scatter.cu", "scatter")

# The columns of a scatter table; scatter.cu says what they mean.
SOURCE, TARGET, COUNTS, STRIDES = 0, 1, slice(2, 5), 5
COLUMNS = 6

_ROWS_PER_LAUNCH = 8192
_THREADS = 256
_ELEMENTS_PER_THREAD = 16


def scatter(device: Device, table: np.ndarray, strides: np.ndarray, stored: np.dtype) -> None:
    """Carry out a scatter table for elements stored as `stored`, and wait until it is done."""
    word = stored.itemsize // 2 if stored.kind == "c" else stored.itemsize
    swap = 0 if stored.isnative else word - 1
    if not device.is_gpu:
        scatter_cpu.scatter(table, strides, stored.itemsize, swap)
        return
    # Upload both tables at once, since each upload releases and retakes the GIL several times.
    both = device.xp.asarray(np.concatenate([table.ravel(), strides.ravel()]))
    for first in range(0, len(table), _ROWS_PER_LAUNCH):
        rows = table[first : first + _ROWS_PER_LAUNCH]
        elements = int(rows[:, COUNTS].prod(axis=1).mean())
        grid = (len(rows), min(blocks_for(elements, _THREADS * _ELEMENTS_PER_THREAD), 1024))
        tables = {"table": both[first * COLUMNS :], "strides": both[table.size :]}
        _SCATTER.launch(grid, (_THREADS,), **tables, size=stored.itemsize, swap=swap)
    device.synchronize()
