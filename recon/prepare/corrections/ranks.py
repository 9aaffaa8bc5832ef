"""Sorting along views and medians across columns, on float32 (rows, columns, views)."""

import numpy as np

from gdsbatch.toolkit import Array, blocks_for, device_of, in_threads, launch

# The longest line whose keys fit every GPU's shared memory.
_MOST_SORTED = 8192
# The windows that kernels/stripes.cu is compiled for.
WINDOWS = (31, 63, 127, 255)
_STRETCH = 256


def sort_views(lines: Array) -> Array:
    """Sort in place, stably, and return the view that each value came from."""
    device, (rows, columns, views) = device_of(lines), lines.shape
    order = device.xp.empty(lines.shape, np.int32)
    if not device.is_gpu:
        in_threads(
            _sort_keys, rows * columns, *(e.reshape(-1, views) for e in (lines, order)), most=64
        )
    elif views > _MOST_SORTED:
        for row in range(rows):
            for first in range(0, columns, step := blocks_for(columns, 16)):
                _sort_keys(first, first + step, lines[row], order[row])
    else:
        padded = max(1 << (views - 1).bit_length(), 64)
        grid, block = (rows * columns,), (min(padded // 2, 256),)
        arguments = lines, order, views, padded
        launch(__package__, "stripes.cu:sort_lines", grid, block, *arguments, shared=8 * padded)
    return order


def _sort_keys(start: int, stop: int, lines: Array, order: Array) -> None:
    """Keys of a value and its place sort stably, and far faster than a stable sort does."""
    xp, part = device_of(lines).xp, lines[start:stop]
    bits = (part + np.float32(0)).view(np.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64) << 32
    keys |= xp.arange(part.shape[1])
    keys.sort(axis=1)
    order[start:stop] = keys & 0x7FFFFFFF
    part[...] = xp.take_along_axis(part, order[start:stop], axis=1)


def unsort_views(lines: Array, order: Array, out: Array) -> None:
    if device_of(lines).is_gpu:
        grid, arguments = (lines.shape[0] * lines.shape[1],), (lines, order, out, lines.shape[2])
        launch(__package__, "stripes.cu:unsort_lines", grid, (256,), *arguments)
        return
    for row in range(len(lines)):
        np.put_along_axis(out[row], order[row], lines[row], axis=1)


def median_across(lines: Array, size: int) -> Array:
    """The running median of `size` columns, made odd. Columns are mirrored at the edges."""
    device, (rows, columns, views) = device_of(lines), lines.shape
    lines = device.xp.ascontiguousarray(lines)
    out, size = device.xp.empty_like(lines), min(size | 1, WINDOWS[-1])
    if device.is_gpu:
        kernel = f"stripes.cu:median_{next(slots for slots in WINDOWS if slots >= size)}"
        # With few lines, short stretches keep more of the GPU busy.
        stretch = _STRETCH if views > 1 else 8
        grid = blocks_for(rows * views, 128), blocks_for(columns, stretch)
        launch(__package__, kernel, grid, (128,), lines, out, *lines.shape, size, stretch)
    else:
        from recon.prepare.corrections.stripes_cpu import LANES, median

        in_threads(median, rows * blocks_for(views, LANES), lines, out, size)
    return out
