"""Zingers: single bright pixels, where a stray photon met the camera."""

import numpy as np

from gdsbatch.toolkit import Array, blocks_for, device_of, in_threads, launch


def remove_zingers(block: Array, rows: range, keep: range, fraction: float) -> Array:
    """Rows `keep` of transmission, with pixels this far above their 3 x 3 median set to it."""
    device, (views, _, columns) = device_of(block), block.shape
    out = device.xp.empty((views, len(keep), columns), np.float32)
    first, factor = keep.start - rows.start, np.float32(1 + fraction)
    if device.is_gpu:
        arguments = block, out, len(rows), columns, first, len(keep), factor
        grid = views, blocks_for(columns, 128)
        launch(__package__, "zingers.cu:remove_zingers", grid, (128,), *arguments)
    else:
        from recon.prepare.corrections.zingers_cpu import remove_zingers as twin

        in_threads(twin, views, block, out, first, factor)
    return out
