"""Moving each view by its own number of rows or columns."""

import numpy as np

from gdsbatch.toolkit import Array, device_of
from recon.prepare.corrections.resample import _cubic_taps


def shift_margin(shifts: np.ndarray) -> int:
    """The extra rows that `unshift_rows` needs above and below those that it returns."""
    return int(np.ceil(np.abs(shifts).max())) + 2


def unshift_rows(block: Array, rows: range, keep: range, shifts: np.ndarray) -> Array:
    """Rows `keep` of a block that holds `rows`, taken from `shifts` rows further down."""
    return _interpolated(block, np.array(keep) - rows.start + shifts[:, None], 1)


def unshift_columns(block: Array, shifts: np.ndarray) -> Array:
    return _interpolated(block, np.arange(block.shape[2]) + shifts[:, None], 2)


def _interpolated(block: Array, positions: np.ndarray, axis: int) -> Array:
    """`positions` along this axis has a row for each view. Edges repeat outwards."""
    device, lines = device_of(block), block.swapaxes(1, axis)
    views = device.xp.arange(len(block))[:, None]
    result = device.xp.zeros((*positions.shape, lines.shape[2]), np.float32)
    for index, weight in _cubic_taps(device.put(positions), lines.shape[1]):
        term = lines[views, index]
        term *= weight[:, :, None]
        result += term
    return device.xp.ascontiguousarray(result.swapaxes(1, axis))
