"""Ring removal. A ring in a slice is a stripe in its sinogram.

Each method takes a block of attenuation, may overwrite it, and returns the corrected block.
"""

import math

import numpy as np

from gdsbatch.toolkit import Array, device_of
from recon.prepare.corrections.dead_columns import (
    SAMPLED_VIEWS,
    interpolate_dead,
    interpolate_lone,
    sampled_views,
)
from recon.prepare.corrections.ranks import median_across, sort_views, unsort_views
from recon.prepare.corrections.stripe_offsets import full_stripes, partial_stripes, wide_stripes

# The window for wide stripes and dead columns, as a multiple of the window `size`.
WIDE = 3
# Stripes are looked for in this many bins, each the mean of neighbouring views.
_BINS = 32
# With fewer views or columns, nothing shows what is a stripe.
FEWEST = 8
# The order of the Daubechies wavelet, and the damping's width in half-cycles per scan.
_ORDER, _SIGMA = 8, 1.0


def remove_by_sorting(block: Array, size: int) -> Array:
    """Smooth across columns between values of equal rank (Vo et al. 2018, algorithm 3)."""
    lines = device_of(block).xp.ascontiguousarray(block.transpose(1, 2, 0))
    order = sort_views(lines)
    unsort_views(median_across(lines, size), order, lines)
    block[...] = lines.transpose(2, 0, 1)
    return block


def remove_all(block: Array, size: int, snr: float, order: np.ndarray | None = None) -> Array:
    """Remove dead, wide, full and partial stripes in turn. The kinds are those of Vo et al. 2018.

    The paper's filters also flatten the sample. Here only what is shown to be a stripe is removed.
    `order` lists the views by angle, if they are not stored so.
    """
    device, (views, rows, columns) = device_of(block), block.shape
    if min(views, columns) < FEWEST:
        return block
    order = np.arange(views) if order is None else order
    to_bins, from_bins = device.put(np.stack(_binning(order)))
    sampled = device.put(sampled_views(order))
    noise = interpolate_dead(block, sampled, WIDE * size, snr) * math.sqrt(to_bins.shape[1] / views)
    bins = (block.reshape(views, -1).T @ to_bins).reshape(rows, columns, -1)
    lasting = wide_stripes(bins, size, WIDE * size, snr)
    lasting += full_stripes(bins - lasting, noise, size, snr)
    bins -= lasting
    offsets = (lasting + partial_stripes(bins, noise, size, snr)).reshape(rows * columns, -1)
    del bins
    block -= (from_bins @ offsets.T).reshape(block.shape)
    del offsets
    interpolate_lone(block, sampled, snr)
    return block


def scratch_of_all(views: int) -> int:
    """The blocks of memory that `remove_all` takes, beside the one that it is given."""
    return math.ceil(max(9 * min(_BINS, views), 5 * min(SAMPLED_VIEWS, views), 1.5 * views) / views)


def _binning(order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Matrices (views, bins) that average views into a few bins, and interpolate between those."""
    count = min(_BINS, len(order))
    place = (np.argsort(order)[:, None] + 0.5) * count / len(order)
    member = np.floor(place) == np.arange(count)
    near = np.abs(np.clip(place - 0.5, 0, count - 1) - np.arange(count))
    return (member / member.sum(axis=0)).astype(np.float32), (1 - near).clip(0).astype(np.float32)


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
