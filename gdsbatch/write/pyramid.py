"""The coarser levels of an image pyramid."""

import numpy as np

from gdsbatch.runtime.device import Array, device_of


def halve(slices: Array) -> Array:
    """The mean of each 2 x 2 pixels of (slices, y, x). At an odd edge, of the pixels that exist."""
    xp, (count, height, width) = device_of(slices).xp, slices.shape
    shape = count, (height + 1) // 2, (width + 1) // 2
    total = xp.zeros(shape, np.promote_types(slices.dtype, np.float32))
    for down in (0, 1):
        for across in (0, 1):
            part = slices[:, down::2, across::2]
            total[:, : part.shape[1], : part.shape[2]] += part
    total[:, : height // 2] *= 0.5
    total[:, :, : width // 2] *= 0.5
    if slices.dtype.kind != "f":
        xp.rint(total, out=total)
    return total.astype(slices.dtype, copy=False)
