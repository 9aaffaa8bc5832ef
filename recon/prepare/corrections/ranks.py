"""Sorting along views and filters across columns, on float32 (rows, columns, views)."""

from collections.abc import Callable

import numpy as np

from gdsbatch.toolkit import Array, Kernel, blocks_for, device_of, in_threads, lazy_module

stripes_cpu = lazy_module("recon.prepare.corrections.stripes_cpu")

_SORT = Kernel(__file__, "stripes.cu", "sort_lines")
_UNSORT = Kernel(__file__, "stripes.cu", "unsort_lines")
# The median keeps its window in registers, so it is compiled for a few window sizes.
_MEDIANS = {n: Kernel(__file__, "stripes.cu", "median", SLOTS=n) for n in (31, 63, 127, 255)}
# The longest line whose sort keys fit in every GPU's shared memory.
_MOST_SORTED = 8192


def sort_views(lines: Array) -> Array:
    """Sort in place, stably, and return the view that each value came from."""
    device, (rows, columns, views) = device_of(lines), lines.shape
    order = device.xp.empty(lines.shape, np.int32)
    if not device.is_gpu:
        flattened = lines.reshape(-1, views), order.reshape(-1, views)
        in_threads(_sort_keys, rows * columns, *flattened, most=64)
    elif views > _MOST_SORTED:
        # A sixteenth of a row at a time keeps the 64-bit keys small.
        for row in range(rows):
            for first in range(0, columns, step := blocks_for(columns, 16)):
                _sort_keys(first, first + step, lines[row], order[row])
    else:
        padded = max(1 << (views - 1).bit_length(), 64)
        arguments = {"lines": lines, "order": order, "views": views, "padded": padded}
        _SORT.launch((rows * columns,), (min(padded // 2, 256),), shared=8 * padded, **arguments)
    return order


def _sort_keys(start: int, stop: int, lines: Array, order: Array) -> None:
    """Sort lines `start:stop` by 64-bit keys: a value's bits above its index.

    That is stable, and far faster than a stable `argsort`. Adding zero turns -0.0 into 0.0, and
    flipping the bits of negative values makes floats compare as integers.
    """
    xp, part = device_of(lines).xp, lines[start:stop]
    bits = (part + np.float32(0)).view(np.int32)
    keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64) << 32
    keys |= xp.arange(part.shape[1])
    keys.sort(axis=1)
    order[start:stop] = keys & 0x7FFFFFFF
    part[...] = xp.take_along_axis(part, order[start:stop], axis=1)


def unsort_views(lines: Array, order: Array, out: Array) -> None:
    """Undo `sort_views`: write each value to `out` at the view that `order` gives."""
    rows, columns, views = lines.shape
    if device_of(lines).is_gpu:
        _UNSORT.launch((rows * columns,), (256,), lines=lines, order=order, out=out, views=views)
    else:
        for row in range(rows):
            np.put_along_axis(out[row], order[row], lines[row], axis=1)


def median_across(lines: Array, size: int) -> Array:
    """The running median of `size` columns, rounded up to odd. The edges are mirrored."""
    device, (rows, columns, views) = device_of(lines), lines.shape
    lines = device.xp.ascontiguousarray(lines)
    out, size = device.xp.empty_like(lines), min(size | 1, max(_MEDIANS))
    if device.is_gpu:
        kernel = _MEDIANS[min(slots for slots in _MEDIANS if slots >= size)]
        # The columns that one thread computes. With one view, fewer keep more of the GPU busy.
        stretch = 256 if views > 1 else 8
        grid = blocks_for(rows * views, 128), blocks_for(columns, stretch)
        shape = {"rows": rows, "columns": columns, "views": views}
        kernel.launch(grid, (128,), lines=lines, out=out, size=size, stretch=stretch, **shape)
    else:
        groups = rows * blocks_for(views, stripes_cpu.LANES)
        in_threads(stripes_cpu.median, groups, lines, out, size)
    return out


def median_of_lines(lines: Array) -> Array:
    """The median along the last axis, which is kept. Of two middle values it is the upper."""
    ordered = lines.copy(order="C")
    sort_views(ordered)
    return ordered[:, :, lines.shape[2] // 2, None].copy()


def median_of_rows(values: Array) -> Array:
    """The median over the columns, whose axis is kept."""
    return median_of_lines(values.transpose(0, 2, 1)).transpose(0, 2, 1)


def around(values: Array, reach: int, combine: Callable[..., Array]) -> Array:
    """Combine each column with those within `reach`, by a function such as `add` or `maximum`."""
    result = values.copy()
    for shift in range(1, reach + 1):
        combine(result[:, shift:], values[:, :-shift], out=result[:, shift:])
        combine(result[:, :-shift], values[:, shift:], out=result[:, :-shift])
    return result


def either_side(values: Array, distance: int) -> tuple[Array, Array]:
    """The values that lie `distance` columns to the left and to the right. The edges repeat."""
    xp, columns = device_of(values).xp, values.shape[1]
    padded = xp.pad(values, ((0, 0), (distance, distance), (0, 0)), mode="edge")
    return padded[:, :columns], padded[:, 2 * distance :]


def bends(values: Array, step: int = 1) -> Array:
    """The second difference over `step` columns. It is 0 near the edges."""
    result = device_of(values).xp.zeros_like(values)
    inner = result[:, step:-step]
    for part in (values[:, : -2 * step], values[:, 2 * step :]):
        inner += part
        inner -= values[:, step:-step]
    return result
