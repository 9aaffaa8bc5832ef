import numpy as np
import pytest
import tifffile

import recon
from tests.truth import Cone, grid, half_turn, sinogram, uniform_mean

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def scan_of(angles, center, radius=90, noise=0.01):
    rows = sinogram(angles, 256, center, radius)[:, None].repeat(4, axis=1)
    return recon.Scan(
        rows + np.random.default_rng(0).normal(0, noise, rows.shape), angles, values="attenuation"
    )


@pytest.mark.parametrize("center", [100.0, 127.5, 131.3, 150.85])
@pytest.mark.parametrize(
    "angles",
    [
        half_turn(180),
        np.linspace(90, -90, 401),
        np.arange(0, 360, 0.9),
        np.arange(0, 200.0),
        np.arange(400) * 137.5078,
        np.arange(2400) * 0.075,
    ],
    ids=["180", "both ends, descending", "360", "200", "golden", "many"],
)
def test_the_centre_is_found_to_a_tenth_of_a_pixel(angles, center):
    assert recon.find_center(scan_of(angles, center), device="cpu") == pytest.approx(
        center, abs=0.1
    )


@pytest.mark.parametrize(
    ("angles", "center"),
    [
        (half_turn(300), 120.3),
        (np.arange(360), 120.3),
        (np.arange(360), 20.6),
        (np.arange(360), 231.2),
    ],
)
def test_a_sample_wider_than_the_detector(angles, center):
    assert recon.find_center(scan_of(angles, center, radius=200), device="cpu") == pytest.approx(
        center, abs=0.25
    )


def test_the_centre_is_in_the_files_pixels_and_reproduces_the_image(device):
    scan = scan_of(half_turn(180), 131.3)
    options = {"columns": "31:240", "bin": 2, "device": device}
    result = recon.reconstruct(scan, **options)
    assert result.center == pytest.approx(131.3, abs=0.1)
    again = recon.reconstruct(scan, center=str(result.center), **options)
    np.testing.assert_array_equal(again.volume, result.volume)


def test_a_small_sample_between_the_first_rows_tried_is_found():
    frames = np.random.default_rng(0).normal(0, 0.005, (120, 128, 64))
    frames[:, 28:36] += sinogram(half_turn(120), 64, 35.4, 25)[:, None]
    scan = recon.Scan(frames, "0:180", values="attenuation")
    assert recon.find_center(scan, device="cpu") == pytest.approx(35.4, abs=0.15)


@pytest.mark.parametrize("angles", [half_turn(180), np.arange(360)])
def test_noise_alone_is_unsure(angles):
    with pytest.warns(UserWarning, match="unsure"):
        recon.find_center(scan_of(angles, 128, radius=1e-3), device="cpu")


def test_too_short_an_arc_gives_an_estimate_and_says_so():
    with pytest.warns(UserWarning, match="unsure"):
        assert recon.find_center(scan_of(np.arange(140), 131.3), device="cpu") == pytest.approx(
            131.3, abs=0.3
        )


def test_real_scans(data):
    neutrons = tifffile.imread(data / "neutron-sinogram/sinogram_360_neutron_image.tif")[:, None]
    scan = recon.Scan(neutrons, "0:360", endpoint=True, air_columns="0:30")
    assert recon.find_center(scan, device="cpu") == pytest.approx(244.9, abs=0.75)
    folder = data / "diamond-tiff"
    frames = tifffile.imread(sorted((folder / "tiffs").iterdir()))
    angles = np.loadtxt(folder / "angles.txt")[10:101]
    scan = recon.Scan(
        frames, angles, flats=folder / "flat_00001.tiff", darks=folder / "dark_00001.tiff"
    )
    assert recon.find_center(scan, device="cpu") == pytest.approx(85.85, abs=0.75)


@pytest.mark.parametrize(
    ("angles", "center", "radius"),
    [(half_turn(400), 131.3, 90), (half_turn(400), 131.3, 200), (half_turn(400) * 2, 228.4, 200)],
)
def test_stripes_dead_columns_and_noise_do_not_mislead(angles, center, radius):
    random = np.random.default_rng(0)
    rows = sinogram(angles, 256, center, radius) + random.normal(0, 0.02, (400, 256))
    rows += random.normal(0, 0.02, 256)
    rows[:, [40, 100, 101, 190]] = 3
    scan = recon.Scan(rows[:, None], angles, values="attenuation")
    assert recon.find_center(scan, device="cpu") == pytest.approx(center, abs=0.5)


def test_a_centre_that_noise_decides_is_unsure():
    rows = sinogram(half_turn(400), 256, 131.3, 200)
    rows += np.random.default_rng(1).normal(0, 0.3, rows.shape)
    with pytest.warns(UserWarning, match="unsure"):
        recon.find_center(recon.Scan(rows[:, None], "0:180", values="attenuation"), device="cpu")


@pytest.mark.parametrize("center", [24.3, 229.6])
def test_a_half_acquisition_needs_no_settings(device, center):
    radius = max(center, 255 - center)
    result = recon.reconstruct(scan_of(half_turn(720) * 2, center, radius, 0.005), device=device)
    assert result.center == pytest.approx(center, abs=0.25)
    assert result.shape == (4, 512, 512)
    found = result.volume.mean(axis=0)
    assert uniform_mean(found, radius) == pytest.approx(1, abs=0.01)
    # A seam would be a circle where the overlap ends.
    distance = np.hypot(*grid(512)).round()
    rings = [found[distance == r].mean() * radius for r in range(3, 40)]
    assert np.abs(np.array(rings) - 1).max() < 0.01


def test_a_cone_beam_turning_the_other_way_is_noticed():
    cone = Cone(np.arange(0, 360, 2.0), 4, 128, 1, 200, 400, 65.2, 1.5)
    frames = cone.project([(12, 5, 0, 8, 0.03), (-10, 14, 0, 4, 0.06), (0, 0, 0, 27, 0.01)])
    options = cone.keywords() | {"center": None, "values": "attenuation"}
    scan = recon.Scan(frames, cone.degrees, **options)
    assert recon.find_center(scan, device="cpu") == pytest.approx(65.2, abs=0.1)
    with pytest.warns(UserWarning, match="give .*reverse.angles"):
        recon.find_center(scan, angles=-cone.degrees, device="cpu")
