"""The shifts of the views between the key views, each found against its aligned neighbours."""

from dataclasses import replace

import numpy as np

from gdsbatch.toolkit import device_of
from recon.geometry.weights import coverage
from recon.prepare.alignment.neighbours import match
from recon.prepare.alignment.views import (
    Pose,
    Views,
    straightened,
    turning,
    unrolled,
    upright_shifts,
)

# The blur of each step, in samples. Between two key views, no point moves much further.
_BLURS = (4.8, 4.8, 2.4, 2.4, 2.4)


def key_views(angles: np.ndarray, most: int) -> np.ndarray:
    """At most this many views that are spread over all the angles, in the order of the scan."""
    around = np.argsort(np.mod(angles - coverage(angles, 2 * np.pi).start, 2 * np.pi))
    return np.sort(
        around[np.linspace(0, len(angles) - 1, min(most, len(angles))).round().astype(int)]
    )


class KeyViews:
    """Key views, and their `pose`."""

    def __init__(self, keys: Views, pose: Pose) -> None:
        self._pose = pose
        keys, upright = self._upright(keys), pose._replace(roll=0.0, shifts=upright_shifts(pose))
        self._straight = {blur: straightened(keys, upright, blur) for blur in set(_BLURS)}
        folded = np.mod(keys.angles, 2 * np.pi)
        order = np.argsort(folded)
        self._order = np.r_[order[-1], order, order[0]]
        self._angles = np.r_[folded.max() - 2 * np.pi, folded[order], folded.min() + 2 * np.pi]

    def _upright(self, views: Views) -> Views:
        return replace(views, values=unrolled(views, self._pose)) if self._pose.roll else views

    def shifts_of(self, views: Views, guess: np.ndarray) -> np.ndarray:
        """`guess` is kept for a view that is nothing like its neighbours, such as a blank one."""
        put, views = device_of(views.values).put, self._upright(views)
        steps = np.arange(len(self._angles))
        place = np.interp(np.mod(views.angles, 2 * np.pi), self._angles, steps)
        before = np.minimum(place.astype(int), len(steps) - 2)
        share = put((place - before).astype(np.float32))[:, None, None]
        first, second = put(self._order[before]), put(self._order[before + 1])
        shifts = guess @ turning(self._pose.roll)
        for blur in _BLURS:
            keys = self._straight[blur]
            expected = keys.views.values[first] * (1 - share) + keys.views.values[second] * share
            seen = straightened(views, self._pose._replace(roll=0.0, shifts=shifts), blur)
            found = match(seen.views.values, expected, keys)
            reach = 1.5 * np.array(keys.blur[::-1])
            shifts = shifts + found.offsets.clip(-reach, reach)
        return np.where(found.likeness[:, None] > 0.2, shifts @ turning(self._pose.roll).T, guess)
