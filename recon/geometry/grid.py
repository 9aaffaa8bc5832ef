"""The grid of voxels that a volume is reconstructed on."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Grid:
    """Square slices of `size` voxels across, centred on the z axis, with an edge of `voxel`."""

    size: int
    voxel: float
    # The z at which slice 0 begins.
    top: float
    # The rows and columns of each slice that are computed.
    region: tuple[range, range]

    @property
    def slice_shape(self) -> tuple[int, int]:
        return len(self.region[0]), len(self.region[1])

    @property
    def placement(self) -> np.ndarray:
        """The matrix that takes a voxel's (column, row, slice, 1) to its centre's (x, y, z, 1)."""
        middle = (self.size - 1) / 2 * self.voxel
        matrix = np.diag([self.voxel, -self.voxel, self.voxel, 1.0])
        matrix[:3, 3] = -middle, middle, self.top + self.voxel / 2
        return matrix

    def circle_mask(self) -> np.ndarray:
        """Which voxels of the region lie within the circle that fits inside a whole slice."""
        y, x = (np.array(part) - (self.size - 1) / 2 for part in self.region)
        return np.abs(x) <= np.sqrt((self.size / 2) ** 2 - y**2)[:, None]

    def averaging_taps(self) -> np.ndarray:
        """A moving average of pixels, one voxel wide, which keeps coarse voxels from aliasing."""
        reach = math.ceil(self.voxel / 2 - 0.5 - 1e-3)
        taps = [min(self.voxel / 2 + 0.5 - abs(n), 1) for n in range(-reach, reach + 1)]
        return np.array(taps) / sum(taps)
