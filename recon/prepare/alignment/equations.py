"""The linear equations that one step of the fit solves."""

from typing import NamedTuple

import numpy as np

# The unknowns are each view's shift across the axis, then each one's along it, and then these.
ROLL, TILT = -2, -1
# The data is split into this many parts, whose disagreement measures the fit's error.
PARTS = 8


class Equations(NamedTuple):
    """The misfit after a step x is about `misfit + 2 gradient·x + x·curvature·x`."""

    curvature: np.ndarray
    # The gradient of each part of the data, as (PARTS, unknowns).
    gradients: np.ndarray
    # How strongly each part would answer the same fault.
    strengths: np.ndarray
    # The share of the views' detail that breaks the condition: 0 if none does, about 1 for noise.
    misfit: float

    @classmethod
    def empty(cls, views: int) -> "Equations":
        size = 2 * views + 2
        return cls(np.zeros((size, size)), np.zeros((PARTS, size)), np.zeros(PARTS), 1.0)

    @property
    def disagreement(self) -> np.ndarray:
        """Each part's gradient, less its share of the whole."""
        shares = self.strengths / (self.strengths.sum() + 1e-30)
        return self.gradients - np.outer(shares, self.gradients.sum(axis=0))


def positive(curvature: np.ndarray) -> np.ndarray:
    """The curvature with its sign changed wherever it would lead a step uphill."""
    scale = np.sqrt(np.abs(np.diag(curvature))) + 1e-30
    values, vectors = np.linalg.eigh(curvature / scale / scale[:, None])
    vectors *= scale[:, None]
    return (vectors * np.abs(values)) @ vectors.T


def gain_of(curvature: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """The unknowns' covariance once the views are known. A `prior` of zero holds one fixed."""
    return np.linalg.solve(np.eye(len(prior)) + prior @ curvature, prior)
