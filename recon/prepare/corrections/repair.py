"""Replacing pixels that hold no measurement."""

import numpy as np

from gdsbatch.toolkit import Array, device_of, in_threads, launch

# Larger values would overflow in the transforms.
_LARGEST = np.float32(1e30)
_SMALLEST_TRANSMISSION = np.float32(1e-30)


def repair(block: Array, is_transmission: bool) -> Array:
    """Interpolate bad pixels along their row, in place, and count them for each (view, row).

    A pixel is bad if it is not finite, or is a transmission that is not positive. A row with no
    good pixel becomes air.
    """
    device, (views, rows, columns) = device_of(block), block.shape
    counts = device.xp.empty((views, rows), np.int32)
    low = _SMALLEST_TRANSMISSION if is_transmission else -_LARGEST
    bounds = low, _LARGEST, np.float32(is_transmission)
    if device.is_gpu:
        arguments = block, counts, columns, *bounds
        launch(__package__, "repair.cu:repair", (views * rows,), (128,), *arguments)
    else:
        from recon.prepare.corrections.repair_cpu import repair as twin

        in_threads(twin, views * rows, block.reshape(-1, columns), counts.reshape(-1), *bounds)
    return counts
