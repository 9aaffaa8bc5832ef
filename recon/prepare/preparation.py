"""From stored values to attenuation on an upright detector, counting the pixels repaired."""

import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gdsbatch import InputError, to_numpy
from gdsbatch.toolkit import Array, Device, device_of
from recon.prepare import correction_order
from recon.prepare.calibration import Calibration, UsableFrames, calibrate
from recon.prepare.corrections.flat_field import normalise_by_air
from recon.prepare.corrections.repair import repair
from recon.prepare.corrections.resample import bin_pixels
from recon.prepare.damage import DamageLog
from recon.prepare.row_stream import Stage, cut, flow, total_margin, widen
from recon.prepare.steps import Step
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection
from recon.scans.stacks import Key
from recon.settings.messages import Messages

# An edge is not air if its attenuation is over this fraction of the row's highest.
_EDGE_FRACTION, _LEAST_EDGE = 0.15, 0.03
_EDGE_VIEWS = 16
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
        # Damage that has not been collected. It stays on the device, so that no stage waits for it.
        self._damage: dict[range, Array] = {}
        self._step_damage: list[tuple[str, range, Array]] = []
        self._edges: list[Array] = []

        early, late = (
            [self._user_stage(step) for step in steps if step.stage == stage]
            for stage in ("transmission", "attenuation")
        )
        # `fine_stages` work on the file's rows, and `stages` on binned rows.
        self.fine_stages = correction_order.before_binning(selection)
        self.stages = [
            *correction_order.up_to_attenuation(selection, device, early),
            *late,
            Stage(self._measure_edges),
            *correction_order.straightening(selection, center, taps),
        ]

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
        if selection.options.values == "counts":
            record = selection.options.record()
            key = read, selection.read_columns, str([record[name] for name in _CALIBRATING])
            self.calibration = loader.cached(
                key, lambda: calibrate(selection, read, loader, messages, usable)
            )

    def blocks(
        self, read: Callable[[], Array], views: slice, rows: range, length: int
    ) -> Iterator[Array]:
        """Attenuation for `cut(rows, length)`, when `read` returns the blocks of `keys`."""
        selection, wide = self.selection, self.views_read(views)
        fine_rows = selection.file_rows(self._binned_rows(rows))
        fine_length = length * selection.row_bin
        blocks = (
            self._correct(read(), wide, part) for part in cut(self.rows_read(rows), fine_length)
        )
        fine = flow(blocks, self.fine_stages, fine_rows, fine_length, selection.scan.rows)
        done = flow(map(self._binned, fine), self.stages, rows, length, self._extent)
        return done if wide == views else map(operator.itemgetter(views), done)

    def _correct(self, block: Array, views: slice, rows: range) -> Array:
        selection = self.selection
        if self.calibration:
            self.calibration.apply(block, selection.views[views], rows)
        if rows not in self._damage:
            self._damage[rows] = self._device.xp.zeros((len(selection.views), len(rows)), np.int32)
        self._damage[rows][views] = repair(block, self._is_transmission)
        start = selection.read_columns.start
        if air := selection.air:
            normalise_by_air(
                block, slice(air.start - start, air.stop - start), self._is_transmission
            )
        block = block[:, :, selection.columns.start - start : selection.columns.stop - start]
        return self._device.xp.ascontiguousarray(block)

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
            mended = repair(block, step.stage == "transmission").sum(axis=0)
            self._step_damage.append((f"step {step.name}", keep, mended))
            return block

        return Stage(run, int(step.margin), 3)

    def _measure_edges(self, block: Array, rows: range, keep: range) -> Array:
        sample = block[:: max(len(block) // _EDGE_VIEWS, 1)]
        width = max(block.shape[2] // 128, 1)
        sides = sample[:, :, :width].mean(), sample[:, :, -width:].mean()
        self._edges.append(device_of(block).xp.stack([*sides, sample.mean(axis=(0, 1)).max()]))
        return block

    def collect_damage(self, log: DamageLog, open_side: int | None) -> None:
        """Move the damage seen so far to `log`. All views of those rows must have been prepared.

        `open_side` is the edge, 0 or 1, that an offset scan's sample is meant to cross.
        """
        xp, selection = self._device.xp, self.selection
        if self._damage:
            rows = np.concatenate([np.array(part) for part in self._damage])
            damage = to_numpy(xp.concatenate(list(self._damage.values()), axis=1))
            is_blank = damage == len(selection.read_columns)
            # A row that is blank in every view is the detector's fault, not a lost frame.
            is_dead = is_blank.all(axis=0)
            log.note("blank rows", rows, is_dead)
            log.note("has values", [0], ~is_dead.all(keepdims=True))
            log.note("blank views", selection.views, is_blank[:, ~is_dead].any(axis=1))
            # Pixels with no usable flat have had a warning of their own.
            if known := self.calibration:
                damage -= known.unusable[(rows - known.rows.start) // known.rows.step]
            log.note("mended", rows, damage.sum(axis=0, where=~is_blank))
        for kind, part, mended in self._step_damage:
            log.note(kind, part, to_numpy(mended))
        if self._edges:
            *sides, densest = to_numpy(xp.stack(self._edges)).T
            edge = np.max([side for n, side in enumerate(sides) if n != open_side], axis=0)
            is_thick = edge > np.maximum(_EDGE_FRACTION * densest, _LEAST_EDGE)
            log.note("edge", [0], (edge * is_thick).max(keepdims=True))
        self._damage, self._step_damage, self._edges = {}, [], []
