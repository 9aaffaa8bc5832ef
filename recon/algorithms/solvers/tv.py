"""Weighted least squares with total variation, by a preconditioned primal-dual method.

It minimises sum(w e^2) / 2 + penalty TV(x), subject to e = A x - b, by the iteration of Chambolle
and Pock (2011). With y as the multiplier of that constraint:

    y += P (2 gap - the gap before), where gap = A x - b - e
    x  = denoise(x - step A' y)
    e  = (e + error_step y) / (1 + error_step w)

P is a ramp filter, near to the inverse of step A A' + error_step. So each iteration is much like a
filtered back-projection of what is still unexplained, and tens of them do what takes gradient
methods hundreds. The weights act only on e, so they may be zero or vary from pixel to pixel.
"""

import math
from typing import ClassVar

import numpy as np

from gdsbatch import to_numpy
from gdsbatch.toolkit import Array, lazy_module
from recon.algorithms.fft import fast_length
from recon.algorithms.solvers.base import (
    MEASURED,
    VOLUME_STATE,
    FieldKind,
    Solver,
    dot,
)
from recon.algorithms.solvers.denoising import Denoiser
from recon.algorithms.solvers.spectrum import chord_gain, gram_spectrum
from recon.algorithms.solvers.system import Scaled
from recon.algorithms.solvers.tiling import Block

_scipy_fft = lazy_module("scipy.fft")

# It converges fastest where a step denoises by about this fraction of the sample's contrast.
_DENOISING = 0.07
# The step stays within these multiples of that which fits one view at once.
_STEPS = 0.1, 30.0
# It has settled once an iteration changes the volume by less than this fraction.
_TOLERANCE = 1e-3
_HALF_DATA_STATE = FieldKind(True, True, "float16")


class Tv(Solver):
    fields: ClassVar = {
        "volume": VOLUME_STATE,
        # These four are about as small as the noise, once the first iterations are over. Half
        # precision is enough for them, and spares memory and the disk.
        "multiplier": _HALF_DATA_STATE,
        "push": FieldKind(False, False, "float16"),
        "error": _HALF_DATA_STATE,
        "residual": _HALF_DATA_STATE,
        # Unit vectors or shorter, for which half precision is enough too.
        "flow": FieldKind(False, True, "float16", 3),
        **MEASURED,
    }
    uses_counts = True
    most_iterations = 300
    slices_held = staticmethod(Denoiser.slices_held)

    def begin(self) -> None:
        super().begin()
        geometry, tuning = self._system.pair.geometry, self._tuning
        unit = 1 / (chord_gain(geometry) * tuning.typical_weight)
        wanted = _DENOISING * tuning.contrast / tuning.penalty if tuning.penalty else math.inf
        self._volume_step = min(max(wanted, _STEPS[0] * unit), _STEPS[1] * unit)
        self._error_step = 1 / tuning.typical_weight
        self._length = fast_length(2 * geometry.columns)
        self._gram = gram_spectrum(geometry, np.fft.rfftfreq(self._length))
        self._set_filter()
        # A checkpoint's fields keep their scale, however another device rounds the views.
        largest = self.history.scalars.setdefault("largest", self._largest)
        sizes = dict.fromkeys(("multiplier", "error", "residual"), largest)
        sizes["push"] = largest / (self._volume_step * geometry.pixel * geometry.grid.voxel)
        scaled = {name: Scaled(self._fields[name], size or 1) for name, size in sizes.items()}
        self._fields = {**self._fields, **scaled}
        if not self.history.iterations:
            for block in self._system.blocks:
                self._fields["residual"][block] = residual = -self._measured[block]
                has_weight = self._weights[block].any(axis=2, keepdims=True)
                self._fields["multiplier"][block] = self._filtered(residual * has_weight)

    def _set_filter(self) -> None:
        gram = self._gram * self.history.scalars.get("caution", 1.0)
        response = 1 / (self._volume_step * gram + self._error_step)
        self._response = self._system.pair.device.put(response.astype(np.float32))

    @property
    def _fft(self) -> Array:
        # Unlike NumPy's before version 2, SciPy's transforms keep to single precision.
        return self._xp.fft if self._system.pair.device.is_gpu else _scipy_fft

    def _filtered(self, block: Array) -> Array:
        spectra = self._fft.rfft(block, self._length)
        spectra *= self._response
        return self._fft.irfft(spectra, self._length)[:, :, : block.shape[2]]

    def _step(self) -> float:
        system, fields = self._system, self._fields
        system.back_project(fields["multiplier"], fields["push"])
        changes, sizes = self._move_volume()
        change, shown = float(changes.sum()), system.shown
        misfit, stretch = np.sum(system.map_shadow(self._move_data, self._volume), axis=0)

        # The method needs |A dx|^2, measured with P, to stay under |dx|^2 / step. Where the
        # spectrum was underestimated, as for an unusual path, P is made weaker.
        if change and (excess := self._volume_step * stretch / change) > 1:
            scalars = self.history.scalars
            scalars["caution"] = scalars.get("caution", 1.0) * float(excess) ** 2
            self._set_filter()
        self.history.has_settled = bool(changes[shown].sum() <= _TOLERANCE**2 * sizes[shown].sum())
        return float(misfit)

    def _move_volume(self) -> np.ndarray:
        """Returns each slice's sum of squares: of the change, and of the new values."""
        volume, flow, push = (self._fields[name] for name in ("volume", "flow", "push"))
        system, tuning = self._system, self._tuning
        shape = len(system.whole.slices), *system.pair.geometry.grid.slice_shape
        sums, strength = self._xp.zeros((2, shape[0])), self._volume_step * tuning.penalty
        denoiser = Denoiser(
            system.pair.device, shape, system.tiling.thin_slab, strength, tuning.is_nonnegative
        )
        # The old values of the slices that the denoiser still holds, to spare reading them again.
        before = self._xp.empty((0, *shape[1:]), np.float32)
        for slab in system.thin_slabs:
            before = self._xp.concatenate([before, volume[slab]])
            noisy = before[slab.start - slab.stop :] - self._volume_step * push[slab]
            done, values, vectors = denoiser.add(noisy, flow[slab])
            del noisy
            if len(values):
                sums[0, done] = _squares(values - before[: len(values)])
                sums[1, done] = _squares(values)
                volume[done], flow[done] = values, vectors
                before = before[len(values) :]
        return to_numpy(sums)

    def _move_data(self, block: Block, shadow: Array) -> tuple[float, float]:
        """Returns the block's shares of the misfit, and of |A dx|^2 as measured with P."""
        fields, weights = self._fields, self._weights[block].astype(np.float32)
        multiplier, error = fields["multiplier"][block], fields["error"][block]
        residual = shadow - self._measured[block]
        moved = residual - fields["residual"][block]
        sums = dot(residual * weights, residual), dot(moved, self._filtered(moved))
        new_error = (error + self._error_step * multiplier) / (1 + self._error_step * weights)
        moved += residual + error - 2 * new_error
        # A row with no weight has no say. Left to its error, that would take many iterations.
        moved *= weights.any(axis=2, keepdims=True)
        fields["residual"][block], fields["error"][block] = residual, new_error
        del weights, residual, error, new_error
        fields["multiplier"][block] = multiplier + self._filtered(moved)
        return sums


def _squares(slab: Array) -> Array:
    """Each slice's sum of squares. Lines are summed first, since a few sums leave a GPU idle."""
    return (slab * slab).sum(axis=2).sum(axis=1, dtype=np.float64)
