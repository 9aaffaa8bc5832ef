"""The check that the views fit the geometry, and movement that a scan's files state."""

import contextlib

import h5py
import numpy as np
import pytest

import recon
from gdsbatch.toolkit import CPU, choose_device
from recon.app.simulate import Simulation
from recon.prepare.alignment import quick_check, symptoms
from recon.scans.loading import FrameLoader
from tests.commands import refusal
from tests.recon.prepare.alignment.moving import cone, foam, noisy, project, wobble
from tests.truth import relative_error

SHAPE, COUNT = (40, 72), 120
HALF, FULL = np.arange(COUNT) * 1.5, np.arange(COUNT) * 3.0
RAMP = np.linspace(-1, 1, COUNT)
BALLS = foam(1, 28, 44, 20, (2, 6))
OPTIONS = {"size": 8, "quiet": True, "dry_run": True, "center": 35.5}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def checked(views, angles, device="cpu", **options):
    scan = recon.Scan(noisy(views), angles, values="attenuation")
    return recon.reconstruct(scan, device=device, **OPTIONS | options)


@pytest.mark.parametrize(
    ("angles", "fault", "words"),
    [
        (HALF, {"shifts": wobble(1, COUNT, 1, 0)}, ["jitter", 'shifts="auto"']),
        (HALF, {"shifts": np.outer(RAMP, (0, 2))}, ["along the axis", 'shifts="auto"']),
        (FULL, {"shifts": np.outer(RAMP, (2, 0))}, ["drifts", 'shifts="auto"']),
        (HALF, {"roll": -3}, ["roll of about -", 'detector_roll="auto"']),
        (FULL, {"tilt": 30}, ["tilt of about 3", 'axis_tilt="auto"']),
        (2 * FULL, {"heights": 12 * RAMP}, ["helix", "pitch="]),
    ],
)
def test_a_fault_is_named_until_it_is_given(angles, fault, words, device):
    views = project(BALLS, angles, SHAPE, source=250, **fault)
    (warning,) = (w for w in checked(views, angles, device, **cone(250)).warnings if "arc" not in w)
    assert all(word in warning for word in words)
    names = {"roll": "detector_roll", "tilt": "axis_tilt"}
    given = {names.get(name, name): value for name, value in fault.items()}
    assert not any(words[0] in w for w in checked(views, angles, **cone(250), **given).warnings)


@pytest.mark.parametrize(("true", "stated", "arc"), [(FULL, HALF, 360), (HALF, FULL, 180)])
def test_a_wrong_range_of_angles(true, stated, arc):
    (warning,) = checked(project(BALLS, true, (8, 72)), stated).warnings
    assert f'angles="0:{arc}"' in warning


def test_averaged_turns_get_a_note():
    result = checked(project(BALLS, 3 * FULL, SHAPE), 3 * FULL)
    assert not result.warnings
    assert any("3 turns, which are averaged" in note for note in result.notes)


@pytest.mark.parametrize("seed", range(12))
def test_sound_scans_pass(seed):
    random = np.random.default_rng(seed)
    radius, source = random.choice([25, 45, 80]), random.choice([np.inf, 200])
    angles = FULL if source < np.inf else random.permutation(HALF) if seed % 2 else HALF
    balls = foam(seed, radius, 40, random.choice([1, 3, 30]), (radius / 12, radius / 3))
    views = project(balls, angles, (random.choice([1, 16, 40]), 72), source=source)
    assert not checked(views, angles, **cone(source) if source < np.inf else {}).warnings


def test_a_given_roll_that_carries_rows_out_of_the_band_is_no_fault():
    angles = np.arange(1024) * 360 / 1024
    given = {"center": 511.5, "detector_roll": 2, **cone(4096)}
    scan = Simulation(angles, 1024, 1024, center_row=511.5, **given)
    # Only the few views that are looked at are made, and only their middle rows are kept.
    views = np.zeros((1024, 128, 1024), np.float16)
    for view in symptoms.probe_of(np.radians(angles)).views:
        views[view] = scan.attenuation(range(view, view + 1), CPU)[0, 448:576]
    result = recon.reconstruct(recon.Scan(views, angles, values="attenuation"), **OPTIONS | given)
    assert not result.warnings


def test_it_reads_a_band_of_a_few_views(monkeypatch):
    read, stream = [], FrameLoader.stream

    def counted(loader, stack, keys, limit):
        read.extend(len(views) * len(rows) for views, rows, _ in keys)
        return stream(loader, stack, keys, limit)

    monkeypatch.setattr(FrameLoader, "stream", counted)
    scan = recon.Scan(np.broadcast_to(np.float32(0), (1800, 1024, 2048)), "0:180")
    recon.reconstruct(scan, values="attenuation", device="cpu", **OPTIONS | {"center": 1000})
    assert 0 < sum(read) < 1800 * 1024 / 500


def test_fbp_in_a_loop_is_seldom_checked(monkeypatch):
    checks = []
    monkeypatch.setattr(quick_check, "_sample", lambda *arguments: checks.append(arguments))
    for _ in range(20):
        recon.fbp(np.zeros((25, 26), "f4"), "0.3:180.3", center=12, device="cpu")
    assert len(checks) == 5
    # Calls with other options are counted with them, whether or not they repeat.
    for center in (10, 11, 11, 11, 13, 13, 14, 14, 14, 14, 14, 14):
        recon.fbp(np.zeros((25, 26), "f4"), "0.3:180.3", center=center, device="cpu")
    assert len(checks) == 6


@pytest.mark.parametrize("algorithm", ["auto", "cgls"])
def test_a_second_fbp_warns_of_a_fault_in_its_own_views(device, algorithm):
    views = noisy(project(BALLS, HALF, SHAPE, shifts=wobble(1, COUNT, 1, 0)))
    options = {"algorithm": algorithm, "iterations": 1 if algorithm == "cgls" else None}
    # Calls are counted for each geometry, so every case has its own.
    angles = HALF + 0.01 * (algorithm == "cgls") + 0.001 * len(device)
    for _ in range(2):
        with pytest.warns(UserWarning, match="jitter"):
            recon.fbp(
                choose_device(device).put(views), angles, center=35.5, device=device, **options
            )


def write_nxtomo(path, views, angles, **moves):
    with h5py.File(path, "w") as file:
        entry = file.create_group("entry")
        entry.attrs["NX_class"], entry["definition"] = "NXentry", "NXtomo"
        entry["instrument/detector/data"] = np.r_[np.ones_like(views[:1]), np.exp(-views)] * 1e4
        entry["instrument/detector/image_key"] = np.r_[1, np.zeros(len(views), int)]
        fields = {f"instrument/detector/{axis}_pixel_size": (0.01, "mm") for axis in "xy"}
        fields |= {f"sample/{n}_translation": (np.r_[0, v] / 100, "mm") for n, v in moves.items()}
        for name, (value, unit) in (
            fields | {"sample/rotation_angle": (np.r_[0, angles], "deg")}
        ).items():
            entry[name] = value
            entry[name].attrs["units"] = unit
    return path


def test_translations_are_applied_with_the_axes_and_signs_that_the_views_show(tmp_path):
    shifts = wobble(2, COUNT, 0.6, 0) * (4, 1)
    shifts -= shifts.mean(axis=0)
    views = project(BALLS, HALF, SHAPE, shifts=shifts)
    path = write_nxtomo(tmp_path / "a.nxs", views, HALF, y=-shifts[:, 0], z=shifts[:, 1])
    options = {"center": 35.5, "slices": "18:22", "quiet": True, "device": "cpu"}
    result = recon.reconstruct(path, **options)
    assert not result.warnings
    given = recon.reconstruct(path, shifts=shifts, **options)
    assert relative_error(result.volume, given.volume) < 1e-4


def test_a_long_translation_is_a_helix(tmp_path):
    angles = np.arange(180) * 6.0
    heights, balls = np.linspace(-36, 36, 180), foam(2, 28, 100, 40, (2, 6))
    views = project(balls, angles, SHAPE, heights=heights)
    path = write_nxtomo(tmp_path / "a.nxs", views, angles, y=-heights)
    options = {"center": 35.5, "size": 24, "quiet": True, "device": "cpu"}
    result = recon.reconstruct(path, tmp_path / "out.npy", **options)
    given = recon.reconstruct(path, heights=heights / 100, **options)
    assert result.warnings == given.warnings
    assert relative_error(np.load(result.output), given.volume) < 1e-4


def test_translations_that_the_views_do_not_show_are_not_applied(tmp_path):
    moves = wobble(2, COUNT)[:, 0]
    path = write_nxtomo(tmp_path / "a.nxs", project(BALLS, HALF, SHAPE), HALF, x=moves)
    with refusal("x_translation.*not applied.*--shifts"):
        recon.reconstruct(path, strict=True, device="cpu", **OPTIONS)


@pytest.mark.parametrize("tilt", [-20, 0])
def test_a_stated_tilt_takes_its_sign_from_the_views(tilt):
    views = project(foam(3, 28, 12, 20, (2, 5)), FULL, SHAPE, source=250, tilt=tilt)
    scan = recon.Scan(views, FULL, values="attenuation", **cone(250))
    scan._source.unapplied["ObjectTilt"] = 20
    scan._source.refusal = "ObjectTilt, 20 degrees, is not applied"
    with contextlib.nullcontext() if tilt else refusal("ObjectTilt.*--axis-tilt"):
        result = recon.reconstruct(scan, device="cpu", **OPTIONS)
        assert any("axis_tilt=-20" in note for note in result.notes)
    assert not recon.reconstruct(scan, axis_tilt=tilt, device="cpu", **OPTIONS).warnings
