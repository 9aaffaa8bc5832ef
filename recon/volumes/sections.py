"""Planes through a volume on disk, and a sample of its values."""

import math
from typing import Any, NamedTuple

import numpy as np

from gdsbatch import to_numpy
from gdsbatch.toolkit import MIB, DiskArray
from recon.volumes.volume import StoredVolume

AXES = "slice", "y", "x"

# A plane at one x has a voxel in every row, so that reading it is like reading all of its slices.
# In a large volume, the upright planes take as many slices as hold this much, or else this many.
_UPRIGHT_BYTES, _UPRIGHT_SLICES = 1024 * MIB, 256
# About this many voxels are sampled, as whole rows of up to this many slices.
_SAMPLED_VOXELS, _SAMPLED_SLICES = 1 << 21, 32


class Plane(NamedTuple):
    # Float32, in the record's units.
    values: np.ndarray
    label: str
    # The voxels that it covers, down and across.
    extent: tuple[int, int]


class Sections:
    """Reads from a box of an open volume. `time` is () or, in a series, (the time point,)."""

    def __init__(self, stored: StoredVolume, array: DiskArray, box: tuple[range, ...]) -> None:
        self._stored, self._array, self.box = stored, array, box
        slice_bytes = len(box[1]) * len(box[2]) * stored.dtype.itemsize
        self._step = math.ceil(len(box[0]) / max(_UPRIGHT_BYTES // slice_bytes, _UPRIGHT_SLICES))

    def plane(self, time: tuple[int, ...], axis: int, index: int) -> Plane:
        """The plane at this index of one of the `AXES`."""
        key: list[Any] = [_slice(self.box[0][:: self._step]), *map(_slice, self.box[1:])]
        key[axis] = index
        label = f"{AXES[axis]} {index}"
        label += f", 1 slice in {self._step}" if axis and self._step > 1 else ""
        down, across = (len(each) for n, each in enumerate(self.box) if n != axis)
        return Plane(self._on_host(self._array[*time, *key]), label, (down, across))

    def sample(self, time: tuple[int, ...]) -> np.ndarray:
        """The finite values of rows that are spread evenly through the box."""
        slices, ys, xs = self.box
        step = math.ceil(len(slices) / _SAMPLED_SLICES)
        slices = slices[(len(slices) - 1) % step // 2 :: step]
        step = math.ceil(len(slices) * len(ys) * len(xs) / _SAMPLED_VOXELS)
        rows = _slice(ys[(len(ys) - 1) % step // 2 :: step]), _slice(xs)
        parts = self._array.stream((*time, z, *rows) for z in slices)
        values = np.concatenate([self._on_host(part).ravel() for part in parts])
        return values[np.isfinite(values)]

    def _on_host(self, stored: Any) -> np.ndarray:
        return self._stored.values_of(to_numpy(stored))


def _slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)
