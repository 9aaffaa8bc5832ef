"""Fitting shifts, roll and tilt to the views, from coarse detail to fine."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from gdsbatch import to_numpy
from recon.prepare.alignment.common_lines import common_line_equations, pairs_at
from recon.prepare.alignment.equations import ROLL, TILT, Equations, gain_of
from recon.prepare.alignment.neighbours import neighbour_equations
from recon.prepare.alignment.sinograms import USUAL_EXTENT, SinogramFit, likeliest_extent
from recon.prepare.alignment.views import Pose, Views, straightened, turning, upright_shifts
from recon.prepare.center_search import best_match


class _Stage(NamedTuple):
    # In samples of the views.
    blur: float
    # The degrees between the views whose common lines are compared.
    gaps: tuple[float, ...]
    # The width of the sinograms.
    pixels: int
    caution: float
    most_steps: int


# Near views look alike even under a wrong tilt, so they lead to where far ones can be compared.
_STAGES = (
    _Stage(3.0, (0, 4, 8), 14, 1.0, 8),
    _Stage(2.0, (0, 4, 8, 16, 32), 16, 0.02, 5),
    _Stage(1.2, (0, 4, 8, 16, 32, 50, 70, 90, 115), 22, 0.0, 10),
)
_LARGEST_ROLL, _LARGEST_TILT = math.radians(45), math.radians(80)
# The slowest ways in which the shifts can change. Faults of the model show in these.
_SLOW_MODES = 12
# What lies outside the view misleads all parts of the data alike, which about doubles the errors.
_CUT_DOUBT = 2


class _Total(NamedTuple):
    """The sum of some `Equations`."""

    curvature: np.ndarray
    gradient: np.ndarray
    disagreement: np.ndarray


class Fit(NamedTuple):
    pose: Pose
    # The standard errors of the shifts across the axis and along it, in pixels rms; and of the roll
    # and the tilt, in radians.
    errors: np.ndarray
    # The share of the sinograms that no slice explains.
    misfit: float


def rough_center(views: Views, pose: Pose) -> float:
    """The axis's column from opposite rays, near enough for `fit_pose` to begin."""
    straight = straightened(views, pose, 1.2).views
    values, step = to_numpy(straight.values), straight.column_step
    source = pose.source / step if math.isfinite(pose.source) else None
    middle = len(straight.rows) // 2
    bands = values.mean(axis=1), values[:, max(middle - 3, 0) : middle + 4].mean(axis=1)
    found = max((best_match(band, views.angles, source) for band in bands), key=lambda f: f[1])
    return float(views.columns[0] + found.center * step)


def fit_pose(views: Views, pose: Pose, free: Collection[str], is_close: bool = False) -> Fit:
    """Improve `pose`. `free` names what may change besides the centre: shifts, roll and tilt.

    If it `is_close` already, the coarse stages are left out.
    """
    steps = np.array([views.column_step, views.row_step])
    # The jitter and the drift that are expected, across the axis and along it.
    sizes = _sizes(pose) + 0.1 * steps[:, None] if is_close else np.outer(steps, (3.0, 3.0))
    for stage in _STAGES[-1:] if is_close else _STAGES:
        is_rough, straight = stage is _STAGES[0], straightened(views, pose, stage.blur)
        extent = USUAL_EXTENT if is_rough else likeliest_extent(straight, pose)
        sinograms = SinogramFit(straight, pose, stage.pixels, extent)
        pairs = pairs_at(views.angles, np.radians(stage.gaps).tolist())
        change, trusts = math.inf, np.zeros(5)
        for step in range(stage.most_steps):
            if step and change > stage.blur / 2:
                pose = without_gauge(pose, views.angles)
                straight = straightened(views, pose, stage.blur)
                sinograms = SinogramFit(straight, pose, stage.pixels, extent)
            elif step:
                straight = straightened(views, pose, stage.blur)
            lines = common_line_equations(straight, pose, pairs)
            rows = sinograms.equations(straight, stage.caution, is_near=change < 0.08 * stage.blur)
            conditions = neighbour_equations(straight), lines, *rows
            # Trust falls only slowly, or the fit would swing between two conditions.
            trusts = np.maximum([_trust(each, free) for each in conditions], 0.8 * trusts)
            # If even neighbouring views share no detail along the axis, only noise would match.
            detail = np.clip((0.8 - lines.misfit) / 0.3, 1e-4, 1)
            total = _sum(conditions, trusts * (1, detail, 1, detail * (not is_rough), 1))
            before = pose
            pose = _stepped(pose, total, _prior(views, sizes, free), 1.5 * stage.blur * steps)
            change = _distance(before, pose, views)
            if step:
                sizes = _sizes(pose) + 0.02 * stage.blur * steps[:, None]
            if step and change < 0.007 * stage.blur**2:
                break
        pose = without_gauge(pose, views.angles)
    # Errors are those for a scan that does move, lest one that shows nothing should pass for still.
    prior = _prior(views, np.maximum(sizes, 1.0), free)
    errors = _errors(total, prior, views.angles) * (_CUT_DOUBT if any(views.is_cut) else 1)
    return Fit(pose, errors, rows[0].misfit)


def _sum(conditions: Sequence[Equations], weights: np.ndarray) -> _Total:
    terms = [(each.curvature, each.gradients.sum(axis=0), each.disagreement) for each in conditions]
    return _Total(*(np.tensordot(weights, each, 1) for each in zip(*terms, strict=True)))


def _trust(equations: Equations, free: Collection[str]) -> float:
    """A factor up to 1, which is less if the data's parts disagree more than their noise allows."""
    count = (len(equations.curvature) - 2) // 2
    slow = np.cos(np.outer(np.arange(count) + 0.5, np.arange(_SLOW_MODES)) * np.pi / count)
    modes = np.zeros((2 * count + 2, 2 * _SLOW_MODES + 2))
    modes[:count, :_SLOW_MODES] = modes[count:-2, _SLOW_MODES:-2] = slow
    modes[-2:, -2:] = np.eye(2)
    curvature, pulls = modes.T @ equations.curvature @ modes, equations.disagreement @ modes
    gain = gain_of(curvature, np.diag(np.r_[np.ones(2 * _SLOW_MODES), _angle_variances(free)]))
    return float(min(np.trace(gain @ curvature) / (np.trace(pulls @ gain @ pulls.T) + 1e-30), 1))


def _angle_variances(free: Collection[str]) -> np.ndarray:
    return np.radians([5 * ("roll" in free), 20 * ("tilt" in free)]) ** 2


def _gauges(angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shifts across the axis, and along it, that only move the centre or the whole sample."""
    across = np.stack([np.ones(len(angles)), np.cos(angles), np.sin(angles)], axis=1)
    return across, across[:, :1]


def _without(basis: np.ndarray) -> np.ndarray:
    return np.eye(len(basis)) - basis @ np.linalg.pinv(basis)


def _prior(views: Views, sizes: np.ndarray, free: Collection[str]) -> np.ndarray:
    """The covariance that the unknowns are expected to have, before looking at the views."""
    count = len(views)
    prior, time = np.zeros((2 * count + 2, 2 * count + 2)), np.linspace(-1, 1, count)
    slow = 3 * np.outer(time, time) + np.exp(-np.abs(time - time[:, None]))
    for n, gauge in enumerate(_gauges(views.angles) if "shifts" in free else ()):
        own, rest, (jitter, drift) = slice(n * count, (n + 1) * count), _without(gauge), sizes[n]
        prior[own, own] = rest @ (jitter**2 * np.eye(count) + drift**2 * slow) @ rest
    # A shift that all views share is a change of the centre.
    prior[:count, :count] += (10 * views.column_step) ** 2
    prior[[ROLL, TILT], [ROLL, TILT]] = _angle_variances(free)
    return prior


def _sizes(pose: Pose) -> np.ndarray:
    """The jitter and the drift in these shifts, in each direction."""
    shifts, time = upright_shifts(pose), np.linspace(-1, 1, len(pose.shifts))
    slow = shifts - _without(np.polynomial.legendre.legvander(time, 5)) @ shifts
    return np.stack([np.diff(shifts, axis=0).std(axis=0) / math.sqrt(2), slow.std(axis=0)], axis=1)


def _stepped(pose: Pose, equations: _Total, prior: np.ndarray, reach: np.ndarray) -> Pose:
    """The most probable pose under the equations, with no shift changed by more than `reach`."""
    shifts, curvature = upright_shifts(pose), equations.curvature
    # The prior draws the shifts towards zero, but holds back only the steps of the angles.
    now = np.r_[shifts.T.ravel() * (np.diag(prior)[len(shifts)] > 0), 0, 0]
    step = gain_of(curvature, prior) @ (curvature @ now - equations.gradient) - now
    shifts = shifts + step[:-2].reshape(2, -1).T.clip(-reach, reach)
    roll = float(np.clip(pose.roll + step[ROLL], -_LARGEST_ROLL, _LARGEST_ROLL))
    tilt = float(np.clip(pose.tilt + step[TILT], -_LARGEST_TILT, _LARGEST_TILT))
    return pose._replace(roll=roll, tilt=tilt, shifts=shifts @ turning(roll).T)


def _distance(one: Pose, other: Pose, views: Views) -> float:
    """About how many samples the views move between two poses."""
    moves = (other.shifts - one.shifts) / (views.column_step, views.row_step)
    turn = max(abs(other.roll - one.roll), abs(other.tilt - one.tilt))
    return math.sqrt((moves**2).mean()) + turn * np.ptp(views.columns) / 4 / views.row_step


def _errors(equations: _Total, prior: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """The larger of what the noise predicts, and how far the parts of the data disagree."""
    count, gain = len(angles), gain_of(equations.curvature, prior)
    scatter = equations.disagreement @ gain.T
    variances = []
    for covariance in (gain, scatter.T @ scatter):
        blocks = covariance[:count, :count], covariance[count:-2, count:-2]
        shifts = [
            (_without(g) * b).sum() / count for g, b in zip(_gauges(angles), blocks, strict=True)
        ]
        variances.append([*shifts, covariance[ROLL, ROLL], covariance[TILT, TILT]])
    return np.sqrt(np.max(variances, axis=0).clip(0))


def without_gauge(pose: Pose, angles: np.ndarray) -> Pose:
    """Take out of the shifts whatever only moves the whole sample, or the centre."""
    cos, sin, shifts = np.cos(angles), np.sin(angles), upright_shifts(pose)
    offset, x, y = np.linalg.lstsq(_gauges(angles)[0], shifts[:, 0])[0].tolist()
    shifts = shifts - np.stack([x * cos + y * sin, (y * cos - x * sin) * math.sin(pose.tilt)], 1)
    shifts = (shifts - shifts.mean(axis=0)) @ turning(pose.roll).T
    return pose._replace(center=pose.center + offset / math.cos(pose.roll), shifts=shifts)
