"""What a few dozen small views show of a wrong geometry. It takes some milliseconds.

Each test asks for more than a misfit, since noise, truncation and scatter give those too: one
particular fault must explain most of it, and be large enough to blur the image.
"""

import math
from typing import NamedTuple

import numpy as np

from recon.prepare.alignment.common_lines import common_line_equations
from recon.prepare.alignment.equations import ROLL, TILT, Equations, gain_of
from recon.prepare.alignment.neighbours import WIDEST_STEP, match_triples
from recon.prepare.alignment.views import Pose, Straight, Views, smoothing, straightened, turning

_RUNS, _RUN = 3, 4
# After each run of consecutive views come those that are this many degrees further on.
_FOLLOWERS = (6, 15)
# In pixels: the least jitter that is reported, and the least movement of any other kind.
_LEAST_JITTER, _LEAST_MOVE = 0.5, 1.0
BLUR = 2.4


class Probe(NamedTuple):
    """Some of a scan's views. All but `views` are indices into `views`."""

    views: np.ndarray
    # How far the sample had turned since the first view, and the usual step; in radians.
    turned: np.ndarray
    step: float
    # Views that lie close together, as (groups, views). The first `_RUN` of each are consecutive.
    groups: np.ndarray
    # Nine views at equal steps from the first to the last.
    spread: np.ndarray
    # If the scan goes all the way round: its last view in that turn, the first and the second.
    closing: np.ndarray | None
    # The first view, and the one that is nearest to half a turn from it.
    opposites: np.ndarray


def probe_of(angles: np.ndarray) -> Probe:
    turned, order = np.unwrap(angles), np.arange(len(angles))
    steps = np.diff(turned)
    if np.median(np.abs(steps)) > WIDEST_STEP or abs(np.sign(steps).mean()) < 0.99:
        # They were not taken in the order of their angles.
        order = np.argsort(angles if np.ptp(angles) < 2.1 * np.pi else angles % (2 * np.pi))
        turned = np.unwrap(angles[order])
    turned = turned - turned[0]
    along, last = np.maximum.accumulate(np.abs(turned)), len(angles) - 1
    # Repeated views do not count as steps.
    steps = np.abs(np.diff(turned))
    step = float(np.median(steps[steps >= 0.1 * steps.mean()]))
    starts = np.arange(1, 2 * _RUNS, 2)[:, None] * (last - _RUN) // (2 * _RUNS)
    runs = starts + np.arange(_RUN)
    followers = along.searchsorted(along[runs[:, -1:]] + np.radians(_FOLLOWERS)).clip(max=last)
    groups, spread = np.hstack([runs, followers]), np.arange(9) * len(angles) // 8
    spread[-1] = last
    end = int(along.searchsorted(2 * np.pi - step / 2)) - 1
    closing = np.array([end, 0, 1])
    opposites = np.array([0, np.abs(along - np.pi).argmin()])
    views = np.unique(np.r_[groups.ravel(), spread, closing, opposites])
    is_closed = 2 * np.pi - along[end] < 2.5 * step
    return Probe(
        order[views],
        turned[views],
        step,
        views.searchsorted(groups),
        views.searchsorted(spread),
        views.searchsorted(closing) if is_closed else None,
        views.searchsorted(opposites),
    )


def jitter(straight: Straight, probe: Probe) -> np.ndarray:
    """The jitter across the axis and along it, in pixels rms; 0 unless it is clear."""
    triples = [probe.groups[:, n : n + 3] for n in range(_RUN - 2)]
    offsets = np.abs(_offsets(straight, np.concatenate(triples), probe.step))
    # The median of |a - (b + c) / 2| is 0.83 times the standard deviation of a, b and c.
    sizes = np.median(offsets, axis=0) / 0.83
    return sizes * (sizes > _LEAST_JITTER)


def closing_gap(straight: Straight, probe: Probe) -> np.ndarray:
    """How far the sample is from its start after a full turn, across the axis and along it."""
    if probe.closing is None or probe.step > WIDEST_STEP / 2:
        return np.zeros(2)
    gap = 2 * np.abs(_offsets(straight, probe.closing[None], probe.step)[0])
    return gap * (gap > 1.5 * _LEAST_MOVE)


def _offsets(straight: Straight, triples: np.ndarray, step: float) -> np.ndarray:
    """How far the middle view of each triple clearly lies from between the other two."""
    found, gaps = match_triples(straight, triples)
    sizes = np.abs(found.offsets)
    is_clear = sizes * np.sqrt(np.diagonal(found.precision, 0, 1, 2).clip(0)) > 4
    is_clear &= ((found.left < 0.6) & (gaps.max(axis=1) < min(WIDEST_STEP, 3 * step + 1e-3)))[
        :, None
    ]
    # On its circle, a point also leaves the straight line between two views.
    radius = np.abs(straight.views.columns).max() * (3 if any(straight.is_cut) else 1)
    bend = radius * gaps.prod(axis=1, keepdims=True)
    return np.maximum(sizes - bend, 0) * is_clear


def true_arc(straight: Straight, probe: Probe) -> int | None:
    """180 or 360, if the views clearly span that many degrees and their angles say otherwise."""
    values, turned = straight.views.values, np.abs(probe.turned)
    arc, slack = turned[probe.spread[-1]] + probe.step, 3 * probe.step + math.radians(5)
    if arc < np.pi - slack or probe.step > WIDEST_STEP:
        return None
    bands = np.array_split(values, min(values.shape[1], 6), axis=1)
    slopes = np.diff(np.stack([band.mean(axis=1) for band in bands], axis=1)).astype(float)
    first, last = slopes[probe.spread[[0, -1]]]
    inner = slopes[probe.spread[1:-1]]
    usual = float(np.median([_unlikeness(first, each) for each in inner]))
    # The last view may be a step short, so it need only be as alike as neighbours are.
    near = [_unlikeness(slopes[a], slopes[b]) for a, b in probe.groups[:, :2]]
    same, mirrored = _unlikeness(first, last), _mirrored_unlikeness(first, last)
    close = 3 * max(near) + 0.03 * usual
    if usual < 0.02:
        return None
    opposite = probe.opposites[1]
    if abs(turned[opposite] - np.pi) > 1.6 * probe.step + 1e-6:
        return None
    stated = _mirrored_unlikeness(first, slopes[opposite])
    is_whole = abs(arc / (2 * np.pi) - round(arc / (2 * np.pi))) * 2 * np.pi < slack
    if not (mirrored if is_whole else same) < close or (is_whole and same < close):
        return None
    # The first view may happen to be symmetric. Then other views, half the scan apart, decide.
    halves = slopes[probe.spread[1:4]], slopes[probe.spread[5:8]]
    crossed = np.array([_mirrored_unlikeness(*pair) for pair in zip(*halves, strict=True)])
    if not is_whole:
        alike = np.mean([_displaced_unlikeness(*pair) for pair in zip(*halves, strict=True)])
        is_full = 5 * same + 0.01 < min(stated, usual) or 5 * crossed.mean() + 0.03 < alike
        return 360 if is_full else None
    # If the sample drifted, the last view of a full turn is still like the first, but displaced.
    displaced = _displaced_unlikeness(first, last)
    is_half = close < displaced and 5 * mirrored + 0.01 < min(stated, displaced)
    is_half |= same > 5 * close and np.median(crossed) > 5 * mirrored + 0.15
    return 180 if is_half else None


def _displaced_unlikeness(one: np.ndarray, other: np.ndarray) -> float:
    return _mirrored_unlikeness(one, -other[:, ::-1])


def _unlikeness(one: np.ndarray, other: np.ndarray) -> float:
    """0 for equal views, and about 1 for unrelated ones."""
    return float((((one - other) ** 2).sum() + 1e-30) / ((one**2 + other**2).sum() + 1e-30))


def _mirrored_unlikeness(one: np.ndarray, other: np.ndarray) -> float:
    """That of two views' slopes, with one mirrored about whichever column suits best."""
    # Eight samples to the pixel come near enough to the best column.
    length, ones = 2 * one.shape[1], np.ones(one.shape[1])
    a, b, energies, seen = (
        np.fft.rfft(each, length) for each in (one, other, (one**2 + other**2).sum(axis=0), ones)
    )
    product, energy = (8 * np.fft.irfft(s, 8 * length) for s in ((a * b).sum(0), energies * seen))
    is_enough = energy > 0.3 * energy.max()
    return float(((energy + 2 * product)[is_enough] / energy[is_enough]).min(initial=1).clip(0))


class Lean(NamedTuple):
    """Changes to a pose that make the views agree. Each is 0 unless it is clear."""

    # Radians.
    roll: float = 0.0
    tilt: float = 0.0
    # The rows that the sample travels from the first view to the last.
    rise: float = 0.0


def lean(views: Views, pose: Pose, probe: Probe, straight: Straight) -> Lean:
    """Fit a roll, a tilt and a rise to the views' common lines, from near views to far ones."""
    if not straight.has_height:
        return Lean()
    time = probe.views / probe.views.max()
    within = np.zeros(len(views))
    within[probe.groups] = time[probe.groups] - time[probe.groups].mean(axis=1, keepdims=True)
    near = np.stack([probe.groups[:, : _RUN - 1].ravel(), probe.groups[:, 1:_RUN].ravel()])
    grouped = probe.groups[:, np.triu_indices(probe.groups.shape[1], 1)].swapaxes(0, 1)
    apart = np.abs(probe.turned - probe.turned[:, None])
    far = np.array(np.nonzero(np.triu((apart > 0.3) & (apart < 1.9))))
    # The pixels that a unit of each unknown moves a point by, at most.
    half = np.ptp(views.columns) / 2
    sizes, found = np.array([half, half, 0.5]), np.zeros(3)
    least, result = _LEAST_MOVE * max(half / 256, 1) ** 0.5, Lean()
    for pairs, rising in ((near, within), (grouped.reshape(2, -1), within), (far, time - 0.5)):
        if not pairs.size:
            continue
        trial = _Trial(views, pose, pairs[:, None], rising, straight)
        found, errors, share = trial.fitted(found, least / sizes)
        moves = np.abs(found) * sizes
        # What enters and leaves the view can pass for a small fault, but not for so sure a one.
        sureness = 6 if share < 0.3 and not any(straight.is_cut) else 15
        is_clear = (moves > max(least, 0.2 * moves.max())) & (np.abs(found) > sureness * errors)
        # Near views only lead the way. The others must agree far better than they did.
        if pairs is not near and share < (0.3 if pose.tilt else 0.5) and is_clear.any():
            result = Lean(*(found * is_clear).tolist())
        elif pairs is far and share > 0.85 and any(straight.is_cut):
            result = Lean()
    return result


def lean_of_opposites(straight: Straight, pose: Pose, probe: Probe) -> Lean:
    """A roll or a rise, from two views that should be mirror images. Truncation does no harm."""
    views, (down, across) = straight.views, straight.blur
    short = abs(abs(probe.turned[probe.opposites[1]]) - np.pi)
    reach = min(-straight.across[0], straight.across[1]) - 2 * across
    u = views.columns[np.abs(views.columns) < reach]
    is_inner = (views.rows > straight.along[0] + down) & (views.rows < straight.along[1] - down)
    if (
        pose.tilt
        or not straight.has_height
        or short > WIDEST_STEP
        or min(len(u), is_inner.sum()) < 6
    ):
        return Lean()
    first, second = (
        views.values[view] @ smoothing(views.columns, sign * u, 0).T
        for view, sign in zip(probe.opposites, (1, -1), strict=True)
    )
    v, mean = views.rows[:, None], (first + second) / 2
    by_row, by_column = np.gradient(mean, views.row_step, views.column_step)
    # A roll shows twice: the rows' centres differ, and one side is higher than the other.
    terms = [np.ones_like(mean), by_column, 2 * v * by_column, -2 * u * by_row, by_row]
    basis = np.stack([each[is_inner].ravel() for each in terms], axis=1).astype(float)
    change = (first - second)[is_inner].ravel().astype(float)
    inverse = np.linalg.pinv(basis.T @ basis, 1e-12, hermitian=True)
    found = inverse @ basis.T @ change
    left = ((change - basis @ found) ** 2).sum()
    plain = ((change - basis[:, :2] @ np.linalg.lstsq(basis[:, :2], change)[0]) ** 2).sum()
    independent = len(change) * views.row_step * views.column_step / (9 * down * across)
    errors = np.sqrt(np.diag(inverse).clip(0) * left / max(independent - 5, 1e-3))
    height, half = np.abs(v).max(), np.abs(views.columns).max()
    # Depth also moves a point, in a cone or if the views are not quite opposite.
    depth = half * (3 if any(straight.is_cut) else 1)
    sideways, upwards = depth * (short + 2 * half / pose.source), 2 * depth * height / pose.source
    moves = np.abs(found[2:]) * (2 * height, 2 * half, 1) - (sideways, upwards, upwards)
    least = 2 * _LEAST_MOVE * max(half / 256, 1) ** 0.5
    is_clear = (moves > least * np.array([0.5, 1, 1])) & (np.abs(found) > 8 * errors)[2:]
    if not left < 0.4 * plain:
        return Lean()
    turns = abs(probe.turned[probe.views.argmax()]) / np.pi
    roll = found[2:4][is_clear[:2]].mean() if is_clear[:2].any() else 0.0
    return Lean(float(roll), 0.0, float(found[4] * turns * is_clear[2]))


class _Trial:
    """The common lines of some pairs of views. `rising` is each view's share of a rise."""

    def __init__(
        self, views: Views, pose: Pose, pairs: np.ndarray, rising: np.ndarray, straight: Straight
    ) -> None:
        self._views, self._pose, self._pairs, self._rising = views, pose, pairs, rising
        self._basis = np.zeros((2 * len(views) + 2, 3))
        self._basis[ROLL, 0], self._basis[TILT, 1], self._basis[len(views) : -2, 2] = 1, 1, rising
        self._prior = np.diag([0.1, 0.5, 4 * np.ptp(views.rows)]) ** 2
        self._stated = common_line_equations(straight, pose, pairs)

    def _at(self, found: np.ndarray) -> Equations:
        if not found.any():
            return self._stated
        pose, (roll, tilt, rise) = self._pose, found.tolist()
        shifts = pose.shifts + np.outer(rise * self._rising, turning(pose.roll + roll)[:, 1])
        pose = pose._replace(roll=pose.roll + roll, tilt=pose.tilt + tilt, shifts=shifts)
        return common_line_equations(straightened(self._views, pose, BLUR), pose, self._pairs)

    def fitted(self, start: np.ndarray, least: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """The unknowns, their errors, and the share of the stated pose's misfit that is left."""
        found, equations = start, self._at(start)
        if equations.misfit > self._stated.misfit:
            found, equations = np.zeros(3), self._stated
        for _ in range(6):
            gain = gain_of(self._basis.T @ equations.curvature @ self._basis, self._prior)
            step, errors = (
                -gain @ (equations.gradients.sum(axis=0) @ self._basis),
                np.diag(gain) ** 0.5,
            )
            if not ((np.abs(step) > 3 * errors) & (np.abs(step) > least / 2)).any():
                break
            moved = (found + step).clip((-0.7, -1.3, -np.inf), (0.7, 1.3, np.inf))
            if (better := self._at(moved)).misfit > 0.9 * equations.misfit:
                break
            found, equations = moved, better
        return found, errors, equations.misfit / self._stated.misfit
