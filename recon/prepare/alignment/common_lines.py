"""The condition that any two views meet. It fixes shifts along the axis, the roll and the tilt.

A plane through both sources cuts each view in a line. Summing along either line measures the same
plane, so the two sums agree, or in a cone beam their derivatives do (Grangeat 1991). For views
that are an angle Δ apart, with the tilt τ and the source at a distance D, those lines are

    v = a ± b u,    b = tan(Δ / 2) (sin τ - a cos τ / D)

On a plain parallel scan this says that each row's sum is the same in all views. Where the sample is
wider than the view, whatever enters or leaves it acts as noise, so only fine detail is compared.
"""

import math
from collections.abc import Sequence

import numpy as np

from gdsbatch import to_numpy
from gdsbatch.toolkit import Array, device_of
from recon.algorithms.fft import fast_length
from recon.prepare.alignment.equations import PARTS, ROLL, TILT, Equations
from recon.prepare.alignment.views import Pose, Straight

_STEEPEST = 0.7
# Pairs within this angle of each other are alike, unless the axis is tilted more than slightly.
_NEAR, _SLIGHT_TILT, _MANY_VIEWS = math.radians(5), math.radians(5), 48
# Where the sample crosses an edge, the sums fade out over this share of the width.
_FADE = 0.25


def pairs_at(angles: np.ndarray, gaps: Sequence[float]) -> np.ndarray:
    """Each view and the one nearest to each gap ahead of it, in radians, as (2, gaps, views).

    A view with none that near is paired with itself.
    """
    views = np.arange(len(angles))
    ahead = np.mod(angles - angles[:, None], 2 * np.pi)
    np.fill_diagonal(ahead, np.inf)
    nearest = [np.abs(ahead - gap).argmin(axis=1) for gap in gaps]
    partners = np.array(list({each.tobytes(): each for each in nearest}.values()))
    is_near = ahead[views, partners] < 1.1 * max(gaps) + 4 * np.pi / len(views)
    return np.stack(np.broadcast_arrays(views, np.where(is_near, partners, views)))


def common_line_equations(straight: Straight, pose: Pose, pairs: np.ndarray) -> Equations:
    """Compare these `pairs` of views, as (2, groups, pairs). The misfit is the first group's."""
    views, (first, second) = straight.views, pairs
    count, device = len(views), device_of(views.values)
    result = Equations.empty(count)
    if not straight.has_height or len(views.rows) < 5:
        return result
    xp, a = device.xp, (views.rows[1:] + views.rows[:-1]) / 2
    apart = views.angles[second] - views.angles[first]
    spread = np.tan(apart / 2)[..., None]
    lean = math.sin(pose.tilt) - a * math.cos(pose.tilt) / pose.source
    # Steeper lines would be mostly off the detector.
    steepest = min(_STEEPEST, np.ptp(views.rows) / np.abs(views.columns).max())
    is_usable = (np.abs(spread) * np.abs(lean).max() < steepest) & (np.abs(spread) < 3)
    is_usable &= (first != second)[..., None]
    spread = spread * is_usable

    def put(array: np.ndarray) -> Array:
        return device.put(array.astype(np.float32))

    sums = _LineSums(straight, pose.source, np.abs(spread).max() * np.abs(lean).max())
    b = put(spread) * put(lean)
    (p, p_by_slope), (q, q_by_slope) = sums.at(first, b), sums.at(second, -b)
    narrowing = put(spread * math.cos(pose.tilt) / pose.source)
    p_by_row = xp.gradient(p, axis=2) / views.row_step + p_by_slope * narrowing
    q_by_row = xp.gradient(q, axis=2) / views.row_step - q_by_slope * narrowing
    by_tilt = put(spread) * put(math.cos(pose.tilt) + a * math.sin(pose.tilt) / pose.source)
    terms = [
        -b * p_by_row,
        -b * q_by_row,
        p_by_row,
        -q_by_row,
        (p_by_slope - q_by_slope) * (1 + b * b) + (p_by_row + q_by_row) * b * put(a),
        (p_by_slope + q_by_slope) * by_tilt,
        p - q,
        p + q,
    ]
    # One more derivative leaves the fine detail.
    table = xp.diff(xp.stack(terms, axis=2), axis=3)
    inside = _inside(straight)
    weights = put(inside[first] * inside[second] * is_usable)
    if abs(pose.tilt) < _SLIGHT_TILT and count >= _MANY_VIEWS:
        # Noise in the changes with the roll and the tilt would pass for information about them.
        # The changes are nearly the same for neighbouring pairs, so their mean has less of it.
        near = put(_nearness(views.angles[first], apart, is_usable[..., 0]))
        changes = table[:, :, 4:6].reshape(*first.shape, -1)
        table[:, :, 4:6] = (near @ changes).reshape(*first.shape, 2, -1)
    misfit = _weigh_by_agreement(weights, table[:, :, -2], table[:, :, -1])
    # Neighbouring rows repeat each other, as do the pairs that a view is in.
    weights *= views.row_step / (2 * straight.blur[0]) / len(second)

    slopes = table[:, :, :-2] * weights[:, :, None]
    blocks = to_numpy(slopes @ table[:, :, :-2].transpose(0, 1, 3, 2)).astype(float)
    # Only the detail that both views show draws them together.
    totals = blocks.sum(axis=1, keepdims=True)
    shared = -2 * totals[..., 2:3, 3:4] / (totals[..., 2:3, 2:3] + totals[..., 3:4, 3:4] + 1e-30)
    blocks *= shared.clip(0.3, 1)
    bands = np.arange(table.shape[3]) * PARTS // table.shape[3] == np.arange(PARTS)[:, None]
    pulls = to_numpy((slopes * table[:, :, -2:-1]) @ put(bands.T))
    result.strengths[:] = bands @ to_numpy((slopes[:, :, 2] * table[:, :, 2]).sum(axis=(0, 1)))
    size = len(result.curvature)
    unknowns = first, second, count + first, count + second, size + ROLL, size + TILT
    index = np.stack(np.broadcast_arrays(*unknowns), axis=2)
    np.add.at(result.curvature, (index[..., None], index[..., None, :]), blocks)
    np.add.at(result.gradients.T, index, pulls.astype(float))
    return result._replace(misfit=misfit)


def _nearness(first: np.ndarray, apart: np.ndarray, is_usable: np.ndarray) -> np.ndarray:
    """For each group, a matrix that averages the pairs of views that have similar angles."""
    points = np.stack([f(x) for x in (first, apart) for f in (np.cos, np.sin)], axis=2, dtype="f4")
    cosines = points @ points.transpose(0, 2, 1) - 2
    weights = np.exp(np.maximum(cosines / _NEAR**2, -25)) * is_usable[:, None]
    return weights / (weights.sum(axis=2, keepdims=True) + 1e-6)


def _inside(straight: Straight) -> np.ndarray:
    """For each view and inner row, a weight that falls to zero near the top and the bottom."""
    v = straight.views.rows[1:-1]
    room = np.minimum(v - straight.heights[:, :1], straight.heights[:, 1:] - v)
    return np.clip(room / straight.blur[0] - 2, 0, 1)


def _weigh_by_agreement(weights: Array, differences: Array, totals: Array) -> float:
    """Scale the weights of (gaps, views, rows) by how well each gap and row agrees, in place.

    Returns the misfit.
    """
    xp = device_of(weights).xp
    squares, detail = weights * differences**2, weights * totals**2
    counts = xp.maximum(weights.sum(axis=1, keepdims=True), np.float32(1e-6))
    variance = squares.sum(axis=1, keepdims=True) / counts
    # A row of plain air agrees perfectly, and must not take all of the weight.
    variance += 0.2 * variance.mean(axis=2, keepdims=True) + 1e-5 * detail.mean() + 1e-20
    # Rows that hold only noise would add only noise.
    unlike, like = (_with_neighbours(each.sum(axis=1, keepdims=True)) for each in (squares, detail))
    weights *= (1 - unlike / (like + 1e-30)).clip(0.1, 1) ** 2 / variance
    return float((squares[0].sum() + 1e-30) / (detail[0].sum() + 1e-30))


def _with_neighbours(values: Array) -> Array:
    total = values.copy()
    for step in (1, 2):
        total[..., step:] += values[..., :-step]
        total[..., :-step] += values[..., step:]
    return total


class _LineSums:
    """For each view, the derivative along v of its sums over lines of slopes up to `steepest`."""

    def __init__(self, straight: Straight, source: float, steepest: float) -> None:
        views = straight.views
        self._device = device = device_of(views.values)
        xp, u, v, values = device.xp, views.columns, views.rows, views.values
        if math.isfinite(source):
            cosine = 1 / np.sqrt(1 + (u**2 + v[:, None] ** 2) / source**2)
            values = values * device.put(cosine.astype(np.float32))
        rises = xp.diff(values, axis=1)
        reach = np.abs(u).max()
        # Coarser steps would smooth the noise between them, which draws the fit to those slopes.
        self._step = 0.4 * straight.blur[0] / reach
        self._middle = math.ceil(steepest / self._step) + 2
        slopes = np.arange(-self._middle, self._middle + 1) * self._step
        # In Fourier space, a shear is a phase, so all sums are one product of matrices.
        length = fast_length(len(v) + math.ceil(slopes[-1] * reach / views.row_step))
        frequencies = 2 * np.pi * np.fft.rfftfreq(length, views.row_step)
        phases = device.put(frequencies.astype(np.float32))[:, None, None] * device.put(
            np.outer(u, slopes).astype(np.float32)
        )
        window = device.put(_window(straight))[:, None]
        shears = (xp.cos(phases) + np.complex64(1j) * xp.sin(phases)) * window
        spectra = xp.ascontiguousarray(xp.fft.rfft(rises, length, axis=1).transpose(1, 0, 2))
        sums = xp.fft.irfft(spectra @ shears, length, axis=0)[: len(v) - 1]
        self._sums = xp.ascontiguousarray(sums.transpose(1, 2, 0), dtype=np.float32)

    def at(self, views: np.ndarray, slopes: Array) -> tuple[Array, Array]:
        """The sums for a slope at each row of each of these views, and their change with it."""
        xp, (_, count, rows) = self._device.xp, self._sums.shape
        place = slopes / np.float32(self._step) + self._middle
        floor = xp.floor(place)
        t = place - floor
        start = self._device.put(views[..., None] * count)
        index = (start + floor.astype(np.int64)) * rows + xp.arange(rows)
        p0, p1, p2, p3 = (self._sums.take(index + n * rows) for n in (-1, 0, 1, 2))
        # The cubic of Keys (1981).
        linear, cubic = (p2 - p0) / 2, (p3 - p0) / 2 + 1.5 * (p1 - p2)
        square = p2 - p1 - linear - cubic
        change = (linear + t * (2 * square + 3 * t * cubic)) / np.float32(self._step)
        return p1 + t * (linear + t * (square + t * cubic)), change


def _window(straight: Straight) -> np.ndarray:
    u, (left, right) = straight.views.columns, straight.across
    window = np.ones(len(u), np.float32)
    for is_cut, room in zip(straight.is_cut, (u - left, right - u), strict=True):
        if is_cut:
            window *= np.sin(np.pi / 2 * np.clip(room / (_FADE * np.ptp(u)), 0, 1)) ** 2
    return window
