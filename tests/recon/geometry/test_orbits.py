"""Orbits and their vectors, against the formulas of the manual as tests/path_truth.py has them."""

from dataclasses import replace

import numpy as np
import pytest

from recon.geometry.fitting import fit_orbit
from recon.geometry.orbit import Orbit
from recon.geometry.paths import ScanPath
from tests.path_truth import Path

DEGREES = np.arange(-170.0, 700, 29)
SHIFTS = np.random.default_rng(0).normal(0, 1, (len(DEGREES), 2))
beams = pytest.mark.parametrize("source", [None, 75.0])


@beams
@pytest.mark.parametrize("tilt", [0, -25])
def test_a_point_lands_where_the_manual_says(source, tilt):
    x, y, z, heights = 3.1, -5.2, 2.6, DEGREES / 90
    theta, tau = np.radians(DEGREES), np.radians(tilt)
    orbit = Orbit(theta, 20.25, 7.5, source, tau, heights, SHIFTS)
    column, row, _ = orbit.path().landing(np.array([x, y, z]))
    t, d = x * np.cos(theta) + y * np.sin(theta), y * np.cos(theta) - x * np.sin(theta)
    scale = source / (source + d * np.cos(tau) - (z + heights) * np.sin(tau)) if source else 1
    assert column == pytest.approx(20.25 + scale * t + SHIFTS[:, 0])
    w = (z + heights) * np.cos(tau) + d * np.sin(tau)
    assert row == pytest.approx(7.5 + scale * w + SHIFTS[:, 1])


@beams
@pytest.mark.parametrize(("tilt", "pitch", "roll"), [(0, 0, 0), (30, 0, 2), (0, -9, 0), (-8, 5, 0)])
def test_an_orbit_is_recognised_from_rounded_vectors(source, tilt, pitch, roll):
    true = Path(DEGREES, 16, 40, 20.25, source, tilt, roll=roll).rising(pitch)
    beam, middle, across, down = np.split(true.vectors().round(6), 4, axis=1)
    path = ScanPath(beam, middle - 19.5 * across - 7.5 * down, across, down, not source)
    orbit, inexact, found_roll, _, pixel = fit_orbit(path, (16, 40), None)
    assert (inexact, orbit.shifts) == (None, None)
    assert np.exp(1j * orbit.angles) == pytest.approx(np.exp(1j * np.radians(DEGREES)), abs=1e-5)
    found = (
        orbit.center,
        orbit.center_row,
        orbit.source,
        pixel,
        *np.degrees([orbit.tilt, found_roll]),
    )
    assert found == pytest.approx((20.25, 7.5, source, 1, tilt, roll), abs=1e-3)
    assert orbit.heights == (pytest.approx(true.heights, abs=1e-3) if pitch else None)
    # Vectors that stray from the orbit are kept as they are.
    askew = replace(path, across=across * np.linspace(1, 1.01, len(across))[:, None])
    assert fit_orbit(askew, (16, 40), None).path
