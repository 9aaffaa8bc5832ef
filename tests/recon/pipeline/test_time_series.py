"""Time series: each time point against the run with its views."""

import json

import numpy as np
import pytest

import recon
from tests.commands import refusal
from tests.gdsbatch.write.test_time_axis import read_series
from tests.recon.jobs.stopping import Trigger, names_in
from tests.truth import ELLIPSES, OUTPUTS, relative_error, sinogram, write_scan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CENTER = {"center": 24.25}
CONE = {"source_to_axis": 300, "source_to_detector": 600, "pixel_size": 1}


def changing_scan(path, views=160, rows=10):
    """A sample that grows denser, with 40 views in each half turn."""
    degrees, density = np.arange(views) * 4.5, np.linspace(0.4, 1, views)[:, None, None]
    attenuation = sinogram(degrees, 48, 24.25, 20, ELLIPSES)[:, None] * density
    counts = 20000 * np.exp(-attenuation * np.linspace(0.5, 1, rows)[:, None])
    flats = np.full((2, rows, 48), 20000, "u2")
    return write_scan(path, data=counts.astype("u2"), data_white=flats, theta=degrees)


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return changing_scan(tmp_path_factory.mktemp("scan") / "scan.h5")


def one_by_one(scan, length, step, views=160, **options):
    spans = (f"{start}:{start + length}" for start in range(0, views - length + 1, step))
    return np.stack(
        [recon.reconstruct(scan, views=span, **CENTER | options).volume for span in spans]
    )


@pytest.mark.parametrize(("length", "step", "options"), [
    (40, 40, {}),
    (40, 25, {"rings": "sorting", "slices": "2:7", "bin": 1}),
    (40, 55, {"bin": 2, "detector_roll": 1}),
    (80, 30, CONE),
    (40, 60, {"algorithm": "tv", "iterations": 3}),
])  # fmt: skip
def test_each_time_point_equals_the_run_with_its_views(scan, device, length, step, options):
    options = options | {"device": device}
    result = recon.reconstruct(scan, series=f"{length}:{step}", **CENTER | options)
    expected = one_by_one(scan, length, step, **options)
    assert result.shape == expected.shape
    assert relative_error(result.volume, expected) < 1e-5


@pytest.mark.parametrize("name", OUTPUTS)
def test_one_centre_and_one_range_in_every_format(scan, tmp_path, command, name):
    flags = "--series", "40", "--dtype", "uint16", "--json"
    facts = json.loads(command("recon", "run", scan, "-o", tmp_path / name, *flags).stdout)
    assert facts["center"] == pytest.approx(24.25, abs=0.3)
    (low, high), expected = facts["output_range"], one_by_one(scan, 40, 40, center=facts["center"])
    assert (
        relative_error(low + read_series(tmp_path / name) / 65535 * (high - low), expected) < 5e-3
    )
    with recon.open_volume(tmp_path / name, device="cpu") as volume:
        assert relative_error(volume.values(np.s_[3, 5]), expected[3, 5]) < 1e-3


@pytest.mark.parametrize("limit", [None, 3 << 20])
def test_overlapping_windows_are_read_once(tmp_path, device, limit):
    scan = changing_scan(tmp_path / "scan.h5", views=100, rows=400)
    options = CENTER | {
        "series": "40:10",
        "device": device,
        "memory_limit": limit,
        "overwrite": True,
    }
    result = recon.reconstruct(scan, tmp_path / "a.npy", **options)
    assert result.reads_per_row == 1
    assert result.bytes_read < 1.5 * scan.stat().st_size
    assert relative_error(np.load(tmp_path / "a.npy"), one_by_one(scan, 40, 10, 100)) < 1e-5


def test_a_stopped_series_continues(scan, tmp_path):
    calls = []

    def stop(_):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt

    def run(action=None):
        steps = [recon.Step(Trigger(action))]
        return recon.reconstruct(scan, tmp_path / "a.h5", series="40:20", steps=steps, **CENTER)

    with pytest.raises(KeyboardInterrupt) as stopped:
        run(stop)
    assert "30 of the 70 slices" in stopped.value.__notes__[0]
    assert run().slices_resumed == 30
    assert relative_error(read_series(tmp_path / "a.h5"), one_by_one(scan, 40, 20)) < 1e-5
    assert names_in(tmp_path) == ["a.h5"]


@pytest.mark.parametrize(("options", "message"), [
    ({"series": 200}, "windows of 200 views, but there are 160"),
    ({"series": "40:0"}, "--series must be VIEWS"),
    ({"series": 80, "pitch": 3}, "helix"),
])  # fmt: skip
def test_what_makes_no_series_is_refused(scan, options, message):
    with refusal(message):
        recon.reconstruct(scan, **CENTER | options)
