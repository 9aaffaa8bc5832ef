"""A scan's alignment: the fit, with only those of its findings that stand out from their errors."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gdsbatch import to_numpy
from recon.prepare.alignment.between import KeyViews
from recon.prepare.alignment.fit import Fit, fit_pose, without_gauge
from recon.prepare.alignment.views import Pose, Views, turning, upright_shifts

# An error of this many pixels gives a confidence of a half.
_DOUBT = 0.5
# A finding must be this many times its standard error.
_SIGNIFICANT = 2.5
# Smaller movements, in pixels, do less harm than the resampling that would undo them.
_LEAST_JITTER, _LEAST_DRIFT, _LEAST_TURNS = 0.08, 0.2, (0.06, 0.2)
# With this misfit, the views show little but noise.
_NOISE = 0.5


class Aligned(NamedTuple):
    pose: Pose
    # From 0 to 1: for the shifts across the axis and along it, the roll and the tilt.
    confidences: np.ndarray


def align_views(views: Views, start: Pose, free: Collection[str]) -> Aligned:
    """`free` is as for `fit_pose`. What the views do not clearly show stays as in `start`."""
    is_sound = _is_sound(views)
    sound = views if is_sound.all() else views.part(np.flatnonzero(is_sound))
    start = start._replace(shifts=start.shifts[is_sound])
    fit, half = fit_pose(sound, start, free), np.ptp(views.columns) / 2
    doubts = fit.errors * (1, 1, half, half) / _DOUBT
    confidences = np.clip((_NOISE - fit.misfit) / 0.3, 0, 1) / (1 + doubts**2)
    is_moved = _has_moved(fit) & (confidences[:2] > 0.02) & ("shifts" in free)
    pose = _with_clear_angles(fit, start, half)
    dropped = np.abs([fit.pose.roll - pose.roll, fit.pose.tilt - pose.tilt]).max() * half
    kept = [name for name in ("roll", "tilt") if getattr(pose, name) != getattr(start, name)]
    # Shifts and angles partly make up for each other, so those that stay are fitted again.
    if is_moved.any() and dropped > 0.3:
        pose = fit_pose(
            sound, pose, ["shifts", *kept], is_close=dropped < 3 * views.column_step
        ).pose
    elif kept and "shifts" in free and not is_moved.any():
        fit = fit_pose(sound, pose._replace(shifts=start.shifts), kept, is_close=True)
        pose = _with_clear_angles(fit, start, half)
    shifts = (upright_shifts(pose) * is_moved) @ turning(pose.roll).T
    shifts = shifts if "shifts" in free else start.shifts
    return Aligned(pose._replace(shifts=_filled(shifts, is_sound)), confidences)


def _with_clear_angles(fit: Fit, start: Pose, half_width: float) -> Pose:
    pose = fit.pose
    for name, error, least in zip(("roll", "tilt"), fit.errors[2:], _LEAST_TURNS, strict=True):
        change = abs(getattr(pose, name) - getattr(start, name))
        if change < max(_SIGNIFICANT * error, least / half_width) or fit.misfit > _NOISE:
            pose = pose._replace(**{name: getattr(start, name)})
    return pose


def _is_sound(views: Views) -> np.ndarray:
    """False for a view with far more or less contrast than those around it, as a lost frame has."""
    contrast = to_numpy(views.values.reshape(len(views), -1).std(axis=1))
    usual = np.median(sliding_window_view(np.pad(contrast, 7, mode="reflect"), 15), axis=1)
    is_sound = (contrast >= usual / 2) & (contrast <= usual * 2)
    return is_sound | (is_sound.mean() < 0.8)


def _filled(shifts: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    return interpolated(shifts, np.flatnonzero(is_known), np.arange(len(is_known)))


def interpolated(shifts: np.ndarray, known: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """From the shifts of some views, guesses for others."""
    return np.stack([np.interp(wanted, known, each) for each in shifts.T], axis=1)


def _has_moved(fit: Fit) -> np.ndarray:
    """Whether the shifts across the axis, and those along it, are more than their errors."""
    shifts, errors = upright_shifts(fit.pose), fit.errors[:2]
    jitter = np.diff(shifts, axis=0).std(axis=0) / math.sqrt(2)
    is_jittered = jitter > np.maximum(_LEAST_JITTER, np.minimum(errors, 0.5))
    return is_jittered | (shifts.std(axis=0) > np.maximum(_LEAST_DRIFT, _SIGNIFICANT * errors))


def with_other_views(
    keys: Views, pose: Pose, numbers: np.ndarray, others: Iterable[tuple[np.ndarray, Views]]
) -> Pose:
    """The pose of all views, from that of the key views. Each batch has its views' numbers."""
    sound = np.flatnonzero(_is_sound(keys))
    aligned = KeyViews(keys.part(sound), pose._replace(shifts=pose.shifts[sound]))
    is_moving = upright_shifts(pose).std(axis=0) > 1e-6
    parts = [(numbers, keys.angles, pose.shifts)]
    for batch, views in others:
        guess = interpolated(pose.shifts, numbers, batch)
        parts.append((batch, views.angles, aligned.shifts_of(views, guess)))
    every, angles, shifts = map(np.concatenate, zip(*parts, strict=True))
    order, turn = np.argsort(every), turning(pose.roll)
    shifts = (shifts[order] @ turn * is_moving) @ turn.T
    return without_gauge(pose._replace(shifts=shifts), angles[order])
