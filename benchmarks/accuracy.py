"""How near the automatic choices come to the truth, on analytic balls. It needs no GPU."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar

import recon
from benchmarks.common import log, require, say
from recon.pipeline.result import Result
from tests.path_truth import volume_of
from tests.recon.prepare.alignment.moving import cone, foam, knowable, noisy, project, wobble
from tests.truth import relative_error

_SCANS = 8
# The source's distance in pixels, and the rays along each side of a pixel. In the narrower cone,
# the projector's planes share their footprints.
_BEAMS = {
    "a parallel beam": (math.inf, 3),
    "a narrow cone": (200, 3),
    "a wide cone": (80, 3),
    "a parallel beam, one ray to a pixel": (math.inf, 1),
}
_VIEWS_AND_COUNTS = (30, 500), (30, 20000), (60, 3000), (120, 500), (120, 20000)
_CONVERGED = 60


def _alignment_error(seed: int, width: float) -> float:
    """In the worse direction, for a sample that is `width` times as wide as the view."""
    angles, shifts = np.arange(180) * (2 if seed % 4 == 3 else 1), wobble(seed, 180)
    balls = foam(seed, 64 * width, 80, round(90 * width**2))
    views = noisy(project(balls, angles, (64, 128), 65.2, shifts=shifts), seed=seed)
    scan = recon.Scan(views, angles, values="attenuation")
    with warnings.catch_warnings(action="ignore"):
        found = recon.align(scan, device="cpu", detector_roll=0, axis_tilt=0)
    columns, rows = knowable(found.shifts - shifts, angles)
    log("aligned", width=width, columns=columns, rows=rows, confidence=found.confidence)
    return max(columns, rows)


def alignment(_: Path, rounds: int) -> None:
    for width in (0.85, 1.6, 2):
        errors = [_alignment_error(seed, width) for seed in range(_SCANS)]
        say(f"Aligning a sample {width} times as wide as the view", pixels_rms=errors)


def _against_best_weight(seed: int, source: float, rays: int, views: int, counts: int) -> float:
    """The default's error, over the least that any weight gives."""
    angles = np.arange(views) * (180 if math.isinf(source) else 360) / views
    balls = np.r_[foam(seed, 18, 12, 12, (2, 6)) * (1, 1, 1, 1, 0.6), [[0, 0, 0, 19, 0.02]]]
    larger = balls * (rays, rays, rays, rays, 1 / rays)
    fine = project(larger, angles, (44 * rays, 48 * rays), source=source * rays)
    means = counts * np.exp(-fine).reshape(views, 44, rays, 48, rays).mean(axis=(2, 4))
    lengths = cone(source) if math.isfinite(source) else {}
    frames = np.random.default_rng(seed).poisson(means).astype(np.float32)
    scan = recon.Scan(frames, angles, flat_value=counts, **lengths)

    def solved(**options: Any) -> Result:
        return recon.reconstruct(
            scan, algorithm="tv", center=23.5, device="cpu", quiet=True, **options
        )

    default = solved()
    truth = volume_of(default, balls)

    def error(power: float) -> float:
        return relative_error(solved(regularization=2**power, iterations=_CONVERGED).volume, truth)

    best = minimize_scalar(error, bounds=(-6, 3), method="bounded", options={"xatol": 0.3})
    require(-5.5 < best.x < 2.5, f"the best weight, {2**best.x}, is at an end of the search")
    ratio = float(relative_error(default.volume, truth) / best.fun)
    log("tv", views=views, counts=counts, weight=default.regularization, best=2**best.x, by=ratio)
    return ratio


def tv(_: Path, rounds: int) -> None:
    for name, beam in _BEAMS.items():
        ratios = [_against_best_weight(n, *beam, *each) for n, each in enumerate(_VIEWS_AND_COUNTS)]
        say(f"Default `tv` in {name}", times_the_least_error=ratios)
