"""The coarser levels of an image pyramid."""

import functools
from typing import Any

import numpy as np

from gdsbatch.runtime.device import Array, device_of
from gdsbatch.runtime.lazy import lazy_module

cupy = lazy_module("cupy")


def levels_of(slices: Array, count: int) -> list[Array]:
    """Contiguous slices, and then `count - 1` levels that are each half as high and wide."""
    levels = [slices]
    while len(levels) < count:
        levels.append(halve(levels[-1]))
    return levels


def halve(slices: Array) -> Array:
    """The mean of each 2 x 2 pixels of (slices, y, x). At an odd edge, of the pixels that exist."""
    count, height, width = slices.shape
    shape = count, (height + 1) // 2, (width + 1) // 2
    exact = np.promote_types(slices.dtype, np.float32)
    if device_of(slices).is_gpu:
        kernel = _halving("float" if exact == np.float32 else "double", slices.dtype.kind != "f")
        return kernel(slices, height, width, cupy.empty(shape, slices.dtype))
    total = np.zeros(shape, exact)
    for down in (0, 1):
        for across in (0, 1):
            part = slices[:, down::2, across::2]
            total[:, : part.shape[1], : part.shape[2]] += part
    total[:, : height // 2] *= 0.5
    total[:, :, : width // 2] *= 0.5
    if slices.dtype.kind != "f":
        np.rint(total, out=total)
    return total.astype(slices.dtype, copy=False)


@functools.cache
def _halving(exact: str, rounds: bool) -> Any:
    """`halve` in one launch. CuPy compiles it for each type of slice, as a `.cu` file cannot be."""
    code = f"""
        const long long across = (width + 1) / 2, down = (height + 1) / 2, line = i / across;
        const long long x = 2 * (i - line * across), y = 2 * (line % down);
        const long long at = (line / down * height + y) * width + x;
        const bool has_right = x + 1 < width, has_below = y + 1 < height;
        {exact} total = ({exact})fine[at];
        if (has_right) total += ({exact})fine[at + 1];
        if (has_below) total += ({exact})fine[at + width];
        if (has_right && has_below) total += ({exact})fine[at + width + 1];
        total /= (1 + has_right) * (1 + has_below);
        coarse = (T){"rint" * rounds}(total);
    """
    return cupy.ElementwiseKernel(
        "raw T fine, int64 height, int64 width", "T coarse", code, "halve"
    )
