"""Finished volumes: their record, pictures of them, their settings, and copies of them."""

import io
import json
import pickle
from datetime import datetime

import numpy as np
import pytest
from PIL import Image

import recon
from gdsbatch import InputError, to_numpy
from tests.commands import limit_named_by, refusal
from tests.recon.jobs.stopping import names_in
from tests.truth import OUTPUTS, counts_scan, read_volume, relative_error, write_scan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SETTINGS = {"center": 24.25, "filter": "hann", "pixel_size": "2um", "views": "0:40"}


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return write_scan(tmp_path_factory.mktemp("scan") / "scan.h5", **counts_scan(45, 14, 48, 24.25))


@pytest.fixture(scope="module")
def volume(scan):
    recon.reconstruct(scan, scan.with_name("volume.h5"), **SETTINGS)
    return scan.with_name("volume.h5")


@pytest.mark.parametrize("name", OUTPUTS)
def test_the_record_has_the_warnings_and_the_date(scan, tmp_path, command, device, name):
    before = datetime.now().astimezone().replace(microsecond=0)
    result = recon.reconstruct(scan, tmp_path / name, dtype="uint16", slices="3:4", **SETTINGS)
    with recon.open_volume(tmp_path / name, device=device) as opened:
        record, values = opened.record, pickle.loads(pickle.dumps(opened)).values()
    assert record["warnings"] == result.warnings
    assert before <= datetime.fromisoformat(record["date"]) <= datetime.now().astimezone()
    expected = recon.reconstruct(scan, slices="3:4", **SETTINGS).volume
    assert relative_error(to_numpy(values), expected) < 1e-3
    printed = command("recon", "info", tmp_path / name).stdout
    assert "--filter hann" in printed
    assert "warning: 20.0 degrees of arc are missing" in printed
    assert json.loads(command("recon", "info", tmp_path / name, "--json").stdout)["center"] == 24.25


def test_a_volume_is_the_settings_for_another_scan(scan, volume, tmp_path, command):
    (tmp_path / "a.toml").write_text(command("recon", "info", volume, "--toml").stdout)
    for config in (volume, tmp_path / "a.toml"):
        command("recon", "run", scan, "-o", tmp_path / "a.npy", "--config", config, "--overwrite")
        assert relative_error(np.load(tmp_path / "a.npy"), read_volume(volume)) < 1e-6


def test_what_was_found_or_is_the_scans_own_is_not_passed_on(scan, tmp_path):
    recon.reconstruct(scan, tmp_path / "a.h5", angle_offset=30, bin=2)
    other = write_scan(tmp_path / "other.h5", **counts_scan(45, 14, 48, 21.5))
    result = recon.reconstruct(other, config=tmp_path / "a.h5")
    np.testing.assert_array_equal(result.volume, recon.reconstruct(other, bin=2).volume)
    recon.reconstruct(scan, tmp_path / "b.h5", steps=[recon.Step(lambda block, _: block)])
    with refusal("made with steps"):
        recon.reconstruct(other, config=tmp_path / "b.h5")


def test_a_preview_has_three_planes(volume, tmp_path, command):
    values, shown = read_volume(volume), recon.preview(volume, output_range="0:30")
    for image, plane in zip(
        shown.images, (values[7], values[:, 24], values[:, :, 24]), strict=True
    ):
        np.testing.assert_array_equal(image, plane)
    assert shown.png != recon.preview(volume).png
    command("recon", "preview", volume, "-o", tmp_path / "a.png", "--output-range", "0:30")
    assert (tmp_path / "a.png").read_bytes() == shown.png
    with refusal("this is a volume, and --rings"):
        recon.preview(volume, rings="all")


def test_the_viewer_follows_its_sliders(scan, tmp_path):
    recon.reconstruct(scan, tmp_path / "a.zarr", series="20", center=24.25)
    viewer, pictures = recon.view(tmp_path / "a.zarr"), set()
    for name, value in {"time": 0, "slice": 2, "y": 9, "x": 30, "window": (0, 0.01)}.items():
        viewer.controls[name].value = value
        pictures.add(Image.open(io.BytesIO(viewer.picture.value)).tobytes())
    assert len(pictures) == 5


@pytest.mark.parametrize("name", OUTPUTS)
def test_converting_crops_bins_and_keeps_the_place(volume, tmp_path, device, name):
    options = {"slices": "2:13", "region": "4:44,10:30", "bin": 2, "device": device}
    result = recon.convert(volume, tmp_path / name, **options)
    cubes = read_volume(volume)[2:12, 4:44, 10:30].reshape(5, 2, 20, 2, 10, 2)
    assert relative_error(read_volume(tmp_path / name), cubes.mean(axis=(1, 3, 5))) < 1e-6
    z, y, x = recon.open_volume(volume).record["origin"]
    assert result.origin == pytest.approx([z + 0.005, y - 0.009, x + 0.021])
    assert recon.open_volume(tmp_path / name).record["voxel_size"] == pytest.approx(0.004)


def test_converting_to_integers_and_back_at_the_least_limit(volume, tmp_path, command):
    with pytest.raises(InputError) as refused:
        recon.convert(volume, tmp_path / "a.tif", dtype="uint16", memory_limit="9KiB")
    flags = "--dtype", "uint16", "--memory-limit", limit_named_by(refused.value), "--json"
    facts = json.loads(command("recon", "convert", volume, "-o", tmp_path / "a.tif", *flags).stdout)
    recon.convert(tmp_path / "a.tif", tmp_path / "b.npy", dtype="float32")
    expected = read_volume(volume).clip(*facts["output_range"])
    assert (
        np.abs(np.load(tmp_path / "b.npy") - expected).max() < np.ptp(facts["output_range"]) / 1e5
    )
    recon.convert(tmp_path / "a.tif", tmp_path / "c.zarr", compress=True)
    np.testing.assert_array_equal(read_volume(tmp_path / "c.zarr"), read_volume(tmp_path / "a.tif"))


def test_a_series_and_another_programs_array_convert(tmp_path):
    values = np.random.default_rng(0).random((3, 4, 6, 8), np.float32)
    np.save(tmp_path / "a.npy", values)
    recon.convert(tmp_path / "a.npy", tmp_path / "b", slices="1:3")
    recon.convert(tmp_path / "b", tmp_path / "c.h5")
    np.testing.assert_array_equal(read_volume(tmp_path / "c.h5"), values[:, 1:3])


def test_a_bad_conversion_leaves_nothing(scan, volume, tmp_path):
    np.save(tmp_path / "a.npy", np.full((2, 4, 4), np.nan, "f4"))
    for source, output, message in (
        (scan, tmp_path / "b.h5", "is a scan"),
        (volume, volume, "would replace the input"),
        (tmp_path / "a.npy", tmp_path / "b.h5", "not finite"),
    ):
        with refusal(message):
            recon.convert(source, output, overwrite=True)
    assert names_in(tmp_path) == ["a.npy"]
