"""SIRT: x += C A' R (b - A x), where R and C divide by the sums of A's rows and columns."""

from typing import Any, ClassVar

import numpy as np

from gdsbatch.toolkit import Array, Kernel, blocks_for, device_of
from recon.algorithms.solvers.base import DATA, MEASURED, VOLUME, VOLUME_STATE, Solver, dot
from recon.algorithms.solvers.tiling import Block

_MOVE_VOLUME = Kernel(__file__, "sirt.cu", "move_volume")
_WEIGH_RESIDUALS = Kernel(__file__, "sirt.cu", "weigh_residuals")

_THREADS = 256
_LEAST_GAIN = 0.002


class Sirt(Solver):
    fields: ClassVar = {
        "volume": VOLUME_STATE,
        "update": VOLUME,
        "residual": DATA,
        "voxel shares": VOLUME,
        "ray shares": DATA,
        **MEASURED,
    }
    keeps_slices_apart = True
    most_iterations = 500

    def begin(self) -> None:
        super().begin()
        system, xp, fields = self._system, self._xp, self._fields
        self._update, self._residual = fields["update"], fields["residual"]
        self._voxel_shares, self._ray_shares = fields["voxel shares"], fields["ray shares"]
        for slab in system.thin_slabs:
            self._update[slab] = xp.ones_like(self._update[slab])
        system.map_shadow(self._set_ray_shares, self._update)
        system.back_project(self._residual, self._voxel_shares)
        for slab in system.thin_slabs:
            self._voxel_shares[slab] = self._inverse(self._voxel_shares[slab])
        if self.history.iterations:
            system.map_shadow(self._set_residual, self._volume)
        else:
            for block in system.blocks:
                self._residual[block] = self._measured[block] * self._ray_shares[block]

    def _set_ray_shares(self, block: Block, sums: Array) -> None:
        """It also leaves the weights in the residual's field, to be back-projected."""
        weights = self._weights[block].astype("float32")
        self._ray_shares[block], self._residual[block] = weights * self._inverse(sums), weights

    def _inverse(self, sums: Array) -> Array:
        """Zero for a ray that meets no voxel, and for a voxel that no ray meets."""
        pair = self._system.pair
        least = pair.least_sum * pair.geometry.pixel
        return (sums > least) / self._xp.maximum(sums, least)

    def _set_residual(self, block: Block, shadow: Array) -> Any:
        """Store R (b - A x), given A x. Returns the block's share of the misfit."""
        others = (field[block] for field in (self._measured, self._weights, self._ray_shares))
        shadow, *contiguous = map(self._xp.ascontiguousarray, (shadow, *others))
        misfit = _weigh_residuals(shadow, *contiguous)
        self._residual[block] = shadow
        return misfit

    def _step(self) -> float:
        self._system.back_project(self._residual, self._update)
        lowest = 0.0 if self._tuning.is_nonnegative else -np.inf
        for slab in self._system.thin_slabs:
            values = self._volume[slab]
            _move_volume(values, self._update[slab], self._voxel_shares[slab], lowest)
            self._volume[slab] = values
            del values
        misfit = float(sum(self._system.map_shadow(self._set_residual, self._volume)))
        self.history.has_settled = self._has_fitted(misfit, _LEAST_GAIN)
        return misfit


def _move_volume(volume: Array, update: Array, shares: Array, lowest: float) -> None:
    if device_of(volume).is_gpu:
        _MOVE_VOLUME.launch(
            (blocks_for(volume.size, _THREADS),), (_THREADS,), volume=volume, update=update,
            shares=shares, count=volume.size, lowest=lowest,
        )  # fmt: skip
    else:
        np.maximum(volume + update * shares, lowest, out=volume)


def _weigh_residuals(shadow: Array, measured: Array, weights: Array, shares: Array) -> Any:
    """Turn A x into R (b - A x), and return the misfit. A GPU's is not waited for."""
    if (device := device_of(shadow)).is_gpu:
        misfits = device.xp.empty(shadow.shape[:2], np.float64)
        _WEIGH_RESIDUALS.launch(
            (blocks_for(32 * misfits.size, _THREADS),), (_THREADS,), shadow=shadow,
            measured=measured, weights=weights, shares=shares, misfits=misfits, lines=misfits.size,
            columns=shadow.shape[2],
        )  # fmt: skip
        return misfits.sum()
    residual = measured - shadow
    np.multiply(residual, shares, out=shadow)
    return dot(residual * weights, residual)
