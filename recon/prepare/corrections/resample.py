"""Moving projections to another grid: binning, averaging rows, and undoing a detector's roll."""

import math

import numpy as np

from gdsbatch.toolkit import Array, device_of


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
    xp = device_of(block).xp
    result = xp.zeros((block.shape[0], len(keep), block.shape[2]), np.float32)
    for shift, tap in enumerate(taps.tolist(), -(len(taps) // 2)):
        wanted = np.clip(np.array(keep) + shift, rows[0], rows[-1]) - rows[0]
        term = block.take(xp.asarray(wanted), axis=1)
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
    xp, (views, _, columns) = device_of(block).xp, block.shape
    v = xp.arange(keep.start, keep.stop)[:, None] - pivot[0]
    u = xp.arange(columns) - pivot[1]
    cos, sin = math.cos(roll), math.sin(roll)
    down = _cubic_taps(pivot[0] + u * sin + v * cos - rows.start, len(rows))
    across = _cubic_taps(pivot[1] + u * cos - v * sin, columns)
    frames = block.reshape(views, -1)
    result = xp.zeros((views, len(keep), columns), np.float32)
    for row, row_weight in down:
        for column, column_weight in across:
            term = frames.take(row * columns + column, axis=1)
            term *= row_weight * column_weight
            result += term
    return result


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
