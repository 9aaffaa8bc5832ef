"""Finding the rotation axis in one sinogram, by matching rays from opposite sides."""

import math
from typing import NamedTuple

import numpy as np

from recon.algorithms.fft import fast_length
from recon.geometry.weights import coverage

# A half turn is resampled to at most this many views.
_MOST_VIEWS = 900
# Smoothing along the row, in pixels. It reduces noise and makes the scores smooth between pixels.
_BLUR = 1.2
# A candidate centre needs about this many columns that are seen from both sides.
_LEAST_OVERLAP = 8
# With this agreement, no other starting point is tried.
_GOOD_SCORE = 0.98
# From this many views on, the odd and the even ones also give estimates of their own.
_VIEWS_TO_SPLIT = 120
# Estimates this many pixels apart halve the confidence.
_DOUBT = 2.0


class CenterEstimate(NamedTuple):
    """A column, and how well opposite rays agree about it, from 0 to 1."""

    center: float
    confidence: float


def find_axis(sinogram: np.ndarray, angles: np.ndarray, source: float | None) -> CenterEstimate:
    """The column of the rotation axis, from attenuation as (views, columns) and angles in radians.

    `source` is the X-ray source's distance from the axis in pixels, or None for a parallel beam.
    """
    found = best_match(sinogram, angles, source)
    if len(angles) < _VIEWS_TO_SPLIT or not found.confidence:
        return found
    # A smooth sample matches its mirror image about many columns, and then noise decides. That
    # shows as different answers from the odd and the even views.
    order = np.argsort(angles, kind="stable")
    halves = order[::2], order[1::2]
    even, odd = (best_match(sinogram[half], angles[half], source, found.center) for half in halves)
    apart = np.ptp([found.center, even.center, odd.center])
    return CenterEstimate(found.center, found.confidence / (1 + float(apart / _DOUBT) ** 4))


def best_match(
    sinogram: np.ndarray, angles: np.ndarray, source: float | None, near: float | None = None
) -> CenterEstimate:
    """As `find_axis`, without the check of odd against even views. `near` is a first guess."""
    width = sinogram.shape[1]
    middle = (width - 1) / 2
    if not np.ptp(sinogram):
        return CenterEstimate(middle, 0.0)
    turn = coverage(angles, 2 * np.pi)
    step = float(np.median(turn.arcs))
    if turn.length - turn.missing * turn.is_complete < np.pi - 3 * step:
        return _from_center_of_mass(sinogram, angles)
    views = _Views(_blurred(sinogram), angles, turn.start + step / 2, step)
    match = views.match_overlap if turn.length > np.pi + max(6 * step, 0.06) else views.match_seam
    if source is None:
        return match(np.zeros(width))
    best = CenterEstimate(middle, -1.0)
    # Which rays are opposite depends on the answer, so iterate; an offset axis needs a near start.
    for guess in (middle, middle / 2, middle * 1.5) if near is None else (near,):
        for _ in range(12):
            found = match(np.arctan((np.arange(width) - guess) / source))
            guess, moved = found.center, abs(found.center - guess)
            if moved < 0.01:
                break
        best = max(best, found, key=lambda axis: axis.confidence)
        if best.confidence > _GOOD_SCORE:
            break
    return best


def _blurred(sinogram: np.ndarray) -> np.ndarray:
    reach, width = math.ceil(3 * _BLUR), sinogram.shape[1]
    taps = np.exp(-0.5 * (np.arange(-reach, reach + 1) / _BLUR) ** 2)
    padded = np.pad(sinogram, ((0, 0), (reach, reach)), mode="edge")
    result = np.zeros_like(sinogram)
    for shift, tap in enumerate((taps / taps.sum()).tolist()):
        result += tap * padded[:, shift : shift + width]
    return result


class _Views:
    """A sinogram that can be resampled to evenly spaced parallel views."""

    def __init__(self, sinogram: np.ndarray, angles: np.ndarray, start: float, step: float) -> None:
        along = np.mod(angles - start + step / 2, 2 * np.pi) - step / 2
        self._along, first = np.unique(along.round(9), return_index=True)
        self._sinogram = sinogram[first]
        self._width = sinogram.shape[1]
        self._step = float(np.median(np.diff(self._along)))
        self._half = min(max(round(np.pi / self._step), 4), _MOST_VIEWS)
        self._length = fast_length(2 * self._width)

    def _parallel(self, fan: np.ndarray, half_turn: int) -> tuple[np.ndarray, np.ndarray]:
        """Half turn 0 or 1 as parallel views, and a mask of the rays that were measured.

        `fan` is each column's angle to the central ray.
        """
        directions = (np.arange(self._half) / self._half + half_turn) * np.pi
        wanted = np.mod(directions[:, None] + (fan if fan.any() else fan[:1]) + 1e-7, 2 * np.pi)
        # The measured angles, with one more at each end where the circle closes.
        along = np.r_[self._along[-1] - 2 * np.pi, self._along, self._along[0] + 2 * np.pi]
        before = np.minimum(along.searchsorted(wanted, side="right") - 1, len(along) - 2)
        gap = np.diff(along)[before]
        is_measured = gap < 3.5 * self._step
        part = (wanted - along[before]) / gap
        part = np.where(is_measured, part, part.round()).astype(np.float32)
        count = len(self._along)
        low, high = (np.take_along_axis(self._sinogram, (before + n) % count, 0) for n in (-1, 0))
        return low + part * (high - low), np.broadcast_to(is_measured, low.shape)

    def match_overlap(self, fan: np.ndarray) -> CenterEstimate:
        """Compare all rays that were measured twice, for every axis at once."""
        (p, p_seen), (q, q_seen) = self._parallel(fan, 0), self._parallel(fan, 1)
        rows = p_seen.any(axis=1) & q_seen.any(axis=1)
        if not rows.any():
            return self.match_seam(fan)
        score, misfit = self._agreement(p[rows], p_seen[rows], q[rows], q_seen[rows])
        best = int(np.argmax(score))
        near = slice(max(best - 2, 0), best + 3)
        best = near.start + int(np.argmin(misfit[near]))
        return CenterEstimate(_refined(-misfit, best) / 2, float(np.clip(score[best], 0, 1)))

    def _agreement(
        self, p: np.ndarray, p_seen: np.ndarray, q: np.ndarray, q_seen: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compare p[x] with q[2c - x], for every centre c in steps of half a pixel.

        Returns a score of at most 1 and the mean squared difference, both indexed by 2c.
        """
        mean, spread = p.mean(), p.var() + q.var()
        sums = np.zeros((6, self._length // 2 + 1), complex)
        for rows in np.array_split(np.arange(len(p)), math.ceil(len(p) / 32)):
            p0, p1, p2 = self._moment_spectra(p[rows] - mean, p_seen[rows])
            q0, q1, q2 = self._moment_spectra(q[rows] - mean, q_seen[rows])
            products = (p0, q0), (p1, q0), (p0, q1), (p2, q0), (p0, q2), (p1, q1)
            sums += [(a * b).sum(axis=0) for a, b in products]
        count, p_sum, q_sum, pp, qq, pq = np.fft.irfft(sums, self._length)[:, : 2 * self._width - 1]
        enough = count > min(_LEAST_OVERLAP / self._width, 0.5) * count.max()
        count = np.maximum(count, 1)
        squares = pp + qq - 2 * pq
        variance = pp + qq - (p_sum**2 + q_sum**2) / count
        # The last term keeps a stretch of plain air, which agrees with itself, from scoring.
        score = (variance - squares) / (variance + 0.003 * spread * count + 1e-30)
        return np.where(enough, score, -np.inf), squares / count

    def _moment_spectra(self, values: np.ndarray, seen: np.ndarray) -> list[np.ndarray]:
        """The rows' transforms of 1, the values and their squares, where they were measured."""
        return [np.fft.rfft(seen * values.astype(float) ** n, self._length) for n in range(3)]

    def match_seam(self, fan: np.ndarray) -> CenterEstimate:
        """Join a half turn to its mirror image, and find the axis at which the join is smooth.

        A point at radius r moves at most r pixels per radian, so a true sinogram's spectrum is
        empty outside a double wedge (Vo et al. 2014). The energy there is least at the right axis.
        Its cross term is a correlation, which one transform gives for every axis.
        """
        views, _ = self._parallel(fan, 0)
        count, length = len(views), self._length
        slope = 2 * np.pi * 0.6 * self._width / length
        usable = min(int(count / slope), length // 2) + 1
        # Differences make the rows end at zero, also where the sample is wider than the detector.
        spectrum = np.fft.rfft(np.diff(views, axis=1), length)[:, :usable]
        spectrum = np.fft.fft(spectrum, 2 * count, axis=0)
        harmonic = np.fft.fftfreq(2 * count, 1 / (2 * count)).astype(np.float32)[:, None]
        edge = slope * np.arange(usable, dtype=np.float32) + 2
        outside = np.clip((np.abs(harmonic) - edge) / (0.25 * edge + 1), 0, 1)
        outside[1::2] *= -1
        cross = (outside * spectrum * np.roll(spectrum[::-1], 1, axis=0)).sum(axis=0)
        # Differences lie between pixels, which moves the correlation by one.
        fit = np.roll(np.fft.irfft(cross.astype(complex), length), 1)[: 2 * self._width - 1]
        best = int(np.argmax(fit))
        few = max(count // 90, 1)
        ends = views[:few].mean(axis=0, keepdims=True), views[-few:].mean(axis=0, keepdims=True)
        seen = np.ones(ends[0].shape, bool)
        score, _ = self._agreement(ends[0], seen, ends[1], seen)
        return CenterEstimate(_refined(fit, best) / 2, float(np.clip(score[best], 0, 1)))


def _refined(values: np.ndarray, peak: int) -> float:
    """The top of the parabola through a peak and its neighbours."""
    if not 0 < peak < len(values) - 1:
        return float(peak)
    left, top, right = values[peak - 1 : peak + 2]
    bend = left - 2 * top + right
    return peak + (float(np.clip((left - right) / (2 * bend), -1, 1)) if bend < 0 else 0.0)


def _from_center_of_mass(sinogram: np.ndarray, angles: np.ndarray) -> CenterEstimate:
    """With no opposite rays, fit the path of the centre of mass. It needs air at both edges."""
    width, mass = sinogram.shape[1], sinogram.sum(axis=1, dtype=float)
    if mass.min() <= 0:
        return CenterEstimate((width - 1) / 2, 0.0)
    path = np.stack([np.ones_like(angles), np.cos(angles), np.sin(angles)], axis=1)
    center = np.linalg.lstsq(path, (sinogram * np.arange(width)).sum(axis=1) / mass)[0][0]
    return CenterEstimate(float(np.clip(center, 0, width - 1)), 0.25)
