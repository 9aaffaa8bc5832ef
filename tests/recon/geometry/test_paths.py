"""Paths as vectors, against the formulas of docs/conventions.md."""

from dataclasses import replace

import numpy as np
import pytest

from recon.geometry.paths import Circle

ANGLES = np.radians([-170.0, -3, 0, 41, 90, 179])


@pytest.mark.parametrize("source", [None, 75.0])
def test_a_point_lands_where_the_conventions_say(source):
    x, y, z = 3.1, -5.2, 2.6
    column, row, w = (Circle(ANGLES, 20.25, 7.5, source).path().matrices @ (x, y, z, 1)).T
    scale = source / (source - x * np.sin(ANGLES) + y * np.cos(ANGLES)) if source else 1
    assert column / w == pytest.approx(20.25 + scale * (x * np.cos(ANGLES) + y * np.sin(ANGLES)))
    assert row / w == pytest.approx(7.5 + scale * z + 0 * ANGLES)


@pytest.mark.parametrize("source", [None, 75.0])
def test_a_circle_is_recognised_from_its_vectors_alone(source):
    path = Circle(ANGLES, 20.25, 7.5, source).path()
    assert path.circle.angles == pytest.approx(ANGLES)
    assert path.circle[1:] == pytest.approx((20.25, 7.5, source))
    wobble = np.outer(np.arange(len(ANGLES)) == 3, (0, 0, 0.01))
    for name in ("beam", "corner", "across", "down"):
        assert replace(path, **{name: getattr(path, name) + wobble}).circle is None
