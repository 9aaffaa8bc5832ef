"""The CPU version of fourier.cu.

A thread owns a strip of the grid's rows and spreads samples into it, with all pairs side by side
in memory so that one vector instruction serves them.
"""

import math

import numba
import numpy as np

RADIUS, LANES, STRIP = 3, 16, 16
_WIDTH = 2 * RADIUS


@numba.njit(nogil=True, cache=True, fastmath=True, inline="always")
def _weights(position: float, beta: float, weights: np.ndarray) -> int:
    first = math.ceil(position - RADIUS)
    for n in range(_WIDTH):
        d = np.float32((first + n - position) / RADIUS)
        inside = np.float32(1) - d * d
        weights[n] = math.exp(beta * (math.sqrt(inside) - np.float32(1))) if inside > 0 else 0
    return first


@numba.njit(nogil=True, cache=True, fastmath=True)
def _spread(
    strip: np.ndarray,
    y0: int,
    spectra: np.ndarray,
    response: np.ndarray,
    lines: np.ndarray,
    beta: float,
) -> None:
    pairs, _, length = spectra.shape
    most, middle = (length - 1) // 2, strip.shape[1] // LANES // 2
    across, down = np.empty(_WIDTH, np.float32), np.empty(_WIDTH, np.float32)
    values, patch = np.zeros(LANES, np.float32), np.empty(_WIDTH * LANES, np.float32)
    for line in lines:
        a, b = (y0 - RADIUS) * line.inverse_y, (y0 + STRIP - 1 + RADIUS) * line.inverse_y
        low, high = max(min(a, b), -most), min(max(a, b), most)
        if low > high:
            continue
        for k in range(math.ceil(low), math.floor(high) + 1):
            phase = np.float32(k) * line.phase
            factor = response[k] * np.complex64(complex(math.cos(phase), math.sin(phase)))
            for pair in range(pairs):
                value = factor * spectra[pair, line.number, k]
                values[2 * pair], values[2 * pair + 1] = value.real, value.imag
            x = (_weights(k * line.step_x, beta, across) + middle) * LANES
            y = _weights(k * line.step_y, beta, down) - y0
            for n in range(_WIDTH):
                for lane in range(LANES):
                    patch[n * LANES + lane] = across[n] * values[lane]
            for row in range(max(y, 0), min(y + _WIDTH, STRIP)):
                target, weight = strip[row, x : x + _WIDTH * LANES], down[row - y]
                for n in range(_WIDTH * LANES):
                    target[n] += weight * patch[n]


@numba.njit(nogil=True, cache=True, fastmath=True)
def grid_spectra(
    first: int,
    last: int,
    spectra: np.ndarray,
    grids: np.ndarray,
    response: np.ndarray,
    lines: np.ndarray,
    beta: float,
) -> None:
    pairs, size, _ = grids.shape
    half = size // 2 + _WIDTH
    strip = np.empty((STRIP, 2 * half * LANES), np.float32)
    for number in range(first, last):
        y0 = number * STRIP - size // 2
        strip[:] = 0
        for image in (y0 - size, y0, y0 + size):
            _spread(strip, image, spectra, response, lines, beta)
        for row in range(STRIP):
            grids[:, y0 + row] = 0
            for x in range(-half, half):
                sign = np.float32(-1 if (x + y0 + row) & 1 else 1)
                point = strip[row, (x + half) * LANES :]
                for pair in range(pairs):
                    value = complex(sign * point[2 * pair], sign * point[2 * pair + 1])
                    grids[pair, y0 + row, x % size] += value
