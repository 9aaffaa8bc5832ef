"""From stored values to attenuation on an upright detector, counting the pixels repaired."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import Array, Device
from recon.prepare import correction_order
from recon.prepare.calibration import Calibration, UsableFrames, calibrate
from recon.prepare.corrections.flat_field import normalise_by_air
from recon.prepare.corrections.repair import FlatField, repair, signal_of
from recon.prepare.corrections.resample import bin_pixels
from recon.prepare.damage import DamageLog
from recon.prepare.plausibility.measuring import Measurements
from recon.prepare.revisions import check_not_mixed
from recon.prepare.row_stream import Stage, cut, flow, total_margin, widen
from recon.prepare.steps import Step
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection
from recon.scans.stacks import Key
from recon.settings.messages import Messages

_CALIBRATING = ("flats", "flats_after", "darks", "flat_value", "dark_value", "zingers")


class Preparation:
    """The stages of one job. `center` and `taps` are as for `correction_order.straightening`."""

    def __init__(
        self,
        selection: ScanSelection,
        device: Device,
        center: float,
        steps: Sequence[Step] = (),
        taps: np.ndarray | None = None,
    ) -> None:
        self.selection, self._device = selection, device
        self.calibration: Calibration | None = None
        self._mixes_views = bool(steps) or selection.options.rings != "none"
        self._is_transmission = selection.options.values != "attenuation"
        self._extent = selection.binned_shape[0]
        self._lighting: Array = None

        early, late = (
            [self._user_stage(step) for step in steps if step.stage == stage]
            for stage in ("transmission", "attenuation")
        )
        # `fine_stages` work on the file's rows, and `stages` on binned rows.
        self.fine_stages = correction_order.before_binning(selection)
        # Where no stage needs transmission, the kernel that makes it takes the logarithm too.
        self._takes_logarithm = self._is_transmission and not (
            early or correction_order.needs_transmission(selection)
        )
        is_attenuation = self._takes_logarithm or not self._is_transmission
        self._corrections = [
            *correction_order.up_to_attenuation(selection, device, early, is_attenuation),
            *correction_order.on_attenuation(selection, center, self._report),
            *late,
        ]
        self._straightening = correction_order.straightening(selection, center, taps)
        self.stages = [*self._corrections, *self._straightening]

    @functools.cached_property
    def _measurements(self) -> Measurements:
        return Measurements(self.selection, self._device)

    def _report(self, kind: str, rows: range, amounts: Array) -> None:
        self._measurements.add_by_row(kind, rows, amounts.astype(np.int32, copy=False))

    def omit_straightening(self) -> None:
        """Leave the views rolled and shifted, as they are stored."""
        self._straightening, self.stages = [], self._corrections

    def _binned_rows(self, rows: range) -> range:
        return widen(rows, total_margin(self.stages), self._extent)

    def rows_read(self, rows: range) -> range:
        """The file's rows that these binned rows are made from."""
        fine = self.selection.file_rows(self._binned_rows(rows))
        return widen(fine, total_margin(self.fine_stages), self.selection.scan.rows)

    def views_read(self, views: slice) -> slice:
        """A stage that may mix views is always given all of them."""
        return slice(0, len(self.selection.views)) if self._mixes_views else views

    def keys(self, views: slice, rows: range, length: int) -> list[Key]:
        """What must be read for `blocks` to yield these rows."""
        selection = self.selection
        frames = selection.views[self.views_read(views)]
        parts = cut(self.rows_read(rows), length * selection.row_bin)
        return [(frames, part, selection.read_columns) for part in parts]

    def calibrate(
        self,
        rows: range,
        loader: FrameLoader,
        messages: Messages,
        usable: UsableFrames | None = None,
    ) -> None:
        """Average the flats and darks, so that `blocks` can yield any of these rows."""
        selection, read = self.selection, self.rows_read(rows)
        self._measurements.expect_rows(rows)
        if selection.options.values == "counts":
            record = selection.options.record()
            key = read, selection.read_columns, str([record[name] for name in _CALIBRATING])
            self.calibration = loader.cached(
                key, lambda: calibrate(selection, read, loader, messages, usable)
            )
            self._lighting = self._device.put(self.calibration.lighting(selection))
            self._measurements.expect_unusable(read, self.calibration.unusable)

    def blocks(
        self, read: Callable[[], Array], views: slice, rows: range, length: int
    ) -> Iterator[Array]:
        """Attenuation for `cut(rows, length)`, when `read` returns the blocks of `keys`."""
        wide, parts = (
            self.views_read(views),
            cut(self.rows_read(rows), length * self.selection.row_bin),
        )
        blocks = (self._correct(read(), wide, part) for part in parts)
        profile = Stage(functools.partial(self._profile, wide))
        return self._flow(blocks, [*self._corrections, profile], views, rows, length)

    def signal_of(self, block: Array, views: slice, rows: range) -> Array:
        """`repair.signal_of` for a block of these rows of the file, as it was read."""
        field = self._flat_field(self.views_read(views), rows)
        return self._cropped(signal_of(block, field, self._is_transmission))

    def resampled(
        self, take: Callable[[], Array], views: slice, rows: range, length: int
    ) -> Iterator[Array]:
        """As `blocks`, for what `signal_of` gave: moved and binned alike, but not corrected."""

        def trim(block: Array, rows: range, keep: range) -> Array:
            return block[:, keep.start - rows.start : keep.stop - rows.start].copy()

        skipped = [Stage(trim, stage.margin) for stage in self._corrections if stage.margin]
        return self._flow((take() for _ in itertools.count()), skipped, views, rows, length)

    def _flow(
        self,
        blocks: Iterator[Array],
        corrections: list[Stage],
        views: slice,
        rows: range,
        length: int,
    ) -> Iterator[Array]:
        selection, wide = self.selection, self.views_read(views)
        fine_rows = selection.file_rows(self._binned_rows(rows))
        fine_length = length * selection.row_bin
        fine = flow(blocks, self.fine_stages, fine_rows, fine_length, selection.scan.rows)
        stages = [*corrections, *self._straightening]
        done = flow(map(self._binned, fine), stages, rows, length, self._extent)
        return done if wide == views else map(operator.itemgetter(views), done)

    def _flat_field(self, views: slice, rows: range) -> FlatField | None:
        calibration = self.calibration
        return calibration.flat_field(self._lighting[views], rows) if calibration else None

    def _correct(self, block: Array, views: slice, rows: range) -> Array:
        selection, field = self.selection, self._flat_field(views, rows)
        self._measurements.normalise(block, views, rows, field, self._takes_logarithm)
        start = selection.read_columns.start
        if air := selection.air:
            normalise_by_air(
                block, slice(air.start - start, air.stop - start), self._is_transmission
            )
        return self._cropped(block)

    def _cropped(self, block: Array) -> Array:
        used, start = self.selection.source_columns, self.selection.read_columns.start
        return self._device.xp.ascontiguousarray(
            block[:, :, used.start - start : used.stop - start]
        )

    def _binned(self, block: Array) -> Array:
        factor = self.selection.options.bin
        return bin_pixels(block, self.selection.row_bin, factor) if factor > 1 else block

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
            mended = repair(block, step.stage == "transmission").sum(axis=0, dtype=np.int32)
            self._report(f"step {step.name}", keep, mended)
            return block

        return Stage(run, int(step.margin), 3)

    def _profile(self, views: slice, block: Array, rows: range, keep: range) -> Array:
        self._measurements.add_profiles(views, rows, block)
        return block

    def collect_damage(self, log: DamageLog, open_side: int | None) -> None:
        """Move what has been seen of the views so far to `log`.

        `open_side` is the edge, 0 or 1, that an offset scan's sample is meant to cross.
        """
        self._measurements.collect(log, open_side)
        check_not_mixed(log, bool(self.calibration and self.calibration.usable.had_shadows))
