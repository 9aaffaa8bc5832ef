"""The shape of the attenuation across the detector, in a few numbers for a few rows."""

from typing import NamedTuple

import numpy as np

from gdsbatch.toolkit import Array, Kernel, device_of
from recon.prepare.damage import DamageLog

_SPAN_MEANS = Kernel(__file__, "span_means.cu", "span_means")
_BINS = 32
# The rows that are profiled: up to `_BANDS` bands of `BAND`, since one row alone may be all noise.
BAND, _BANDS = 4, 8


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


# The fields that are noted for each row. The log has them in turn, row after row.
_NOTED = len(Profile._fields) - 1


def profiled_bands(rows: int) -> list[range]:
    """The rows to profile on a detector of `rows`, whichever of them a job reads."""
    if rows <= BAND * _BANDS:
        return [range(rows)]
    # Blocks mostly start at multiples of `BAND`, so a band is seldom split.
    middles = (rows * (2 * n + 1) // (2 * _BANDS) for n in range(_BANDS))
    return [range(at - at % BAND, min(at - at % BAND + BAND, rows)) for at in middles]


def span_means(block: Array, step: int, rows: range) -> Array:
    """In these rows of every `step`th view, the means of the left edge, of bins across the row,
    and of the right edge: (those views, rows, spans).
    """
    device, sample, width = device_of(block), block[::step, rows.start : rows.stop], block.shape[2]
    bins, edge = min(max(width, 3), _BINS), max(width // 128, 1)
    if device.is_gpu:
        means = device.xp.empty((len(sample), len(rows), bins + 2), np.float32)
        _SPAN_MEANS.launch(
            (len(sample) * len(rows),), (bins + 2,), block=device.xp.ascontiguousarray(block),
            means=means, rows=block.shape[1], width=width, edge=edge, step=step, first=rows.start,
            count=len(rows),
        )  # fmt: skip
        return means
    starts = np.arange(bins + 1) * width // bins
    sums = np.add.reduceat(sample, starts[:-1], axis=2)
    left, right = (part.sum(2, keepdims=True) for part in (sample[..., :edge], sample[..., -edge:]))
    lengths = np.array([edge, *np.maximum(np.diff(starts), 1), edge], np.float32)
    return np.concatenate([left, sums, right], axis=2) / lengths


def note_profiles(
    log: DamageLog, rows: np.ndarray, means: np.ndarray, is_seen: np.ndarray, open_side: int | None
) -> None:
    """Note each row's `Profile`, from `span_means` of the (view, row) pairs that `is_seen`."""
    bins, seen = means[:, :, 1:-1], is_seen.sum(axis=0)
    # The first line is all views together. A sample's few edges add little to the median bend.
    lines = np.concatenate([bins.sum(axis=0, keepdims=True), bins])
    slopes = lines[:, :, 1:] - lines[:, :, :-1]
    bends = abs(slopes[:, :, 1:] - slopes[:, :, :-1])
    bends.sort()
    roughness = bends[:, :, bends.shape[2] // 2]
    sums = means.sum(axis=0, dtype=float).T
    # The second bin is clear of the edge's own columns.
    sides = (sums[0], sums[2]), (sums[-1], sums[-3])
    (left, left_inside), (right, right_inside) = sides[open_side == 0], sides[open_side != 1]
    slope = (left_inside - left + right_inside - right) / 2
    of_bins = bins.max(axis=2), bins.min(axis=2), roughness[1:]
    totals = left, right, slope, sums[1:-1].mean(axis=0), *np.sum(of_bins, 1, float), roughness[0]
    places = rows * _NOTED + np.arange(_NOTED)[:, None]
    log.measure("profiles", places.ravel(), (np.array(totals) / seen).round(5).ravel())


def band_profiles(log: DamageLog, rows: int) -> list[Profile]:
    """The mean `Profile` of each of the `profiled_bands`, or failing those, of what was noted."""
    places = log.places("profiles")
    table = np.full((rows, _NOTED), np.nan)
    table.flat[places] = log.amounts("profiles")

    def noted(part: np.ndarray) -> np.ndarray:
        return part[np.isfinite(part).all(axis=1)]

    bands = [noted(table[band.start : band.stop]) for band in profiled_bands(rows)]
    if not any(map(len, bands)):
        bands = [noted(table)]
    return [Profile._make([*band.mean(axis=0), len(band)]) for band in bands if len(band)]
