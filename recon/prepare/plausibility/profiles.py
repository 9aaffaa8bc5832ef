"""The shape of the attenuation across the detector, in a few numbers for each row."""

from typing import NamedTuple

import numpy as np

from gdsbatch.toolkit import Array, Kernel, device_of
from recon.prepare.damage import DamageLog

_SPAN_MEANS = Kernel(__file__, "span_means.cu", "span_means")
_BINS = 32
# Rows are judged in bands of this many, since one row alone may be all noise.
_BAND = 64


class Profile(NamedTuple):
    """Attenuations, averaged over some views and over `rows` rows."""

    # The detector's edges. One that the sample is meant to cross has the other's value.
    left: float
    right: float
    # How much the attenuation changes just inside the edges. In air it does not.
    edge_slope: float
    # Of the bins across a row: their mean, the highest, the lowest, and their noise.
    mean: float
    peak: float
    trough: float
    roughness: float
    # The noise that is left after averaging the views, which includes the flat's.
    lasting_roughness: float
    rows: int

    @property
    def edge(self) -> float:
        return max(self.left, self.right)

    @property
    def lighter_edge(self) -> float:
        return min(self.left, self.right)

    @property
    def edge_doubt(self) -> float:
        """How far noise may have moved an edge."""
        return 2 * self.lasting_roughness / self.rows**0.5

    @property
    def contrast(self) -> float:
        return self.peak - self.trough

    @property
    def structure(self) -> float:
        """The contrast that noise does not explain. Noise alone has 2.5 times its roughness."""
        return self.contrast - 5 * self.roughness


_KINDS = [f"profile {name}" for name in Profile._fields[:-1]]


def spans_of(columns: int) -> np.ndarray:
    """The start and stop of the left edge, of bins across the row, and of the right edge."""
    bins, edge = min(max(columns, 3), _BINS), max(columns // 128, 1)
    starts = np.arange(bins + 1) * columns // bins
    inner = np.stack([starts[:-1], np.maximum(starts[1:], starts[:-1] + 1)], axis=1)
    return np.array([(0, edge), *inner, (columns - edge, columns)], np.int32)


def span_means(block: Array, step: int, spans: Array) -> Array:
    """The mean of each span, in every `step`th view: (those views, rows, spans)."""
    device, sample = device_of(block), block[::step]
    views, rows, width = sample.shape
    if device.is_gpu:
        means = device.xp.empty((views, rows, len(spans)), np.float32)
        arrays = {"block": device.xp.ascontiguousarray(block), "spans": spans, "means": means}
        _SPAN_MEANS.launch(
            (views * rows,), (len(spans),), rows=rows, width=width, step=step, **arrays
        )
        return means
    edges = [sample[:, :, start:stop].sum(axis=2, keepdims=True) for start, stop in spans[[0, -1]]]
    sums = np.concatenate([edges[0], np.add.reduceat(sample, spans[1:-1, 0], axis=2), edges[1]], 2)
    return sums / (spans[:, 1] - spans[:, 0]).astype(np.float32)


def note_profiles(
    log: DamageLog, rows: np.ndarray, means: np.ndarray, is_seen: np.ndarray, open_side: int | None
) -> None:
    """Note each row's `Profile`, from `span_means` of the (view, row) pairs that `is_seen`."""
    bins = means[:, :, 1:-1]
    # The second bin is clear of the edge's own columns.
    of_lines = [means[:, :, n] for n in (0, -1, 2, -3)]
    of_lines += [bins.mean(axis=2), bins.max(axis=2), bins.min(axis=2), _roughness(bins)]
    averages = np.sum(of_lines, axis=1, dtype=float) / is_seen.sum(axis=0)
    closed = [side for side in (0, 1) if side != open_side]
    edges, inside = averages[:2][closed], averages[2:4][closed]
    values = edges[0], edges[-1], (inside - edges).mean(axis=0), *averages[4:]
    lasting = _roughness(bins.sum(axis=0)) / is_seen.sum(axis=0)
    for kind, numbers in zip(_KINDS, (*values, lasting), strict=True):
        log.measure(kind, rows, numbers.round(5))


def _roughness(bins: np.ndarray) -> np.ndarray:
    """The median bend from bin to bin, to which a sample's few edges add little."""
    bends = np.sort(np.abs(np.diff(bins, 2)))
    return bends[..., bends.shape[-1] // 2]


def band_profiles(log: DamageLog) -> list[Profile]:
    """The mean `Profile` of each band of the rows that were noted."""
    table = np.array([log.amounts(kind) for kind in _KINDS])
    bands = np.array_split(table, max(table.shape[1] // _BAND, 1), axis=1)
    return [Profile._make([*band.mean(axis=1), band.shape[1]]) for band in bands if band.size]
