"""Ring removal, judged against truth: by what it removes, and by what it does to the sample."""

import tracemalloc

import numpy as np
import pytest
import tifffile
from scipy import ndimage, special
from scipy.optimize import curve_fit

import recon
from recon.prepare.corrections.rings import remove_all, scratch_of_all
from tests.recon.prepare.stripes import (
    ANGLES,
    CONCENTRIC,
    NOT_CONCENTRIC,
    WIDTH,
    error_cut,
    measured,
    slice_of,
    striped,
)
from tests.recon.prepare.test_corrections import corrected
from tests.truth import grid, image, relative_error, sinogram

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    ("method", "kinds", "least"),
    [
        *(("all", kind, 0.8) for kind in ("full", "wide", "partial", "dead", "noisy", "gain")),
        pytest.param("all", "full partial dead", 0.8, marks=pytest.mark.gpu_quick),
        ("sorting", "full partial", 0.5),
        ("wavelet", "full", 0.5),
    ],
)
def test_rings_are_removed(device, method, kinds, least):
    assert error_cut(method, kinds, device=device) > least


@pytest.mark.parametrize("dose", [None, 2e4])
@pytest.mark.parametrize("sample", NOT_CONCENTRIC)
def test_a_scan_without_stripes_is_left_alone(device, sample, dose):
    rows = measured(NOT_CONCENTRIC[sample], dose)
    found, warnings = slice_of(rows, "all", device=device)
    assert relative_error(found, slice_of(rows, device=device)[0]) < 0.01
    assert not warnings


def test_views_need_not_be_in_order():
    rows, order = measured(NOT_CONCENTRIC["inclusions"]), np.random.default_rng(0).permutation(450)
    found, _ = slice_of(rows[order], "all", angles=ANGLES[order])
    assert relative_error(found, slice_of(rows)[0]) < 0.01


@pytest.mark.parametrize(("center", "dose"), [(148.6, None), (150, 2e4)])
@pytest.mark.parametrize("sample", CONCENTRIC)
def test_a_concentric_feature_is_kept(device, sample, center, dose):
    rows, options = measured(CONCENTRIC[sample], dose, center), {"center": center, "device": device}
    found, warnings = slice_of(rows, "all", **options)
    assert relative_error(found, slice_of(rows, **options)[0]) < 0.01
    # Only on the axis could it be a stripe.
    assert not warnings or sample in ("inclusion", "pore")


def test_a_tube_is_kept_while_stripes_go():
    rows = measured(CONCENTRIC["tube"], 2e4)
    truth, before = slice_of(rows)[0], slice_of(striped(rows, "full"))[0]
    after = slice_of(striped(rows, "full"), "all")[0]
    assert relative_error(after, truth) < 0.6 * relative_error(before, truth)


def test_a_narrow_stripe_on_the_axis_is_removed_with_a_warning():
    rows = measured(NOT_CONCENTRIC["ellipses"], 2e4)
    found, warnings = slice_of(rows + 0.05 * (np.arange(WIDTH) == 150), "all")
    assert relative_error(found, slice_of(rows)[0]) < 0.01
    assert ["cannot tell" in each for each in warnings] == [True]


def test_a_wall_beyond_an_offset_scans_overlap_is_kept_or_warned_of():
    angles = np.arange(450) * 0.8
    rows = sinogram(angles, WIDTH, 30, 250, CONCENTRIC["wall"])
    found, warnings = slice_of(rows, "all", angles=angles, center=30)
    plain, _ = slice_of(rows, angles=angles, center=30)
    assert relative_error(found, plain) < 0.01 or any("cannot tell" in each for each in warnings)


@pytest.mark.parametrize("method", ["sorting", "wavelet"])
@pytest.mark.parametrize("sample", ["inclusion", "wall"])
def test_the_plain_filters_say_when_they_take_a_concentric_feature(device, method, sample):
    rows = measured(CONCENTRIC[sample], 2e4)
    found, warnings = slice_of(rows, method, device=device)
    assert relative_error(found, slice_of(rows)[0]) > 0.01
    assert any(f'`rings="{method}"`' in each for each in warnings)


@pytest.mark.parametrize("views", [8, 32, 64, 127, 600])
def test_all_keeps_within_the_memory_that_it_states(views):
    block = np.random.default_rng(0).normal(size=(views, 8, 600)).astype("f4")
    remove_all(block[:, :1, :20].copy(), 21, 3)
    tracemalloc.start()
    remove_all(block, 21, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= scratch_of_all(views) * block.nbytes


@pytest.mark.parametrize("method", ["sorting", "all", "wavelet"])
def test_ring_removal_keeps_values_and_edges(device, method):
    ellipses = ((0.35, 0.2, 0.3, 0.3, 0, 1.0), (-0.3, -0.4, 0.15, 0.12, 30, 2.0))
    rows = sinogram(ANGLES, WIDTH, ellipses=ellipses)
    rows += np.random.default_rng(0).normal(0, 0.007, rows.shape)
    truth, (x, y) = image(WIDTH, ellipses=ellipses) * WIDTH / 2, grid(WIDTH)
    distance = np.hypot(x - 0.35 * WIDTH / 2, y - 0.2 * WIDTH / 2) - 0.3 * WIDTH / 2
    near, widths = np.abs(distance) < 6, []
    for rings in (None, method):
        found = recon.fbp(rows, ANGLES, center=150, rings=rings, device=device) * WIDTH / 2
        edge = lambda d, width, top: top * special.erfc(d / width) / 2  # noqa: E731
        widths.append(curve_fit(edge, distance[near], found[near], (1, 1))[0][0])
    for value in (1, 2):
        inside = ndimage.binary_erosion(np.isclose(truth, value), iterations=4)
        assert found[inside].mean() == pytest.approx(value, rel=0.01)
    assert widths[1] < 1.1 * widths[0]


def test_sorting_is_the_papers(device):
    noisy = measured(NOT_CONCENTRIC["ellipses"], 2e4)
    order = np.argsort(noisy, axis=0, kind="stable")
    smooth, expected = ndimage.median_filter(np.sort(noisy, axis=0), (1, 11)), 0 * noisy
    np.put_along_axis(expected, order, smooth, axis=0)
    scan = recon.Scan(noisy[:, None], ANGLES, values="attenuation")
    found = corrected(scan, rings="sorting", ring_size=11, device=device)
    np.testing.assert_array_equal(found[:, 0], expected)


def test_the_neutron_sinograms_stripes_go(data, device):
    path = data / "neutron-sinogram/sinogram_360_neutron_image.tif"
    options = {"axes": "views,columns", "angles": "0:360", "endpoint": True, "air_columns": "0:30"}
    scan = recon.open_scan(path, **options)
    assert (scan.views, scan.columns) == tifffile.imread(path).shape == (459, 503)
    assert recon.find_center(scan, device=device) == pytest.approx(244.9, abs=0.5)
    before, after = (corrected(scan, rings=r, device=device)[:, 0] for r in (None, "all"))

    # In a full turn each ray is measured twice, by two columns. A stripe spoils only one of them,
    # whereas the sample cancels, so the difference cannot be improved by flattening the sample.
    def disagreement(rows):
        opposite = ndimage.shift(np.roll(rows[:458, ::-1], 229, axis=0), (0, 2 * 244.9 - 502))
        difference = ndimage.uniform_filter1d(rows[:458] - opposite, 15, axis=0)
        return (np.diff(difference[:, 20:470], 2) ** 2).sum()

    assert disagreement(after) < 0.2 * disagreement(before)
    # Its stripes are a few bad columns, so nearly all others must be as they were.
    assert (np.abs(after - before).max(axis=0) > 0.01).sum() < 10
