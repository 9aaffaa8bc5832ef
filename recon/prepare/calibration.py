"""The mean flats and dark for the rows that a job reads."""

from dataclasses import dataclass

import numpy as np

from gdsbatch.toolkit import Array
from recon.prepare.averaging import Frames
from recon.prepare.corrections.flat_field import (
    TOO_BRIGHT_TO_BE_WRAPPED,
    CountType,
    PixelFaults,
    response,
)
from recon.prepare.corrections.repair import FlatField, SpecialCounts
from recon.prepare.exposure import exposures_differ, relative_exposure
from recon.prepare.plausibility.flats import UsableFrames, judge_frames, judge_pixels
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection
from recon.settings.messages import Messages

__all__ = ["PLANES_KEPT", "PLANES_TO_BUILD", "Calibration", "UsableFrames", "calibrate"]

# Memory, in float32 frames: the peak while averaging, and what is kept for one group of flats.
PLANES_TO_BUILD, PLANES_KEPT = 14, 2
# Behind a flat that is itself near the top of its type, a saturated view is just air.
_BRIGHTER_THAN_AIR = 1.02


@dataclass(frozen=True)
class Calibration:
    rows: range
    dark: Array
    # Flat minus dark for each group of flats, NaN where unusable; and each group's view number.
    gains: Array
    positions: np.ndarray
    usable: UsableFrames
    # For each row, the pixels that have no usable flat; on the host, and on the device.
    unusable: np.ndarray
    expected: Array
    special: SpecialCounts

    def lighting(self, selection: ScanSelection) -> np.ndarray:
        """`FlatField.lighting` for all of the selected views."""
        views, positions = selection.views, self.positions
        places = np.interp(views, positions, np.arange(len(positions)))
        scales = 1 / relative_exposure(selection.projections, selection)[views]
        return np.stack([places, scales], axis=1).astype(np.float32)

    def flat_field(self, lighting: Array, rows: range) -> FlatField:
        """What corrects these rows of the file, in the views that `lighting` is for."""
        first = self.rows.index(rows.start)
        return FlatField(self.dark, self.gains, self.expected, first, lighting, self.special)


def calibrate(
    selection: ScanSelection,
    rows: range,
    loader: FrameLoader,
    messages: Messages,
    usable: UsableFrames | None = None,
) -> Calibration:
    """Average the flats and darks over these rows of the file. With `usable`, nothing is judged."""
    options, groups = selection.options, selection.flat_groups
    flats = [Frames(stacks, selection, loader, rows) for stacks in groups.values()]
    darks = Frames(selection.darks, selection, loader, rows)
    is_judged = usable is None
    if usable is None:
        for frames in (*flats, darks):
            frames.average(frames.used)
        usable = judge_frames(selection, rows, flats, darks, messages)
    ends = np.cumsum([len(frames.used) for frames in flats])[:-1]
    for frames, used in zip(
        (*flats, darks), (*np.split(usable.flats, ends), usable.darks), strict=True
    ):
        if not is_judged or (used != frames.used).any():
            frames.average(used)

    dark = darks.mean if darks.used.any() else np.full_like(darks.mean, options.dark_value or 0)
    lit = {at: frames for at, frames in zip(groups, flats, strict=True) if frames.used.any()}
    # With only air columns to go by, any level will do.
    plain = dark + 1 if options.flat_value is None else np.full_like(dark, options.flat_value)
    faults = PixelFaults(*np.any([frames.faults for frames in flats], axis=0))
    found = response(np.stack([each.mean for each in lit.values()] or [plain]), dark, faults)
    if is_judged:
        judge_pixels(selection, found, messages)
    if is_judged and len(lit) > 1:
        messages.note(f"the flats are interpolated between {len(lit)} groups")
    if exposures_differ(selection):
        for gain, frames in zip(found.gains, lit.values(), strict=True):
            gain /= np.float32(frames.exposures[frames.used].mean())
        messages.note("the views and flats are scaled by the exposures that the scan states")
    put, unusable = loader.device.put, np.isnan(found.gains[0]).sum(axis=1)
    special = _special_counts(selection, has_flat=bool(lit) or options.flat_value is not None)
    positions = np.array(list(lit) or [0.0])
    expected = put(unusable.astype(np.int32))
    return Calibration(
        rows, put(dark), put(found.gains), positions, usable, unusable, expected, special
    )


def _special_counts(selection: ScanSelection, has_flat: bool) -> SpecialCounts:
    """Most special values could also be real counts, and only the flat tells them apart."""
    stored = CountType.of(selection.projections.dtype)
    if stored.wrap:
        until = TOO_BRIGHT_TO_BE_WRAPPED if has_flat else np.inf
        return SpecialCounts(wrap_below=stored.wrap_below, wrap=stored.wrap, wrap_until=until)
    if stored.is_top_a_mark:
        return SpecialCounts(stored.top, 0)
    return SpecialCounts(stored.top, _BRIGHTER_THAN_AIR if has_flat else np.inf)
