"""The projector pairs as a solver uses them: a slab and a range of views at a time."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from gdsbatch import to_numpy
from gdsbatch.toolkit import CPU, choose_device
from recon.algorithms.projection.base import Part
from recon.algorithms.projection.choice import choose_pair
from recon.algorithms.projection.footprint import FootprintPair
from recon.algorithms.projection.fourier import FourierPair
from recon.algorithms.projection.upright import UprightPair, upright_footprints
from recon.geometry.geometry import Geometry
from recon.geometry.grid import Grid
from recon.geometry.orbit import Orbit
from tests.truth import relative_error

ANGLES, ROWS, COLUMNS = np.radians(np.arange(12) * 45.0), 20, 12
CIRCLE = Orbit(ANGLES, 5.3, 9.5, None)
ORBITS = {
    "parallel": replace(CIRCLE, shifts=np.outer(np.arange(12) - 4, (0.7, 0))),
    "tilted": replace(CIRCLE, tilt=1.0),
    "cone": replace(CIRCLE, source=20),
    "helix": replace(CIRCLE, source=30, heights=np.linspace(-30, 30, 12)),
}


def geometry_of(orbit, voxel=1.0, size=None):
    size = size or round(COLUMNS / voxel)
    grid = Grid(size, voxel, -ROWS / 2, (range(size), range(size)))
    return Geometry(orbit.path(), grid, ROWS, COLUMNS, orbit)


def applied(pair, name, array, part):
    """The result starts as NaN, so that a value which is not written shows."""
    block = len(part.views), len(part.rows), COLUMNS
    shape = block if name == "forward" else (len(part.slices), *pair.geometry.grid.slice_shape)
    out = pair.device.xp.full(shape, np.nan, np.float32)
    getattr(pair, name)(pair.device.put(np.ascontiguousarray(array)), part, out)
    return to_numpy(out)


@pytest.mark.parametrize("voxel", [0.5, 1, 2])
@pytest.mark.parametrize("name", ORBITS)
def test_the_parts_add_up_to_the_whole_matrix_and_its_transpose(device, name, voxel):
    pair = choose_pair(geometry_of(ORBITS[name], voxel), choose_device(device))
    assert isinstance(pair, FourierPair if (name, voxel) == ("parallel", 1) else FootprintPair)
    whole, random = (
        Part(range(round(ROWS / voxel)), range(12), range(ROWS)),
        np.random.default_rng(0),
    )
    x = random.standard_normal((len(whole.slices), *pair.geometry.grid.slice_shape), np.float32)
    y = random.standard_normal((12, ROWS, COLUMNS), np.float32)
    forward, back, read = np.zeros(y.shape), np.zeros(x.shape), 0
    for slab in (np.s_[:1], np.s_[1:4], np.s_[4:]):
        for views in (range(5), range(5, 6), range(6, 12)):
            part = pair.part(whole.slices[slab], views)
            block = np.ix_(part.views, part.rows)
            forward[block] += applied(pair, "forward", x[slab], part)
            back[slab] += applied(pair, "adjoint", y[block], part)
            read += y[block].size
    assert relative_error(forward, applied(pair, "forward", x, whole)) < 1e-5
    assert relative_error(back, applied(pair, "adjoint", y, whole)) < 1e-5
    # The three slabs do not each need all of the data.
    assert read < 0.9 * 3 * y.size
    mismatch = abs(np.vdot(forward, y) - np.vdot(x, back)) * np.sqrt(y.size)
    assert mismatch / np.linalg.norm(forward) / np.linalg.norm(y) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "voxel", "rows", "is_flipped"), [
    pytest.param(90, 1, 20, False, marks=pytest.mark.gpu_quick),
    (90, 0.5, 20, True), (20, 1, 20, False), (None, 0.7, 20, False), (1200, 1, 300, False),
    (1200, 2, 400, True),
])  # fmt: skip
def test_an_upright_detectors_kernels_have_the_cpus_matrix(source, voxel, rows, is_flipped):
    orbit = replace(CIRCLE, source=source, center_row=(rows - 1) / 2)
    path, size = orbit.path(), round(COLUMNS / voxel) + 3
    if is_flipped:
        path = replace(path, corner=path.corner + (rows - 1) * path.down, down=-path.down)
    grid = Grid(size, voxel, -rows / 2, (range(1, size), range(size)))
    geometry, random = Geometry(path, grid, rows, COLUMNS, orbit), np.random.default_rng(0)
    fast, plain = (choose_pair(geometry, device) for device in (choose_device("cuda"), CPU))
    assert type(fast) is UprightPair
    part = fast.part(range(3, round(rows / voxel) - 2), range(1, 12))
    x = random.standard_normal((len(part.slices), *grid.slice_shape), np.float32)
    y = random.standard_normal((len(part.views), len(part.rows), COLUMNS), np.float32)
    for name, array in (("forward", x), ("adjoint", y)):
        expected = applied(plain, name, array, part)
        assert relative_error(applied(fast, name, array, part), expected) < 5e-5


@pytest.mark.parametrize(("source", "planes"), [(80, 2), (40, 1)])
def test_planes_share_a_footprint_only_where_that_moves_a_voxel_little(device, source, planes):
    geometry = geometry_of(replace(CIRCLE, source=source))
    assert upright_footprints(geometry).planes == planes
    pair, part = (
        choose_pair(geometry, choose_device(device)),
        Part(range(2, 3), range(12), range(20)),
    )
    slab = np.zeros((1, COLUMNS, COLUMNS), np.float32)
    slab[0, 4, 7] = 1
    by_row = applied(pair, "forward", slab, part).sum(axis=2)
    _, row, w = (geometry.matrices @ (7, 4, 2, 1)).T
    assert np.abs(by_row @ np.arange(ROWS) / by_row.sum(axis=1) - row / w).max() < 1 / 8


@pytest.mark.parametrize("voxel", [0.25, 0.7, 2, 3.3])
def test_a_uniform_plate_casts_an_even_shadow(voxel):
    orbit, size = replace(CIRCLE, angles=np.radians([0, 90.0])), round(24 / voxel)
    pair = FootprintPair(geometry_of(orbit, voxel, size), CPU)
    part = Part(range(round(ROWS / voxel)), range(2), range(5, 15))
    views = applied(pair, "forward", np.ones((len(part.slices), size, size), np.float32), part)
    np.testing.assert_allclose(views, size * voxel, rtol=1e-5)


def test_no_fine_voxel_falls_between_the_rays():
    pair = FootprintPair(geometry_of(replace(CIRCLE, angles=np.zeros(1)), 0.25, 24), CPU)
    part = Part(range(30, 40), range(1), range(ROWS))
    weights = applied(pair, "adjoint", np.ones((1, ROWS, COLUMNS), np.float32), part)
    np.testing.assert_allclose(weights, 0.25**3, rtol=1e-5)


@pytest.mark.parametrize("name", ["parallel", "cone"])
def test_the_stated_scratch_bounds_the_memory_taken(name):
    geometry = geometry_of(replace(ORBITS[name], source=ORBITS[name].source and 200), size=128)
    part = Part(range(ROWS), range(12), range(ROWS))
    slab, block = np.zeros((ROWS, 128, 128), "f4"), np.zeros((12, ROWS, COLUMNS), "f4")

    def run():
        pair = choose_pair(geometry, CPU)
        pair.forward(slab, part, block)
        pair.adjoint(block, part, slab)
        return pair.scratch_bytes(part)

    # The first run compiles.
    stated = run()
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # Python's own objects take a little too.
    assert 0.4 * stated < peak < stated + 100_000
