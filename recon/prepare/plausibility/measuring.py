"""Noting what the views show as they stream past, without making any stage wait."""

import math
from collections.abc import Iterable

import numpy as np

from gdsbatch import to_numpy
from gdsbatch.toolkit import Array, Device
from recon.prepare.corrections.repair import AT_TOP, LIGHT, SEEN, WRAPPED, FlatField, normalise
from recon.prepare.damage import DamageLog
from recon.prepare.plausibility.profiles import BAND, note_profiles, profiled_bands, span_means
from recon.scans.selection import ScanSelection

# About this many views are profiled, the same ones however the job is cut.
_PROFILED = 16
# Joining arrays on the GPU takes as long as fetching this many.
_FETCHED_APART = 4

# Arrays of (views, rows, ...), by those views and rows.
_Pieces = dict[tuple[range, range], Array]


class Measurements:
    """Results stay on the device until `collect`, which for most slabs fetches a single number."""

    def __init__(self, selection: ScanSelection, device: Device) -> None:
        self._selection, self._device = selection, device
        self._step = max(len(selection.views) // _PROFILED, 1)
        self._bands = profiled_bands(selection.binned_shape[0])
        # For each row of the file, the pixels that have had a warning about their flat.
        self._unusable = np.zeros(selection.scan.rows, int)
        # These two are as for `normalise`.
        self._seen = device.xp.zeros((len(selection.views), len(SEEN)), np.float32)
        self._alarms, self._alarms_heard = device.xp.zeros(1, np.int32), 0
        self._repairs: _Pieces = {}
        self._profiles: _Pieces = {}
        self._by_row: dict[tuple[str, range], Array] = {}
        # Mended and marked pixels by row and view, where a row's views come in several parts.
        self._repaired: dict[int, np.ndarray] = {}

    def expect_rows(self, rows: range) -> None:
        """A job that needs only these binned rows may miss every band, so it gets its own."""
        if not any(_overlap(band, rows) for band in self._bands):
            start = rows[max(len(rows) - BAND, 0) // 2]
            self._bands = [range(start, start + BAND)]

    def expect_unusable(self, rows: range, counts: np.ndarray) -> None:
        self._unusable[rows.start : rows.stop : rows.step] = counts

    def normalise(
        self, block: Array, views: slice, rows: range, field: FlatField | None, logarithm: bool
    ) -> None:
        """`normalise` a block of these rows of the file, and keep what that finds."""
        is_transmission = self._selection.options.values != "attenuation"
        self._repairs[range(views.start, views.stop), rows] = normalise(
            block, field, self._seen[views], self._alarms, is_transmission, logarithm
        )

    def add_profiles(self, views: slice, rows: range, block: Array) -> None:
        """`block` is the attenuation of these binned rows."""
        profiled = range(math.ceil(views.start / self._step), math.ceil(views.stop / self._step))
        for band in self._bands if profiled and rows.step == 1 else ():
            if own := _overlap(band, rows):
                from_first = block[profiled.start * self._step - views.start :]
                in_block = range(own.start - rows.start, own.stop - rows.start)
                means = span_means(from_first, self._step, in_block)
                self._profiles[profiled, own] = means

    def add_by_row(self, kind: str, rows: range, numbers: Array) -> None:
        """`numbers` has a 32-bit amount of this kind of damage for each row."""
        self._by_row[kind, rows] = numbers

    def collect(self, log: DamageLog, open_side: int | None) -> None:
        repairs, profiles, by_row = self._repairs, self._profiles, self._by_row
        self._repairs, self._profiles, self._by_row = {}, {}, {}
        # A view's light changes little from slab to slab. The job's last call has nothing new.
        state = {"alarms": self._alarms} | ({"seen": self._seen} if profiles or not repairs else {})
        state, profiles, by_row = self._fetch(state, profiles, by_row)
        if (alarms := int(state["alarms"][0])) != self._alarms_heard:
            self._alarms_heard = alarms
            state, repairs = self._fetch({"seen": self._seen}, repairs)
            self._note_repairs(log, *_assembled(repairs))
        elif repairs and "rows with values" not in log.kinds():
            log.note("rows with values", [0], np.ones(1))
        if "seen" in state:
            for kind, column in (("light", LIGHT), ("wrapped", WRAPPED), ("at top", AT_TOP)):
                log.note(kind, self._selection.views, state["seen"][:, column])
        if profiles:
            note_profiles(log, *_assembled(profiles)[1:], open_side)
        for (kind, rows), numbers in by_row.items():
            log.note(kind, rows, numbers)

    def _fetch(self, *groups: dict) -> tuple[dict, ...]:
        """The same dictionaries of 32-bit arrays, on the host."""
        if not self._device.is_gpu:
            return groups
        arrays = [array for group in groups for array in group.values()]
        if len(arrays) <= _FETCHED_APART:
            return tuple({key: array.get() for key, array in each.items()} for each in groups)
        words = [array.ravel().view(np.int32) for array in arrays]
        joined = to_numpy(self._device.xp.concatenate(words))
        parts = iter(np.split(joined, np.cumsum([len(each) for each in words])))
        return tuple(
            {key: next(parts).view(array.dtype).reshape(array.shape) for key, array in each.items()}
            for each in groups
        )

    def _note_repairs(
        self,
        log: DamageLog,
        views: np.ndarray,
        rows: np.ndarray,
        counts: np.ndarray,
        is_seen: np.ndarray,
    ) -> None:
        columns, unusable = len(self._selection.read_columns), self._unusable[rows]
        usual = np.where(unusable < columns, unusable, -1).astype(np.int32)
        # Few lines are unusual, as a rule, so the rest of the work is only on those.
        lines = np.flatnonzero((counts != usual) & is_seen)
        view, row = np.divmod(lines, len(rows))
        marks, bad = np.divmod(counts.ravel()[lines].view(np.uint32), 1 << 16)
        is_blank = bad == columns
        # A row that is blank in every view is the detector's fault, not a lost frame.
        is_dead = np.zeros(len(rows), bool)
        if is_blank.any():
            is_dead = np.bincount(row[is_blank], minlength=len(rows)) == is_seen.sum(axis=0)
            lost = self._selection.views[views[view[is_blank & ~is_dead[row]]]]
            log.note("blank rows", rows, is_dead)
            log.note("blank views", lost, np.ones(len(lost)))
        log.note("rows with values", [0], np.array([not is_dead.all()]))
        repaired = np.stack([bad - marks - unusable[row], marks]) * ~is_blank
        totals = np.array([np.bincount(row, each, len(rows)) for each in repaired])
        if len(views) < len(self._selection.views) or not is_seen.all():
            for place in np.flatnonzero(totals.any(axis=0)):
                shape, own = (2, len(self._selection.views)), row == place
                known = self._repaired.setdefault(rows[place], np.zeros(shape, np.uint16))
                known[:, views[view[own]]] = repaired[:, own]
                totals[:, place] = known.sum(axis=1)
        log.note("mended", rows, totals[0])
        log.note("marked", rows, totals[1])


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _assembled(pieces: _Pieces) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The pieces' views and rows, one array of them all, and a mask of where that is filled."""
    key, first = next(iter(pieces.items()))
    if len(pieces) == 1:
        return np.array(key[0]), np.array(key[1]), first, np.ones(first.shape[:2], bool)
    views, rows = (_union(ranges) for ranges in zip(*pieces, strict=True))
    whole = np.zeros((len(views), len(rows), *first.shape[2:]), first.dtype)
    is_seen = np.zeros(whole.shape[:2], bool)
    for (own_views, own_rows), piece in pieces.items():
        start = views.searchsorted(own_views.start)
        place = slice(start, start + len(own_views)), rows.searchsorted(own_rows)
        whole[place], is_seen[place] = piece, True
    return views, rows, whole, is_seen


def _union(ranges: Iterable[range]) -> np.ndarray:
    distinct = set(ranges)
    is_in = np.zeros(max(each.stop for each in distinct), bool)
    for each in distinct:
        is_in[each.start : each.stop : each.step] = True
    return np.flatnonzero(is_in)
