"""The CPU version of phantom.cu. A thread computes the views `first:last`."""

import math

import numba
import numpy as np


@numba.njit(nogil=True, cache=True, fastmath=True)
def project(first: int, last: int, out: np.ndarray, rays: np.ndarray, shapes: np.ndarray) -> None:
    ray = np.empty((2, 3))
    for view in range(first, last):
        for row, column in np.ndindex(out.shape[1:]):
            for part, axis in np.ndindex(2, 3):
                terms = rays[view, part, axis]
                ray[part, axis] = terms[0] * column + terms[1] * row + terms[2]
            total = 0.0
            for shape in shapes:
                a, b, c = 0.0, 0.0, -1.0
                for i in range(3):
                    origin = direction = 0.0
                    for j in range(3):
                        origin += shape[3 + 3 * i + j] * (ray[0, j] - shape[j])
                        direction += shape[3 + 3 * i + j] * ray[1, j]
                    a, b, c = a + direction**2, b + direction * origin, c + origin**2
                if b * b > a * c:
                    total += shape[12] * 2 * math.sqrt(b * b - a * c) / a
            out[view, row, column] = total * math.sqrt(
                ray[1, 0] ** 2 + ray[1, 1] ** 2 + ray[1, 2] ** 2
            )
