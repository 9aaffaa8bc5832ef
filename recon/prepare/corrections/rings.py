"""Ring removal. A ring in a slice is a stripe in its sinogram.

Each method takes a block of attenuation, may overwrite it, and returns the corrected block.
"""

import math

import numpy as np

from gdsbatch.toolkit import Array, device_of
from recon.prepare.corrections.ranks import median_across, sort_views, unsort_views
from recon.prepare.corrections.repair import repair

# The window for wide stripes and dead columns, as a multiple of the window `size`.
_WIDE = 3
# A lower bound on the scatter of the columns' relative roughness, so that in clean data no small
# difference counts as an outlier.
_LEAST_ROUGHNESS = 0.25
# The same bound for the columns' offsets, in attenuation.
_LEAST_OFFSET = 1e-3
# If this fraction of a row's columns seems dead, none is treated as dead.
_MOST_DEAD = 1 / 3
# Stripes are looked for in this many bins, each the mean of neighbouring views or ranks.
_BINS = 32
# The order of the Daubechies wavelet, and the damping's width in half-cycles per scan.
_ORDER, _SIGMA = 8, 1.0


def remove_by_sorting(block: Array, size: int) -> Array:
    """Smooth across columns between values of equal rank (Vo et al. 2018, algorithm 3)."""
    lines = device_of(block).xp.ascontiguousarray(block.transpose(1, 2, 0))
    order = sort_views(lines)
    unsort_views(median_across(lines, size), order, lines)
    block[...] = lines.transpose(2, 0, 1)
    return block


def remove_all(block: Array, size: int, snr: float) -> Array:
    """Remove dead, wide, partial and full stripes in turn, after Vo et al. 2018.

    The paper's median filters also flatten the sample's own slopes and peaks. So here the slopes
    are subtracted before filtering, and only what persists over many views or ranks is removed.
    """
    device, (views, rows, columns) = device_of(block), block.shape
    to_bins, from_bins = map(device.put, _binning(views))
    _interpolate_dead(block, size, snr)
    lines = device.xp.ascontiguousarray(block.transpose(1, 2, 0))
    flat = lines.reshape(-1, views)

    # Stripes that come and go with time, then those that depend on the intensity.
    bins = (flat @ to_bins).reshape(rows, columns, -1)
    wide = _wide_stripes(bins, size, snr)
    flat -= (wide + _narrow_stripes(bins - wide, size, 3)).reshape(len(flat), -1) @ from_bins
    order = sort_views(lines)
    bins = (flat @ to_bins).reshape(rows, columns, -1)
    flat -= _narrow_stripes(bins, size, 2).reshape(len(flat), -1) @ from_bins

    # The paper's normalisation. It also flattens peaks of the mean that belong to the sample.
    means = lines.mean(axis=2, keepdims=True)
    lines -= means - median_across(means, size)
    restored = block.reshape(lines.shape)
    unsort_views(lines, order, restored)
    lines.reshape(block.shape)[...] = restored.transpose(2, 0, 1)
    return lines.reshape(block.shape)


def _binning(views: int) -> tuple[np.ndarray, np.ndarray]:
    """Matrices that average views into a few bins, and that interpolate between those."""
    count = min(_BINS, views)
    place = (np.arange(views) + 0.5) * count / views
    member = np.floor(place)[:, None] == np.arange(count)
    near = np.abs(np.clip(place - 0.5, 0, count - 1) - np.arange(count)[:, None])
    return (member / member.sum(axis=0)).astype(np.float32), (1 - near).clip(0).astype(np.float32)


def _jumps(bins: Array, size: int) -> Array:
    """The steps from column to column that the slope around them does not explain."""
    steps = device_of(bins).xp.zeros_like(bins)
    steps[:, 1:] = bins[:, 1:] - bins[:, :-1]
    return steps - median_across(steps, size)


def _median_of_bins(values: Array, count: int) -> Array:
    """The running median over `count` bins, which keeps only what persists."""
    return median_across(values.transpose(0, 2, 1), count).transpose(0, 2, 1)


def _narrow_stripes(bins: Array, size: int, parts: int) -> Array:
    """The narrow stripes that persist over most of a window of 1 / `parts` of the bins."""
    window = max(size // 2, 3)
    level = _jumps(bins, window).cumsum(axis=1)
    return _median_of_bins(level - median_across(level, window), bins.shape[2] // parts)


def _wide_stripes(bins: Array, size: int, snr: float) -> Array:
    """The offsets of wide stripes, whose edges are jumps at the same columns in every bin.

    The sample's edges are jumps too, but they move from bin to bin.
    """
    jumps, count = _jumps(bins, size), bins.shape[2]
    sort_views(jumps)
    low, middle, high = (jumps[:, :, count * n // 4] for n in (1, 2, 3))
    level = (middle * (low * high > middle * middle / 4)).cumsum(axis=1)
    # Mirrored at the detector's edge, a single step would look like a stripe.
    reach = _WIDE * size // 2
    padded = device_of(bins).xp.pad(level, ((0, 0), (reach, reach)), mode="edge")[:, :, None]
    offsets = level - median_across(padded, _WIDE * size)[:, reach:-reach, 0]
    return (offsets * _outliers(offsets, snr, _LEAST_OFFSET))[:, :, None]


def _interpolate_dead(block: Array, size: int, snr: float) -> None:
    """Interpolate columns that vary far less (dead) or far more (noisy) than their neighbours."""
    xp = device_of(block).xp
    steps = block[1:] - block[:-1]
    roughness = xp.abs(steps, out=steps).mean(axis=0)
    del steps
    usual = median_across(roughness[:, :, None], _WIDE * size)[:, :, 0]
    floor = 0.01 * roughness.mean(axis=1, keepdims=True) + np.float32(1e-20)
    is_dead = _outliers((roughness + floor) / (usual + floor), snr, _LEAST_ROUGHNESS)
    is_dead &= is_dead.mean(axis=1, keepdims=True) < _MOST_DEAD
    block += xp.where(is_dead, np.float32(np.nan), np.float32(0))
    repair(block, is_transmission=False)


def _outliers(values: Array, snr: float, least_scatter: float) -> Array:
    """A mask of the outlying columns and their neighbours (Vo et al. 2018, algorithm 4).

    A line is fitted to the middle half of the sorted values. Outliers lie far beyond its ends.
    """
    xp, count = device_of(values).xp, values.shape[1]
    ordered = values.copy()
    sort_views(ordered[None])
    core = ordered[:, count // 4 : count - count // 4]
    place = xp.linspace(-1, 1, core.shape[1], dtype=np.float32)
    level = core.mean(axis=1, keepdims=True)
    half = 2 * (core * place).sum(axis=1, keepdims=True) / (place * place).sum()
    scatter, above = xp.maximum(2 * half, least_scatter), values - level
    found = xp.zeros(values.shape, bool)
    for beyond in (above - half, -above - half):
        stands_out = beyond.max(axis=1, keepdims=True) > snr * scatter
        found |= stands_out & (beyond > snr / 2 * scatter)
    widened = found.copy()
    widened[:, 1:] |= found[:, :-1]
    widened[:, :-1] |= found[:, 1:]
    return widened


def remove_by_wavelet(block: Array, size: int) -> Array:
    """Damp what is fine across columns and nearly constant along views (Münch et al. 2009).

    The damping touches only the first few frequencies along the views, so those are taken out
    first, and only they go through the wavelet's filters. The transform is the undecimated one,
    which treats every column alike.
    """
    device, (views, _, columns) = device_of(block), block.shape
    xp, harmonic = device.xp, np.arange(min(math.ceil(4 * _SIGMA), views))[:, None]
    cosines = np.cos(np.pi * harmonic * (np.arange(views) + 0.5) / views)
    damping = np.exp(-0.5 * (harmonic / _SIGMA) ** 2) / (cosines**2).sum(axis=1, keepdims=True)
    analysis, synthesis = (device.put(e.astype(np.float32)) for e in (cosines * damping, cosines.T))
    slow = (analysis @ block.reshape(views, -1)).reshape(-1, columns)
    spectra = xp.fft.rfft(xp.concatenate([slow, slow[:, ::-1]], axis=1))
    spectra *= device.put(1 - _approximation(columns, size).astype(np.float32))
    stripes = xp.fft.irfft(spectra)[:, :columns].reshape(len(harmonic), -1)
    block -= (synthesis @ stripes).reshape(block.shape)
    return block


def _approximation(columns: int, size: int) -> np.ndarray:
    """The response of the wavelet's coarsest band, after as many levels as fit in `size`."""
    response = np.ones(columns + 1)
    for level in range(size.bit_length() - 1):
        s = np.sin(2**level * np.pi * np.arange(columns + 1) / (2 * columns)) ** 2
        polynomial = sum(math.comb(_ORDER - 1 + k, k) * s**k for k in range(_ORDER))
        response *= (1 - s) ** _ORDER * polynomial
    return response
