"""Recognising an orbit in a path that is given only as vectors.

Filtered back-projection needs a beam that goes round an axis, and detector rows that run along its
way. Within the tolerances here, the orbit gives the weights, and the vectors still place each ray.
"""

import itertools
import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from recon.geometry.orbit import Orbit
from recon.geometry.paths import ScanPath

# How far the source's distance, as a fraction, and any direction may stray from their medians.
_DISTANCE_TOLERANCE, _ANGLE_TOLERANCE = 0.05, np.radians(3)
# A difference of this many pixels is put down to the digits that a file keeps.
_NEGLIGIBLE = 5e-3
_Z = np.array([0, 0, 1.0])


class NoOrbitError(ValueError):
    """Its text says why the path is not near enough to an orbit."""


class Fit(NamedTuple):
    """An orbit and the vectors, for an upright detector, in pixels as seen at the axis."""

    orbit: Orbit
    # None if the orbit's own vectors are the same.
    path: ScanPath | None
    # The detector's roll in radians, and the (column, row) that it must be undone about.
    roll: float
    pivot: tuple[float, float]
    # One pixel, as seen at the axis, in the unit of the given vectors.
    pixel: float


def fit_orbit(path: ScanPath, shape: tuple[int, int], center_row: float | None) -> Fit:
    """`shape` is the detector's, and `center_row` the row that the user puts level with z = 0."""
    try:
        return _fit_about(_Z, path, shape, center_row)
    except NoOrbitError:
        # The steps from column to column lie in the plane of any circle.
        axis = np.linalg.eigh(path.across.T @ path.across)[1][:, 0]
        with suppress(NoOrbitError):
            fit = _fit_about(axis * np.sign(axis[np.abs(axis).argmax()]), path, shape, center_row)
            if fit.orbit.heights is None:
                return fit
        raise


def loose_fit(path: ScanPath, shape: tuple[int, int]) -> Fit:
    """For a path that is no orbit: the vectors themselves, about a volume that is at the origin."""
    origin = np.zeros((len(path), 3))
    if (path.landing(origin)[2] <= 0).any():
        raise NoOrbitError("the origin, where the volume lies, is not in front of the source")
    path = path.with_detector_through(origin)
    pixel = float(f"{np.median(np.linalg.norm(path.across, axis=1)):.9g}")
    path, middle = path.in_units_of(pixel), ((shape[1] - 1) / 2, (shape[0] - 1) / 2)
    source = None if path.is_parallel else float(np.median(np.linalg.norm(path.beam, axis=1)))
    angles = np.linspace(0, 2 * np.pi, len(path), endpoint=False)
    return Fit(Orbit(angles, *middle, source, is_fitted=False), path, 0.0, middle, pixel)


def _fit_about(
    axis: np.ndarray, path: ScanPath, shape: tuple[int, int], center_row: float | None
) -> Fit:
    sizes = np.array(shape[::-1])
    with np.errstate(divide="ignore", invalid="ignore"):
        rolls = np.nan_to_num(np.arctan(-(path.across @ axis) / (path.down @ axis)), nan=np.pi / 2)
    roll = _unless_negligible(np.median(rolls), max(shape))
    if abs(roll) > np.pi / 4 or np.abs(rolls - roll).max() > _ANGLE_TOLERANCE:
        raise NoOrbitError("the detector's rows do not stay at right angles to one axis")
    orbit, _, _ = _measure(axis, path, shape[0], center_row)
    pivot = orbit.center, orbit.center_row
    if not ((sizes - 1 >= pivot) & (np.array(pivot) >= 0)).all():
        pivot = (shape[1] - 1) / 2, (shape[0] - 1) / 2
    orbit, path, pixel = _measure(axis, path.unrolled(pivot, roll), shape[0], center_row)
    ideal = replace(orbit, scale=(1.0, 1.0))
    if axis[2] == 1 and _distance(ideal.path(), path, orbit, sizes) < 4 * _NEGLIGIBLE:
        return Fit(ideal, None, roll, pivot, pixel)
    return Fit(orbit, path, roll, pivot, pixel)


def _measure(
    axis: np.ndarray, path: ScanPath, rows: int, center_row: float | None
) -> tuple[Orbit, ScanPath, float]:
    """The orbit, the path in pixels with its detector through the axis, and that pixel."""
    # The rows of `frame` are an x, y and z in which the axis is z.
    y = np.cross(axis, np.eye(3)[int(abs(axis[0]) > 0.9)])
    frame = np.stack([np.cross(y, axis), y, axis])
    frame /= np.linalg.norm(frame, axis=1, keepdims=True)
    middle_row = (rows - 1) / 2 if center_row is None else center_row
    measure = _measure_rays if path.is_parallel else _measure_sources
    angles, tilt, heights = measure(path, frame, rows, middle_row)

    points = -np.outer(np.zeros(len(path)) if heights is None else heights, axis)
    if (path.landing(points)[2] <= 0).any():
        raise NoOrbitError("the axis is not in front of the source")
    path = path.with_detector_through(points)
    spots = path.landing(points)[:2].T
    # How fast the column and the row change about those points.
    slopes = (path.matrices[:, :2, :3] - spots[:, :, None] * path.matrices[:, 2:, :3]) @ frame.T
    unit = Orbit(angles, 0, 0, None, tilt).path()
    columns_per_unit = np.median((slopes[:, 0] * unit.across).sum(axis=1))
    rows_per_unit = np.median((slopes[:, 1] * unit.down).sum(axis=1))
    if min(abs(columns_per_unit), abs(rows_per_unit)) < 0.1 * np.linalg.norm(slopes[0, 0]):
        raise NoOrbitError("the detector does not face the axis")
    pixel = float(f"{1 / abs(columns_per_unit):.9g}")

    center, level = np.median(spots, axis=0).round(6).tolist()
    if center_row is not None or np.ptp(spots[:, 1]) > 2 * _NEGLIGIBLE:
        # An image that wobbles says nothing of the slices' places within a row.
        level = middle_row + (center_row is None) * round(level - middle_row)
    shifts = spots - (center, level)
    shifts *= np.abs(shifts).max(axis=0) > _NEGLIGIBLE
    source = float(np.median(np.linalg.norm(path.beam - points, axis=1))) / pixel
    orbit = Orbit(
        angles,
        center,
        level,
        None if path.is_parallel else source,
        tilt,
        None if heights is None else heights / pixel,
        shifts if shifts.any() else None,
        (math.copysign(1, columns_per_unit), float(rows_per_unit) * pixel),
        tuple(axis.tolist()),
    )
    return orbit, path.in_units_of(pixel), pixel


def _measure_rays(
    path: ScanPath, frame: np.ndarray, rows: int, middle_row: float
) -> tuple[np.ndarray, float, np.ndarray | None]:
    """The angles, tilt and heights of a parallel beam."""
    by_column, by_row = (path.matrices[:, n, :3] @ frame.T for n in (0, 1))
    angles, rays = np.arctan2(by_column[:, 1], by_column[:, 0]), path.beam @ frame.T
    forward = rays[:, 1] * np.cos(angles) - rays[:, 0] * np.sin(angles)
    tilts = np.arctan2(-rays[:, 2] * np.sign(forward), np.hypot(rays[:, 0], rays[:, 1]))
    tilt = _steady(tilts, rows, "the rays do not keep one angle to the axis")
    rise = path.matrices[:, 1, 3] - middle_row
    return angles, tilt, rise / by_row[:, 2] if _travels(rise, angles, rows) else None


def _measure_sources(
    path: ScanPath, frame: np.ndarray, rows: int, middle_row: float
) -> tuple[np.ndarray, float, np.ndarray | None]:
    """The angles, tilt and heights of a cone beam."""
    x, y, z = frame @ path.beam.T
    angles, radii = np.arctan2(x, -y), np.hypot(x, y)
    radius = np.median(radii)
    if np.abs(radii - radius).max() >= _DISTANCE_TOLERANCE * radius:
        raise NoOrbitError("the source does not keep one distance from an axis through the origin")
    normals = path.matrices[:, 2, :3] @ frame.T
    # The source's rise in rows, as if it lay on the axis.
    rise = z / (np.linalg.norm(path.down, axis=1) * radius * np.linalg.norm(normals, axis=1))
    if not _travels(rise, angles, rows):
        tilts = np.arctan2(z, radii)
        return angles, _steady(tilts, rows, "the source does not keep to one plane"), None
    tilts = np.arctan2(-normals[:, 2], np.hypot(normals[:, 0], normals[:, 1]))
    tilt = _steady(tilts, rows, "the detector does not keep one angle to the axis")
    return angles, tilt, radii * math.tan(tilt) - z


def _steady(tilts: np.ndarray, rows: int, otherwise: str) -> float:
    tilt = np.median(tilts)
    if np.abs(tilts - tilt).max() > _ANGLE_TOLERANCE:
        raise NoOrbitError(otherwise)
    return _unless_negligible(tilt, max(rows, 256))


def _unless_negligible(angle: float, lever: int) -> float:
    return float(angle) if abs(angle) * lever > _NEGLIGIBLE else 0.0


def _travels(rise: np.ndarray, angles: np.ndarray, rows: int) -> bool:
    """Whether a rise, in rows, is that of a helix or a stack of circles, and not a wobble."""
    travel = np.ptp([np.median(part) for part in np.array_split(rise, min(len(rise), 16))])
    turned = np.unwrap(angles)
    is_steady = np.ptp(turned) > 2.1 * np.pi and travel > _NEGLIGIBLE
    is_steady = is_steady and abs(np.corrcoef(turned, rise)[0, 1]) > 0.99
    return bool(is_steady or travel > max(rows / 8, 8))


def _distance(one: ScanPath, other: ScanPath, orbit: Orbit, sizes: np.ndarray) -> float:
    """The most pixels by which two paths differ, at the corners of the field of view."""
    middles = -np.outer(0.0 if orbit.heights is None else orbit.heights, _Z)
    reach = np.minimum(sizes[[0, 0, 1]] / 2, (orbit.source or math.inf) / 4)
    corners = (middles + reach * signs for signs in itertools.product((-1, 1), repeat=3))
    return max(np.abs(one.landing(each) - other.landing(each))[:2].max() for each in corners)
