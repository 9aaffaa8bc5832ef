"""Judging the flats and darks: which frames to leave out, and what to say of bad pixels."""

from typing import NamedTuple

import numpy as np

from gdsbatch import InputError
from recon.prepare.averaging import Frames
from recon.prepare.corrections.flat_field import Response
from recon.scans.selection import ScanSelection
from recon.settings.messages import Messages, listed

WRAPPED = "the counts are unsigned but were stored as signed, and are restored"

# A flat shows the sample if part of it is this much darker than in the brightest flat, and this
# many times darker than noise would make it.
_SHADOW, _SHADOW_IN_NOISE = 0.05, 8
# Shadows are looked for in the medians of at most this many bins across a row, each this wide.
_BINS, _LEAST_BIN = 32, 5


class UsableFrames(NamedTuple):
    """Which frames are good. A job judges that once, so that all its workers agree."""

    flats: np.ndarray
    darks: np.ndarray
    # Whether any flat is left out because it shows the sample.
    had_shadows: bool = False


def judge_frames(
    selection: ScanSelection, rows: range, flats: list[Frames], darks: Frames, messages: Messages
) -> UsableFrames:
    """Judge frames that have been averaged, and say which of them are left out."""
    options = selection.options
    levels, dark_levels = np.concatenate([_levels(each) for each in flats]), _levels(darks)
    flat_levels = levels if options.flat_value is None else np.array([options.flat_value])
    brightest = flat_levels.max(initial=-np.inf, where=np.isfinite(flat_levels))
    unlit, floor = _unlit(dark_levels, brightest)
    light = (levels - floor) / np.concatenate([each.exposures for each in flats])
    lit = light >= 0.25 * light.max(initial=0, where=np.isfinite(light))
    if len(levels) and (not lit.any() or brightest <= 0):
        raise InputError(
            f"the flat frames of {selection.name} are blank in rows {rows[0]}:{rows[-1] + 1}; "
            "give `flats=` or `flat_value=`"
        )
    for good, kind, fault in ((lit, "flat", "blank"), (unlit, "dark", "not dark")):
        _say_left_out(~good, kind, f"are {fault} or were never written", messages)
    if unlit.any() and dark_levels[unlit].mean() > 0.5 * brightest > 0:
        messages.warn(
            f"the {unlit.sum()} dark frames are over half as bright as the flats, so they may not "
            "be dark; `darks=` or `dark_value=` gives others"
        )
    # Groups are judged apart, since the beam may change shape between them.
    shadowed, first = np.zeros_like(lit), 0
    for group in flats:
        own = np.flatnonzero(lit[first : first + len(group.used)])
        shadowed[first + own] = _show_sample(group.samples[own] - np.float32(floor))
        first += len(group.used)
    _say_left_out(shadowed, "flat", "show the sample", messages)
    return UsableFrames(lit & ~shadowed, unlit, bool(shadowed.any()))


def _say_left_out(left_out: np.ndarray, kind: str, fault: str, messages: Messages) -> None:
    if left_out.any():
        messages.warn(
            f"{left_out.sum()} of {len(left_out)} {kind} frames "
            f"({listed(np.flatnonzero(left_out))}) {fault}, and are left out; "
            f"`{kind}s=` gives others"
        )


def _levels(frames: Frames) -> np.ndarray:
    """Each frame's grey level. It is a high quantile, since the beam may light only a part."""
    levels = np.full(len(frames.samples), np.nan)
    for number, sample in enumerate(frames.samples):
        # No real count is as high as a 32-bit detector's marks.
        counts = np.sort(sample[np.isfinite(sample) & (sample != 2**32)])
        if len(counts):
            levels[number] = counts[int(0.9 * len(counts))]
    return levels


def _unlit(levels: np.ndarray, brightest_flat: float) -> tuple[np.ndarray, float]:
    """A mask of the darks that are dark, and the level of the darkest."""
    has_flat = np.isfinite(brightest_flat)
    is_dark = levels < 0.9 * brightest_flat if has_flat else np.isfinite(levels)
    floor = levels[is_dark].min() if is_dark.any() else 0.0
    return is_dark & ~(levels > floor + 0.1 * abs(brightest_flat - floor)), floor


def _show_sample(samples: np.ndarray) -> np.ndarray:
    """A mask of the flats that have a shadow which the clearest one has not.

    A beam that fades or moves changes a row by a factor or a slope. A sample makes a dip in it.
    """
    frames, rows, columns = samples.shape
    bins = min(columns // _LEAST_BIN, _BINS)
    if frames < 2 or bins < 4:
        return np.zeros(frames, bool)
    width = columns // bins
    first = (columns - bins * width) // 2
    pixels = samples[:, :, first : first + bins * width].reshape(frames, rows, bins, width)
    with np.errstate(all="ignore"):
        medians = np.sort(pixels)[..., width // 2]
        shapes = np.nan_to_num(medians / np.nan_to_num(medians).max(axis=(1, 2), keepdims=True))
        clearest = shapes.sum(axis=(1, 2)).argmax()
        # Outside the beam, a ratio is all noise.
        is_lit = shapes[clearest] > 0.4
        ratios = np.sort(pixels / pixels[clearest])
        middle = ratios[..., width // 2]
        is_lit = is_lit & np.isfinite(middle).all(axis=0)
        if not is_lit.any():
            return np.zeros(frames, bool)
        # The spread within the bins, as the noise of their medians.
        spread = (ratios[..., 3 * width // 4] - ratios[..., width // 4]) / middle
        noise = np.median(np.nan_to_num(spread[:, is_lit]), axis=1) * 1.3 / np.sqrt(width)
        middle = np.where(is_lit, middle, 0)
        from_left = np.maximum.accumulate(middle, axis=2)
        from_right = np.maximum.accumulate(middle[:, :, ::-1], axis=2)[:, :, ::-1]
        dips = 1 - (middle / np.minimum(from_left, from_right))[:, is_lit]
    return dips.max(axis=1) > np.maximum(_SHADOW, _SHADOW_IN_NOISE * noise)


def judge_pixels(selection: ScanSelection, found: Response, messages: Messages) -> None:
    if found.dead == found.gains[0].size:
        raise InputError(
            f"no pixel of the flat of {selection.name} is brighter than the dark; "
            "check `flats=`, `darks=`, `flat_value=` and `dark_value=`"
        )
    if found.wrapped:
        messages.note(WRAPPED)
    if found.dead:
        messages.warn(
            f"{found.dead} detector pixels have a flat no brighter than their dark; "
            "they are interpolated from their neighbours"
        )
    if found.marked:
        messages.warn(
            f"{found.marked} detector pixels are marked as gaps or bad pixels in the flats; "
            "they are interpolated from their neighbours"
        )
    if found.saturated:
        messages.warn(
            f"{found.saturated} detector pixels are saturated in the flats, or marked as gaps; "
            "isolated ones are interpolated, and behind larger patches the values are too low"
        )
