"""Rings in a slice are stripes in its sinogram. These remove them from attenuation, in place."""

import math

import numpy as np

from gdsbatch.device import Array, device_of
from recon.corrections.ranks import median_across, sort_views, unsort_views
from recon.corrections.repair import repair

# Wide stripes and dead columns are judged against this many windows' columns.
_WIDE = 3
# The least scatter that a column's roughness is taken to have, as a fraction of its neighbours'.
_LEAST_ROUGHNESS = 0.25
_MOST_DEAD = 1 / 3
# The order of the Daubechies wavelet, and the damping's width in half-cycles per scan.
_ORDER, _SIGMA = 8, 1.0


def remove_by_sorting(block: Array, size: int, snr: float | None = None) -> Array:
    """Smooth across columns between values of equal rank (Vo et al. 2018, algorithm 3).

    With `snr`, dead and wide stripes go first (algorithms 6 and 5).
    """
    xp = device_of(block).xp
    if snr:
        _interpolate_dead(block, size, snr)
    lines = xp.ascontiguousarray(block.transpose(1, 2, 0))
    order = sort_views(lines)
    if snr:
        _replace_wide(lines, size, snr)
    unsort_views(median_across(lines, size), order, lines)
    block[...] = lines.transpose(2, 0, 1)
    return block


def _interpolate_dead(block: Array, size: int, snr: float) -> None:
    """A dead pixel varies far less from view to view than its neighbours, and a wild one more."""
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


def _replace_wide(lines: Array, size: int, snr: float) -> None:
    """In sorted lines, which stay sorted."""
    xp, views = device_of(lines).xp, lines.shape[2]
    smooth, middle = median_across(lines, _WIDE * size), slice(views // 20, views - views // 20)
    offsets = lines[:, :, middle].mean(axis=2) - smooth[:, :, middle].mean(axis=2)
    # The median also shaves the sample's own peaks, by about this much.
    least = 0.01 * xp.abs(smooth[:, :, views // 2]).max(axis=1, keepdims=True)
    xp.copyto(lines, smooth, where=_outliers(offsets, snr, least)[:, :, None])


def _outliers(values: Array, snr: float, least_scatter: Array) -> Array:
    """Columns, with their neighbours, far off the line through the sorted values (algorithm 4)."""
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
        response *= (1 - s) ** _ORDER * sum(
            math.comb(_ORDER - 1 + k, k) * s**k for k in range(_ORDER)
        )
    return response
