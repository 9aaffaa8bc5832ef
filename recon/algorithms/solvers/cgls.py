"""CGLS: conjugate gradients for least squares (Hestenes and Stiefel 1952), from zero."""

from typing import ClassVar

from gdsbatch.toolkit import Array
from recon.algorithms.solvers.base import (
    DATA,
    DATA_STATE,
    MEASURED,
    VOLUME,
    VOLUME_STATE,
    Solver,
    dot,
)
from recon.algorithms.solvers.tiling import Block

_LEAST_GAIN = 0.01


class Cgls(Solver):
    fields: ClassVar = {
        "direction": VOLUME_STATE,
        "shadow": DATA,
        "residual": DATA_STATE,
        "gradient": VOLUME,
        "volume": VOLUME_STATE,
        **MEASURED,
    }
    most_iterations = 100

    def begin(self) -> None:
        super().begin()
        if not self.history.iterations:
            for block in self._system.blocks:
                self._fields["residual"][block] = self._measured[block] * self._weights[block]

    def _step(self) -> float:
        system, scalars = self._system, self.history.scalars
        direction, shadow, residual, gradient = (
            self._fields[name] for name in ("direction", "shadow", "residual", "gradient")
        )
        system.back_project(residual, gradient)
        slope = sum(_square(gradient[slab]) for slab in system.thin_slabs)
        carried = slope / scalars["slope"] if scalars.get("slope") else 0.0
        for slab in system.thin_slabs:
            direction[slab] = gradient[slab] + carried * direction[slab]

        curvature = sum(system.map_shadow(self._keep_shadow, direction))
        length, misfit = slope / curvature if curvature else 0.0, 0.0
        for slab in system.thin_slabs:
            self._volume[slab] += length * direction[slab]
        for block in system.blocks:
            residual[block] = part = residual[block] - length * shadow[block]
            misfit += _square(part)
        scalars["slope"] = slope
        self.history.has_settled = self._has_fitted(misfit, _LEAST_GAIN)
        return misfit

    def _keep_shadow(self, block: Block, shadow: Array) -> float:
        """Store it with its weights, and return its sum of squares."""
        shadow *= self._weights[block]
        self._fields["shadow"][block] = shadow
        return _square(shadow)


def _square(values: Array) -> float:
    return dot(values, values)
