"""Replacing pixels that hold no measurement."""

import numpy as np

from gdsbatch.toolkit import Array, Kernel, device_of, in_threads, lazy_module

repair_cpu = lazy_module("recon.prepare.corrections.repair_cpu")

_REPAIR = Kernel(__file__, "repair.cu", "repair")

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
    # Air has a transmission of 1, and an attenuation of 0.
    air = np.float32(is_transmission)
    if device.is_gpu:
        arguments = {"lines": block, "counts": counts, "width": columns}
        _REPAIR.launch((views * rows,), (128,), low=low, high=_LARGEST, blank=air, **arguments)
    else:
        lines = block.reshape(-1, columns)
        in_threads(repair_cpu.repair, len(lines), lines, counts.reshape(-1), low, _LARGEST, air)
    return counts
