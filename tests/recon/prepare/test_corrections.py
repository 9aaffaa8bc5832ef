"""Zingers, phase retrieval, drifting flats and beam hardening."""

import numpy as np
import pytest
from scipy import ndimage

import recon
from gdsbatch import InputError, to_numpy
from gdsbatch.runtime.device import choose_device
from gdsbatch.runtime.sizes import parse_size
from recon import Step
from recon.prepare.corrections.ranks import median_across, sort_views, unsort_views
from tests.commands import limit_named_by, refusal
from tests.truth import counts_scan, grid, half_turn, relative_error, sinogram, write_scan

pytestmark = pytest.mark.filterwarnings("ignore:the detector's edges", "ignore:.*`rings=")
ANGLES = half_turn(450)
PHASE = {"phase": "paganin", "energy": 25, "pixel_size": "1.3um", "propagation_distance": 100}


def corrected(scan, stage="attenuation", **options):
    """What a step at this stage is given."""
    parts = []
    step = Step(lambda block, rows: parts.append(to_numpy(block).copy()) or block, stage=stage)
    recon.reconstruct(scan, steps=[step], center=2, size=2, **options)
    return np.concatenate(parts, axis=1)


@pytest.mark.parametrize(
    "shape",
    [
        (2, 5, 1),
        (3, 70, 33),
        pytest.param((1, 300, 1800), marks=pytest.mark.gpu_quick),
        (1, 3, 9000),
    ],
)
def test_sorts_and_medians_equal_numpys_and_scipys(device, shape):
    values = np.random.default_rng(0).normal(0, 3, shape).round(1).astype("f4")
    lines = choose_device(device).put(values.copy())
    strided = lines.transpose(2, 1, 0).copy().transpose(2, 1, 0)
    np.testing.assert_array_equal(*(to_numpy(median_across(e, 3)) for e in (strided, lines)))
    for size in (3, 20, 63, 101, 255):
        if size < 2 * shape[1]:
            expected = ndimage.median_filter(values[:, :, :40], (1, size | 1, 1))
            np.testing.assert_array_equal(to_numpy(median_across(lines, size))[:, :, :40], expected)
    order, restored = sort_views(lines), lines * 0
    np.testing.assert_array_equal(to_numpy(order), np.argsort(values, kind="stable"))
    np.testing.assert_array_equal(to_numpy(lines), np.sort(values))
    unsort_views(lines, order, restored)
    np.testing.assert_array_equal(to_numpy(restored), values)


@pytest.mark.gpu_quick
@pytest.mark.parametrize("values", ["transmission", "attenuation"])
def test_zingers_become_their_median_and_the_rest_is_untouched(device, values):
    random = np.random.default_rng(0)
    frames = random.uniform(0.5, 0.6, (20, 37, 45)).astype("f4")
    frames[random.random(frames.shape) < 0.01] *= 3
    median = ndimage.median_filter(frames, (1, 3, 3), mode="nearest")
    expected = np.where(frames > 1.3 * median, median, frames)
    scan = recon.Scan(
        frames if values == "transmission" else -np.log(frames), "0:180", values=values
    )
    found = corrected(scan, "transmission", zingers=0.3, device=device)
    np.testing.assert_allclose(found, expected, 1e-5)
    # What is binned is the kind of value that the scan holds.
    squares = expected[:, :36, :44].reshape(20, 18, 2, 22, 2)
    binned = squares.mean((2, 4)) if values == "transmission" else squares.prod((2, 4)) ** 0.25
    found = corrected(scan, "transmission", zingers=0.3, bin=2, device=device)
    np.testing.assert_allclose(found, binned, 1e-5)


def test_a_zinger_in_a_flat_makes_no_ring(device):
    scan = counts_scan()
    clean = recon.Scan(scan["data"], scan["theta"], flats=scan["data_white"].copy(), center=33.25)
    scan["data_white"][1, 2, 20] *= 2
    found = recon.reconstruct(clean, flats=scan["data_white"], zingers=0.5, device=device).volume
    assert relative_error(found, recon.reconstruct(clean, device=device).volume) < 1e-5


def test_flats_are_interpolated_over_the_scan(device):
    scan = counts_scan()
    views, flats = scan["data"] - 1000, scan["data_white"] - 1000
    drift = np.linspace(0.7, 1.1, 65)
    part = (np.arange(90)[:, None, None] + 0.5) / 90
    options = {"flats": flats, "center": 33.25, "device": device, "views": "0:40,45:90:2"}
    expected = recon.reconstruct(recon.Scan(views, scan["theta"]), **options)
    drifting = recon.Scan(views * (1 + part * (drift - 1)), scan["theta"])
    found = recon.reconstruct(drifting, flats_after=flats * drift, **options)
    assert relative_error(found.volume, expected.volume) < 1e-5


def test_beam_hardening_is_undone(device):
    rows = sinogram(ANGLES, 101)
    hardened = (np.sqrt(1 + 0.8 * rows) - 1) / 0.4
    found = recon.fbp(hardened, ANGLES, center=50, beam_hardening="1,0.2", device=device)
    assert relative_error(found, recon.fbp(rows, ANGLES, center=50, device=device)) < 1e-5


@pytest.mark.parametrize(
    ("views", "rows", "delta_beta"),
    [pytest.param(7, 90, 100, marks=pytest.mark.gpu_quick), (4, 1, 100), (2, 30, 2)],
)
def test_paganin_equals_the_filter_on_whole_padded_frames(device, views, rows, delta_beta):
    frames = np.random.default_rng(0).uniform(0.3, 1, (views, rows, 75))
    frames[:, rows // 3 :, 20:] *= 0.5
    padded = np.pad(frames, ((0, 0), (200, 200), (200, 200)), "edge")
    down, across = (2 * np.pi * np.fft.fftfreq(n, 1.3e-3) for n in padded.shape[1:])
    squared = 1.23984e-6 / 25 * 100 * delta_beta / (4 * np.pi)
    response = 1 / (1 + squared * (down[:, None] ** 2 + across**2))
    expected = np.fft.ifft2(np.fft.fft2(padded) * response).real[:, 200:-200, 200:-200]
    scan = recon.Scan(frames, "0:180", values="transmission")
    found = corrected(scan, "transmission", delta_beta=delta_beta, device=device, **PHASE)
    assert relative_error(found, expected) < 1e-3


@pytest.mark.parametrize("magnification", [None, 2])
def test_paganin_recovers_a_sphere_from_its_fresnel_pattern(device, magnification):
    wavelength, pixel, radius, mu, ratio = 1.23984e-6 / 25, 1.3e-3, 0.05, 0.15, 100
    fine = (np.arange(768) - 383.5) * pixel / 4
    thickness = 2 * np.sqrt(np.maximum(radius**2 - fine**2 - fine[:, None] ** 2, 0))
    wave = np.exp(-mu * thickness / 2 * (1 + 1j * ratio))
    frequency = np.fft.fftfreq(768, pixel / 4)
    chirp = np.exp(-1j * np.pi * wavelength * 100 * (frequency**2 + frequency[:, None] ** 2))
    frame = (
        (np.abs(np.fft.ifft2(np.fft.fft2(wave) * chirp)) ** 2).reshape(192, 4, 192, 4).mean((1, 3))
    )
    options = PHASE | {"center": 95.5, "slices": "95:96", "delta_beta": ratio, "device": device}
    if magnification:
        # 200 mm behind the sample, at twice the size, are the same fringes as 100 mm.
        options |= {"source_to_axis": 200, "source_to_detector": 400, "pixel_size": 2 * pixel}
        del options["propagation_distance"]
    scan = recon.Scan(np.broadcast_to(frame, (200, 192, 192)), "0:360", values="transmission")
    found = recon.reconstruct(scan, **options).volume[0]
    plain = recon.reconstruct(scan, **options | {"phase": "none"}).volume[0]
    distance = np.hypot(*grid(192)) * pixel / radius
    assert found[distance < 0.7].mean() == pytest.approx(mu, rel=0.03)
    assert np.abs(found[distance < 0.7] / mu - 1).max() < 0.1
    assert found.max() < 1.1 * mu < plain.max() / 3


EVERYTHING = PHASE | {"delta_beta": 30, "zingers": 0.1, "rings": "all", "beam_hardening": "1,0.1"}


@pytest.fixture(scope="module")
def scan_file(tmp_path_factory):
    datasets = counts_scan(views=64, rows=50, columns=256, center=127, dtype="u2")
    datasets["data"] = np.random.default_rng(0).poisson(datasets["data"]).astype("u2")
    return write_scan(tmp_path_factory.mktemp("scan") / "scan.h5", **datasets)


@pytest.mark.parametrize(
    "options",
    [
        {"zingers": 0.01, "bin": 2},
        PHASE | {"delta_beta": 100},
        {"rings": "sorting"},
        {"rings": "wavelet"},
        EVERYTHING,
        EVERYTHING | {"source_to_axis": 300, "source_to_detector": 400, "angles": "0:360"},
    ],
    ids=["zingers", "paganin", "sorting", "wavelet", "all", "cone"],
)
def test_the_result_does_not_depend_on_slabs_or_device(scan_file, tmp_path, device, options):
    options = options | {"center": 127, "region": "40:80,40:80"}
    whole = recon.reconstruct(scan_file, device="cpu", **options).volume
    with pytest.raises(InputError, match="too small") as refused:
        recon.reconstruct(
            scan_file, tmp_path / "a.npy", device=device, memory_limit=9999, **options
        )
    least = limit_named_by(refused.value)
    # At its very least, a cone beam reads rows so often that the test would crawl.
    options |= {"device": device, "memory_limit": parse_size(least) * (1 + ("angles" in options))}
    result = recon.reconstruct(scan_file, tmp_path / "a.npy", **options)
    assert relative_error(np.load(tmp_path / "a.npy"), whole) < 1e-3
    assert result.reads_per_row == 1 or "angles" in options
    part = recon.reconstruct(scan_file, slices="21:24", **options | {"memory_limit": None})
    assert relative_error(part.volume, whole[21:24]) < 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"phase": "paganin", "energy": 25}, "--propagation-distance and --delta-beta and --pixel"),
        ({"delta_beta": 100}, "--phase paganin"),
        ({"ring_size": 9}, "--rings"),
        (PHASE | {"delta_beta": 100, "energy": 25000}, "keV"),
        (PHASE | {"delta_beta": 100, "pixel_size": "1.3nm"}, "check the units"),
        ({"beam_hardening": "1;2"}, "--beam-hardening"),
    ],
)
def test_incomplete_settings_name_what_is_missing(scan_file, options, message):
    with refusal(message):
        recon.reconstruct(scan_file, **options)
