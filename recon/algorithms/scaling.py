"""Multiplying a large array by a small one, which takes CuPy twice as long as reading it."""

import numpy as np

from gdsbatch.toolkit import Array, Kernel, blocks_for, device_of

_SCALE = Kernel(__file__, "scaling.cu", "scale")


def scale(values: Array, factors: Array) -> None:
    """`values *= factors`, where the factors are alike along the first axis of the values."""
    is_simple = values.flags.c_contiguous and factors.dtype == np.float32
    if not (device_of(values).is_gpu and is_simple and values.size):
        values *= factors
        return
    floats = values.view(np.float32)
    length = floats.size // len(floats)
    _SCALE.launch(
        (len(floats), min(blocks_for(length, 1024), 1024)), (256,), values=floats, factors=factors,
        length=length, repeat=length // factors.size,
    )  # fmt: skip
