"""Turning counts into transmission, and replacing pixels that hold no measurement."""

from typing import Any, NamedTuple

import numpy as np

from gdsbatch.toolkit import Array, Kernel, device_of, in_threads, lazy_module
from recon.prepare.corrections.flat_field import to_attenuation

repair_cpu = lazy_module("recon.prepare.corrections.repair_cpu")

_REPAIR = Kernel(__file__, "repair.cu", "repair")
_NORMALISE = Kernel(__file__, "repair.cu", "normalise")
_THREADS = (128,)

# Larger values would overflow in the transforms.
_LARGEST = np.float32(1e30)
_SMALLEST_TRANSMISSION = np.float32(1e-30)

# The columns of `seen`: the mean signal of a view's brightest row, and whether the view has any
# count that was wrapped, or any at the top of its type.
SEEN = LIGHT, WRAPPED, AT_TOP = range(3)


class SpecialCounts(NamedTuple):
    """Which stored counts are not what they seem. By default none, but for the marks -1 and -2."""

    # A count of `top` is no measurement if its transmission would be above `top_above`.
    top: float = np.inf
    top_above: float = np.inf
    # A count below `wrap_below` gains `wrap`, if its transmission then stays under `wrap_until`.
    wrap_below: float = -np.inf
    wrap: float = 0
    wrap_until: float = np.inf


class FlatField(NamedTuple):
    """What turns a block of counts into transmission."""

    # (rows, columns), and flat minus dark as (groups of flats, rows, columns).
    dark: Array
    gains: Array
    # For each row, the pixels whose gain is NaN.
    expected: Array
    # The row of those at which the block starts.
    first_row: int
    # For each of the block's views: a fractional index into `gains`, and a factor for its exposure.
    lighting: Array
    special: SpecialCounts


def _bounds(is_transmission: bool) -> dict[str, Any]:
    low = _SMALLEST_TRANSMISSION if is_transmission else -_LARGEST
    # Air has a transmission of 1, and an attenuation of 0.
    return {"low": low, "high": _LARGEST, "blank": np.float32(is_transmission)}


def repair(block: Array, is_transmission: bool) -> Array:
    """Interpolate bad pixels along their row, in place, and count them for each (view, row).

    A pixel is bad if it is not finite, or is a transmission that is not positive. A row with no
    good pixel becomes air.
    """
    device, (views, rows, columns) = device_of(block), block.shape
    counts, bounds = device.xp.empty((views, rows), np.int32), _bounds(is_transmission)
    if device.is_gpu:
        arguments = {"lines": block, "counts": counts, "width": columns}
        _REPAIR.launch((views * rows,), _THREADS, **arguments, **bounds)
    else:
        lines = block.reshape(-1, columns)
        in_threads(repair_cpu.repair, len(lines), lines, counts.reshape(-1), *bounds.values())
    return counts


def signal_of(block: Array, field: FlatField | None, is_transmission: bool) -> Array:
    """What a pixel's weight is in proportion to, and zero where `normalise` would replace it.

    That is its counts above the dark, or with no `field` its transmission; for attenuation, 1.
    """
    xp, bounds = device_of(block).xp, _bounds(is_transmission)
    signal = relative = block
    with np.errstate(all="ignore"):
        if field:
            rows, special = slice(field.first_row, field.first_row + block.shape[1]), field.special
            signal, full = (
                block - field.dark[rows],
                field.gains[0, rows] / field.lighting[:, 1:, None],
            )
            if special.wrap:
                fits = signal + special.wrap < special.wrap_until * full
                signal += ((block < special.wrap_below) & fits) * np.float32(special.wrap)
            relative = signal / full
            relative *= (block != special.top) | (relative <= special.top_above)
        is_good = (relative > bounds["low"]) & (relative < bounds["high"])
    return xp.where(is_good, signal, np.float32(0)) if is_transmission else is_good.astype("f4")


def normalise(
    block: Array,
    field: FlatField | None,
    seen: Array,
    alarms: Array,
    is_transmission: bool,
    take_logarithm: bool,
) -> Array:
    """Apply any flat field, `repair`, and perhaps take the logarithm: in place, and in one launch.

    It returns `repair`'s counts, with the number of a detector's marks in their upper 16 bits. It
    also raises the values of `seen`, which is float32 (views, `SEEN`), and changes the one int32 of
    `alarms` if any row is blank or has more bad pixels than expected.
    """
    device, (views, rows, columns) = device_of(block), block.shape
    counts, bounds = device.xp.empty((views, rows), np.int32), _bounds(is_transmission)
    # With no groups of flats, these arrays are not read.
    dark, gains, expected, first_row, lighting, special = field or FlatField(
        seen, device.xp.empty((0, 1, 1), np.float32), alarms, 0, seen, SpecialCounts()
    )
    if device.is_gpu:
        _NORMALISE.launch(
            (views * rows,), _THREADS, lines=block, counts=counts, seen=seen, dark=dark,
            gains=gains, lighting=lighting, rows=rows, width=columns, plane=dark.size,
            first_row=first_row, groups=len(gains), take_logarithm=take_logarithm,
            expected=expected, alarms=alarms, **bounds, **special._asdict(),
        )  # fmt: skip
        return counts
    flats = dark, gains, expected, first_row, lighting, np.array(special, np.float32)
    in_threads(repair_cpu.normalise, views, block, counts, seen, alarms, *flats, *bounds.values())
    if take_logarithm:
        # NumPy's logarithm is vectorised, and Numba's is not.
        to_attenuation(block)
    return counts
