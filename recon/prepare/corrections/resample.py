"""Moving projections to another grid: binning, averaging rows, and undoing a detector's roll."""

import math
from typing import Any

import numpy as np

from gdsbatch.toolkit import Array, Kernel, blocks_for, device_of

_UNROLL = Kernel(__file__, "resample.cu", "unroll")
_AVERAGE_ROWS = Kernel(__file__, "resample.cu", "average_rows")
# The views that one thread resamples, as in resample.cu.
_RUN = 32


def bin_pixels(block: Array, down: int, across: int) -> Array:
    """Average `down` x `across` pixels, dropping what is left over."""
    views, rows, columns = block.shape[0], block.shape[1] // down, block.shape[2] // across
    binned = device_of(block).xp.zeros((views, rows, columns), np.float32)
    for row in range(down):
        for column in range(across):
            binned += block[:, row : rows * down : down, column : columns * across : across]
    binned *= np.float32(1 / (down * across))
    return binned


def average_rows(block: Array, rows: range, keep: range, taps: np.ndarray) -> Array:
    """Rows `keep` of a block that holds `rows`, filtered by `taps`. Edge rows repeat outwards."""
    if (device := device_of(block)).is_gpu:
        on_device = device.put(taps.astype(np.float32))
        return _launch(_AVERAGE_ROWS, block, rows, keep, taps=on_device, count=len(taps))
    result = np.zeros((block.shape[0], len(keep), block.shape[2]), np.float32)
    for shift, tap in enumerate(taps.tolist(), -(len(taps) // 2)):
        wanted = np.clip(np.array(keep) + shift, rows[0], rows[-1]) - rows[0]
        term = block.take(wanted, axis=1)
        term *= np.float32(tap)
        result += term
    return result


def roll_margin(shape: tuple[int, int], pivot: tuple[float, float], roll: float) -> int:
    """The extra rows that `unroll` needs above and below those that it returns."""
    down, across = (max(abs(at), abs(n - 1 - at)) for n, at in zip(shape, pivot, strict=True))
    return math.ceil(across * abs(math.sin(roll)) + down * (1 - math.cos(roll))) + 2


def unroll(
    block: Array, rows: range, keep: range, pivot: tuple[float, float], roll: float
) -> Array:
    """Undo a detector's roll about `pivot` (row, column), and return the rows `keep`.

    Interpolation is cubic (Keys 1981), since linear would blur visibly.
    """
    (views, _, columns), cos, sin = block.shape, math.cos(roll), math.sin(roll)
    if device_of(block).is_gpu:
        place = {"pivot_row": pivot[0] - rows.start, "pivot_column": pivot[1]}
        return _launch(_UNROLL, block, rows, keep, cosine=cos, sine=sin, **place)
    v = np.arange(keep.start, keep.stop)[:, None] - pivot[0]
    u = np.arange(columns) - pivot[1]
    down = _cubic_taps(pivot[0] + u * sin + v * cos - rows.start, len(rows))
    across = _cubic_taps(pivot[1] + u * cos - v * sin, columns)
    frames = block.reshape(views, -1)
    result = np.zeros((views, len(keep), columns), np.float32)
    for row, row_weight in down:
        for column, column_weight in across:
            term = frames.take(row * columns + column, axis=1)
            term *= row_weight * column_weight
            result += term
    return result


def _launch(kernel: Kernel, block: Array, rows: range, keep: range, **others: Any) -> Array:
    xp, (views, _, columns) = device_of(block).xp, block.shape
    out = xp.empty((views, len(keep), columns), np.float32)
    kernel.launch(
        (blocks_for(columns, 128), len(keep), blocks_for(views, _RUN)), (128,),
        block=xp.ascontiguousarray(block), out=out, views=views, rows=len(rows), columns=columns,
        top=keep.start - rows.start, **others,
    )  # fmt: skip
    return out


def _cubic_taps(position: Array, extent: int) -> list[tuple[Array, Array]]:
    """The four indices and weights that interpolate at each position. Edges repeat outwards."""
    floor = device_of(position).xp.floor(position)
    t, index = (position - floor).astype(np.float32), floor.astype(np.int64)
    weights = (
        ((2 - t) * t - 1) * t / 2,
        ((3 * t - 5) * t * t + 2) / 2,
        ((4 - 3 * t) * t + 1) * t / 2,
        (t - 1) * t * t / 2,
    )
    return [((index + n).clip(0, extent - 1), weight) for n, weight in enumerate(weights, -1)]
