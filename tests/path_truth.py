"""Scans of balls on any path, in float64, from the formulas of docs/paths.md alone."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from tests.truth import ramp_filtered


@dataclass(frozen=True)
class Path:
    """Lengths are in pixels as seen at the axis, and a ball is (x, y, z, radius, value)."""

    degrees: np.ndarray
    rows: int
    columns: int
    center: float
    source: float | None = None
    tilt: float = 0.0
    heights: np.ndarray | float = 0.0
    shifts: np.ndarray | tuple = (0.0, 0.0)
    roll: float = 0.0

    def rising(self, pitch):
        return replace(self, heights=pitch * (self.degrees - self.degrees[0]) / 360)

    def keywords(self):
        """For a cone beam, a pixel is 2 mm, and 1 mm at the axis."""
        given = {"center": self.center, "axis_tilt": self.tilt, "detector_roll": self.roll}
        if self.source:
            given |= {"source_to_axis": self.source, "source_to_detector": 2 * self.source}
            given |= {"pixel_size": 2}
        return given | ({"shifts": self.shifts} if np.any(self.shifts) else {})

    def _in_view(self, x, y, z):
        """A point's t, w and depth, with views along the first axis."""
        lead = (-1, *[1] * np.ndim(x))
        theta, tau = np.radians(self.degrees).reshape(lead), np.radians(self.tilt)
        t, d = x * np.cos(theta) + y * np.sin(theta), y * np.cos(theta) - x * np.sin(theta)
        z = z + np.reshape(self.heights, lead)
        return t, z * np.cos(tau) + d * np.sin(tau), d * np.cos(tau) - z * np.sin(tau)

    def _pixels(self):
        """The u and v of each view's pixels, before the roll."""
        across, down = np.reshape(self.shifts, (-1, 2)).T[:, :, None, None]
        u = np.arange(self.columns) - self.center - across
        v = np.arange(self.rows)[:, None] - (self.rows - 1) / 2 - down
        cos, sin = np.cos(np.radians(self.roll)), np.sin(np.radians(self.roll))
        return u * cos + v * sin, v * cos - u * sin

    def project(self, balls):
        """A ball's edge is a pixel wide: it is the mean of two with slightly different radii."""
        u, v = self._pixels()
        total = np.zeros((len(self.degrees), self.rows, self.columns))
        for *middle, radius, value in balls:
            t, w, depth = (each[:, None, None] for each in self._in_view(*middle))
            if self.source:
                depth = depth + self.source
                along = (t * u + w * v + depth * self.source) ** 2 / (u**2 + v**2 + self.source**2)
                miss = t**2 + w**2 + depth**2 - along
            else:
                miss = (u - t) ** 2 + (v - w) ** 2
            for change in (-0.25, 0.25):
                total += value * np.sqrt(np.maximum((radius + change) ** 2 - miss, 0))
        return total.astype(np.float32)

    def plain_sum(self, frames, x, y, z):
        """Filtered back-projection of a full turn of even views, at these points."""
        (u, v), pad, source = self._pixels(), self.columns, self.source or 1e15
        filtered = ramp_filtered(frames * source / np.sqrt(source**2 + u**2 + v**2), pad)
        total = 0
        for frame, t, w, depth in zip(filtered, *self._in_view(x, y, z), strict=True):
            scale = source / (source + depth)
            at = (self.rows - 1) / 2 + scale * w, self.center + pad + scale * t
            total = total + scale**2 * ndimage.map_coordinates(frame, at, order=1)
        return total * np.pi / len(frames) * np.cos(np.radians(self.tilt))

    def vectors(self):
        """ASTRA's twelve numbers, for the lengths of `keywords`."""
        origin = np.array(self._in_view(0.0, 0.0, 0.0))
        # Each view's t, w and depth are linear in x, y and z, so differences give their axes.
        axes = np.array([np.array(self._in_view(*unit)) - origin for unit in np.eye(3)])
        t, w, depth = axes.transpose(1, 2, 0)
        start = -(origin[0, :, None] * t + origin[1, :, None] * w + origin[2, :, None] * depth)
        u, v = (np.broadcast_to(each, (len(t), self.rows, self.columns)) for each in self._pixels())
        scale = 2 if self.source else 1

        def place(row, column):
            return scale * (u[:, row, column, None] * t + v[:, row, column, None] * w)

        middle = start + (place(0, 0) + place(-1, -1)) / 2 + (self.source or 0) * depth
        beam = start - self.source * depth if self.source else depth
        return np.hstack([beam, middle, place(0, 1) - place(0, 0), place(1, 0) - place(0, 0)])


def coordinates(result):
    """The x, y and z of each voxel of a result, by its `origin`."""
    k, row, column = np.indices(result.shape) * (result.voxel_size or 1)
    return result.origin[2] + column, result.origin[1] - row, result.origin[0] + k


def volume_of(result, balls):
    """The true values of a result's voxels, for balls whose edges are a voxel wide."""
    (x, y, z), truth = coordinates(result), 0
    for a, b, c, radius, value in balls:
        depth = radius - np.sqrt((x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2)
        truth += value * np.clip(0.5 + depth / (result.voxel_size or 1), 0, 1)
    return truth


def measure(result, ball):
    """The error of a ball's place, and its core's values over the true one."""
    (x, y, z), (*middle, radius, value), volume = coordinates(result), ball, result.volume
    distance = np.sqrt((x - middle[0]) ** 2 + (y - middle[1]) ** 2 + (z - middle[2]) ** 2)
    core = volume[distance < radius - 2.5] / value
    weight = np.clip(volume / value / core.mean() - 0.3, 0, 0.4) * (distance < radius + 2.5)
    found = [(each * weight).sum() / weight.sum() for each in (x, y, z)]
    return np.abs(np.subtract(found, middle)).max(), core
