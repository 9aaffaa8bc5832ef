"""Simulated sinograms, with and without stripes, by which ring removal is judged."""

import numpy as np

import recon
from tests.truth import ELLIPSES, half_turn, sinogram

ANGLES, WIDTH = half_turn(450), 301


def _disc(radius, x, y, value):
    """In pixels."""
    return (*(2 * length / WIDTH for length in (x, y, radius, radius)), 0, value)


_BODY, _OFF_CENTRE = _disc(115, 11, 8, 1), _disc(22, 45, 30, 0.5)
_PLAIN = ((0.15, 0.1, 0.6, 0.5, 15, 1.0), (0.3, 0.2, 0.2, 0.15, 50, 0.8))
NOT_CONCENTRIC = {
    "ellipses": ELLIPSES,
    "inclusions": (_BODY, _disc(4, 0, 30, 2), _disc(3, 9, -7, 2), _disc(6, -50, 20, -1)),
    "wires": (_disc(2, 5, 20, 30), _disc(3, -50, 30, 20)),
    "tube": (_disc(110, 4, 6, 3), _disc(105, 4, 6, -3)),
}
CONCENTRIC = {
    "inclusion": (_BODY, _disc(5, 0, 0, 2)),
    "pore": (_BODY, _disc(8, 0, 0, -1)),
    "cylinder": (_disc(100, 0, 0, 1), _OFF_CENTRE),
    "tube": (_disc(90, 0, 0, 3), _disc(88, 0, 0, -3), _OFF_CENTRE),
    "wall": (_BODY, _disc(50, 0, 0, 1), _disc(49, 0, 0, -1)),
}


def measured(ellipses, dose=None, center=150):
    """A sinogram, with the noise of `dose` photons for each pixel."""
    rows = sinogram(ANGLES, WIDTH, center, ellipses=ellipses)
    if dose:
        rows = -np.log(np.random.default_rng(0).poisson(dose * np.exp(-rows)) / dose)
    return rows.astype("f4")


def striped(rows, kinds, seed=1):
    rows, random = rows.copy(), np.random.default_rng(seed)
    if "full" in kinds:
        rows[:, random.choice(WIDTH, 25, replace=False)] += random.normal(0, 0.03, 25)
    if "gain" in kinds:
        rows += random.normal(0, 0.01, WIDTH)
    if "wide" in kinds:
        rows[:, 183 + 7 * seed : 195 + 7 * seed] += 0.05
    if "partial" in kinds:
        columns, firsts = random.choice(WIDTH, 12), random.integers(0, 270, 12)
        for column, first in zip(columns, firsts, strict=True):
            rows[first : first + 180, column] += random.choice([-0.06, 0.06])
    if "dead" in kinds:
        rows[:, seed + np.array([109, 110, 111, 169, 230])] = [0.2, 0.2, 0.2, 1.5, 0]
    if "noisy" in kinds:
        rows[:, seed + np.array([90, 91, 200])] += random.normal(0, 0.1, (len(rows), 3))
    return rows


def slice_of(rows, rings="none", angles=ANGLES, center=150, **options):
    """The image and the warnings."""
    scan = recon.Scan(rows[:, None], angles, values="attenuation")
    result = recon.reconstruct(scan, rings=rings, center=center, quiet=True, **options)
    return result.volume[0], result.warnings


def error_cut(method, kinds, seed=1, **options):
    """The fraction by which a method cuts the squared error against the image without stripes."""
    rows = measured(_PLAIN, 2e4)
    truth = slice_of(rows, **options)[0]
    before, after = (
        ((slice_of(striped(rows, kinds, seed), rings, **options)[0] - truth) ** 2).sum()
        for rings in ("none", method)
    )
    return 1 - after / before
