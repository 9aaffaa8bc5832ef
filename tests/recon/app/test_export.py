"""Exported scans: their values, what other programs see, and the volumes that they give."""

import json

import h5py
import numpy as np
import pytest

import gdsbatch
import recon
from gdsbatch import InputError
from tests.commands import limit_named_by, refusal
from tests.path_truth import Path
from tests.recon.jobs.stopping import Trigger, names_in
from tests.truth import OUTPUTS, counts_scan, read_volume, relative_error, write_scan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CONE = {"source_to_axis": 300, "source_to_detector": 600, "pixel_size": 1, "angles": "0:360"}
PHASE = {"phase": "paganin", "energy": 20, "propagation_distance": 50, "delta_beta": 100}
SHIFTS = np.random.default_rng(0).normal(0, 0.8, (45, 2))


@pytest.fixture(scope="module")
def datasets():
    return counts_scan(views=45, rows=24, columns=49, center=24.75, dtype="u2")


@pytest.fixture(scope="module")
def scan(tmp_path_factory, datasets):
    return write_scan(tmp_path_factory.mktemp("scan") / "scan.h5", **datasets)


@pytest.fixture(scope="module")
def transmission(datasets):
    dark = datasets["data_dark"].mean(axis=0)
    return (datasets["data"] - dark) / (datasets["data_white"].mean(axis=0) - dark)


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize("order", ["views", "rows"])
def test_every_format_holds_the_attenuation_and_runs(
    scan, transmission, tmp_path, device, name, order
):
    result = recon.export(scan, tmp_path / name, order=order, device=device)
    expected = -np.log(transmission if order == "views" else transmission.swapaxes(0, 1))
    assert result.shape == expected.shape
    assert relative_error(read_volume(tmp_path / name), expected) < 1e-5
    assert (
        relative_error(recon.reconstruct(tmp_path / name).volume, recon.reconstruct(scan).volume)
        < 1e-4
    )


@pytest.mark.parametrize("options", [
    {"bin": 2, "columns": "3:47", "views": "0:45:2", "rings": "sorting", "zingers": 0.3},
    {"slices": "5:9", "detector_roll": 2, "reverse_angles": True, "angle_offset": 10},
    {"shifts": SHIFTS, "detector_roll": 1, "beam_hardening": "1,0.1"},
    PHASE | {"pixel_size": "3um", "air_columns": "0:2"},
    CONE | {"slices": "2:6", "center_row": 9.5},
    CONE | {"bin": 2, "axis_tilt": 20},
    CONE | {"angles": "0:720", "pitch": 4, "bin": 2},
    {"vectors": Path(np.arange(45) * 8.0, 24, 49, 24.75, 200, roll=2).vectors(), "bin": 2},
], ids=["binned", "rolled", "shifted", "phase", "cone", "tilted", "helix", "vectors"])  # fmt: skip
@pytest.mark.parametrize("name", ["a.nxs", None])
def test_export_then_run_equals_run(scan, tmp_path, device, options, name):
    options = options | {"device": device} | ({} if "vectors" in options else {"center": 24.75})
    exported = recon.export(scan, name and tmp_path / name, **options)
    # The few rows of a thin export are always summed in float32, and a whole cone's may not be.
    precision = {"algorithm": "direct"} if "center_row" in options else {}
    again = recon.reconstruct(tmp_path / name if name else exported, device=device)
    direct = recon.reconstruct(scan, **options | precision)
    assert relative_error(again.volume, direct.volume) < 1e-4
    if precision:
        assert relative_error(again.volume, recon.reconstruct(scan, **options).volume) < 1e-3
    assert (again.units, again.voxel_size) == (direct.units, pytest.approx(direct.voxel_size))


def test_the_nxtomo_package_reads_it(scan, transmission, tmp_path, command):
    from nxtomo import NXtomo

    flags = "--pixel-size", "2um", "--energy", 25, "--json"
    ended = command("recon", "export", scan, "-o", tmp_path / "a.nxs", *flags)
    assert json.loads(ended.stdout)["units"] == "transmission"
    loaded = NXtomo().load(str(tmp_path / "a.nxs"), "entry0000", detector_data_as="as_numpy_array")
    detector = loaded.instrument.detector
    assert relative_error(detector.data, transmission) < 1e-5
    assert loaded.sample.rotation_angle.m_as("degree") == pytest.approx(np.arange(45) * 4)
    assert (detector.x_pixel_size.m_as("um"), loaded.energy.m_as("keV")) == pytest.approx((2, 25))


@pytest.mark.parametrize("options", [{}, {"order": "rows"}, {"rings": "sorting"}])
def test_the_least_limit_gives_the_same(scan, tmp_path, device, options):
    options = options | {"center": 24.75, "device": device}
    with pytest.raises(InputError) as refused:
        recon.export(scan, tmp_path / "a.npy", memory_limit="30KiB", **options)
    recon.export(scan, tmp_path / "a.npy", memory_limit=limit_named_by(refused.value), **options)
    recon.export(scan, tmp_path / "b.npy", **options)
    assert relative_error(np.load(tmp_path / "a.npy"), np.load(tmp_path / "b.npy")) < 1e-5


def test_a_stopped_export_continues(tmp_path):
    scan = write_scan(tmp_path / "scan.h5", **counts_scan(40, 120, 33, 16.25, "u2"))

    def export(action=None, order="rows"):
        options = {
            "center": 16.25,
            "memory_limit": "500KiB",
            "steps": [recon.Step(Trigger(action))],
        }
        return recon.export(scan, tmp_path / "a.h5", order=order, **options)

    def stop(rows):
        if rows.start > 80:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export(stop)
    with refusal("the export was attenuation by rows"):
        export(order="views")
    assert export().slices_resumed > 0
    assert (
        relative_error(
            *(recon.reconstruct(each, center=16.25).volume for each in (tmp_path / "a.h5", scan))
        )
        < 1e-4
    )
    assert names_in(tmp_path) == ["a.h5", "scan.h5"]


def test_nothing_is_applied_twice(scan, tmp_path):
    options = {"bin": 2, "center": 24.75, "beam_hardening": "1,0.2", "filter": "hann"}
    recon.reconstruct(scan, tmp_path / "volume.h5", **options)
    recon.export(scan, tmp_path / "a.h5", config=tmp_path / "volume.h5")
    again = recon.reconstruct(tmp_path / "a.h5", config=tmp_path / "volume.h5")
    assert relative_error(again.volume, read_volume(tmp_path / "volume.h5")) < 1e-4
    with refusal("cannot be undone or done twice"):
        recon.reconstruct(tmp_path / "a.h5", beam_hardening="1,0.3")
    with refusal("holds attenuation"):
        recon.reconstruct(tmp_path / "a.h5", values="transmission")


def test_a_newer_export_is_refused(scan, tmp_path):
    recon.export(scan, tmp_path / "a.h5", center=24)
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file.attrs["scan"] = json.dumps(json.loads(file.attrs["scan"]) | {"format_version": 2})
    with refusal("needs a newer gdsbatch"):
        recon.open_scan(tmp_path / "a.h5")


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_users_own_array_is_still_a_scan(transmission, tmp_path, command, name):
    with gdsbatch.create(tmp_path / name, transmission.shape, "f4", voxel_size=0.1) as array:
        array[:] = transmission
    options = {"values": "transmission", "center": 24.75, "angles": "0:180"}
    expected = recon.fbp(transmission, **options)
    assert relative_error(recon.reconstruct(tmp_path / name, **options).volume, expected) < 1e-5
    assert json.loads(command("recon", "info", tmp_path / name, "--json").stdout)["views"] == 45
