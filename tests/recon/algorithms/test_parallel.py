"""Parallel-beam images against analytic phantoms, a plain float64 FBP and scikit-image."""

import functools
import warnings

import h5py
import numpy as np
import pytest
from skimage.transform import iradon

import recon
from gdsbatch import InputError, to_numpy
from gdsbatch.runtime.device import choose_device
from recon.settings.options import FILTERS
from tests import truth
from tests.truth import half_turn, relative_error, sinogram, uniform_mean

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["fourier", "direct"])
def fbp(request, device):
    return functools.partial(recon.fbp, algorithm=request.param, device=device)


@pytest.mark.parametrize("views", [180, round(np.pi * 255 / 2)])
def test_as_exact_as_iradon(fbp, views):
    angles, expected = half_turn(views), truth.image(255)
    rows, radius = sinogram(angles, 255), np.hypot(*truth.grid(255))
    ours, theirs = fbp(rows, angles, center=127), iradon(rows.T, angles)
    assert uniform_mean(ours) == pytest.approx(1, abs=0.005)
    for part in (radius <= 126, (radius > 112) & (radius <= 126)):
        assert np.linalg.norm((ours - expected)[part]) <= 1.1 * np.linalg.norm(
            (theirs - expected)[part]
        )


@pytest.mark.parametrize("name", FILTERS)
def test_filters_keep_the_mean_and_match_iradons(fbp, name):
    angles = half_turn(200)
    rows = sinogram(angles, 129)
    ours = fbp(rows, angles, center=64, filter=name)
    assert uniform_mean(ours) == pytest.approx(1, abs=0.005)
    if name != "parzen":
        inside = np.hypot(*truth.grid(129)) < 63
        assert (
            relative_error(ours[inside], iradon(rows.T, angles, filter_name=name)[inside]) < 0.015
        )


def test_filters_run_from_sharpest_to_smoothest(device):
    noise = np.random.default_rng(0).normal(0, 0.01, (100, 64))
    options = {"center": 31.5, "device": device}
    spreads = [recon.fbp(noise, half_turn(100), filter=name, **options).std() for name in FILTERS]
    assert spreads == sorted(set(spreads), reverse=True)


@pytest.mark.parametrize(("columns", "center", "size", "pad"), [
    (64, 31.5, 64, 0.5), (97, 40.3, 97, 0.5), (61, 33, 150, 0), (128, 70.75, 31, 2), (5, 2, 4, 0.4),
])  # fmt: skip
def test_every_voxel_equals_a_plain_fbp_with_the_stated_padding(device, columns, center, size, pad):
    warnings.filterwarnings("ignore", "the detector's edges")
    angles = half_turn(70) + 11
    rows = sinogram(angles, columns, center, radius=0.8 * columns)
    options = {"center": center, "size": size, "pad": pad, "device": device}
    expected = truth.plain_fbp(rows, angles, center, size, round(pad * columns))
    assert relative_error(recon.fbp(rows, angles, algorithm="direct", **options), expected) < 1e-5
    if columns > 5:
        # Fourier leaves out only what linear interpolation aliases, which a smooth filter hides,
        # unless the rows end in a step.
        direct = recon.fbp(rows, angles, algorithm="direct", filter="parzen", **options)
        assert relative_error(recon.fbp(rows, angles, filter="parzen", **options), direct) < (
            4e-3 if pad else 0.012
        )


@pytest.mark.parametrize("size", [64, 65])
@pytest.mark.parametrize("turn", [180, 360, -180])
def test_a_point_lands_where_the_conventions_say(fbp, size, turn):
    x, y, center, angles = 17.3, -9.6, 30.2, np.arange(120) * turn / 120
    column = center + x * np.cos(np.radians(angles)) + y * np.sin(np.radians(angles))
    image = fbp(
        np.exp(-0.5 * ((np.arange(64) - column[:, None]) / 1.5) ** 2),
        angles,
        center=center,
        size=size,
    )
    weight = np.maximum(image - 0.1 * image.max(), 0)
    found = [(each * weight).sum() / weight.sum() for each in truth.grid(size)]
    assert found == pytest.approx([x, y], abs=0.02)


ANGLES = {
    "descending": half_turn(200)[::-1],
    "both ends": np.linspace(0, 180, 201),
    "361 degrees": np.linspace(0, 361, 433),
    "wrapped": (half_turn(200) + 290) % 360,
    "golden": np.arange(300) * 111.246117975,
    "uneven": np.append(np.arange(0, 60, 0.25), np.arange(60, 180, 1.0)),
    "repeated": np.append(half_turn(200), [45] * 30),
    "jittered repeats": np.repeat(half_turn(200), 3)
    + np.random.default_rng(0).normal(0, 0.02, 600),
    "270 degrees": np.arange(0, 270, 0.9),
    "over 2047": half_turn(2100),
}


@pytest.mark.parametrize("name", ANGLES)
def test_each_view_is_weighted_by_its_arc(fbp, name):
    even = fbp(sinogram(half_turn(400), 96), half_turn(400), center=47.5, filter="hann")
    image = fbp(sinogram(ANGLES[name], 96), ANGLES[name], center=47.5, filter="hann")
    assert relative_error(image, even) < 0.01


def test_a_missing_arc_is_said_and_its_edges_do_not_streak(fbp):
    angles, disc = np.arange(150.0), [(0, 0, 0.6, 0.6, 0, 1)]
    rows = sinogram(angles, 65, ellipses=disc)
    with pytest.warns(UserWarning, match="30.0 degrees of arc are missing"):
        image = fbp(rows, angles, center=32)
    assert image[25:40, 25:40].mean() * 32.5 == pytest.approx(1, abs=0.01)
    assert relative_error(image, truth.plain_fbp(rows, angles, 32, 65, 32)) < 0.06


@pytest.mark.parametrize("center", [14.4, 80.7])
def test_an_offset_scan_has_the_wide_field(fbp, center):
    angles = np.arange(0, 360, 0.75)
    image = fbp(sinogram(angles, 96, center, radius=90), angles)
    assert image.shape == (192, 192)
    assert uniform_mean(image, 90) == pytest.approx(1, abs=0.005)
    inside = np.hypot(*truth.grid(192)) < 78
    assert relative_error(image[inside], truth.image(192, 90)[inside]) < 0.04


def test_radians_and_turns(fbp):
    angles, options = half_turn(90), {"center": 31.5}
    rows = sinogram(angles, 64)
    image = fbp(rows, angles, **options)
    assert relative_error(fbp(rows, np.radians(angles), angle_unit="rad", **options), image) < 1e-5
    assert relative_error(fbp(rows, "0:180", angle_offset=90, **options), np.rot90(image)) < 1e-4
    assert (
        relative_error(
            fbp(rows, "0:178", endpoint=True, reverse_angles=True, **options), image[::-1]
        )
        < 1e-4
    )
    with pytest.raises(InputError, match="angle_unit"):
        fbp(rows, np.radians(angles), **options)


@pytest.mark.gpu_quick
def test_slices_are_independent_and_a_nan_stays_in_its_own(fbp):
    angles = half_turn(60)
    rows = sinogram(angles, 48)[:, None] * np.arange(1, 20)[:, None]
    single = fbp(rows[:, 0], angles, center=23.5)
    rows[7, 4, 20] = np.nan
    with pytest.warns(UserWarning, match="1 pixels"):
        volume = fbp(rows, angles, center=23.5)
    errors = np.array([relative_error(image, n * single) for n, image in enumerate(volume, 1)])
    assert np.delete(errors, 4).max() < 1e-5
    assert errors[4] < 0.01


def test_the_same_kind_comes_back_and_the_input_is_untouched(device):
    xp, angles = choose_device(device).xp, half_turn(40)
    original = sinogram(angles, 32)[:, None].astype("f4")
    rows = xp.asarray(original.copy())
    volume = recon.fbp(rows, xp.asarray(angles), center=15.5, circle_mask=True, pixel_size="2um")
    assert (type(volume), volume.dtype, volume.shape) == (xp.ndarray, np.float32, (1, 32, 32))
    np.testing.assert_array_equal(to_numpy(rows), original)
    np.testing.assert_array_equal(to_numpy(volume[0]) != 0, np.hypot(*truth.grid(32)) <= 16)
    assert uniform_mean(to_numpy(volume[0])) == pytest.approx(500, rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("algorithm", ["fourier", "direct"])
@pytest.mark.parametrize(
    ("views", "rows", "columns"),
    [(7, 1, 3), pytest.param(90, 19, 61, marks=pytest.mark.gpu_quick), (300, 3, 1500)],
)
def test_the_gpu_equals_the_cpu_even_on_noise(algorithm, views, rows, columns):
    noise = np.random.default_rng(0).normal(0, 0.003, (views, rows, columns)).astype("f4")
    options = {"center": columns * 0.47, "algorithm": algorithm}
    gpu, cpu = (recon.fbp(noise, half_turn(views), device=d, **options) for d in ("cuda", "cpu"))
    assert relative_error(gpu, cpu) < 1e-5


def test_the_tooth_agrees_with_iradon(data, device):
    result = recon.reconstruct(data / "tooth/tooth.h5", device=device)
    assert result.center == pytest.approx(296, abs=0.75)
    with h5py.File(data / "tooth/tooth.h5") as file:
        frames, flats, darks, angles = (
            file["exchange"][name][...] for name in ("data", "data_white", "data_dark", "theta")
        )
    rows = -np.log((frames - darks.mean(0)) / (flats.mean(0) - darks.mean(0)))[:, 1, :593]
    ours = recon.reconstruct(data / "tooth/tooth.h5", center=296, size=593, device=device).volume[1]
    inside = np.hypot(*truth.grid(593)) < 250
    ours, theirs = ours[inside], iradon(rows.T, angles)[inside]
    assert np.corrcoef(ours, theirs)[0, 1] > 0.995
    assert ours @ theirs / (theirs @ theirs) == pytest.approx(1, abs=0.005)
