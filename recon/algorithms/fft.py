"""Complex transforms in place, with a work area of known size."""

import math
from typing import Any

import numpy as np

from gdsbatch.toolkit import MIB, Array, Device, cpu_count, lazy_module, round_up

cufft, scipy_fft = lazy_module("cupy.cuda.cufft"), lazy_module("scipy.fft")

# cuFFT's work area can be as large as what one call transforms.
# But each call costs time of its own, most of all while other threads want the GIL.
_PER_CALL, _MOST_CALLS = 96 * MIB, 2


def fast_length(least: int, multiple: int = 2) -> int:
    """The first multiple of `multiple` from `least` on that has no prime factor above 5."""
    length = round_up(least, multiple)
    while pow(30, 64, length):
        length += multiple
    return length


def has_work_area(length: int) -> bool:
    """cuFFT transforms a line in shared memory alone, if it fits that of every card."""
    return length > 4096


def _split(count: int, shape: tuple[int, ...]) -> tuple[int, int]:
    """The number of library calls for `count` transforms, and the transforms in each."""
    calls = min(math.ceil(count * math.prod(shape) * 8 / _PER_CALL), count, _MOST_CALLS)
    return calls, math.ceil(count / calls)


class Workspace:
    """Room for `count` complex64 lines, or on the CPU planes, and their unnormalised transforms."""

    @staticmethod
    def memory(device: Device, count: int, shape: tuple[int, ...]) -> int:
        calls, batch = _split(count, shape)
        return (calls + (device.is_gpu and has_work_area(shape[0]))) * batch * math.prod(shape) * 8

    def __init__(self, device: Device, count: int, shape: tuple[int, ...]) -> None:
        calls, self._batch = _split(count, shape)
        self.array: Array = device.xp.empty((calls * self._batch, *shape), np.complex64)
        self._plan: Any = None
        if device.is_gpu:
            # CuPy's own transforms copy any view, so its plans are used directly.
            (length,) = shape
            self._plan = cufft.Plan1d(length, cufft.CUFFT_C2C, self._batch)

    def transform(self, count: int, inverse: bool = False) -> None:
        if self._plan is None:
            part = self.array[:count]
            function, norm = (
                (scipy_fft.ifftn, "forward") if inverse else (scipy_fft.fftn, "backward")
            )
            axes = range(1, part.ndim)
            result = function(part, axes=axes, norm=norm, overwrite_x=True, workers=cpu_count())
            if not np.may_share_memory(result, part):
                part[...] = result
            return
        direction = cufft.CUFFT_INVERSE if inverse else cufft.CUFFT_FORWARD
        for first in range(0, count, self._batch):
            part = self.array[first : first + self._batch]
            self._plan.fft(part, part, direction)
