"""Telling whether ring removal took something that belongs to the sample.

A feature that is concentric with the axis is the same in every view, as a stripe is. But it shows
on both sides of the axis, and a stripe on one. Only on the axis itself are the two alike.
"""

from typing import NamedTuple

import numpy as np

from gdsbatch.toolkit import Array, device_of
from recon.prepare.corrections.ranks import around, bends, median_across, median_of_rows

# What was removed counts if it is this many times the row's median, and this part of its range.
_STANDS_OUT, _LEAST = 5, 1e-3
# It is mirrored if the other side of the axis shows this fraction of it.
_MIRRORED = 0.4
# Without a stripe, a row is smooth. Without a wall's peak, it still bends by this part of the peak.
_STILL_BENT = 0.25


class Concentric(NamedTuple):
    # The removed attenuation that is better given back to every view, as (rows, columns).
    feature: Array
    # For each row: whether a feature was found, and whether one may as well be a stripe.
    is_found: Array
    is_doubtful: Array


def find_concentric(before: Array, after: Array, axis: Array, window: int) -> Concentric:
    """Compare the mean views, (rows, columns), before and after ring removal.

    `axis` is the axis's float32 column in each row, and `window` is twice the widest stripe.
    """
    xp, columns = device_of(before).xp, before.shape[1]
    before, after, axis_column = before[:, :, None], after[:, :, None], axis[:, None, None]
    aside = xp.arange(columns, dtype=np.float32)[:, None] - axis_column

    def blurred(values: Array) -> Array:
        # The two sides are sampled differently, and the centre may be half a pixel off.
        return (around(values, 1, xp.add) + values) / 4

    removed = before - after
    smooth, detail = blurred(removed), blurred(removed + after - median_across(after, window // 3))
    opposite = axis_column - aside
    has_mirror = (opposite >= 0) & (opposite <= columns - 1)
    own, mirrored = (around(smooth * each, 2, xp.add) for each in (detail, _at(detail, opposite)))
    is_mirrored = has_mirror & (mirrored > _MIRRORED * own) & (own > 0)

    height = around(xp.abs(removed), 2, xp.maximum)
    span = before.max(axis=1, keepdims=True) - before.min(axis=1, keepdims=True)
    least = xp.maximum(_STANDS_OUT * median_of_rows(xp.abs(smooth)), _LEAST * span)
    stands_out = xp.abs(smooth) > least
    is_bent = _is_bent(after, height)
    is_paired = stands_out & is_mirrored & (xp.abs(aside) > 2)
    # A filter may have smoothed the whole wall, but its step is still there behind a narrow median.
    is_found = is_paired & (is_bent | _is_bent(median_across(before, 7), height))
    near_wall = around(is_paired & is_bent, 5, xp.logical_or)
    # Beyond an offset scan's overlap, there is no other side to compare with.
    is_offset = xp.abs(2 * axis_column - columns) > columns / 5
    is_unseen = is_offset & stands_out & is_bent & ~has_mirror

    # The mirrored run of columns that includes the axis.
    is_near = xp.abs(aside) <= 1
    is_on_axis = (stands_out & is_mirrored & is_near).any(axis=1, keepdims=True)
    breaks = (~(is_mirrored | is_near)).cumsum(axis=1, dtype=np.float32)
    in_run = is_on_axis & (breaks == _at(breaks, xp.rint(axis_column)))
    # One or two columns are far more often a stripe than a feature.
    taken = xp.abs(removed) * in_run
    is_wide = (taken > 0.25 * taken.max(axis=1, keepdims=True)).sum(axis=1, keepdims=True) > 2
    is_kept = (near_wall & is_mirrored) | (in_run & is_wide)
    is_doubtful = is_on_axis | is_unseen | (near_wall & stands_out & ~is_kept)
    found, doubtful = (each.any(axis=(1, 2)) for each in (is_found, is_doubtful))
    return Concentric((removed * is_kept)[:, :, 0], found, doubtful)


def _is_bent(means: Array, height: Array) -> Array:
    """Where the rows bend more than is usual, by a good part of the `height` that was removed."""
    xp = device_of(means).xp
    bent = around(xp.abs(bends(means)), 4, xp.add)
    return bent - 1.5 * median_of_rows(bent) > _STILL_BENT * height


def _at(values: Array, places: Array) -> Array:
    """Interpolate across the columns. The edges repeat outwards."""
    xp, last = device_of(values).xp, values.shape[1] - 1
    places = places.clip(0, last)
    first = xp.minimum(places.astype(np.int32), last - 1)
    left, right = (xp.take_along_axis(values, first + n, axis=1) for n in (0, 1))
    return left + (right - left) * (places - first.astype(np.float32))
