"""A sample that travels along the axis: which heights each view sees, and which are seen enough.

A line through a voxel is measured once in each turn that has the voxel on the detector, and again
from the opposite side. algorithms/shares.cu shares the line among those views.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from recon.geometry.orbit import Orbit
from recon.geometry.passes import Passes, find_passes

# The widest spacing of the voxels at which shares are computed: within a slice, and along z.
WIDEST_SPACING = 16, 8
# Coverage is checked for this many directions, or for enough to place a slice within half a row.
_FEWEST_CHECKED = 128


@dataclass(frozen=True)
class Helix:
    """Lengths are in the orbit's pixels. The heights need not rise evenly, or even one way."""

    angles: np.ndarray
    heights: np.ndarray
    source: float | None
    tilt: float
    # The detector's lower and upper edge, from the central ray.
    edges: tuple[float, float]
    # The radius of the field of view.
    radius: float
    # Whether a view from the opposite side measures the same lines.
    has_opposites: bool
    # The z of the first and the last slice.
    span: tuple[float, float] = (-math.inf, math.inf)

    @classmethod
    def of(cls, orbit: Orbit, rows: int, columns: int) -> "Helix":
        """The helix of an orbit with heights, taking the axis to be in the detector's middle."""
        assert orbit.heights is not None
        heights, scale = orbit.heights, orbit.scale[1]
        if orbit.shifts is not None:
            heights = heights + orbit.shifts[:, 1] / (scale * math.cos(orbit.tilt))
        low, high = sorted((row - orbit.center_row) / scale for row in (-0.5, rows - 0.5))
        radius = _radius(columns / 2, orbit.source)
        return cls(
            orbit.angles, heights, orbit.source, orbit.tilt, (low, high), radius, not orbit.tilt
        )

    def offset(self, reach: float) -> "Helix":
        """The helix of an offset scan, whose detector reaches this far from the axis."""
        return replace(self, radius=_radius(reach, self.source), has_opposites=False)

    @property
    def _height(self) -> float:
        return self.edges[1] - self.edges[0]

    @property
    def divergence(self) -> float:
        return 1 / self.source if self.source else 0.0

    @cached_property
    def passes(self) -> Passes:
        return find_passes(self.angles, self.heights, self._height / 4)

    def window(self, margin: float = 0.0) -> np.ndarray:
        """A point is on the detector between two heights, each a + b d. This is [[a, b], [a, b]].

        d is the point's level distance beyond the axis, and its height includes the view's.
        """
        cos, sin, k = math.cos(self.tilt), math.sin(self.tilt), self.divergence
        v = np.add(self.edges, (-margin, margin))
        return (
            np.stack([v, v * k * cos - sin], axis=1) / np.maximum(cos + v * k * sin, 1e-3)[:, None]
        )

    def spacing(self, voxel: float) -> tuple[int, int]:
        """Shares are interpolated between voxels this far apart, within a slice and along z."""
        drift = np.abs(self.window()[:, 1]).max()
        within = min((self.source or math.inf) / 24, self._height / 24 / max(drift, 1e-9))
        across, along = (
            min(2 ** int(math.log2(max(length / voxel + 1e-6, 1))), widest)
            for length, widest in zip((within, self._height / 8), WIDEST_SPACING, strict=True)
        )
        return across, along

    def reach(self, margin: float) -> tuple[np.ndarray, np.ndarray]:
        """For each view, the lowest and highest z that it sees in the field of view."""
        (low, low_slope), (high, high_slope) = self.window(margin)
        heights = self.passes.own[:, 1].astype(float)
        low, high = low - self.radius * abs(low_slope), high + self.radius * abs(high_slope)
        return low - heights, high - heights

    def is_seen(self, z: np.ndarray) -> np.ndarray:
        """For rising heights, whether every level line through the field of view is measured."""
        heights, window = self.passes.table[:, :, 0].astype(float), self.window()
        checked = min(max(round(4 * self._height), _FEWEST_CHECKED), 1024)
        directions = np.arange(0, len(heights), max(len(heights) // checked, 1))
        gaps = np.zeros(len(z) + 1, int)
        # The rim is what leaves the detector first.
        for turn in np.arange(24) * np.pi / 12:
            t, d = self.radius * math.sin(turn), self.radius * math.cos(turn)
            sides = [(0.0, d)]
            if self.has_opposites:
                away = np.pi - 2 * math.atan2(t * self.divergence, 1 + d * self.divergence)
                sides.append((away, d * math.cos(away) - t * math.sin(away)))
            intervals = []
            for away, depth in sides:
                passed = (directions + round(away / (2 * np.pi) * len(heights))) % len(heights)
                intervals.append((window @ (1, depth))[:, None, None] - heights[passed])
            starts, ends = np.concatenate(intervals, axis=2)
            gaps += _count_gaps(starts, ends, z)
        return np.cumsum(gaps)[:-1] == 0

    def largest_pitch(self, sign: float) -> float:
        """The largest steady rise in a turn that misses no line, for a rise of this sign."""
        turns, low, high = np.linspace(-4, 4, 513), 0.0, 2.1 * self._height / math.cos(self.tilt)
        for _ in range(14):
            pitch = (low + high) / 2
            even = replace(self, angles=2 * np.pi * turns, heights=sign * pitch * turns)
            z = self.window()[:, 0].mean() + pitch * np.linspace(-0.5, 0.5, 4096)
            low, high = (pitch, high) if even.is_seen(z).all() else (low, pitch)
        return low


def _radius(reach: float, source: float | None) -> float:
    return reach / math.hypot(1, reach / (source or math.inf))


def _count_gaps(starts: np.ndarray, ends: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Each row holds intervals. The result's running sum counts the rows that miss each z."""
    # Sorted apart, the n-th end and the next start still enclose what no interval covers.
    beyond = np.full((len(starts), 1), np.inf)
    lows, highs = np.hstack([-beyond, np.sort(ends)]), np.hstack([np.sort(starts), beyond])
    is_gap = lows < highs
    first, stop = z.searchsorted(lows[is_gap], "right"), z.searchsorted(highs[is_gap], "left")
    return np.bincount(first, None, len(z) + 1) - np.bincount(stop, None, len(z) + 1)
