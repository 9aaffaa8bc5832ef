"""All the sinograms that a coarse detector can see, as sums of a thousand or so terms.

A slice is taken to be a random scatter of blobs within some radius. Turning it only changes the
phase of each circular harmonic, so its sinogram's covariance splits into one small matrix for each
order. Their eigenvectors are the terms. The views' angles may be any.
"""

import math
from typing import NamedTuple

import numpy as np

from gdsbatch.toolkit import lazy_module

linalg = lazy_module("scipy.linalg")

_MOST_TERMS = 1400
_WEAKEST_TERM = 1e-7
# However little noise there is, scatter and beam hardening leave errors of a percent or so.
_LEAST_DAMPING = 1e-4
# The blobs' sizes, in widths of a pixel.
_BLOBS = (0.4, 1.5, 5.0)


class Detector(NamedTuple):
    """A row of Gaussian pixels. Lengths are in the file's pixels, from the rotation axis."""

    places: np.ndarray
    width: float
    # The distance to the source; infinite for a parallel beam.
    source: float

    @property
    def levelling(self) -> np.ndarray:
        """A basis for what is left of a view without its mean, which flickers with the beam."""
        return linalg.helmert(len(self.places)).T


class Sample(NamedTuple):
    """What is assumed of the sample."""

    radius: float
    # Whether it ends sharply there, so that the detector sees all of it.
    is_whole: bool
    # In a cone or with a tilt, points pass from row to row as they turn. At 1 or more, those at
    # the front and the back are in different rows.
    wander: float


class Harmonics:
    """Sinograms here are arrays of (sinograms, views, levelled pixels)."""

    def __init__(self, detector: Detector, sample: Sample, angles: np.ndarray) -> None:
        self._orders, self._terms = _terms(detector, sample)
        self._turns = np.exp(1j * np.outer(angles, np.arange(self._orders.max() + 1)))
        self._gram = _inner_products(self._orders[::2], self._terms[0, ::2], angles)
        self._damp(1e-3)

    def _damp(self, damping: float) -> None:
        self._damping = damping
        damped = self._gram + damping * np.eye(len(self._gram))
        self._factor = linalg.cholesky(damped, lower=True, overwrite_a=True, check_finite=False)

    def adapt_to(self, sinograms: np.ndarray) -> None:
        """Damp the slices as much as the noise of these sinograms calls for (MacKay 1992)."""
        strengths, size = np.diag(self._gram), sinograms[0].size
        for _ in range(3):
            slices = self.reconstruct(sinograms)
            freedom = min((strengths / (strengths + self._damping)).sum(), 0.8 * size)
            noise = ((sinograms - self.project(slices)) ** 2).sum(axis=(1, 2)) / (size - freedom)
            ratios = noise / ((slices**2).sum(axis=1) / freedom + 1e-30)
            # Too much damping would bias the clearest sinograms; too little costs the others less.
            damping = float(np.clip(np.quantile(ratios, 0.15), _LEAST_DAMPING, 10))
            if 0.7 < damping / self._damping < 1.4:
                return
            self._damp(damping)

    def evidence(self, sinograms: np.ndarray) -> float:
        """How probable the sinograms are under the assumptions, as a logarithm."""
        left = self.unexplained(sinograms)
        misfit = np.log((left * sinograms).sum(axis=(1, 2)) + 1e-30).mean() * sinograms[0].size
        return float(-misfit / 2 - np.log(np.diag(self._factor) / math.sqrt(self._damping)).sum())

    def _back_project(self, sinograms: np.ndarray) -> np.ndarray:
        """Each sinogram's inner product with each term."""
        spectra = (self._turns.T @ sinograms)[:, self._orders]
        return (spectra * self._terms[0]).sum(axis=2).real

    def back_project_views(self, sinogram: np.ndarray, derivative: int = 0) -> np.ndarray:
        """The inner product of each view of a sinogram with each term, or with its derivative."""
        return (sinogram @ self._terms[derivative].T * self._turns[:, self._orders]).real

    def reconstruct(self, sinograms: np.ndarray) -> np.ndarray:
        """The most probable slices, as the amount of each term."""
        seen = self._back_project(sinograms).T
        return linalg.cho_solve((self._factor, True), seen, check_finite=False).T

    def project(self, slices: np.ndarray, derivative: int = 0) -> np.ndarray:
        """The slices' sinograms, or their first or second derivative along the detector."""
        starts = np.flatnonzero(np.diff(self._orders, prepend=-1))
        spectra = np.add.reduceat(slices[:, :, None] * self._terms[derivative], starts, axis=1)
        return (self._turns[:, self._orders[starts]] @ spectra).real

    def unexplained(self, sinograms: np.ndarray) -> np.ndarray:
        return sinograms - self.project(self.reconstruct(sinograms))

    def explained(self, back_projected: np.ndarray) -> np.ndarray:
        """For some changes to a sinogram, the inner products of the parts that a slice explains."""
        parts = linalg.solve_triangular(
            self._factor, back_projected.T, lower=True, check_finite=False
        )
        return parts.T @ parts


def _terms(detector: Detector, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Each term's order n, and its pixels p, which are seen as Re(p exp(i n θ)) at the angle θ.

    The pixels come with two derivatives, as (3, terms, pixels). Each p is followed by i p.
    """
    covariances = _covariances(detector, sample)
    strengths, shapes = np.linalg.eigh(covariances[0])
    strongest = np.argsort(-strengths, axis=None)[: _MOST_TERMS // 2]
    strongest = np.sort(strongest[strengths.flat[strongest] > _WEAKEST_TERM])
    orders, which = np.unravel_index(strongest, strengths.shape)
    terms = (covariances @ shapes).transpose(0, 1, 3, 2)[:, orders, which]
    terms /= np.sqrt(strengths[orders, which])[:, None]
    return np.repeat(orders, 2), np.stack([terms, 1j * terms], axis=2).reshape(
        3, -1, len(shapes[0])
    )


def _covariances(detector: Detector, sample: Sample) -> np.ndarray:
    """For each order, the pixels' covariance with themselves and with their two derivatives."""
    u, width, source = detector.places[:, None], detector.width, detector.source
    radius = min(sample.radius * (1 if sample.is_whole else 1.25), 0.7 * source)
    count = 2 * math.ceil(3 * radius / width / (1 - radius / source))
    turn = np.arange(count)[:, None, None] * 2 * np.pi / count
    levelling, slant = detector.levelling.T, np.hypot(1, u / source)
    total = np.zeros((3, count // 2 + 1, len(u) - 1, len(u) - 1), complex)
    for blob in np.array(_BLOBS) * width:
        outermost = radius - (3 * blob - width) * sample.is_whole
        if outermost <= 0:
            continue
        rings = math.ceil(1.3 * outermost / math.hypot(blob, width))
        r = (np.arange(rings) + 0.5) * outermost / rings
        blobs = r * outermost / rings / (1 + (r / sample.radius) ** 24)
        t, d = r * np.cos(turn), -r * np.sin(turn)
        scale = (1 + d / source) / slant
        spread = np.hypot(blob, width * scale)
        away, rate = (t / slant - u * scale) / spread, scale / spread
        seen = np.exp(-0.5 * np.minimum(away**2, 50)) / spread * np.sqrt(blobs)
        seen = levelling @ np.stack([seen, seen * away * rate, seen * (away**2 - 1) * rate**2])
        passing = [np.sin(min(sample.wander, 2) * d / sample.radius)] if sample.wander else []
        for share in (1, *passing):
            spectra = np.fft.rfft(seen * share, axis=1)
            total += spectra @ spectra[0].conj().transpose(0, 2, 1)
    return total * len(u) / np.trace(total[0], axis1=1, axis2=2).real.sum()


def _inner_products(n: np.ndarray, terms: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Those of all the terms p and i p, over all pixels and views."""
    sums = np.exp(1j * np.outer(np.arange(-n.max(), 2 * n.max() + 1), angles)).sum(axis=1)
    same = (terms @ terms.T) * sums[n.max() + n[:, None] + n] / 2
    other = (terms @ terms.conj().T) * sums[n.max() + n[:, None] - n] / 2
    gram = np.empty((2 * len(n), 2 * len(n)))
    gram[::2, ::2], gram[1::2, 1::2] = (other + same).real, (other - same).real
    gram[::2, 1::2], gram[1::2, ::2] = (other - same).imag, -(other + same).imag
    return gram
