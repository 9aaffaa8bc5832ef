"""The weight of each ray before filtering: how fast the beam sweeps sideways across it.

On a circle that is the cosine of the ray's angle to the central ray (Feldkamp, Davis and Kress
1984). A tilted axis multiplies it by the cosine of the tilt.
"""

import numpy as np

from gdsbatch.toolkit import Array, Device
from recon.algorithms.scaling import scale
from recon.geometry.geometry import Geometry


class Obliquity:
    """A weight is |a + b column| over the root of a quadratic in the column and the row."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry, path, orbit = geometry, geometry.path, geometry.orbit
        beam, across, down = path.beam, path.across, path.down
        ray = path.corner + orbit.center * across + orbit.center_row * down - beam
        if path.is_parallel:
            ray, across, down = beam, 0 * across, 0 * down
        motion = np.cross(orbit.axis, beam)
        by_column, by_depth = path.matrices[:, 0, :3], path.matrices[:, 2, :3]
        pairs = [
            *((motion, by_column - orbit.center * by_depth), (motion, -by_depth), (ray, ray)),
            *(
                (2 * ray, across),
                (across, across),
                (2 * ray, down),
                (2 * across, down),
                (down, down),
            ),
        ]
        terms = np.stack([(a * b).sum(axis=1) for a, b in pairs])[:, :, None, None]
        # Usually the source and the detector move as one, and all views have the same weights.
        self._is_rigid = np.allclose(terms, terms[:, :1], 1e-9, 1e-9 * np.sqrt(terms[2].max()))
        self._terms = terms[:, :1] if self._is_rigid else terms.astype(np.float32)
        # Parallel rays all have one weight.
        columns = np.arange(1 if path.is_parallel else geometry.columns)
        self._u = (columns - orbit.center).astype(self._terms.dtype)
        # These paths come back to the same rows for every group of views.
        self._is_kept = self._is_rigid and bool(path.is_parallel or geometry.helix)

    def memory(self, views: int, rows: int) -> int:
        lines = 6 * (self._geometry.rows if self._is_kept else rows)
        lines = lines if self._is_rigid else 2 * views * rows
        return self._terms.nbytes + 4 * lines * len(self._u)

    def allocate(self, device: Device) -> None:
        geometry, dtype, self._xp = self._geometry, self._terms.dtype, device.xp
        v = (np.arange(geometry.rows) - geometry.orbit.center_row) * (geometry.rows > 1)
        self._u, self._v = device.put(self._u), device.put(v.astype(dtype)[:, None])
        self._on_device = device.put(np.ascontiguousarray(self._terms))
        if self._is_kept:
            self._plane = self._weights(self._on_device, self._v)

    def apply(self, block: Array, views: slice, rows: range) -> None:
        if self._is_kept:
            scale(block, self._plane[0, rows.start : rows.stop])
        elif self._is_rigid:
            scale(block, self._weights(self._on_device, self._v[rows.start : rows.stop]))
        else:
            block *= self._weights(self._on_device[:, views], self._v[rows.start : rows.stop])

    def _weights(self, terms: Array, v: Array) -> Array:
        (a, b, one, by_u, by_uu, by_v, by_uv, by_vv), u, xp = terms, self._u, self._xp
        weights = (by_v + by_uv * u) + by_vv * v
        weights *= v
        weights += one + (by_u + by_uu * u) * u
        xp.divide(abs(a + b * u), xp.sqrt(weights, out=weights), out=weights)
        return weights.astype(np.float32, copy=False)
