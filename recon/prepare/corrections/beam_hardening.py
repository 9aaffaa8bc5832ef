"""Beam hardening, undone by a polynomial."""

from collections.abc import Sequence

import numpy as np

from gdsbatch.toolkit import Array


def linearise(block: Array, coefficients: Sequence[float]) -> Array:
    """Replace attenuation p by C1 p + C2 p^2 + ..., with the coefficients C1, C2, ..."""
    result = block * np.float32(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result += np.float32(coefficient)
        result *= block
    return result
