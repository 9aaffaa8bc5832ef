"""The CPU version of fourier.cu. A thread has a range of the lines."""

import math

import numba
import numpy as np

from recon.algorithms.fourier_cpu import RADIUS, _weights

_WIDTH = 2 * RADIUS


@numba.njit(nogil=True, cache=True, fastmath=True)
def sample_grids(
    first: int,
    last: int,
    grids: np.ndarray,
    spectra: np.ndarray,
    response: np.ndarray,
    lines: np.ndarray,
    beta: float,
) -> None:
    pairs, size, _ = grids.shape
    length = spectra.shape[2]
    across, down = np.empty(_WIDTH, np.float32), np.empty(_WIDTH, np.float32)
    xs, ys = np.empty(_WIDTH, np.uint32), np.empty(_WIDTH, np.uint32)
    for number in range(first, last):
        line = lines[number]
        for k in range(-(length // 2), length // 2):
            x, y = _weights(k * line.step_x, beta, across), _weights(k * line.step_y, beta, down)
            for n in range(_WIDTH):
                xs[n] = x + n + (size if x + n < 0 else 0)
                ys[n] = y + n + (size if y + n < 0 else 0)
                across[n] *= 1 - 2 * ((x + n) & 1)
                down[n] *= 1 - 2 * ((y + n) & 1)
            phase = np.float32(k) * line.phase
            factor = (response[k] * complex(math.cos(phase), math.sin(phase))).conjugate()
            if 2 * k == -length:
                factor = 0j
            for pair in range(pairs):
                real = imaginary = np.float32(0)
                for row in range(_WIDTH):
                    for n in range(_WIDTH):
                        value, weight = grids[pair, ys[row], xs[n]], down[row] * across[n]
                        real += weight * value.real
                        imaginary += weight * value.imag
                spectra[pair, line.number, k] = factor * complex(real, imaginary)
