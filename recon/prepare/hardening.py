"""The C2 that levels the cupping of one material, from slices of p and of p squared.

Reconstruction is linear, so the slice of p + C2 p^2 is their sum. Each is reduced to its median at
each depth under the sample's surface, which ignores noise, pores and grains.
"""

import itertools
from typing import NamedTuple

import numpy as np

from gdsbatch.toolkit import lazy_module

ndimage = lazy_module("scipy.ndimage")

# Voxels nearer than this to a surface are blurred by it.
_SKIN, _DEPTHS, _LEAST_VOXELS = 3, 8, 20
# Less cupping than this is left alone, and so is any that a C2 does not at least halve.
_LEAST_CUPPING, _MOST_LEFT = 0.01, 0.5
# C2 times the highest attenuation is at most this.
_STRONGEST = 4.0


class Hardening(NamedTuple):
    # None if the sample does not look like one material.
    coefficient: float | None
    # The spread of the material's value over its depths, as a fraction, before and after.
    before: float
    after: float


def level_cupping(plain: np.ndarray, squared: np.ndarray) -> Hardening:
    is_material = _material(plain)
    depth = ndimage.distance_transform_edt(ndimage.binary_fill_holes(is_material))
    usable = ndimage.distance_transform_edt(is_material) > _SKIN
    if depth.max() < 3 * _SKIN:
        return Hardening(None, 0, 0)
    edges = np.geomspace(_SKIN, depth.max() + 1, _DEPTHS + 1)
    layers = [usable & (depth > low) & (depth <= high) for low, high in itertools.pairwise(edges)]
    layers = [layer for layer in layers if layer.sum() >= _LEAST_VOXELS]
    if len(layers) < 3:
        return Hardening(None, 0, 0)
    first, second = (
        np.array([np.median(each[layer]) for layer in layers]) for each in (plain, squared)
    )

    # The ratio of the two is about the highest attenuation.
    trials = np.linspace(0, _STRONGEST * first.mean() / abs(second).max(), 4001)
    profiles = first + trials[:, None] * second
    best = int(np.argmin(profiles.std(axis=1) / profiles.mean(axis=1)))
    before, after = (float(np.ptp(profiles[n]) / profiles[n].mean()) for n in (0, best))
    # The median of a layer is uncertain too, most of all in the smallest.
    doubt = max(3 * plain[layer].std() / np.sqrt(layer.sum()) for layer in layers) / first.mean()
    if first[0] / first[-1] - 1 < max(_LEAST_CUPPING, doubt):
        return Hardening(0.0, before, before)
    if after > _MOST_LEFT * before or best == len(trials) - 1:
        return Hardening(None, before, after)
    return Hardening(float(f"{trials[best]:.3g}"), before, after)


def _material(image: np.ndarray) -> np.ndarray:
    """The voxels above half of the material's typical value."""
    smooth = ndimage.uniform_filter(image, 3)
    level = max(float(smooth.mean()), 0.0)
    for _ in range(8):
        above = smooth[smooth > level]
        level = float(np.median(above)) / 2 if len(above) else level
    return ndimage.binary_opening(smooth > level)
