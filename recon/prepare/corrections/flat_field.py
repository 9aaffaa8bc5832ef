"""Dark and flat correction, and finding the pixels that it cannot use."""

from typing import NamedTuple

import numpy as np

from gdsbatch.toolkit import Array, device_of

# A pixel with less than this fraction of its row's usual response is dead.
_DEAD = 0.01
# Saturated pixels are replaced when they are at most this fraction of their row.
_ISOLATED = 0.1
# A negative count that would be this many times the usual one was truly negative, not wrapped.
TOO_BRIGHT_TO_BE_WRAPPED = 1.9


class CountType(NamedTuple):
    """The special values of the type that counts are stored in, as float32."""

    # The largest value, which means saturation, or marks a gap or a bad pixel.
    top: float
    # Whether no real count reaches `top`.
    is_top_a_mark: bool
    # Unsigned counts that were stored as signed lie below `wrap_below`, and lack `wrap`.
    wrap_below: float
    wrap: float

    @classmethod
    def of(cls, dtype: np.dtype) -> "CountType":
        # Floats may have been converted from 32-bit counts, marks and all.
        top = 2.0**32 if dtype.kind == "f" else float(np.float32(np.iinfo(dtype).max))
        if dtype.kind != "i" or dtype.itemsize > 2:
            return cls(top, top > 65535, -np.inf, 0)
        # Slightly negative counts are marks, or noise from which a dark was subtracted.
        return cls(top, False, -2 if dtype.itemsize == 1 else -256, 256**dtype.itemsize)


class PixelFaults(NamedTuple):
    """Masks of the detector's pixels, by what the flats show of them."""

    saturated: np.ndarray
    marked: np.ndarray
    wrapped: np.ndarray


class Response(NamedTuple):
    """Each flat minus the dark, with NaN at unusable pixels; and how many have each fault."""

    gains: np.ndarray
    dead: int
    saturated: int
    marked: int
    wrapped: int


def response(flats: np.ndarray, dark: np.ndarray, faults: PixelFaults) -> Response:
    gains = np.nan_to_num(flats - dark, posinf=0, neginf=0)
    usual = np.median(gains[:, :, :: max(gains.shape[2] // 128, 1)], axis=2, keepdims=True)
    dead = (gains <= _DEAD * np.maximum(usual, 0)).any(axis=0)
    saturated, marked, wrapped = faults
    if wrapped.any():
        is_too_bright = (gains > TOO_BRIGHT_TO_BE_WRAPPED * usual).any(axis=0)
        dead |= _isolated(wrapped) & is_too_bright
        wrapped = wrapped & ~dead
        # Among wrapped counts, the largest signed value is one like any other.
        saturated = saturated & ~wrapped.any(axis=1, keepdims=True)
    # A saturated patch is still closer to the truth than anything interpolated across it.
    gains[:, dead | marked | _isolated(saturated)] = np.nan
    masks = dead & ~marked, saturated, marked, wrapped
    return Response(gains, *(int(np.count_nonzero(mask)) for mask in masks))


def _isolated(mask: np.ndarray) -> np.ndarray:
    return mask & (mask.mean(axis=1, keepdims=True) <= _ISOLATED)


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
