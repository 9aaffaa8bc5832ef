"""Copying boxes between staging buffers and arrays."""

import ctypes
from typing import Any

import numpy as np

from gdsbatch.runtime.device import Device
from gdsbatch.runtime.kernels import Kernel, blocks_for
from gdsbatch.runtime.lazy import lazy_module

scatter_cpu = lazy_module("gdsbatch.transport.scatter_cpu")
_SCATTER = Kernel(__file__, "scatter.cu", "scatter")

# The columns of a scatter table; scatter.cu says what they mean.
SOURCE, TARGET, COUNTS, STRIDES = 0, 1, slice(2, 5), 5
COLUMNS = 6

_ROWS_PER_LAUNCH = 8192
_THREADS = 256
_BYTES_PER_THREAD = 64
_BYTE_STRIDES = np.array([[0, 0, 1, 0, 0, 1]])
# On the CPU, this many copies are not worth loading Numba for.
_FEW = 64


def scatter(
    device: Device,
    table: np.ndarray,
    strides: np.ndarray,
    stored: np.dtype,
    flips_sign: bool = False,
) -> None:
    """Carry out a scatter table for elements stored as `stored`, on the current stream.

    With `flips_sign`, the top bit of each element is inverted too.
    """
    word = stored.itemsize // 2 if stored.kind == "c" else stored.itemsize
    swap = 0 if stored.isnative else word - 1
    flip = 0x80 if flips_sign else 0
    if not device.is_gpu:
        scatter_cpu.scatter(table, strides, stored.itemsize, swap, flip)
        return
    # Upload both tables at once, since each upload releases and retakes the GIL several times.
    both = device.xp.asarray(np.concatenate([table.ravel(), strides.ravel()]))
    for first in range(0, len(table), _ROWS_PER_LAUNCH):
        rows = table[first : first + _ROWS_PER_LAUNCH]
        outer, middle, inner = rows[:, COUNTS].T
        nbytes = int((outer * middle) @ inner) * stored.itemsize // len(rows)
        grid = (len(rows), min(blocks_for(nbytes + 1, _THREADS * _BYTES_PER_THREAD), 1024))
        tables = {"table": both[first * COLUMNS :], "strides": both[table.size :]}
        _SCATTER.launch(grid, (_THREADS,), **tables, size=stored.itemsize, swap=swap, flip=flip)


def copy_ranges(device: Device, sources: Any, targets: Any, sizes: Any) -> None:
    """Copy ranges of bytes between addresses on the device, on the current stream."""
    if not device.is_gpu and len(sizes) <= _FEW:
        for source, target, size in zip(sources, targets, sizes, strict=True):
            ctypes.memmove(int(target), int(source), int(size))
        return
    table = np.zeros((len(sizes), COLUMNS), np.int64)
    table[:, SOURCE], table[:, TARGET], table[:, COUNTS] = sources, targets, 1
    table[:, COUNTS.stop - 1] = sizes
    scatter(device, table, _BYTE_STRIDES, np.dtype(np.uint8))
