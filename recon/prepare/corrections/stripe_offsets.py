"""Measuring stripes in `bins`: float32 (rows, columns, bins), each the mean of neighbouring views.

A filter across columns also finds the sample's own peaks and edges. Those move as the sample turns,
and a stripe does not. So an offset counts only if it is about `snr` times what changes around it,
beyond a few times `noise`, the standard deviation of a bin.
"""

import numpy as np

from gdsbatch.toolkit import Array, device_of
from recon.prepare.corrections.ranks import (
    around,
    bends,
    either_side,
    median_across,
    median_of_lines,
    median_of_rows,
    sort_views,
)

# A lower bound on the scatter of the columns' offsets, in attenuation, so that in clean data no
# small difference counts as an outlier.
_LEAST_OFFSET = 1e-3
# The error of a median over the bins, in their median deviations. For noise alone it is 0.33.
_ERROR = 0.5
# An offset of more than this many times the row's usual is not one of its many.
_TYPICAL = 5


def _steps(bins: Array) -> Array:
    steps = device_of(bins).xp.zeros_like(bins)
    steps[:, 1:] = bins[:, 1:] - bins[:, :-1]
    return steps


def _jumps(bins: Array, size: int) -> Array:
    """The steps from column to column that the slope around them does not explain."""
    steps = _steps(bins)
    steps -= median_across(steps, size)
    return steps


def _excess(bins: Array, size: int) -> Array:
    """What stands out in each bin, over less than a quarter of `size` columns."""
    window = max(size // 2, 3)
    level = _jumps(bins, window).cumsum(axis=1)
    level -= median_across(level, window)
    return level


def _running_median(values: Array, parts: int) -> Array:
    """The median over a window of 1 / `parts` of the bins, which keeps only what persists."""
    count = max(values.shape[2] // parts, 3)
    return median_across(values.transpose(0, 2, 1), count).transpose(0, 2, 1)


def wide_stripes(bins: Array, size: int, window: int, snr: float) -> Array:
    """The offsets of stripes up to half of `window` wide, whose edges jump alike in most bins."""
    xp, jumps, count = device_of(bins).xp, _jumps(bins, size), bins.shape[2]
    sort_views(jumps)
    low, middle, high = (jumps[:, :, count * n // 4] for n in (1, 2, 3))
    # A stripe's edge leaves the slope as it was, and the edge of a sample does not.
    slopes = either_side(median_across(_steps(bins), 5), 3)
    kink = xp.abs(median_of_lines(xp.subtract(*slopes)))[:, :, 0]
    # Among many narrow stripes, the ordinary jumps would add up to false wide ones.
    ordinary = _TYPICAL * median_of_rows(xp.abs(middle)[:, :, None])[:, :, 0]
    least = xp.maximum(xp.maximum(high - low, 3.5 * kink), ordinary)
    level = (middle * (xp.abs(middle) > least)).cumsum(axis=1)
    # Mirrored at the detector's edge, a single step would look like a stripe.
    reach = window // 2
    padded = xp.pad(level, ((0, 0), (reach, reach)), mode="edge")[:, :, None]
    offsets = level - median_across(padded, window)[:, reach:-reach, 0]
    return (offsets * _outliers(offsets, snr))[:, :, None]


def full_stripes(bins: Array, noise: Array, size: int, snr: float) -> Array:
    """The offsets of narrow stripes that last through the scan."""
    xp, excess = device_of(bins).xp, _excess(bins, size)
    offsets = median_of_lines(excess)
    excess -= offsets
    deviation = around(median_of_lines(xp.abs(excess, out=excess)), 1, xp.add) / 3
    # At an edge of the sample that hardly moves, the row is still bent without the offset.
    bent = _still_bent(bins - offsets, 1) - 2 * noise
    is_proven = xp.abs(offsets) > xp.maximum(snr * deviation, snr / 3 * bent)
    fine = bends(bins).mean(axis=2, keepdims=True)
    before, after = (around(xp.abs(each), 2, xp.add) for each in (fine, fine - bends(offsets)))
    is_proven &= after < 0.7 * before
    # Where most columns have an offset, even a faint one is probably real. This is Wiener's weight,
    # with the variance of the row's offsets that their errors do not explain.
    error = _ERROR * deviation
    spread = 1.48 * median_of_rows(xp.abs(offsets))
    variance = xp.maximum(spread**2 - median_of_rows(error) ** 2, 0)
    is_typical = offsets**2 < _TYPICAL**2 * variance
    weight = is_typical * variance / (variance + error**2 + np.float32(1e-20))
    return offsets * xp.maximum(weight, is_proven)


def partial_stripes(bins: Array, noise: Array, size: int, snr: float) -> Array:
    """The offsets of narrow stripes that last for a sixth of the scan or more.

    A small feature lingers on a few columns where its trace turns, and three tests tell it apart.
    """
    xp, excess, count = device_of(bins).xp, _excess(bins, size), bins.shape[2]
    # What lasts through the scan has been judged already, and left for a reason.
    offsets = _running_median(excess, 3)
    is_partial = xp.abs(offsets) > 2 * xp.abs(median_of_lines(excess))
    # Before and after, the feature's trace is in the neighbouring columns.
    places = xp.arange(count, dtype=np.float32)
    averaging = (xp.abs(places - places[:, None]) <= count // 4).astype(np.float32)
    averaging /= averaging.sum(axis=0)
    nearby = (xp.abs(excess - offsets).reshape(-1, count) @ averaging).reshape(bins.shape)
    offsets *= xp.abs(offsets) > 1.2 * snr * around(nearby, 2, xp.maximum)
    del nearby
    # Even while it lingers, it changes from bin to bin.
    excess[:, :, 1:] = xp.abs(xp.diff(excess, axis=2))
    excess[:, :, 0] = excess[:, :, 1]
    change = around(_running_median(excess, 2) - 2 * noise, 2, xp.maximum)
    offsets *= xp.abs(offsets) > 4 * snr * change
    del excess, change
    # And without its peak the row is still not smooth.
    left = _still_bent(bins - offsets, 3) - 3 * noise
    return offsets * is_partial * (xp.abs(offsets) > snr / 2 * left)


def _still_bent(corrected: Array, parts: int) -> Array:
    """How sharply the rows bend near each column, through most of 1 / `parts` of the bins."""
    bent = bends(corrected, 3)
    lasting = _running_median(bent, parts) if parts > 1 else median_of_lines(bent)
    return around(abs(lasting), 2, device_of(bent).xp.maximum)


def _outliers(values: Array, snr: float) -> Array:
    """A mask of the outlying columns and their neighbours (Vo et al. 2018, algorithm 4).

    A line is fitted to the middle half of the sorted values. Outliers lie far beyond its ends.
    """
    xp, count = device_of(values).xp, values.shape[1]
    ordered = values.copy()
    sort_views(ordered[None])
    core = ordered[:, count // 4 : count - count // 4]
    place = xp.linspace(-1, 1, core.shape[1], dtype=np.float32)
    level = core.mean(axis=1, keepdims=True)
    half = 2 * (core * place).sum(axis=1, keepdims=True) / (place * place).sum()
    scatter, above = xp.maximum(2 * half, _LEAST_OFFSET), values - level
    found = xp.zeros(values.shape, bool)
    for beyond in (above - half, -above - half):
        stands_out = beyond.max(axis=1, keepdims=True) > snr * scatter
        found |= stands_out & (beyond > snr / 2 * scatter)
    return around(found, 1, xp.logical_or)
