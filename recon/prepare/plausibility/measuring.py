"""Noting what the views show as they stream past, without making any stage wait."""

import math
from collections.abc import Iterable

import numpy as np

from gdsbatch import to_numpy
from gdsbatch.toolkit import Array, Device
from recon.prepare.calibration import Calibration
from recon.prepare.corrections.repair import AT_TOP, LIGHT, SEEN, WRAPPED
from recon.prepare.damage import DamageLog
from recon.prepare.plausibility.profiles import note_profiles, span_means, spans_of
from recon.scans.selection import ScanSelection

# About this many views are profiled, the same ones however the job is cut.
_PROFILED = 16

# Arrays of (views, rows, ...), by those views and rows.
_Pieces = dict[tuple[range, range], Array]


class Measurements:
    """Results stay on the device until `collect`, which fetches all of them in one copy."""

    def __init__(self, selection: ScanSelection, device: Device) -> None:
        self._selection, self._device = selection, device
        self._step = max(len(selection.views) // _PROFILED, 1)
        # What `normalise` has seen of each view.
        self.seen = device.xp.zeros((len(selection.views), len(SEEN)), np.float32)
        self._spans = device.put(spans_of(selection.binned_shape[1]))
        self._repairs: _Pieces = {}
        self._profiles: _Pieces = {}
        self._by_row: dict[tuple[str, range], Array] = {}
        # Mended and marked pixels by row and view, where a row's views come in several parts.
        self._repaired: dict[int, np.ndarray] = {}

    def add_repairs(self, views: slice, rows: range, counts: Array) -> None:
        """`counts` is what `normalise` returned for these rows of the file."""
        self._repairs[range(views.start, views.stop), rows] = counts

    def add_profiles(self, views: slice, rows: range, block: Array) -> None:
        """`block` is the attenuation of these binned rows."""
        profiled = range(math.ceil(views.start / self._step), math.ceil(views.stop / self._step))
        if profiled:
            from_first = block[profiled.start * self._step - views.start :]
            self._profiles[profiled, rows] = span_means(from_first, self._step, self._spans)

    def add_by_row(self, kind: str, rows: range, numbers: Array) -> None:
        """`numbers` has a 32-bit amount of this kind of damage for each row."""
        self._by_row[kind, rows] = numbers

    def collect(
        self, log: DamageLog, calibration: Calibration | None, open_side: int | None
    ) -> None:
        groups: list[dict] = [{"seen": self.seen}, self._repairs, self._profiles, self._by_row]
        if not any(groups[1:]):
            return
        seen, repairs, profiles, by_row = self._fetch(groups)
        self._repairs, self._profiles, self._by_row = {}, {}, {}
        for kind, column in (("light", LIGHT), ("wrapped", WRAPPED), ("at top", AT_TOP)):
            log.note(kind, self._selection.views, seen["seen"][:, column])
        if repairs:
            self._note_repairs(log, *_assembled(repairs), calibration)
        if profiles:
            note_profiles(log, *_assembled(profiles)[1:], open_side)
        for (kind, rows), numbers in by_row.items():
            log.note(kind, rows, numbers)

    def _fetch(self, groups: list[dict]) -> list[dict]:
        """The same dictionaries of 32-bit arrays, on the host."""
        if not self._device.is_gpu:
            return groups
        words = [array.ravel().view(np.int32) for group in groups for array in group.values()]
        joined = to_numpy(self._device.xp.concatenate(words))
        parts = iter(np.split(joined, np.cumsum([len(each) for each in words])))
        return [
            {key: next(parts).view(array.dtype).reshape(array.shape) for key, array in each.items()}
            for each in groups
        ]

    def _note_repairs(
        self,
        log: DamageLog,
        views: np.ndarray,
        rows: np.ndarray,
        counts: np.ndarray,
        is_seen: np.ndarray,
        calibration: Calibration | None,
    ) -> None:
        if not counts.any():
            log.note("rows with values", [0], np.ones(1))
            return
        bad, marks = np.moveaxis(counts[:, :, None].view(np.uint16), 2, 0)
        is_blank = bad == len(self._selection.read_columns)
        # A row that is blank in every view is the detector's fault, not a lost frame.
        is_dead = (is_blank == is_seen).all(axis=0)
        log.note("blank rows", rows, is_dead)
        log.note("rows with values", [0], ~is_dead.all(keepdims=True))
        log.note("blank views", self._selection.views[views], (is_blank & ~is_dead).any(axis=1))
        # Pixels with no usable flat have had a warning of their own.
        unusable: np.ndarray | int = 0
        if calibration:
            unusable = calibration.unusable[
                (rows - calibration.rows.start) // calibration.rows.step
            ]
        repaired = np.stack([bad - marks - unusable, marks]) * (is_seen & ~is_blank)
        totals = repaired.sum(axis=1, dtype=int)
        if len(views) < len(self._selection.views) or not is_seen.all():
            for place in np.flatnonzero(totals.any(axis=0)):
                shape, own = (2, len(self._selection.views)), is_seen[:, place]
                known = self._repaired.setdefault(rows[place], np.zeros(shape, np.uint16))
                known[:, views[own]] = repaired[:, own, place]
                totals[:, place] = known.sum(axis=1)
        log.note("mended", rows, totals[0])
        log.note("marked", rows, totals[1])


def _assembled(pieces: _Pieces) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The pieces' views and rows, one array of them all, and a mask of where that is filled."""
    views, rows = (_union(ranges) for ranges in zip(*pieces, strict=True))
    first = next(iter(pieces.values()))
    if len(pieces) == 1:
        return views, rows, first, np.ones(first.shape[:2], bool)
    whole = np.zeros((len(views), len(rows), *first.shape[2:]), first.dtype)
    is_seen = np.zeros(whole.shape[:2], bool)
    for (own_views, own_rows), piece in pieces.items():
        start = views.searchsorted(own_views.start)
        place = slice(start, start + len(own_views)), rows.searchsorted(own_rows)
        whole[place], is_seen[place] = piece, True
    return views, rows, whole, is_seen


def _union(ranges: Iterable[range]) -> np.ndarray:
    return np.unique(np.concatenate([np.arange(r.start, r.stop, r.step) for r in set(ranges)]))
