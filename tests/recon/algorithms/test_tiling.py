"""Projecting in bands and slabs, against one call of the projector for the whole."""

import numpy as np
import pytest

import recon
from gdsbatch import to_numpy
from gdsbatch.runtime.device import choose_device
from recon.algorithms.projection.choice import choose_pair
from recon.algorithms.solvers.system import System
from recon.algorithms.solvers.tiling import Tiling, bands_of
from tests.path_truth import Path
from tests.truth import relative_error

TURN = np.arange(30) * 12.0
PATHS = {
    "parallel": Path(TURN / 2, 40, 24, 11.5),
    "cone": Path(TURN, 40, 24, 11.5, 90),
    "tilted": Path(TURN, 40, 24, 11.5, tilt=30),
    "helix": Path(np.arange(203) * 13.0, 16, 24, 11.5, 80).rising(12),
}


def pair_and_whole(name, device="cpu"):
    path = PATHS[name]
    heights = {"heights": path.heights} if np.ndim(path.heights) else {}
    options = path.keywords() | heights
    projector = recon.Projector(path.degrees, rows=path.rows, columns=path.columns, **options)
    geometry, whole = projector._geometry, projector._whole
    return choose_pair(geometry, choose_device(device)), whole


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize(("slab", "views", "band"), [(5, 16, 208), (16, 400, 500), (1, 8, 9999)])
def test_the_blocks_are_the_whole_shadow_once(name, slab, views, band, device):
    pair, whole = pair_and_whole(name, device)
    shape = len(whole.slices), *pair.geometry.grid.slice_shape
    volume = pair.device.put(np.random.default_rng(0).random(shape, "f4"))
    expected = pair.device.xp.empty((len(whole.views), len(whole.rows), 24), "f4")
    pair.forward(volume, whole, expected)
    total = np.zeros(expected.shape)

    def add(block, shadow):
        total[block] += to_numpy(shadow)

    System(pair, whole, Tiling(slab, views, band, 4, 50), slice(None)).map_shadow(add, volume)
    assert relative_error(total, to_numpy(expected)) < 1e-5


@pytest.mark.parametrize(("name", "most"), [("parallel", 1), ("cone", 1.6), ("helix", 2)])
def test_the_volume_is_not_read_whole_for_each_band(name, most):
    pair, whole = pair_and_whole(name)
    bands = bands_of(pair, whole, len(whole.views) * len(whole.rows) // 4)
    assert len(bands) >= 4
    assert sum(len(band.slices) for band in bands) <= most * len(whole.slices)
