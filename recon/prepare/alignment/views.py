"""Small copies of a scan's views, and resampling them to where they should have been."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gdsbatch import to_numpy
from gdsbatch.toolkit import Array, device_of

# The least width, in samples, at which a Gaussian interpolates without bias.
_LEAST_BLUR = 0.7
# An edge is air if it varies by less than this fraction of what the whole view does.
_AIR = 0.06
# With fewer rows, nothing is left between the blurred top and bottom.
_LEAST_ROWS = 12


class Pose(NamedTuple):
    """A scan's geometry as in docs/conventions.md, in the file's pixels and in radians."""

    center: float
    center_row: float
    # The distance from the source to the axis; infinite for a parallel beam.
    source: float
    roll: float
    tilt: float
    # The column and the row by which each view's image is displaced.
    shifts: np.ndarray


@dataclass(frozen=True)
class Views:
    """Attenuation as (views, rows, columns), on an even grid of the file's rows and columns."""

    values: Array
    # Radians.
    angles: np.ndarray
    # Where each sample lies.
    rows: np.ndarray
    columns: np.ndarray

    def __len__(self) -> int:
        return len(self.angles)

    @property
    def row_step(self) -> float:
        return _step(self.rows)

    @property
    def column_step(self) -> float:
        return _step(self.columns)

    def part(self, chosen: np.ndarray) -> "Views":
        values = self.values[device_of(self.values).put(chosen)]
        return Views(values, self.angles[chosen], self.rows, self.columns)

    def less(self, pattern: Array) -> "Views":
        return Views(self.values - pattern, self.angles, self.rows, self.columns)

    @cached_property
    def is_cut(self) -> tuple[bool, bool]:
        """Whether the sample crosses the left edge of the view, and the right."""
        some = to_numpy(self.values[:: max(len(self) // 32, 1)])
        some = smoothing(self.rows, self.rows[::3], 2 * self.row_step) @ some
        noise = np.median(np.abs(np.diff(some[:, :, :4], 2))) / 2
        some = (some[:, :, 1:] + some[:, :, :-1]) / 2
        # Each view has its own level of air, since the beam may flicker.
        some -= np.quantile(some[:, :, ::3], 0.02, axis=(1, 2), keepdims=True)
        least = _AIR * np.quantile(some[:, :, ::3], 0.99) + 5 * noise
        left, right = (bool(np.quantile(some[:, :, edge], 0.98) > least) for edge in (0, -1))
        return left, right


def _step(places: np.ndarray) -> float:
    return float(places[1] - places[0]) if len(places) > 1 else 1.0


def stripes_of(views: Views) -> Array:
    """The narrow faults that the detector adds to all views. They would hold the views in place."""
    mean = to_numpy(views.values.mean(axis=0))
    around = sliding_window_view(np.pad(mean, ((0, 0), (2, 2)), mode="edge"), 5, axis=1)
    return device_of(views.values).put(mean - np.median(around, axis=2))


def smoothing(places: np.ndarray, wanted: Array, blur: float) -> Array:
    """Matrices that take samples at `places` to Gaussian means about `wanted`. Edges repeat."""
    device, step = device_of(wanted), _step(places)
    xp, width = device.xp, max(blur / step, _LEAST_BLUR)
    at = ((wanted - places[0]) / step).astype(np.float32)
    weights = (at[..., None] - xp.arange(len(places), dtype=np.float32)) * np.float32(1 / width)
    # The limit keeps out numbers so small that processors are slow with them.
    weights = xp.exp(xp.minimum(weights * weights, np.float32(50)) * np.float32(-0.5))
    weights *= np.float32(1 / (width * math.sqrt(2 * math.pi)))
    missing, is_early = 1 - weights.sum(axis=-1), at < len(places) / 2
    weights[..., 0] += missing * is_early
    weights[..., -1] += missing * ~is_early
    return weights


def upright_shifts(pose: Pose) -> np.ndarray:
    """The shifts across the rotation axis and along it."""
    return pose.shifts @ turning(pose.roll)


def turning(roll: float) -> np.ndarray:
    """The matrix that takes (u, v) to columns and rows on a rolled detector."""
    return np.array([[math.cos(roll), -math.sin(roll)], [math.sin(roll), math.cos(roll)]])


class Straight(NamedTuple):
    """Blurred views without their shifts and roll. Rows and columns count from the central ray."""

    views: Views
    # The blur's width in the file's pixels, down and across.
    blur: tuple[float, float]
    is_cut: tuple[bool, bool]
    # The first and last u, and v, that nearly all of the views have measured.
    across: np.ndarray
    along: np.ndarray
    # For each view, the first and last v that it has measured.
    heights: np.ndarray
    # Whether there are enough rows to see a movement along the axis.
    has_height: bool


def unrolled(views: Views, pose: Pose) -> Array:
    """The values, turned about the central ray. That blurs them by `_LEAST_BLUR`."""
    device, cos, sin = device_of(views.values), math.cos(pose.roll), math.sin(pose.roll)
    v, u = views.rows - pose.center_row, views.columns - pose.center
    # A turn is a shear along the rows, and then one along the columns.
    along = smoothing(u, device.put((u - v[:, None] * sin) / cos), 0)
    values = views.values.transpose(1, 0, 2) @ along.transpose(0, 2, 1)
    along = smoothing(v, device.put(u[:, None] * sin + v * cos), 0)
    values = device.xp.ascontiguousarray(values.transpose(2, 1, 0)) @ along.transpose(0, 2, 1)
    return device.xp.ascontiguousarray(values.transpose(1, 2, 0))


def straightened(views: Views, pose: Pose, blur: float) -> Straight:
    """`blur` is in samples, and at least 1. With a wide blur, fewer samples are kept."""
    put, shifts = device_of(views.values).put, upright_shifts(pose)
    v, u = views.rows - pose.center_row, views.columns - pose.center
    values, every, more = views.values, max(int(blur / 1.2), 1), blur
    if pose.roll:
        values, more = unrolled(views, pose), math.sqrt(blur**2 - _LEAST_BLUR**2)
    distinct = shifts if shifts.any() else shifts[:1]
    down = smoothing(v, put(v[::every] + distinct[:, 1:]), more * views.row_step)
    across = smoothing(u, put(u[::every] + distinct[:, :1]), more * views.column_step)
    result = Views(down @ values @ across.transpose(0, 2, 1), views.angles, v[::every], u[::every])
    # One view that is far off should not take the field from all of the others.
    aside, aloft = np.quantile(shifts, (0.005, 0.995), axis=0).T
    lean = abs(math.sin(pose.roll)) * np.array([1, -1])
    return Straight(
        result,
        (blur * views.row_step, blur * views.column_step),
        views.is_cut,
        _inset(u, lean * np.abs(v).max() - aside),
        _inset(v, lean * np.abs(u).max() - aloft),
        _inset(v, lean * np.abs(u).max()) - shifts[:, 1:],
        len(v) >= _LEAST_ROWS,
    )


def _inset(places: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """The first and last place, moved by no more than leaves some between them."""
    most = np.ptp(places) / 3
    return places[[0, -1]] + moves.clip(-most, most)
