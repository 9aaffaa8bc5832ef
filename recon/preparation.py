"""From the stored values to attenuation on a straight detector: the corrections, in order."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gdsbatch.device import Array, Device, device_of, to_numpy
from gdsbatch.errors import InputError
from recon.calibration import Calibration, calibrate
from recon.corrections.flat_field import normalise_by_air, to_attenuation, to_transmission
from recon.corrections.repair import repair
from recon.corrections.resample import average_rows, bin_pixels, roll_margin, unroll
from recon.report import Messages, listed
from recon.scans.stacks import Key, Reader
from recon.selection import Selection
from recon.stages import Stage, Step, cut, flow, total_margin, widen

# An edge is not air when it attenuates this fraction of what the row's densest part does.
_EDGE_FRACTION, _LEAST_EDGE = 0.15, 0.03
_EDGE_VIEWS = 16


class Preparation:
    """The stages of one job, and a tally of the damage that they mended.

    `center` is a binned column, and `taps` averages rows for coarse voxels.
    """

    def __init__(
        self,
        selection: Selection,
        device: Device,
        center: float,
        steps: Sequence[Step] = (),
        taps: np.ndarray | None = None,
    ) -> None:
        self.selection, self._device = selection, device
        self._has_steps = bool(steps)
        self._extent = selection.binned_shape[0]
        self._calibration: Calibration | None = None
        self._step_damage: dict[str, Array] = {}
        self._edges: dict[range, Array] = {}
        self._damage: Array = None
        self._rows = range(0)

        early = [self._user_stage(step) for step in steps if step.stage == "transmission"]
        self._is_transmission = selection.options.values != "attenuation"
        if early and not self._is_transmission:
            early.insert(0, Stage(lambda block, *_: to_transmission(block)))
        if early or self._is_transmission:
            early.append(Stage(lambda block, *_: to_attenuation(block)))
        self.stages = early + [self._user_stage(s) for s in steps if s.stage == "attenuation"]
        self.stages.append(Stage(self._measure_edges))
        if roll := math.radians(selection.options.detector_roll):
            if self._extent == 1:
                raise InputError("--detector-roll needs more than one row")
            pivot = (selection.center_row + 0.5) / selection.row_bin - 0.5, center
            margin = roll_margin(selection.binned_shape, pivot, roll)
            self.stages.append(Stage(functools.partial(unroll, pivot=pivot, roll=roll), margin, 2))
        if taps is not None and len(taps) > 1 and self._extent > 1:
            self.stages.append(Stage(functools.partial(average_rows, taps=taps), len(taps) // 2, 2))

    def rows_read(self, rows: range) -> range:
        return widen(rows, total_margin(self.stages), self._extent)

    def views_read(self, views: slice) -> slice:
        """A user's step may mix views, so it is always given all of them."""
        return slice(0, len(self.selection.views)) if self._has_steps else views

    def keys(self, views: slice, rows: range, length: int) -> list[Key]:
        """What must be read for `blocks` to yield these rows."""
        parts = cut(self.rows_read(rows), length)
        return [self.selection.key(self.views_read(views), part) for part in parts]

    def start(self, rows: range, reader: Reader, messages: Messages) -> None:
        """Get ready to yield any of these rows."""
        self._rows = self.selection.file_rows(self.rows_read(rows))
        if self.selection.options.values == "counts":
            self._calibration = calibrate(self.selection, self._rows, reader, messages)
        self._damage = self._device.xp.zeros((len(self.selection.views), len(self._rows)), np.int32)

    def blocks(
        self, read: Callable[[], Array], views: slice, rows: range, length: int
    ) -> Iterator[Array]:
        """Attenuation for `cut(rows, length)`, when `read` returns the blocks of `keys`."""
        parts, wide = cut(self.rows_read(rows), length), self.views_read(views)
        corrected = (self._correct(read(), wide, part) for part in parts)
        blocks = flow(corrected, self.stages, rows, length, self._extent)
        return blocks if wide == views else map(operator.itemgetter(views), blocks)

    def _correct(self, block: Array, views: slice, binned_rows: range) -> Array:
        selection, rows = self.selection, self.selection.file_rows(binned_rows)
        if self._calibration:
            self._calibration.apply(block, rows)
        first = self._rows.index(rows.start)
        self._damage[views, first : first + len(rows)] = repair(block, self._is_transmission)
        start = selection.read_columns.start
        if air := selection.air:
            normalise_by_air(
                block, slice(air.start - start, air.stop - start), self._is_transmission
            )
        block = block[:, :, selection.columns.start - start : selection.columns.stop - start]
        if selection.options.bin > 1:
            return bin_pixels(block, selection.row_bin, selection.options.bin)
        return self._device.xp.ascontiguousarray(block)

    def _user_stage(self, step: Step) -> Stage:
        def run(block: Array, rows: range, keep: range) -> Array:
            result = step.function(block, rows)
            if getattr(result, "shape", None) != block.shape or result.dtype.kind not in "iuf":
                got = f"{result.dtype} {result.shape}" if hasattr(result, "shape") else repr(result)
                raise InputError(
                    f"step {step.name} must return a block of {block.shape}, not {got}"
                )
            part = self._device.put(result[:, keep.start - rows.start : keep.stop - rows.start])
            # Later stages work in place, so an array that the step may keep is copied.
            block = part.astype(np.float32, order="C", copy=result is not block)
            mended = repair(block, step.stage == "transmission").sum()
            self._step_damage[step.name] = mended + self._step_damage.get(step.name, 0)
            return block

        return Stage(run, int(step.margin), 3)

    def _measure_edges(self, block: Array, rows: range, keep: range) -> Array:
        sample = block[:: max(len(block) // _EDGE_VIEWS, 1)]
        width = max(block.shape[2] // 128, 1)
        sides = sample[:, :, :width].mean(), sample[:, :, -width:].mean()
        self._edges[rows] = device_of(block).xp.stack([*sides, sample.mean(axis=(0, 1)).max()])
        return block

    def warn_of_damage(self, messages: Messages, open_side: int | None = None) -> None:
        """`open_side` is the edge, 0 or 1, that an offset scan's sample is meant to cross."""
        selection, damage = self.selection, to_numpy(self._damage)
        is_blank = damage == len(selection.read_columns)
        # A row that is blank in every view is the detector's fault, not a lost frame.
        dead_rows = is_blank.all(axis=0)
        if dead_rows.all():
            raise InputError(
                f"{selection.name} holds no usable values in rows {self._rows[0]}:"
                f"{self._rows[-1] + 1}; check --values, --flats and --darks"
            )
        if dead_rows.any():
            messages.warn(
                f"{dead_rows.sum()} rows ({listed(np.array(self._rows)[dead_rows])}) "
                "have no usable pixel in any view, and are taken as air"
            )
        if len(lost := selection.views[is_blank[:, ~dead_rows].any(axis=1)]):
            messages.warn(
                f"{len(lost)} views ({listed(lost)}) are blank, wholly or in some rows, and are "
                "taken as air there, which falsifies the image; leave them out with --views"
            )
        # Pixels with no usable flat have had a warning of their own.
        known = self._calibration.unusable if self._calibration else 0
        if mended := int((damage - known)[~is_blank].sum()):
            fault = "not finite or not above the dark" if self._is_transmission else "not finite"
            messages.warn(f"{mended} pixels of the views are {fault}, and are interpolated")
        for name, count in self._step_damage.items():
            if count:
                messages.warn(f"step {name} returned {count} unusable values, now interpolated")
        *sides, densest = to_numpy(self._device.xp.stack(list(self._edges.values()))).T
        edge = np.max([side for number, side in enumerate(sides) if number != open_side], axis=0)
        if (edge > np.maximum(_EDGE_FRACTION * densest, _LEAST_EDGE)).any():
            messages.warn(
                f"the detector's edges are not air (attenuation up to {edge.max():.3g}): the "
                "sample is wider than the view or the flats are off, so values are not quantitative"
            )
