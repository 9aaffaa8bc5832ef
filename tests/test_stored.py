"""What release 3a14e0a stored still opens, resumes, and is skipped or refused. See stored/."""

import json
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest

import gdsbatch
import recon
from tests.commands import refusal
from tests.truth import OUTPUTS, read_volume, relative_error

OPTIONS = {"center": 8.25, "pixel_size": "2um", "filter": "hann", "device": "cpu"}
every_format = pytest.mark.parametrize("name", OUTPUTS)


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("stored") / "3a14e0a.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def expected(stored):
    return np.load("volumes/out.npy")


@every_format
def test_a_volume_opens_whole(expected, name):
    with gdsbatch.open(f"volumes/{name}", device="cpu") as volume:
        assert (volume.shape, volume.dtype) == ((6, 17, 17), np.float32)
        np.testing.assert_array_equal(volume[...], expected)


@every_format
def test_a_volume_converts_and_gives_its_settings(expected, name):
    recon.convert(f"volumes/{name}", "copy.npy")
    np.testing.assert_array_equal(np.load("copy.npy"), expected)
    with pytest.warns(UserWarning, match="does not record whether its scan's files gave"):
        again = recon.reconstruct("scan.h5", config=f"volumes/{name}")
    assert relative_error(again.volume, expected) < 1e-5


@every_format
def test_a_volume_is_replaced_only_by_a_whole_one_and_on_request(expected, name):
    output = Path("volumes", name)
    with refusal("--overwrite"):
        recon.reconstruct("scan.h5", output, **OPTIONS)
    with refusal("holds slices 0:6"):
        recon.reconstruct("scan.h5", output, slices="1:3", overwrite=True, **OPTIONS)
    np.testing.assert_array_equal(read_volume(output), expected)
    recon.reconstruct("scan.h5", output, overwrite=True, **OPTIONS | {"pixel_size": "4um"})
    assert relative_error(read_volume(output), expected / 2) < 1e-5


@every_format
def test_a_stopped_job_refuses_another_and_then_resumes(expected, name):
    output = Path("stopped", name)
    with refusal("--filter was hann, and is now ramp"):
        recon.reconstruct("scan.h5", output, **OPTIONS | {"filter": "ramp"})
    assert recon.reconstruct("scan.h5", output, **OPTIONS).slices_resumed == 3
    assert relative_error(read_volume(output), expected) < 1e-5
    assert not Path(f"{output}.journal").exists()


def test_a_stopped_job_refuses_a_scan_that_has_changed():
    os.utime("scan.h5")
    with refusal("the input's projections"):
        recon.reconstruct("scan.h5", "stopped/out.h5", **OPTIONS)


def test_the_settings_give_the_same_volume(expected):
    volume = recon.reconstruct("scan.h5", config="settings.toml").volume
    assert relative_error(volume, expected) < 1e-5


def test_a_batch_skips_its_volume_and_still_reports_every_key(expected, command):
    def report():
        stored = json.loads(Path("batch/report.json").read_text())
        assert stored["format_version"] == 1
        (row,) = stored["scans"]
        return row

    old = report()
    batch = "recon", "batch", "scan.h5", "-o", "batch", "--config", "settings.toml"
    assert (command(*batch).returncode, report()["status"]) == (0, "skipped")
    assert (command(*batch, "--filter", "ramp").returncode, report()["status"]) == (1, "failed")
    np.testing.assert_array_equal(read_volume(Path(old["output"])), expected)
    assert command(*batch, "--restart", "--overwrite").returncode == 0
    new = report()
    assert new["result"].keys() >= old["result"].keys()
    assert all(new[key] == old[key] for key in old if key != "result")
