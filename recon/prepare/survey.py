"""What a few fixed rows say about a scan: its noise, its contrast, and whether the sample fits."""

from collections.abc import Iterable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from gdsbatch import to_numpy
from gdsbatch.toolkit import lazy_module
from recon.prepare.preparation import Preparation
from recon.prepare.weighing import counted_blocks, weights_of
from recon.scans.loading import FrameLoader
from recon.settings.messages import Messages

_ndimage = lazy_module("scipy.ndimage")

_ROWS, _MOST_VIEWS = 9, 256
# Pixels that are averaged, to tell the sample from noise.
_RUN = 4
# The sample is at an edge if that has this fraction of the highest attenuation, beyond the noise.
_EDGE_FRACTION, _EDGE_NOISES = 0.04, 3
# The median of |n| for normal noise n of deviation 1.
_MEDIAN_DEVIATION = 0.6745
# A fourth difference passes noise, but hardly any smooth part of a view.
_NOISE_TAPS = np.array([1, -4, 6, -4, 1]) / np.sqrt(70)
# From this width on, it takes every second pixel, since blur makes neighbours' noise alike.
_FINE_DETECTOR = 512
# A second difference of means passes the sample's edges, but little noise.
_EDGE_TAPS = np.repeat([-1, 2, -1], _RUN) / _RUN**2


class Survey(NamedTuple):
    # The signal that has weight 1, or None if every usable pixel has.
    full_counts: float | None
    # The standard deviation of an attenuation of weight 1, and the mean weight behind the sample.
    noise: float
    typical_weight: float
    # The sample's attenuation in one pixel's length, were it a uniform disc.
    contrast: float
    # How strongly the sample's edges show in the views, on the same scale as the noise.
    edges: float
    # Whether the sample reaches beyond the view's sides, and beyond its top or bottom.
    is_wide: bool
    is_tall: bool


def survey_scan(
    preparation: Preparation, loader: FrameLoader, uses_counts: bool, open_side: int | None
) -> Survey:
    """`open_side` is the edge, 0 or 1, that an offset scan's sample is meant to cross."""
    selection = preparation.selection
    rows = np.unique(np.linspace(0, selection.binned_shape[0] - 1, _ROWS).round().astype(int))
    values, signals = np.stack([_sinogram(preparation, loader, int(row)) for row in rows], axis=1)
    has_counts = uses_counts and selection.options.values != "attenuation"
    full = (_rounded(np.quantile(signals, 0.95)) or 1.0) if has_counts else None
    weights = weights_of(signals, full)
    # The rest needs only the views that are lit.
    light = signals.mean(axis=(0, 2))
    is_lit = light >= 0.2 * np.median(light)
    values, weights = values[:, is_lit].astype(float), weights[:, is_lit].astype(float)

    runs = _runs(values)
    peaks = np.median(runs.max(axis=2), axis=1)
    peak, densest = max(peaks.max(), 0), values[peaks.argmax()]
    mass = np.median(densest.sum(axis=1)) * (1 if open_side is None else 2)
    contrast = np.pi * peak**2 / (4 * max(mass, peak)) if peak else 0.0
    behind = weights[values >= 0.2 * peak]
    noise, plain = _noise(values, weights), _noise(values, weights > 0)
    least = _EDGE_FRACTION * peak + _EDGE_NOISES * plain
    sides = [side for side in (0, 1) if side != open_side]
    return Survey(
        full,
        _rounded(noise),
        _rounded(behind.mean() if behind.any() else 1),
        _rounded(contrast),
        _rounded(_edges(values, weights, noise)),
        _exceeds((values[row, :, -side] for row in range(len(rows)) for side in sides), 0.9, least),
        _exceeds((runs[end].max(axis=1) for end in (0, -1)), 0.9, least),
    )


def _sinogram(preparation: Preparation, loader: FrameLoader, row: int) -> np.ndarray:
    """The attenuation and the signal of some views, as (2, views, columns)."""
    selection, rows = preparation.selection, range(row, row + 1)
    views = slice(0, len(selection.views))
    # The run itself reports whatever is wrong with the rows that it uses.
    preparation.calibrate(rows, loader, Messages(show=None))
    keys = preparation.keys(views, rows, 1)
    with closing(loader.stream(selection.projections, keys, loader.limit // 2)) as stream:
        pair = next(counted_blocks(preparation, stream.__next__, views, rows, 1))
    step = -(-len(selection.views) // _MOST_VIEWS)
    return np.stack([to_numpy(each[::step, 0]) for each in pair])


def _runs(values: np.ndarray) -> np.ndarray:
    length = min(_RUN, values.shape[-1])
    return _filtered(values, np.full(length, 1 / length))


def _filtered(values: np.ndarray, taps: np.ndarray) -> np.ndarray:
    whole, lead = _ndimage.correlate1d(values, taps, output=float), len(taps) // 2
    return whole[..., lead : lead + values.shape[-1] - len(taps) + 1]


def _exceeds(series: Iterable[np.ndarray], quantile: float, least: float) -> bool:
    return any(np.quantile(each, quantile) > least for each in series)


def _differences(values: np.ndarray, weights: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """The rows filtered with these taps, and scaled to the noise of weight 1."""
    if values.shape[-1] < len(taps):
        return np.zeros(0)
    even = np.full(len(taps), 1 / len(taps))
    scaled = _filtered(values, taps) * np.sqrt(_filtered(weights, even))
    # Unusable pixels were interpolated, and air that was set to zero has no noise.
    return scaled[(_filtered(weights == 0, even) == 0) & (scaled != 0)]


def _noise(values: np.ndarray, weights: np.ndarray) -> float:
    step = 2 if values.shape[-1] >= _FINE_DETECTOR else 1
    found = _differences(values[..., ::step], weights[..., ::step], _NOISE_TAPS)
    return float(np.median(np.abs(found))) / _MEDIAN_DEVIATION if len(found) else 0.0


def _edges(values: np.ndarray, weights: np.ndarray, noise: float) -> float:
    found = _differences(values, weights, _EDGE_TAPS)
    beyond_noise = (found**2).mean() - noise**2 * (_EDGE_TAPS**2).sum() if len(found) else 0
    return max(beyond_noise, 0) ** 0.5


def _rounded(value: float) -> float:
    """To three digits, so that every device and worker finds the same."""
    return float(f"{value:.3g}")
