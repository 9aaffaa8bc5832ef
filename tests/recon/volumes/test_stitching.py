"""Joining heights, against the one long volume that they were cut from."""

import json

import numpy as np
import pytest
import tifffile

import recon
from tests.commands import refusal
from tests.path_truth import Path
from tests.recon.jobs.stopping import names_in
from tests.truth import half_turn, read_volume, relative_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

HEIGHTS = (0, 44), (33, 77), (60, 100)


def grains(seed, count=60):
    """In a rod of 100 slices."""
    random = np.random.default_rng(seed)
    places = random.uniform((-11, -11, -50), (11, 11, 50), (count, 3))
    return [(*place, random.uniform(2, 4), random.choice([-0.01, 0.02])) for place in places]


def long_volume(seed=0):
    z, y, x = np.ogrid[-49.5:50, -23.5:24, -23.5:24]
    inside = (
        v * ((x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2 < r**2) for a, b, c, r, v in grains(seed)
    )
    return (0.02 * (np.hypot(x, y) < 19) + sum(inside)).astype("f4")


def save(folder, parts, noise=0.003):
    random = np.random.default_rng(1)
    for number, part in enumerate(parts):
        np.save(folder / f"{number}.npy", part + random.normal(0, noise, part.shape).astype("f4"))
    return [folder / f"{number}.npy" for number in range(len(parts))]


def test_three_noisy_scans_join_with_no_seam(tmp_path, command):
    views = Path(half_turn(72), 100, 48, 23.5).project(grains(0))
    views += 0.04 * np.sqrt(np.maximum(19**2 - (np.arange(48) - 23.5) ** 2, 0)).astype("f4")
    truth, paths = recon.fbp(views, "0:180", center=23.5), [tmp_path / f"{n}.h5" for n in range(3)]
    for number, (start, stop) in enumerate(HEIGHTS):
        counts = np.random.default_rng(number).poisson(2000 * np.exp(-views[:, start:stop]))
        recon.reconstruct(recon.Scan(counts, "0:180", flat_value=2000), paths[number], center=23.5)
    ended = command("recon", "stitch", *paths, "-o", tmp_path / "all.zarr", "--json")
    assert json.loads(ended.stdout)["overlaps"] == [11, 17]
    errors = (read_volume(tmp_path / "all.zarr") - truth).std(axis=(1, 2))
    assert errors.max() < 1.25 * np.median(errors)


@pytest.mark.parametrize("seed", range(4))
def test_a_sideways_shift_is_undone_at_any_limit(tmp_path, device, seed):
    whole, shifts = long_volume(seed), [(0, 0), (2, -3), (-1, 4)]
    parts = [
        np.roll(whole[a:b], shift, (1, 2)) for (a, b), shift in zip(HEIGHTS, shifts, strict=True)
    ]
    options = {"memory_limit": "1MiB" if seed % 2 else None, "device": device}
    result = recon.stitch(save(tmp_path, parts), tmp_path / "all.h5", **options)
    assert (result.overlaps, result.shifts) == ([11, 17], shifts[1:])
    assert (read_volume(tmp_path / "all.h5") - whole).std() < 0.003


def test_a_step_in_level_is_blended(tmp_path):
    whole = long_volume()
    paths = save(tmp_path, [whole[:60], whole[40:] + 0.002], noise=0)
    recon.stitch(paths, tmp_path / "all.npy", overlap=20)
    levels = (np.load(tmp_path / "all.npy") - whole).mean(axis=(1, 2))
    assert levels[[0, -1]] == pytest.approx([0, 0.002], abs=1e-6)
    assert np.abs(np.diff(levels)).max() < 0.002 / 10


@pytest.mark.parametrize(("kind", "options", "message"), [
    ("other sample", {}, "do not clearly match"),
    ("apart", {}, "do not clearly match"),
    ("plain rod", {}, "give --overlap"),
    ("reversed", {}, "in the other order"),
    ("noise", {"overlap": 10}, "correlate by only"),
    ("narrower", {}, "has slices of"),
    ("apart", {"overlap": 90}, "too few slices"),
    ("apart", {"overlap": "3,4"}, "--overlap must be"),
])  # fmt: skip
def test_volumes_that_do_not_match_are_refused(tmp_path, kind, options, message):
    whole = long_volume()
    parts = {
        "other sample": (whole[:50], long_volume(5)[35:]),
        "apart": (whole[:45], whole[55:]),
        "plain rod": (whole[:1].repeat(40, 0),) * 2,
        "reversed": (whole[35:], whole[:50]),
        "noise": (whole[:50], 0 * whole[:50]),
        "narrower": (whole[:50], whole[35:, 1:]),
    }
    with refusal(message):
        recon.stitch(save(tmp_path, parts[kind]), tmp_path / "all.h5", **options)
    assert names_in(tmp_path) == ["0.npy", "1.npy"]


_LOG = """[System]
Scanner=SkyScan1272
[Acquisition]
Filename Prefix=rod~{part:02d}
Number of Files=60
Number of Rows=40
Number of Columns=48
Image Pixel Size (um)=1000
Object to Source (mm)=500
Camera to Source (mm)=1000
Rotation Step (deg)=6
Reference Intensity=50000
Number of connected scans=2
"""


@pytest.mark.parametrize("heights", [(14, -14), (-14, 14)])
def test_brukers_connected_scans_are_joined(tmp_path, heights):
    (folder := tmp_path / "rod").mkdir()
    path = Path(np.arange(60) * 6.0, 40, 48, 23.5, 500)
    for part, height in enumerate(heights):
        (folder / f"rod~{part:02d}.log").write_text(_LOG.format(part=part))
        views = path.project([(x, y, z + height, *rest) for x, y, z, *rest in grains(0)])
        for number, view in enumerate(views):
            tifffile.imwrite(
                folder / f"rod~{part:02d}{number:04d}.tif", (5e4 * np.exp(-view)).astype("u2")
            )
    result = recon.reconstruct(folder, tmp_path / "all.h5", center=23.5)
    tall = Path(path.degrees, 68, 48, 23.5, 500)
    expected = recon.fbp(tall.project(grains(0)), tall.degrees, **tall.keywords())
    assert result.shape == expected.shape
    assert relative_error(read_volume(tmp_path / "all.h5"), expected) < 0.1
    assert not any("connected" in warning for warning in result.warnings)
    assert names_in(tmp_path) == ["all.h5", "rod"]
