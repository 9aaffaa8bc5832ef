"""Where one volume continues another: the slices that they share, and any sideways shift."""

import math
from typing import NamedTuple

import numpy as np

from gdsbatch.toolkit import lazy_module

fft, ndimage = lazy_module("scipy.fft"), lazy_module("scipy.ndimage")

# Volumes are compared as thumbnails of each slice, at most this wide.
THUMBNAIL = 64
# With fewer shared slices, chance alone would match some.
_LEAST_OVERLAP = 4
# The least correlation of what changes along z, and by how much it must beat any other overlap's.
_LEAST_MATCH, _LEAD = 0.35, 1.15
# The least correlation of the shared slices themselves.
LEAST_LIKENESS = 0.7


class Join(NamedTuple):
    overlap: int
    # Where the lower volume's content lies in its slices, against the upper's, as (y, x).
    shift: tuple[int, int]


def find_overlap(upper: np.ndarray, lower: np.ndarray) -> int | None:
    """From both volumes' thumbnails. None unless one overlap clearly fits best.

    Only what changes along z is compared, since a tube or a ring would fit at any height.
    """
    first, second = (_changes(each) for each in (upper, lower))
    size = fft.next_fast_len(len(first) + len(second)), *first.shape[1:]
    spectrum = fft.rfftn(first, size) * fft.rfftn(second, size).conj()
    counts = np.arange(1, min(len(first), len(second)) + 1)
    sums = fft.irfftn(spectrum, size)[len(first) - counts].max(axis=(1, 2))
    energies = (
        np.cumsum((each**2).sum(axis=(1, 2), dtype=float)) for each in (first[::-1], second)
    )
    scale = np.sqrt(math.prod(each[: len(counts)] for each in energies))
    # Slices in which nothing changes, such as air, say nothing however well they agree.
    scores = sums / (scale + 1e-3 * scale.max(initial=0) + 1e-30) * counts / (counts + 1)
    overlaps = counts + 2
    scores = np.where(overlaps >= _LEAST_OVERLAP, scores, 0)
    if not len(scores) or scores.max() < _LEAST_MATCH:
        return None
    best = int(scores.argmax())
    is_peak = scores == ndimage.maximum_filter1d(scores, 5)
    rival = scores[is_peak & (np.abs(counts - counts[best]) > 2)].max(initial=0)
    return int(overlaps[best]) if 1 - rival > _LEAD * (1 - scores[best]) else None


def _changes(thumbnails: np.ndarray) -> np.ndarray:
    """Differences between slices that are two apart, so there are two fewer."""
    smooth = ndimage.gaussian_filter(thumbnails, (0, 0.7, 0.7))
    return smooth[2:] - smooth[:-2]


def find_shift(upper: np.ndarray, lower: np.ndarray) -> tuple[int, int]:
    """From a few of the same slices of both, at full size."""
    first, second = (np.stack(np.gradient(_smoothed(each), axis=(1, 2))) for each in (upper, lower))
    spectrum = (fft.rfft2(second) * fft.rfft2(first).conj()).sum(axis=(0, 1))
    shape = upper.shape[1:]
    peak = np.unravel_index(fft.irfft2(spectrum, shape).argmax(), shape)
    down, across = (int((at + n // 2) % n - n // 2) for at, n in zip(peak, shape, strict=True))
    return down, across


def _smoothed(slices: np.ndarray) -> np.ndarray:
    return ndimage.gaussian_filter(slices, (0, 1, 1))


def likeness(upper: np.ndarray, lower: np.ndarray) -> tuple[float, float]:
    """From thumbnails of the same slices: the correlation, and the lower's relative scale."""
    first, second = (_smoothed(each).ravel().astype(float) for each in (upper, lower))
    (a, both), (_, b) = np.cov(first, second)
    if not a * b:
        return float(a == b), 1.0
    return float(both / math.sqrt(a * b)), math.sqrt(b / a)
