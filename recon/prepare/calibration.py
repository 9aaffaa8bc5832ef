"""The mean flats and dark for the rows that a job reads."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gdsbatch import InputError, to_numpy
from gdsbatch.toolkit import Array
from recon.prepare.corrections.flat_field import (
    normalise,
    normalise_between,
    response,
    usable_frames,
)
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection
from recon.scans.stacks import Stack
from recon.settings.messages import Messages, listed

# Memory, in float32 frames: the peak while averaging, and what is kept for one group of flats.
PLANES_TO_BUILD, PLANES_KEPT = 14, 2


class UsableFrames(NamedTuple):
    """Which frames are good. A job judges that once, so that all its workers agree."""

    flats: np.ndarray
    darks: np.ndarray


@dataclass(frozen=True)
class Calibration:
    rows: range
    dark: Array
    # Flat minus dark for each group of flats, NaN where unusable; and each group's view number.
    gains: Array
    positions: np.ndarray
    usable: UsableFrames
    # For each row, the pixels that have no usable flat.
    unusable: np.ndarray

    def apply(self, block: Array, views: np.ndarray, rows: range) -> None:
        """Turn the counts of these views and rows of the file into transmission, in place."""
        first = self.rows.index(rows.start)
        dark, gains = self.dark[first : first + len(rows)], self.gains[:, first : first + len(rows)]
        if len(gains) == 1:
            normalise(block, dark, gains[0])
        else:
            places = np.interp(views, self.positions, np.arange(len(gains)))
            normalise_between(block, dark, gains, places)


class _Frames:
    """The darks, or a group of flats. `average` also measures each frame's level."""

    def __init__(
        self, stacks: tuple[Stack, ...], loader: FrameLoader, rows: range, columns: range
    ) -> None:
        self._stacks, self._reader, self._plane = stacks, loader, (rows, columns)
        # Zarr leaves out a chunk of zeros, which a dark may well be.
        written = [
            np.full(len(stack), bool(stack.layout and stack.layout.holes == "fill"))
            | ~np.isin(np.arange(len(stack)), stack.unwritten())
            for stack in stacks
        ]
        self.used = np.concatenate([np.zeros(0, bool), *written])
        self.levels = np.full(len(self.used), np.nan)
        self.mean = np.zeros((len(rows), len(columns)), np.float32)
        self.saturated = np.zeros(self.mean.shape, bool)

    def _each(self) -> Iterator[tuple[int, Stack, Array]]:
        first = 0
        for stack in self._stacks:
            frames = np.flatnonzero(self.used[first : first + len(stack)])
            keys = [(frames[n : n + 1], *self._plane) for n in range(len(frames))]
            with closing(self._reader.stream(stack, keys, self._reader.limit // 4)) as blocks:
                for number, block in zip(frames, blocks, strict=True):
                    yield first + int(number), stack, block[0]
            first += len(stack)

    def average(self, used: np.ndarray, zingers: float | None) -> None:
        """Average the `used` frames. A pixel's brightest value is left out if it is a zinger."""
        self.used = used
        if not used.any():
            return
        xp, shape = self._reader.device.xp, self.mean.shape
        total, count = xp.zeros(shape, np.float64), xp.zeros(shape, np.float32)
        saturated, brightest = xp.zeros(shape, bool), xp.zeros(shape, np.float32)
        for number, stack, frame in self._each():
            finite = xp.isfinite(frame)
            if stack.dtype.kind in "iu":
                # With a scalar, `>=` makes CuPy import SciPy, which is a tenth of a short job.
                saturated |= xp.greater_equal(frame, np.float32(np.iinfo(stack.dtype).max))
            sample = to_numpy(frame[:: max(shape[0] // 16, 1)])
            if len(sample := sample[np.isfinite(sample)]):
                # A high quantile, since the beam may light only a part of the detector.
                self.levels[number] = np.quantile(sample, 0.9)
            frame = xp.where(finite, frame, np.float32(0))
            total += frame
            count += finite
            xp.maximum(brightest, frame, out=brightest)
        if zingers:
            is_zinger = brightest * (count + zingers) > np.float32(1 + zingers) * total.astype("f4")
            is_zinger &= count > 2
            total -= brightest * is_zinger
            count -= is_zinger
        with np.errstate(invalid="ignore"):
            total /= count
        self.mean, self.saturated = to_numpy(total.astype(np.float32)), to_numpy(saturated)


def calibrate(
    selection: ScanSelection,
    rows: range,
    loader: FrameLoader,
    messages: Messages,
    usable: UsableFrames | None = None,
) -> Calibration:
    """Average the flats and darks over these rows of the file. With `usable`, nothing is judged."""
    options, columns, groups = selection.options, selection.read_columns, selection.flat_groups
    flats = [_Frames(stacks, loader, rows, columns) for stacks in groups.values()]
    darks = _Frames(selection.darks, loader, rows, columns)
    is_judged = usable is None
    if usable is None:
        for frames in (*flats, darks):
            frames.average(frames.used, options.zingers)
        usable = _judge(selection, rows, flats, darks, messages)
    ends = np.cumsum([len(frames.used) for frames in flats])[:-1]
    for frames, used in zip(
        (*flats, darks), (*np.split(usable.flats, ends), usable.darks), strict=True
    ):
        if not is_judged or (used != frames.used).any():
            frames.average(used, options.zingers)

    dark = darks.mean if darks.used.any() else np.full_like(darks.mean, options.dark_value or 0)
    lit = {at: frames for at, frames in zip(groups, flats, strict=True) if frames.used.any()}
    # With only air columns to go by, any level will do.
    plain = dark + 1 if options.flat_value is None else np.full_like(dark, options.flat_value)
    saturated = np.any([frames.saturated for frames in flats], axis=0)
    found = response(np.stack([each.mean for each in lit.values()] or [plain]), dark, saturated)
    if is_judged:
        _warn_of_pixels(selection, found.dead, found.saturated, dark.size, messages)
    if is_judged and len(lit) > 1:
        messages.note(f"the flats are interpolated between {len(lit)} groups")
    put, unusable = loader.device.put, np.isnan(found.gains[0]).sum(axis=1)
    return Calibration(rows, put(dark), put(found.gains), np.array(list(lit)), usable, unusable)


def _judge(
    selection: ScanSelection, rows: range, flats: list[_Frames], darks: _Frames, messages: Messages
) -> UsableFrames:
    level, levels = selection.options.flat_value, np.concatenate([each.levels for each in flats])
    flat_levels = levels if level is None else np.array([level])
    lit, unlit = usable_frames(flat_levels, darks.levels)
    if len(levels) and (not lit.any() or np.nanmax(levels) <= 0):
        raise InputError(
            f"the flat frames of {selection.name} are blank in rows {rows[0]}:{rows[-1] + 1}; "
            "give `flats=` or `flat_value=`"
        )
    usable = UsableFrames(lit[: len(levels)], unlit)
    for good, kind, fault in zip(usable, ("flat", "dark"), ("blank", "not dark"), strict=True):
        if not good.all():
            messages.warn(
                f"{(~good).sum()} of {len(good)} {kind} frames ({listed(np.flatnonzero(~good))}) "
                f"are {fault} or were never written, and are left out; `{kind}s=` gives others"
            )
    if unlit.any() and darks.levels[unlit].mean() > 0.5 * np.nanmax(flat_levels, initial=0) > 0:
        messages.warn(
            f"the {unlit.sum()} dark frames are over half as bright as the flats, so they may not "
            "be dark; `darks=` or `dark_value=` gives others"
        )
    return usable


def _warn_of_pixels(
    selection: ScanSelection, dead: int, saturated: int, total: int, messages: Messages
) -> None:
    if dead == total:
        raise InputError(
            f"no pixel of the flat of {selection.name} is brighter than the dark; "
            "check `flats=`, `darks=`, `flat_value=` and `dark_value=`"
        )
    if dead:
        messages.warn(
            f"{dead} detector pixels have a flat no brighter than their dark; "
            "they are interpolated from their neighbours"
        )
    if saturated:
        messages.warn(
            f"{saturated} detector pixels are saturated in the flats; isolated ones are "
            "interpolated, and behind larger patches the values are too low"
        )
