"""Dark and flat correction, and finding the frames and pixels that it cannot use."""

from typing import NamedTuple

import numpy as np

from gdsbatch.toolkit import Array, device_of

# A pixel with less than this fraction of its row's usual response is dead.
_DEAD = 0.01
# Saturated pixels are replaced when they are at most this fraction of their row.
_ISOLATED = 0.1


class Response(NamedTuple):
    """Each flat minus the dark, with NaN at unusable pixels; and how many pixels are bad."""

    gains: np.ndarray
    dead: int
    saturated: int


def response(flats: np.ndarray, dark: np.ndarray, saturated: np.ndarray) -> Response:
    gains = np.nan_to_num(flats - dark, posinf=0, neginf=0)
    usual = np.median(gains[:, :, :: max(gains.shape[2] // 128, 1)], axis=2, keepdims=True)
    dead = (gains <= _DEAD * np.maximum(usual, 0)).any(axis=0)
    # A saturated patch is still closer to the truth than anything interpolated across it.
    isolated = saturated & (saturated.mean(axis=1, keepdims=True) <= _ISOLATED)
    gains[:, dead | isolated] = np.nan
    return Response(gains, int(dead.sum()), int(saturated.sum()))


def usable_frames(flats: np.ndarray, darks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From each frame's grey level: masks of the flats that are lit and darks that are not."""
    bright = flats.max(initial=-np.inf, where=np.isfinite(flats))
    is_dark = darks < 0.9 * bright if np.isfinite(bright) else np.isfinite(darks)
    floor = darks[is_dark].min() if is_dark.any() else 0.0
    is_too_bright = darks > floor + 0.1 * abs(bright - floor)
    return flats >= floor + 0.25 * (bright - floor), is_dark & ~is_too_bright


def normalise(block: Array, dark: Array, gain: Array) -> None:
    """Turn counts into transmission, in place."""
    with np.errstate(invalid="ignore", over="ignore"):
        block -= dark
        block /= gain


def normalise_between(block: Array, dark: Array, gains: Array, places: np.ndarray) -> None:
    """As `normalise`, with each view's gain interpolated between groups of flats.

    `places` has a fractional index into `gains` for each view, and must not decrease.
    """
    before = np.minimum(places.astype(int), len(gains) - 2)
    for group in np.unique(before).tolist():
        views = slice(*before.searchsorted([group, group + 1]))
        part = device_of(block).put((places[views] - group).astype(np.float32))
        gain = part[:, None, None] * (gains[group + 1] - gains[group])
        gain += gains[group]
        normalise(block[views], dark, gain)


def normalise_by_air(block: Array, air: slice, is_transmission: bool) -> None:
    """Scale or shift each row of each view in place, so that its air columns average to air."""
    level = block[:, :, air].mean(axis=2, keepdims=True)
    if is_transmission:
        block /= level
    else:
        block -= level


def to_attenuation(block: Array) -> Array:
    xp = device_of(block).xp
    return xp.negative(xp.log(block, out=block), out=block)


def to_transmission(block: Array) -> Array:
    xp = device_of(block).xp
    return xp.exp(xp.negative(block, out=block), out=block)
