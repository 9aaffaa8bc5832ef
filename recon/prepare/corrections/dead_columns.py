"""Interpolating the columns of a sinogram that no offset can correct.

Each function changes a block of attenuation in place, and judges from its `sampled_views`.
"""

import numpy as np

from gdsbatch.toolkit import Array, device_of
from recon.prepare.corrections.ranks import (
    around,
    bends,
    either_side,
    median_across,
    median_of_lines,
)
from recon.prepare.corrections.repair import repair

SAMPLED_VIEWS = 127
# A column is stuck if it changes by less than this fraction of what its neighbours do.
_STUCK = 0.03
# Attenuations that are too small to be a fault, and to be anything but air.
_NEGLIGIBLE, _AIR = 1e-3, 0.01


def sampled_views(order: np.ndarray) -> np.ndarray:
    """(3, samples) view numbers, each three in a row by angle. `order` lists the views by angle."""
    places = np.linspace(0, len(order) - 3, min(SAMPLED_VIEWS, len(order) - 2)).astype(int)
    return order[places + np.arange(3)[:, None]]


def _sample(block: Array, views: Array) -> Array:
    return block[views].transpose(1, 2, 0)


def _interpolate(block: Array, is_bad: Array) -> None:
    block += device_of(block).xp.where(is_bad[:, :, 0], np.float32(np.nan), np.float32(0))
    repair(block, is_transmission=False)


def interpolate_dead(block: Array, sampled: Array, window: int, snr: float) -> Array:
    """Interpolate the columns that vary far less, or are far noisier, than those in `window`.

    It returns the standard deviation of the noise around each column, as (rows, columns, 1).
    """
    xp, middle = device_of(block).xp, _sample(block, sampled[1])
    step, bend = middle - _sample(block, sampled[0]), _sample(block, sampled[2]) - middle
    del middle
    bend -= step
    change = xp.abs(step, out=step).mean(axis=2, keepdims=True)
    noise = median_of_lines(xp.abs(bend, out=bend))
    del step, bend
    # Noise's second differences are larger than its first, and a moving sample's are smaller.
    is_white = noise > change
    usual_change, usual_noise = median_across(change, window), median_across(noise, window)
    is_quiet = ((1 + snr) * change < usual_change) & ((1 + snr) * noise < usual_noise)
    is_dead = (change < _STUCK * usual_change) | (is_quiet & is_white)
    is_dead &= 2 * _beside(change, is_dead, block) > usual_change
    # Between coarse angles a sample's edges flicker too, but over many columns.
    nearby_noise = xp.maximum(usual_noise, xp.maximum(*either_side(median_across(noise, 7), 5)))
    is_noisy = is_white & (noise > (1 + snr / 3) * nearby_noise + _NEGLIGIBLE)
    _interpolate(block, is_dead | around(is_noisy, 1, xp.logical_or))
    # The median size of a second difference is 1.65 standard deviations.
    return usual_noise / 1.65


def _beside(change: Array, is_dead: Array, block: Array) -> Array:
    """The change on both sides of each dead run. A sample's slow parts have slow neighbours too."""
    xp, nan = device_of(change).xp, np.float32(np.nan)
    gaps = xp.where(around(is_dead, 1, xp.logical_or), nan, change)[:, :, 0]
    # Air at the detector's edge may be perfectly still, so it gets a neighbour that rules it out.
    ends = [block[0, :, :1], block[0, :, -1:]]
    left, right = (xp.where(xp.abs(end) < _AIR, np.float32(-1e9), nan) for end in ends)
    padded = xp.concatenate([left, gaps, right], axis=1)
    repair(padded[None], is_transmission=False)
    return padded[:, 1:-1, None]


def interpolate_lone(block: Array, sampled: Array, snr: float) -> None:
    """Interpolate single columns that depart from both neighbours, by however varying an amount.

    Such a column bends the row by 1, -2 and 1 parts, and leaves the next columns smooth.
    """
    xp = device_of(block).xp
    signed = bends(_sample(block, sampled[1]))
    opposite = -xp.sign(signed[:, 2:-2])
    left, right = ((signed[:, n : n - 4] * opposite).mean(axis=2, keepdims=True) for n in (1, 3))
    bend = xp.abs(signed, out=signed).mean(axis=2, keepdims=True)
    far_left, own, far_right = bend[:, :-4], bend[:, 2:-2], bend[:, 4:]
    is_lone = xp.zeros(bend.shape, bool)
    is_lone[:, 2:-2] = (
        (own > snr * xp.maximum(far_left, far_right) + _NEGLIGIBLE)
        & (xp.minimum(left, right) > 0.4 * own)
        & (xp.maximum(left, right) < 0.8 * own)
    )
    _interpolate(block, is_lone)
