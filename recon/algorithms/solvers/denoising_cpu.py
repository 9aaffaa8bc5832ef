"""The CPU version of denoising.cu. A call does lines `start:stop`, from slice `first` on."""

import numba
import numpy as np


@numba.njit(nogil=True, cache=True)
def image_of_flow(
    start: int,
    stop: int,
    image: np.ndarray,
    flow: np.ndarray,
    first: int,
    noisy: np.ndarray,
    strength: float,
    lowest: float,
) -> None:
    height, breadth = image.shape[1:]
    for line in range(start, stop):
        z, y = first + line // height, line % height
        for x in range(breadth):
            divergence = flow[z, 0, y, x] + flow[z, 1, y, x] + flow[z, 2, y, x]
            if z:
                divergence -= flow[z - 1, 0, y, x]
            if y:
                divergence -= flow[z, 1, y - 1, x]
            if x:
                divergence -= flow[z, 2, y, x - 1]
            value = noisy[z, y, x] + strength * divergence
            image[z, y, x] = lowest if value < lowest else value


@numba.njit(nogil=True, cache=True, error_model="numpy")
def steer_flow(
    start: int, stop: int, image: np.ndarray, flow: np.ndarray, first: int, last: int, rate: float
) -> None:
    height, breadth = image.shape[1:]
    for line in range(start, stop):
        z, y = first + line // height, line % height
        # At a far face a voxel is its own neighbour, so the gradient is zero.
        own, above, below = (
            image[z, y],
            image[min(z + 1, last), y],
            image[z, min(y + 1, height - 1)],
        )
        for x in range(breadth):
            new_z = flow[z, 0, y, x] + rate * (above[x] - own[x])
            new_y = flow[z, 1, y, x] + rate * (below[x] - own[x])
            new_x = flow[z, 2, y, x] + rate * (own[min(x + 1, breadth - 1)] - own[x])
            scale = 1 / np.sqrt(max(new_z * new_z + new_y * new_y + new_x * new_x, 1))
            flow[z, 0, y, x] = scale * new_z
            flow[z, 1, y, x] = scale * new_y
            flow[z, 2, y, x] = scale * new_x
