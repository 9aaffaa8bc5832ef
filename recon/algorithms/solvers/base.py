"""What the pipeline asks of an iterative method."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import Array
from recon.algorithms.solvers.system import Field, System

# A residual of this many times the data is no overshoot of an early iteration.
_DIVERGED = 100


class FieldKind(NamedTuple):
    is_data: bool
    # Whether it must be kept from one iteration to the next. The others are made again.
    is_state: bool = False
    dtype: str = "float32"
    # The values for each voxel, as (slices, components, y, x), if there are several.
    components: int = 0


VOLUME, DATA = FieldKind(False), FieldKind(True)
VOLUME_STATE, DATA_STATE = FieldKind(False, True), FieldKind(True, True)
# What every method is given: the attenuation, and how much each of its values counts.
MEASURED = {"measured": DATA, "weights": FieldKind(True, dtype="float16")}


class Tuning(NamedTuple):
    """What the user or the data has decided. Lengths are in the volume's unit."""

    # None to stop by the method's own rule.
    iterations: int | None
    is_nonnegative: bool
    # The standard deviation of a measurement of weight 1, and the typical weight.
    noise: float
    typical_weight: float
    # The sample's typical attenuation coefficient, and the factor of the total variation.
    contrast: float
    penalty: float


@dataclass
class History:
    """The numbers that a method keeps between iterations. A checkpoint holds them as JSON."""

    # The weighted sum of squared residuals: for a volume of zeros, then after each iteration.
    misfits: list[float] = field(default_factory=list)
    # Whether the method's own rule says to stop.
    has_settled: bool = False
    scalars: dict[str, float] = field(default_factory=dict)

    @property
    def iterations(self) -> int:
        return max(len(self.misfits) - 1, 0)


def dot(first: Array, second: Array) -> float:
    """Summed in float64, so that it hardly depends on how the arrays are cut."""
    return float((first * second).sum(dtype=np.float64))


class Solver(ABC):
    """Improves the field "volume". All fields but `MEASURED` begin as zeros, or as a checkpoint."""

    fields: ClassVar[Mapping[str, FieldKind]]
    # Whether it weighs a measurement by its counts, and not only by whether it is usable.
    uses_counts = False
    # Whether a parallel beam's slices are solved without regard to each other.
    keeps_slices_apart = False
    # With no count given, it stops here at the latest.
    most_iterations: int

    def __init__(
        self, system: System, fields: Mapping[str, Field], tuning: Tuning, history: History
    ) -> None:
        self._system, self._fields, self._tuning, self.history = system, fields, tuning, history
        self._xp = system.pair.device.xp
        self._measured, self._weights = fields["measured"], fields["weights"]
        self._volume = fields["volume"]

    @staticmethod
    def slices_held(thickness: int) -> int:
        """The most slices in memory while it works on thin slabs."""
        return 5 * thickness

    @property
    def is_finished(self) -> bool:
        done, wanted = self.history.iterations, self._tuning.iterations
        return done >= (wanted or self.most_iterations) or (self.history.has_settled and not wanted)

    def begin(self) -> None:
        """Call it before the first iteration, also when continuing."""
        total = usable = self._largest = 0.0
        for block in self._system.blocks:
            measured, weights = self._measured[block], self._weights[block]
            total += dot(measured * weights, measured)
            self._largest = max(self._largest, float(abs(measured).max()))
            usable += int(self._xp.count_nonzero(weights))
        self._misfit_of_noise = usable * self._tuning.noise**2
        self.history.misfits[:1] = [total]

    def iterate(self) -> None:
        misfits = self.history.misfits
        with np.errstate(over="ignore", invalid="ignore"):
            misfit = self._step()
        if not math.isfinite(misfit) or misfit > _DIVERGED**2 * misfits[0]:
            raise InputError(
                f"iteration {len(misfits)} diverged, so there is no volume; check the scale of "
                "the data, the geometry, and the units of `pixel_size=`"
            )
        misfits.append(misfit)

    @abstractmethod
    def _step(self) -> float:
        """Do one iteration, set `has_settled`, and return the new misfit."""

    def _has_fitted(self, misfit: float, least_gain: float) -> bool:
        """Whether the residual is down to the noise, or fell by less than this fraction."""
        stalled = (1 - least_gain) ** 2 * self.history.misfits[-1]
        return misfit <= self._misfit_of_noise or misfit >= stalled
