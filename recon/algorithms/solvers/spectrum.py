"""How strongly projecting and back-projecting answer to a wave along the detector's rows."""

import numpy as np

from recon.geometry.geometry import Geometry
from recon.geometry.weights import coverage

_MARGIN = 1.1
# No wave is stronger than that for which pi f, times the grid's size, is this.
_LOWEST = 0.4


def dimensions(geometry: Geometry) -> int:
    return 3 if geometry.rows > 1 else 2


def views_of_a_voxel(geometry: Geometry) -> float:
    heights, views = geometry.orbit.heights, len(geometry.path)
    return views if heights is None else views * min(geometry.rows / float(np.ptp(heights)), 1)


def _gain(geometry: Geometry) -> float:
    """A voxel's volume in pixels, in the squared unit of the projector's entries."""
    return geometry.pixel**2 * geometry.grid.voxel ** dimensions(geometry)


def chord_gain(geometry: Geometry) -> float:
    """The gain of A A' for a single view."""
    return _gain(geometry) * geometry.grid.size * geometry.grid.voxel


def gram_spectrum(geometry: Geometry, frequencies: np.ndarray) -> np.ndarray:
    """Roughly an upper bound on A A', for each number of cycles per pixel.

    A wave is seen by its own view, and by those within an angle that falls as 1 / f.
    """
    views, width = views_of_a_voxel(geometry), geometry.grid.size * geometry.grid.voxel
    longest = np.full_like(frequencies, views * width / _LOWEST)
    if not geometry.orbit.is_fitted:
        return _gain(geometry) * longest
    crowding = np.pi / coverage(geometry.orbit.angles, np.pi).arcs.sum()
    # Rays are denser near the source.
    nearness = min(width / 2 / (geometry.orbit.source or np.inf), 0.7)
    others = np.minimum(views * crowding / np.maximum(np.pi * frequencies, 1e-12), longest)
    return _MARGIN * (_gain(geometry) * others + chord_gain(geometry)) / (1 - nearness**2)
