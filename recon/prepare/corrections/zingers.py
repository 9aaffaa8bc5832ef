"""Zingers: single bright pixels, where a stray X-ray photon hit the camera."""

import numpy as np

from gdsbatch.toolkit import Array, Kernel, blocks_for, device_of, in_threads, lazy_module

zingers_cpu = lazy_module("recon.prepare.corrections.zingers_cpu")

_REMOVE_ZINGERS = Kernel(__file__, "zingers.cu", "remove_zingers")


def remove_zingers(block: Array, rows: range, keep: range, fraction: float) -> Array:
    """Replace each pixel that exceeds its 3 x 3 median by more than `fraction` with that median.

    `block` is transmission, and holds the detector rows `rows`. The result holds the rows `keep`.
    """
    device, (views, _, columns) = device_of(block), block.shape
    out = device.xp.empty((views, len(keep), columns), np.float32)
    first, factor = keep.start - rows.start, np.float32(1 + fraction)
    if device.is_gpu:
        sizes = {"rows": len(rows), "columns": columns, "first": first, "kept": len(keep)}
        grid = views, blocks_for(columns, 128)
        _REMOVE_ZINGERS.launch(grid, (128,), block=block, out=out, factor=factor, **sizes)
    else:
        in_threads(zingers_cpu.remove_zingers, views, block, out, first, factor)
    return out
