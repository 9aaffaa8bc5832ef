"""The mean flat and dark for the rows that a job reads."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from gdsbatch.device import Array, to_numpy
from gdsbatch.errors import InputError
from recon.corrections.flat_field import normalise, response, usable_frames
from recon.report import Messages, listed
from recon.scans.stacks import Reader, Stack
from recon.selection import Selection

# The float32 planes held while averaging frames, and the two that are kept.
PLANES_TO_BUILD, PLANES_KEPT = 14, 2


@dataclass(frozen=True)
class Calibration:
    rows: range
    dark: Array
    scale: Array
    # For each row, the pixels that have no usable flat.
    unusable: np.ndarray

    def apply(self, block: Array, rows: range) -> None:
        """Turn the counts of these rows of the file into transmission, in place."""
        first = self.rows.index(rows.start)
        part = slice(first, first + len(rows))
        normalise(block, self.dark[part], self.scale[part])


class _Frames:
    """The flats or the darks. `average` also measures each frame's level."""

    def __init__(self, stacks: tuple[Stack, ...], reader: Reader, rows: range, columns: range):
        self._stacks, self._reader, self._plane = stacks, reader, (rows, columns)
        written = [~np.isin(np.arange(len(stack)), stack.unwritten()) for stack in stacks]
        self.used = np.concatenate([np.zeros(0, bool), *written])
        self.levels = np.full(len(self.used), np.nan)
        self.mean = self.saturated = np.zeros((len(rows), len(columns)), np.float32)

    def _each(self) -> Iterator[tuple[int, Stack, Array]]:
        first = 0
        for stack in self._stacks:
            frames = np.flatnonzero(self.used[first : first + len(stack)])
            keys = [(frames[n : n + 1], *self._plane) for n in range(len(frames))]
            with closing(self._reader.stream(stack, keys, self._reader.limit // 4)) as blocks:
                for number, block in zip(frames, blocks, strict=True):
                    yield first + int(number), stack, block[0]
            first += len(stack)

    def average(self) -> None:
        xp, shape = self._reader.device.xp, self.mean.shape
        total, count = xp.zeros(shape, np.float64), xp.zeros(shape, np.float32)
        saturated = xp.zeros(shape, bool)
        for number, stack, frame in self._each():
            finite = xp.isfinite(frame)
            total += xp.where(finite, frame, np.float32(0))
            count += finite
            if stack.dtype.kind in "iu":
                saturated |= frame >= np.float32(np.iinfo(stack.dtype).max)
            sample = to_numpy(frame[:: max(shape[0] // 16, 1)])
            if len(sample := sample[np.isfinite(sample)]):
                # A high quantile, since the beam may light only a part of the detector.
                self.levels[number] = np.quantile(sample, 0.9)
        with np.errstate(invalid="ignore"):
            self.mean = to_numpy((total / count).astype(np.float32))
        self.saturated = to_numpy(saturated)

    def keep_only(self, usable: np.ndarray, kind: str, fault: str, messages: Messages) -> None:
        if usable.all():
            return
        messages.warn(
            f"{(~usable).sum()} of {len(usable)} {kind} frames ({listed(np.flatnonzero(~usable))}) "
            f"are {fault} or were never written, and are left out; --{kind}s gives others"
        )
        self.used = usable
        self.average()


def calibrate(selection: Selection, rows: range, reader: Reader, messages: Messages) -> Calibration:
    """Average the flats and darks over these rows of the file."""
    options, columns = selection.options, selection.read_columns
    flats = _Frames(selection.flats, reader, rows, columns)
    darks = _Frames(selection.darks, reader, rows, columns)
    for frames in (flats, darks):
        if frames.used.any():
            frames.average()
    level = options.flat_value
    flat_levels = flats.levels if level is None else np.array([level])
    lit, unlit = usable_frames(flat_levels, darks.levels)
    if len(flats.used):
        if not lit.any() or np.nanmax(flat_levels) <= 0:
            raise InputError(
                f"the flat frames of {selection.name} are blank in rows {rows[0]}:{rows[-1] + 1}; "
                "give --flats or --flat-value"
            )
        flats.keep_only(lit, "flat", "blank", messages)
    darks.keep_only(unlit, "dark", "not dark", messages)
    if unlit.any() and darks.levels[unlit].mean() > 0.5 * np.nanmax(flat_levels, initial=0) > 0:
        messages.warn(
            f"the {unlit.sum()} dark frames are over half as bright as the flats, so they may not "
            "be dark; --darks or --dark-value gives others"
        )

    dark = darks.mean if unlit.any() else np.full_like(darks.mean, options.dark_value or 0)
    if len(flats.used):
        flat, saturated = flats.mean, flats.saturated.astype(bool)
    else:
        # With only air columns to go by, any level will do.
        flat = dark + 1 if level is None else np.full_like(dark, level)
        saturated = np.zeros(dark.shape, bool)
    found = response(flat, dark, saturated)
    if found.dead == dark.size:
        raise InputError(
            f"no pixel of the flat of {selection.name} is brighter than the dark; "
            "check --flats, --darks, --flat-value and --dark-value"
        )
    if found.dead:
        messages.warn(
            f"{found.dead} detector pixels have a flat no brighter than their dark; "
            "they are interpolated from their neighbours"
        )
    if found.saturated:
        messages.warn(
            f"{found.saturated} detector pixels are saturated in the flats; isolated ones are "
            "interpolated, and behind larger patches the values are too low"
        )
    put = reader.device.put
    return Calibration(rows, put(dark), put(found.scale), np.isnan(found.scale).sum(axis=1))
