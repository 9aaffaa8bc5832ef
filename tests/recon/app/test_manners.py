"""What all public functions share: home folders, odd values, warnings and progress."""

import os
import warnings

import numpy as np
import pytest

import gdsbatch
import recon
from gdsbatch import InputError
from recon.pipeline import progress
from tests.truth import counts_scan, write_scan


@pytest.fixture
def scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_scan(tmp_path / "scan.h5", **counts_scan())


def test_every_path_may_begin_with_the_home_folder(tmp_path, monkeypatch, command):
    home, here, stored = tmp_path / "home", tmp_path / "here", counts_scan()
    home.mkdir()
    here.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(here)
    write_scan(home / "scan.h5", **stored)
    np.save(home / "flats.npy", stored["data_white"])
    np.savetxt(home / "angles.txt", stored["theta"])
    (home / "s.toml").write_text('center = 33.25\nangles = "angles.txt"\nflats = "~/flats.npy"')
    (home / "list.csv").write_text("scan\nscan.h5\n")
    scan = recon.open_scan("~/scan.h5", flats="~/flats.npy", angles="~/angles.txt")
    assert recon.reconstruct(scan, "~/v.h5", config="~/s.toml").center == 33.25
    recon.preview("~/scan.h5", "~/p.png", config="~/s.toml")
    with gdsbatch.open("~/v.h5") as volume, gdsbatch.create("~/c.npy", volume.shape, "f4") as copy:
        copy[:] = volume[:]
    for line in (
        "batch --list=~/list.csv --output=~/batch --config=~/s.toml",
        "simulate --output=~/simulated.h5 --views=8 --rows=1 --columns=16",
    ):
        assert command("recon", *line.split()).returncode == 0
    assert {"v.h5", "p.png", "c.npy", "batch", "simulated.h5"} <= set(os.listdir(home))
    assert not os.listdir(here)


@pytest.mark.parametrize(
    "path", ["loop.png", "loop.png/a.png", "y" * 300 + ".png", "a\0.png", 3, b"a.png"]
)
def test_a_path_that_no_file_can_have_is_refused(scan, path):
    os.symlink("loop.png", "loop.png")
    for call in (
        lambda: recon.open_scan(path),
        lambda: recon.open_scan(scan, flats=path),
        lambda: recon.open_scan(scan, angles=path),
        lambda: recon.open_scan(scan, config=path),
        lambda: recon.reconstruct(scan, path, center=33),
        lambda: recon.preview(scan, path, center=33),
        lambda: gdsbatch.open(path),
        lambda: gdsbatch.create(path, (1, 2, 2), "f4"),
    ):
        with pytest.raises(InputError):
            call()


@pytest.mark.parametrize(
    "value",
    [
        3,
        "x",
        np.ones(3),
        np.array(1),
        [1, 2, 3],
        ("center", 3),
        {"config": ["a"]},
        {"flats": [np.ones(3)]},
    ],
)
@pytest.mark.parametrize(
    ("function", "keyword"),
    [
        ("preview", "sweep"),
        ("preview", "overwrite"),
        ("preview", "verbose"),
        ("tune", "sliders"),
        ("tune", "steps"),
        ("reconstruct", "client"),
    ],
)
def test_an_odd_value_is_refused(scan, function, keyword, value):
    if keyword in ("overwrite", "verbose") and np.array_equal(value, 1):
        value = "yes"
    output = ["b.h5"] if function == "reconstruct" else []
    with pytest.raises(InputError):
        getattr(recon, function)(scan, *output, center=33, **{keyword: value})


def test_a_settings_file_may_quote_its_version(scan, tmp_path):
    (tmp_path / "a.toml").write_text('format_version = "1"\npixel_size = "2um"')
    assert recon.open_scan(scan, config="a.toml").pixel_size == 0.002


def test_warnings_point_at_the_users_line(scan):
    with warnings.catch_warnings(record=True, action="always") as warned:
        recon.reconstruct(scan, "b.h5", center=33, views="0:60")
        recon.preview(scan, center=33, views="0:60")
        recon.fbp(np.hanning(16) * np.ones((20, 1)), "0:90", center=7.5)
        with gdsbatch.create("c.npy", (2, 2, 2), "f4") as volume:
            volume[0] = 1
    ours = [each for each in warned if each.category is UserWarning]
    assert {each.filename for each in ours} == {__file__}
    assert len({each.lineno for each in ours}) == 4


def test_the_time_remaining_follows_this_runs_speed(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    count = progress._Count(total=1000, done=400)
    assert count.text() == "400/1000 slices, estimating the time remaining"
    now[0], count.done = 1025.0, 500
    assert count.text() == "500/1000 slices, about 2 min 5 s remaining"
    now[0], count.done = 8300.0, 1000
    assert count.text() == "1000/1000 slices in 2 h 1 min"
