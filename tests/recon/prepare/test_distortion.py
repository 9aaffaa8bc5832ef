"""A lens's distortion, against SciPy's interpolation at the places that Discorpy's model gives."""

import json

import numpy as np
import pytest
from scipy import ndimage

import recon
from gdsbatch import InputError, to_numpy
from recon.jobs.identity import identity
from recon.pipeline.request import open_request
from recon.settings.config import parse_options
from recon.settings.messages import Messages
from recon.settings.options import ALL_GROUPS
from tests.commands import limit_named_by, refusal
from tests.truth import half_turn, relative_error, sinogram, write_scan

pytestmark = pytest.mark.filterwarnings("ignore:the detector's edges", "ignore:the views")
LENS = (41.3, 14.6, 1.01, -2e-4, 6e-5)
BARREL = (20.5, 30.0, 0.98, 0.0, -3e-5)
TEXT = "xcenter = 41.3\nycenter = 14.6\nfactor0 = 1.01\nfactor1 = -0.0002\nfactor2 = 6e-05\n"


def sources(shape, lens):
    column, row, *factors = lens
    down, across = np.indices(shape) - np.array([row, column])[:, None, None]
    scale = sum(factor * np.hypot(down, across) ** n for n, factor in enumerate(factors))
    return row + down * scale, column + across * scale


def undistorted(frames, lens):
    places = sources(frames.shape[1:], lens)
    return np.stack([ndimage.map_coordinates(f, places, order=1, mode="nearest") for f in frames])


def corrected(scan, **options):
    """The attenuation after all corrections, by binned row."""
    rows_seen = {}

    def keep(block, rows):
        rows_seen.update(zip(rows, to_numpy(block).swapaxes(0, 1).copy(), strict=True))
        return block

    recon.reconstruct(scan, steps=[recon.Step(keep)], center=35, size=2, **options)
    return np.stack([rows_seen[row] for row in sorted(rows_seen)], axis=1)


def parsed(value):
    return parse_options({"distortion": value}, ALL_GROUPS)["distortion"]


@pytest.fixture
def frames():
    return np.random.default_rng(0).uniform(0.3, 0.9, (37, 40, 72)).astype("f4")


@pytest.mark.gpu_quick
@pytest.mark.parametrize("lens", [LENS, BARREL])
def test_transmission_is_interpolated_where_the_model_says(device, frames, lens):
    scan = recon.Scan(1000 * frames, "0:180", flat_value=1000)
    found = corrected(scan, distortion=lens, device=device)
    np.testing.assert_allclose(found, -np.log(undistorted(frames, lens)), atol=1e-5)


@pytest.mark.parametrize("lens", [LENS, BARREL])
@pytest.mark.parametrize(("factor", "slices"), [(1, slice(30, 33)), (2, slice(1, 4))])
def test_a_selection_is_that_part_of_the_whole(tmp_path, device, frames, lens, factor, slices):
    np.save(tmp_path / "scan.npy", frames)
    options = {"angles": "0:180", "values": "transmission", "columns": "6:60", "device": device}
    found = corrected(tmp_path / "scan.npy", distortion=lens, bin=factor, slices=slices, **options)
    whole = undistorted(frames, lens)[:, :, 6:60]
    binned = whole.reshape(37, -1, factor, 54 // factor, factor).mean(axis=(2, 4))
    np.testing.assert_allclose(found, -np.log(binned[:, slices]), atol=1e-5)


@pytest.mark.parametrize("cone", [{}, {"source_to_axis": 300, "source_to_detector": 400}])
def test_the_least_memory_gives_the_volume_of_corrected_views(device, frames, cone):
    options = {"values": "attenuation", "center": 35, "pixel_size": 1, "device": device, **cone}
    options["algorithm"], frames = "direct", frames[:6, :20]
    expected = recon.reconstruct(recon.Scan(undistorted(frames, LENS), "0:360"), **options).volume
    scan = recon.Scan(frames, "0:360")
    with pytest.raises(InputError) as refused:
        recon.reconstruct(scan, distortion=LENS, memory_limit="64KiB", **options)
    limit = limit_named_by(refused.value)
    found = recon.reconstruct(scan, distortion=LENS, memory_limit=limit, **options).volume
    assert relative_error(found, expected) < 1e-5


def test_the_centre_is_found_in_the_corrected_views(tmp_path, device):
    lens, degrees = (10.0, 4.0, 1.0, 0.0, 1.5e-5), half_turn(90)
    upright = sinogram(degrees, 96, 47.25, 30)
    # Every corrected row shows that sinogram, so each raw row is that row at its sources.
    _, columns = sources((9, 96), lens)
    raw = np.array([[np.interp(range(96), at, view) for at in columns] for view in upright])
    path = write_scan(tmp_path / "scan.h5", data=raw.astype("f4"), theta=degrees)
    options = {"values": "attenuation", "device": device}
    assert recon.find_center(path, **options) > 47.9
    found = recon.find_center(path, distortion=lens, **options)
    assert found == pytest.approx(47.25, abs=0.15)
    assert recon.reconstruct(path, distortion=lens, bin=3, **options).center == found


def test_a_job_is_known_by_the_coefficients_and_not_by_their_file(tmp_path, frames):
    def job(name, text):
        (tmp_path / name).write_text(text)
        options = parse_options({"distortion": tmp_path / name}, ALL_GROUPS)
        scan = recon.Scan(frames, "0:180", values="transmission")
        return identity(open_request(scan, options, Messages())[0])

    assert job("a.txt", TEXT) == job("b.txt", TEXT) != job("a.txt", TEXT + "factor3 = 1e-13")


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff" + TEXT.replace(" = ", ":").replace("\n", "\r\n\r\n").upper(),
        "Lens 10x\n# made on: 3\n" + "\n".join(reversed(TEXT.splitlines())) + "  # the middle",
        TEXT.replace(".", ",").replace("-", "\u2212").replace(" = ", "\t"),
        json.dumps({"xcenter": 41.3, "ycenter": 14.6, "list_fact": LENS[2:]}),
    ],
    ids=["plain", "windows", "remarks", "typed", "json"],
)
def test_files_as_people_save_them_give_the_same_numbers(tmp_path, text):
    (tmp_path / "lens.txt").write_text(text)
    (tmp_path / "job.toml").write_text('distortion = "lens.txt"')
    assert parse_options({"config": tmp_path / "job.toml"}, ALL_GROUPS) == {"distortion": LENS}


def test_a_real_file_is_read(data):
    (path,) = (data / "distortion").iterdir()
    assert parsed(path) == pytest.approx((1907.2522, 1522.9527, 1.00034, 5.33238e-10, 3.42674e-9))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lacks xcenter and ycenter and factor0"),
        (TEXT.replace("factor1", "factor7"), "lacks factor1"),
        (TEXT.replace("factor2", "facter2"), "line 5.*not one of"),
        (TEXT.replace("1.01", "nan"), "line 3: factor0 is 'nan'"),
        (TEXT + "xcenter = 3", "xcenter twice"),
        ('{"xcenter": 1}', "not Discorpy's JSON"),
    ],
)
def test_a_faulty_file_is_refused(tmp_path, text, message):
    (tmp_path / "lens.txt").write_text(text)
    with refusal(message):
        parsed(tmp_path / "lens.txt")


def test_coefficients_for_another_detector_are_noticed(frames):
    scan = recon.Scan(frames, "0:180", values="transmission", center=35)
    with refusal("would fold frames of 40 rows and 72 columns"):
        recon.reconstruct(scan, distortion=(36, 20, 1, 0, -1e-3))
    with pytest.warns(UserWarning, match="centre of `distortion=` lies outside"):
        recon.reconstruct(scan, distortion=(900, 700, 1, 0, 1e-9), dry_run=True)
