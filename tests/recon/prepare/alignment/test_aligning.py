"""Finding shifts, roll and tilt. The truth is that of moving.py, which shares no code with them."""

import json

import h5py
import numpy as np
import pytest
import scipy.ndimage

import recon
from gdsbatch.toolkit import choose_device
from recon.pipeline import aligning
from recon.prepare.alignment import automatic
from recon.scans.loading import FrameLoader
from tests.commands import limit_named_by, refusal
from tests.recon.prepare.alignment.moving import cone, foam, knowable, noisy, project, wobble
from tests.truth import relative_error

HALF, FULL = np.arange(72) * 2.5, np.arange(72) * 5.0
SMALL = foam(1, 24, 24, 14, (2, 5))
UPRIGHT = {"detector_roll": 0, "axis_tilt": 0}


def scan_of(views, angles, **options):
    return recon.Scan(views, angles, values="attenuation", **options)


def assert_only_knowable(shifts, angles):
    basis = np.stack([0 * angles + 1, np.cos(np.radians(angles)), np.sin(np.radians(angles))], 1)
    np.testing.assert_allclose(np.linalg.lstsq(basis, shifts[:, 0])[0], 0, atol=1e-3)
    assert shifts[:, 1].mean() == pytest.approx(0, abs=1e-3)


def test_jitter_and_drift_of_key_views_and_those_between(device, monkeypatch):
    monkeypatch.setattr(automatic, "_KEY_VIEWS", 64)
    angles, read = np.arange(150) * 1.2, []
    shifts, stream = wobble(2, 150), FrameLoader.stream
    views = noisy(project(foam(2, 24, 36, 24, (2, 5)), angles, (32, 64), 32.7, shifts=shifts))
    views[40] = 0

    def counted(loader, stack, keys, limit):
        read.extend(view for key in keys for view in key[0])
        return stream(loader, stack, keys, limit)

    monkeypatch.setattr(FrameLoader, "stream", counted)
    on_device = choose_device(device).put(views)
    found = recon.align(scan_of(on_device, angles), device=device, **UPRIGHT)
    is_seen = np.arange(150) != 40
    assert max(knowable((found.shifts - shifts)[is_seen], angles[is_seen])) < 0.15
    assert_only_knowable(found.shifts, angles)
    assert min(found.confidence.values()) > 0.8
    assert sorted(read) == list(range(150))


def test_everything_at_once_in_a_cone_that_the_sample_overfills(device):
    angles = np.arange(90) * 4.0
    shifts = wobble(3, 90)
    balls = foam(3, 62, 60, 110, (2, 6))
    views = noisy(project(balls, angles, (48, 96), 49.2, 300, roll=1.5, tilt=-4, shifts=shifts))
    found = recon.align(scan_of(views, angles, **cone(300)), device=device)
    assert found.detector_roll == pytest.approx(1.5, abs=0.1)
    assert found.axis_tilt == pytest.approx(-4, abs=0.3)
    assert found.center == pytest.approx(49.2 + shifts[:, 0].mean(), abs=0.2)
    # With a tilt, moving the sample sideways also moves its rows by a sine.
    error = found.shifts - shifts
    assert max(knowable(error, angles)[0], knowable(error[:, ::-1], angles)[0]) < 0.3


def test_laminography_finds_its_tilt_and_centre():
    views = noisy(project(foam(4, 28, 8, 24, (2, 4)), FULL, (48, 64), 30.4, tilt=35))
    scan, options = scan_of(views, FULL), {"slices": "23:25", "quiet": True, "device": "cpu"}
    found = recon.reconstruct(scan, axis_tilt="auto", **options)
    given = recon.reconstruct(scan, axis_tilt=35, center=30.4, **options)
    assert relative_error(found.volume, given.volume) < 0.03
    assert any("axis_tilt=" in note and "confidence" in note for note in found.notes)


def test_a_still_scan_is_left_alone():
    found = recon.align(scan_of(noisy(project(SMALL, HALF, (24, 64), 30.9)), HALF), device="cpu")
    assert (found.detector_roll, found.axis_tilt, found.shifts.any()) == (0, 0, False)
    assert found.center == pytest.approx(30.9, abs=0.2)


@pytest.mark.parametrize("sample", ["nothing", "rod"])
def test_what_the_views_cannot_show_is_unsure_and_not_applied(sample):
    shifts = wobble(5, 72)
    u = np.arange(64) - 31.5 - (8 * np.cos(np.radians(HALF)) + shifts[:, 0])[:, None, None]
    rod = 0.05 * np.sqrt(np.maximum(100 - u**2, 0)) * np.ones((24, 1), "f4")
    scan = scan_of(noisy(rod.astype("f4") * (sample == "rod")), HALF)
    with pytest.warns(UserWarning, match="to be sure of .*row shifts"):
        found = recon.align(scan, center=None if sample == "rod" else 31.5, device="cpu", **UPRIGHT)
    assert found.confidence["row_shifts"] < 0.2
    assert not found.shifts[:, 1].any()
    assert (found.confidence["column_shifts"] > 0.5) == found.shifts.any() == (sample == "rod")


def test_a_real_scan_with_added_jitter(data):
    with h5py.File(next((data / "tooth").glob("*.h5"))) as file:
        views, flat, dark = (file["exchange/data" + n][:] for n in ("", "_white", "_dark"))
    views = -np.log((views - dark.mean(0)) / (flat.mean(0) - dark.mean(0)))
    angles, shifts = np.arange(181) * 180 / 181, wobble(6, 181) * (1, 0)
    for view, (shift, _) in zip(views, shifts, strict=True):
        view[:] = scipy.ndimage.shift(view, (0, shift), mode="nearest")
    with pytest.warns(UserWarning, match="row shifts"):
        found = recon.align(scan_of(views, angles), device="cpu", **UPRIGHT)
    # Two rows of 640 columns hold too little to do better.
    assert knowable(found.shifts - shifts, angles)[0] < 0.3


@pytest.fixture
def shaken(tmp_path):
    np.save(tmp_path / "a.npy", project(SMALL, HALF, (24, 64), shifts=wobble(7, 72, 1, 2)))
    return tmp_path / "a.npy", "--angles=0:180", "--values=attenuation", "--device=cpu"


def test_the_command_writes_what_a_run_takes(shaken, tmp_path, command):
    table, out = tmp_path / "shifts.csv", tmp_path / "out.npy"
    facts = json.loads(command("recon", "align", *shaken, "-o", table, "--json").stdout)
    assert table.read_text().startswith("column,row\n")
    shifts = np.loadtxt(table, delimiter=",", skiprows=1)
    assert max(knowable(shifts - wobble(7, 72, 1, 2), HALF)) < 0.15
    assert (facts["detector_roll"], facts["axis_tilt"], facts["warnings"]) == (0, 0, [])
    given = "--shifts", table, "--center", facts["center"], "--slices=10:14"
    done = command("recon", "run", *shaken, "-o", out, *given, "--json")
    assert not any(
        "fit" in each or "jitter" in each for each in json.loads(done.stdout)["warnings"]
    )
    again = command("recon", "align", *shaken, "-o", table)
    assert again.returncode and "--overwrite" in again.stderr


@pytest.mark.filterwarnings("ignore:.*rows")
def test_a_resumed_job_keeps_what_it_found(shaken, tmp_path, monkeypatch):
    searches, out = [], tmp_path / "out.npy"

    def search(*_):
        searches.append(wobble(7 + len(searches), 72, 1, 2))
        confidence = {"column_shifts": 1.0, "row_shifts": 1.0}
        return automatic.Findings(0.0, 0.0, searches[-1], 31.5, confidence)

    def interrupt(block, rows):
        if len(searches) and not (tmp_path / "go on").exists() and rows.stop > 16:
            raise KeyboardInterrupt
        return block

    monkeypatch.setattr(aligning, "find_alignment", search)
    scan = recon.open_scan(shaken[0], angles="0:180", values="attenuation")
    options = {"steps": [recon.Step(interrupt)], "quiet": True, "device": "cpu"}
    with pytest.raises(KeyboardInterrupt):
        recon.reconstruct(scan, out, shifts="auto", memory_limit="8MiB", **options)
    (tmp_path / "go on").touch()
    with refusal("--shifts was auto"):
        recon.reconstruct(scan, out, **options)
    assert recon.reconstruct(scan, out, shifts="auto", **options).slices_resumed
    assert len(searches) == 1
    given = recon.reconstruct(scan, shifts=searches[0], center=31.5, **options)
    assert relative_error(np.load(out), given.volume) < 1e-5


def test_refusals(tmp_path, command):
    scan = scan_of(np.zeros((72, 400, 64), "f4"), HALF)
    with refusal("only for a circular scan, not with --pitch"):
        recon.align(scan, pitch=20)
    with refusal("needs 16 views"):
        recon.reconstruct(scan, shifts="auto", views="0:72:8")
    with refusal("aligning") as error:
        recon.align(scan, memory_limit="1MiB", device="cpu")
    assert limit_named_by(error.value)
    done = command("recon", "simulate", "-o", tmp_path / "a.h5", "--axis-tilt", "auto")
    assert done.returncode and "needs numbers" in done.stderr
