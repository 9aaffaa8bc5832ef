"""Helical and tilted scans from files: reading, memory, corrections, resuming and the commands."""

import json
import warnings
from dataclasses import replace

import h5py
import numpy as np
import pytest

import recon
from recon import Step
from recon.scans.loading import FrameLoader
from tests.commands import limit_named_by, refusal
from tests.path_truth import Path
from tests.recon.pipeline.test_pipeline import Peak
from tests.truth import read_volume, relative_error, write_scan

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:.*cannot tell a ring", "ignore:.*has weakened"
)

BALLS = np.array([(8.6, -4.2, 1.3, 6.5, 0.02), (-9.1, 6.7, -2.4, 5, 0.03), (1, 2, 6, 4, 0.03)])
PATHS = {
    "helix": (Path(np.arange(0, 1440, 10.0), 24, 44, 21.2, 140).rising(25), {"pitch": 25}),
    "tilt": (Path(np.arange(0, 360, 5.0), 60, 44, 21.2, None, 35), {}),
}


def balls_along(path):
    levels = np.linspace(np.min(path.heights), np.max(path.heights), 1 + 3 * np.any(path.heights))
    return np.vstack([BALLS - (0, 0, level, 0, 0) for level in levels])


def counts_of(path, balls):
    frames = np.random.default_rng(0).poisson(2e4 * np.exp(-path.project(balls)))
    flats = np.full((2, path.rows, path.columns), 2e4, "u2")
    return {"data": frames.astype("u2"), "data_white": flats, "theta": path.degrees}


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder, opened = tmp_path_factory.mktemp("paths"), {}
    for name, (path, options) in PATHS.items():
        file = write_scan(folder / f"{name}.h5", **counts_of(path, balls_along(path)))
        opened[name] = recon.open_scan(file, **path.keywords(), **options)
    return opened


@pytest.mark.parametrize("name", PATHS)
def test_any_part_at_any_limit_equals_that_of_the_whole(scans, device, name, tmp_path):
    whole = recon.reconstruct(scans[name], device=device).volume
    with refusal("too small") as refused:
        recon.reconstruct(scans[name], device=device, memory_limit="20KiB")
    tolerance = 1e-5 if device == "cpu" else 2e-4
    for number, (limit, slices, region) in enumerate([
        ("1500KiB", np.s_[:], np.s_[:, :]),
        ("500KiB", np.s_[22:45], np.s_[:, :]),
        (None, np.s_[-1:], np.s_[3:22, 17:40]),
        (limit_named_by(refused.value), np.s_[31:33], np.s_[30:31, :]),
    ]):  # fmt: skip
        options = {"slices": slices, "region": region, "memory_limit": limit, "device": device}
        recon.reconstruct(scans[name], tmp_path / f"{number}.zarr", **options)
        part = read_volume(tmp_path / f"{number}.zarr")
        assert np.abs(part - whole[slices, *region]).max() < 3 * tolerance * whole.max()


@pytest.fixture
def read(monkeypatch):
    """Each (view, row) of the projections that is read."""
    pairs, stream = [], FrameLoader.stream

    def noting(loader, stack, keys, limit):
        keys = list(keys)
        if len(stack) > 2:
            pairs.extend((view, row) for views, rows, _ in keys for view in views for row in rows)
        return stream(loader, stack, keys, limit)

    monkeypatch.setattr(FrameLoader, "stream", noting)
    return pairs


def test_a_helix_is_read_once_in_less_memory_than_its_volume(scans, read, tmp_path):
    scan = scans["helix"]
    result = recon.reconstruct(scan, tmp_path / "a.h5", device="cpu", memory_limit="700KiB")
    assert 4 * np.prod(result.shape) > 700 << 10
    assert len(set(read)) == len(read) > 0.8 * scan.views * scan.rows
    assert (result.reads_per_row, result.notes) == (1, [])
    read.clear()
    # Under a larger limit the geometry is checked, which on so small a scan reads many views.
    recon.reconstruct(scan, device="cpu", slices="40:41", memory_limit="700KiB")
    assert len(read) < 0.4 * scan.views * scan.rows


def test_laminography_reports_what_it_reads_again(scans, read, tmp_path):
    scan, output = scans["tilt"], tmp_path / "a.h5"
    result = recon.reconstruct(scan, output, memory_limit="700KiB", device="cpu")
    assert 1 < result.reads_per_row == pytest.approx(len(read) / len(set(read)))
    (note,) = (note for note in result.notes if "would read it once" in note)
    options = {"memory_limit": limit_named_by(note), "device": "cpu", "dry_run": True}
    assert recon.reconstruct(scan, tmp_path / "b.h5", **options).reads_per_row == 1


@pytest.mark.parametrize("name", ["helix", "tilt"])
def test_steps_and_ring_removal_see_all_views_once(scans, device, name, tmp_path):
    scan, seen = scans[name], []
    step = Step(lambda block, rows: seen.append((len(block), rows)) or block)
    options = {
        "steps": [step],
        "rings": "sorting",
        "ring_size": 5,
        "zingers": 0.3,
        "device": device,
    }
    whole = recon.reconstruct(scan, **options)
    seen.clear()
    limit = "1500KiB" if name == "helix" else "1MiB"
    small = recon.reconstruct(scan, tmp_path / "a.h5", memory_limit=limit, **options)
    assert [row for _, rows in seen for row in rows] == list(range(scan.rows))
    assert {views for views, _ in seen} == {scan.views}
    assert [any("earlier pass" in note for note in each.notes) for each in (whole, small)] == [0, 1]
    assert relative_error(read_volume(tmp_path / "a.h5"), whole.volume) < 2e-4


@pytest.mark.parametrize(
    "options",
    [
        {"pitch": 60, "source_to_axis": 600, "source_to_detector": 600, "pixel_size": 1},
        {"axis_tilt": 30, "rings": "sorting"},
        {"shifts": np.random.default_rng(0).normal(0, 1, (48, 2))},
    ],
    ids=["helix", "tilt and rings", "shifts"],
)
def test_the_measured_peak_is_within_the_limit(tmp_path, monkeypatch, device, options):
    path = Path(np.arange(48) * 15.0, 64, 128, 63.5)
    scan, limit = write_scan(tmp_path / "a.h5", **counts_of(path, BALLS)), 5 << 20
    options = options | {"center": 63.5, "device": device, "memory_limit": limit, "overwrite": True}
    # The views are of a plain circle, so they do not fit these paths.
    with warnings.catch_warnings(action="ignore"):
        peak = Peak(device, monkeypatch).of(
            lambda **part: recon.reconstruct(scan, tmp_path / "b.h5", **options, **part)
        )
    assert 0.3 * limit < peak <= limit


def test_a_helix_resumes_only_with_the_same_heights(scans, tmp_path, monkeypatch):
    heights, calls = PATHS["helix"][0].heights, []
    np.savetxt(tmp_path / "heights.txt", heights)
    options = {"heights": tmp_path / "heights.txt", "device": "cpu", "memory_limit": "800KiB"}

    def stopping(slices):
        calls.append(slices)
        if sum(calls) > 60:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        run_to = recon.jobs.resumable.run_to
        patch.setattr("recon.jobs.resumable.run_to", lambda *given: run_to(*given[:4], stopping))
        recon.reconstruct(scans["helix"], tmp_path / "a.h5", **options)
    np.savetxt(tmp_path / "heights.txt", heights + 1e-3 * np.sin(heights))
    with refusal("another job.*heights"):
        recon.reconstruct(scans["helix"], tmp_path / "a.h5", **options)
    np.savetxt(tmp_path / "heights.txt", heights)
    result = recon.reconstruct(scans["helix"], tmp_path / "a.h5", **options)
    assert 0 < result.slices_resumed < result.shape[0]
    expected = recon.reconstruct(scans["helix"], device="cpu").volume
    assert relative_error(read_volume(tmp_path / "a.h5"), expected) < 1e-5


@pytest.mark.parametrize(("source", "change"), [
    (None, {"tilt": 35}), (140, {"tilt": -50}), (140, {"pitch": 36}), (None, {"pitch": -44}),
    (140, {"pitch": 14, "center": 9.4}), (None, {"pitch": 10, "tilt": 12}),
    (None, {"jitter": 1.5}), (140, {"jitter": 1, "tilt": 20}), (140, {"jitter": 1, "pitch": 20}),
])  # fmt: skip
def test_the_centre_is_found_on_every_path(device, source, change):
    change = dict(change)
    pitch, jitter = change.pop("pitch", 0), change.pop("jitter", 0)
    degrees = np.arange(0, 900 if pitch else 360, 3.0)
    shifts = np.random.default_rng(0).normal(0.5 * jitter, jitter, (len(degrees), 2))
    path = replace(Path(degrees, 24, 44, 22.7, source, shifts=shifts), **change).rising(pitch)
    frames = -np.log(counts_of(path, balls_along(path))["data"] / 2e4)
    options = path.keywords() | {"center": None, "pitch": pitch, "device": device}
    found = recon.find_center(recon.Scan(frames, degrees, values="attenuation"), **options)
    assert found == pytest.approx(path.center, abs=0.15)


def test_the_centre_of_a_plate_that_is_wider_than_the_view():
    random = np.random.default_rng(0)
    places = random.uniform(-1, 1, (120, 3)) * (60, 60, 3)
    grains = np.hstack([places, random.uniform(1.5, 4, (120, 1)), np.full((120, 1), 0.02)])
    path = Path(np.arange(0, 360, 3.0), 24, 64, 35.3, None, 30)
    frames = path.project(grains) + 0.5 + random.normal(0, 0.01, (120, 24, 64))
    frames[:, :, 20] += 0.05
    scan = recon.Scan(frames, path.degrees, values="attenuation", axis_tilt=30)
    assert recon.find_center(scan) == pytest.approx(35.3, abs=0.25)


CONE = "--pixel-size 0.2 --source-to-axis 30 --source-to-detector 60"


@pytest.mark.parametrize("flags", ["--axis-tilt 20", f"{CONE} --pitch=-2mm"])
def test_simulated_paths_reconstruct_to_the_phantom(command, tmp_path, flags):
    scan, out = tmp_path / "a.h5", tmp_path / "b.h5"
    size = "--views 150 --rows 24 --columns 48 --jitter 0.5 --drift 1 --no-noise"
    assert not command("recon", "simulate", "-o", scan, *size.split(), *flags.split()).returncode
    flags = [*flags.split(), "--shifts", f"{scan}::/simulation/shifts", "--strict", "--json"]
    result = json.loads(command("recon", "run", scan, "-o", out, *flags).stdout)
    assert result["center"] == pytest.approx(24.06, abs=0.1)
    with h5py.File(out) as file:
        assert list(file.attrs["origin"]) == result["origin"]
    if "--axis-tilt" not in flags:
        # The phantom's filling is 0.5 over the field's radius.
        middle = read_volume(out)[result["shape"][0] // 2, 24:27, 22:26].mean()
        assert middle * 23.4 * (result["voxel_size"] or 1) == pytest.approx(0.5, rel=0.03)
    assert not command("recon", "preview", scan, "-o", tmp_path / "a.png", *flags).returncode
    assert not command("recon", "batch", scan, "-o", tmp_path / "all", *flags).returncode
    np.testing.assert_array_equal(read_volume(tmp_path / "all/a.h5"), read_volume(out))


def test_simulated_vectors_equal_the_options(command, tmp_path):
    path = Path(np.arange(0, 360, 9.0), 16, 32, 15.2, 150, roll=2)
    np.savetxt(tmp_path / "vectors.txt", path.vectors())
    size = ["--views", 40, "--rows", 16, "--columns", 32, "--no-noise"]
    flags = "--center 15.2 --detector-roll 2 --pixel-size 2 --source-to-axis 150 "
    flags += "--source-to-detector 300"
    command("recon", "simulate", "-o", tmp_path / "a.h5", *size, *flags.split())
    command(
        "recon", "simulate", "-o", tmp_path / "b.h5", *size, "--vectors", tmp_path / "vectors.txt"
    )
    ours, expected = (20100.0 - read_volume(tmp_path / name) for name in ("b.h5", "a.h5"))
    assert relative_error(ours, expected) < 0.01
    given = recon.reconstruct(tmp_path / "b.h5", vectors=tmp_path / "vectors.txt")
    assert (given.center, given.units, given.voxel_size) == (15.2, "1/mm", 1)


def test_heights_may_be_a_range_or_a_file_with_a_unit(tmp_path):
    views, path = np.random.default_rng(0).random((60, 8, 12)), tmp_path / "heights.csv"
    np.savetxt(path, np.arange(60) * 100, header="height (um)", comments="")
    options = {"center": 5.5, "pixel_size": 0.5, "pad": 0}
    with pytest.warns(UserWarning, match="edges"):
        first, *others = (
            recon.fbp(views, "0:720", **options, **given)
            for given in ({"pitch": 3}, {"heights": "0:6"}, {"heights": path})
        )
    assert all(relative_error(each, first) < 1e-6 for each in others)
