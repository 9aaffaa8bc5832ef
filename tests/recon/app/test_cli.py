import json
import os
import pty
import select
import signal

import numpy as np
import pytest

import recon
from gdsbatch.runtime import console
from recon.app.simulate import PHANTOM
from recon.settings.options import ALL_GROUPS, flag, specs
from tests.commands import start_forked
from tests.truth import counts_scan, grid, read_volume, run, write_scan

CONE = "--source-to-axis", "15cm", "--source-to-detector", 300, "--pixel-size", "800um"


@pytest.fixture
def scan(tmp_path):
    return write_scan(tmp_path / "scan [1] é.h5", **counts_scan())


@pytest.mark.parametrize(
    "geometry",
    [
        pytest.param((), marks=pytest.mark.gpu_quick),
        CONE,
        (*CONE, "--arc", 215, "--detector-roll", 2),
    ],
    ids=["parallel", "cone", "short"],
)
def test_a_simulated_scan_reconstructs_to_its_phantom(tmp_path, device, geometry, command):
    sizes = "--views", 200, "--rows", 48, "--columns", 128, "--center", 65.3
    made = command(
        "recon", "simulate", "-o", tmp_path / "a.h5", *sizes, *geometry, "--device", device
    )
    assert made.returncode == 0, made.stderr
    done = command(
        "recon",
        "run",
        tmp_path / "a.h5",
        "-o",
        tmp_path / "b",
        "--json",
        "--device",
        device,
        *geometry[8:],
    )
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["center"] == pytest.approx(65.3, abs=0.1)
    assert (result["units"], result["warnings"]) == ("1/mm" if geometry else "1/pixel", [])
    assert "bound by" in done.stderr

    radius = 62.2 / np.hypot(1, 62.2 / 375 if geometry else 0)
    (x, y), z = grid(128), (np.arange(48) - 23.5)[:, None, None] / 24
    expected = np.zeros((48, 128, 128))
    for middle, axes, turn, density in PHANTOM:
        own = (x / radius - middle[0] + 1j * (y / radius - middle[1])) * np.exp(
            -1j * np.radians(turn)
        )
        expected += density * (
            (own.real / axes[0]) ** 2 + (own.imag / axes[1]) ** 2 + ((z - middle[2]) / axes[2]) ** 2
            < 1
        )
    found = read_volume(tmp_path / "b")[8:40] * radius * (result["voxel_size"] or 1)
    assert np.median(np.abs(found - expected[8:40])[expected[8:40] > 0]) < 0.03


def test_the_json_of_each_command(scan, tmp_path, command):
    facts = json.loads(command("recon", "info", scan, "--json", "--angles", "-90:90").stdout)
    assert facts.pop("origins")["last_angle"] == "--angles"
    assert facts == {
        "views": 90, "rows": 6, "columns": 65, "dtype": "float32", "flats": 3, "darks": 3,
        "first_angle": -90, "last_angle": 88, "pixel_size": None, "source_to_axis": None,
        "source_to_detector": None, "warnings": [], "notes": [],
    }  # fmt: skip
    found = json.loads(command("recon", "center", scan, "--json").stdout)
    assert (found["center"], found["confidence"]) == pytest.approx((33.25, 1), abs=0.1)
    done = command(
        "recon",
        "run",
        scan,
        "-o",
        tmp_path / "a.h5",
        "--json",
        "--quiet",
        "--slices",
        "-2:",
        "--device",
        "cpu",
    )
    result = json.loads(done.stdout)
    assert (result["center"], result["shape"], result["device"]) == (
        found["center"],
        [2, 65, 65],
        "cpu",
    )
    assert set(result) >= {
        "units", "engine", "gds", "requests", "transfers", "bytes_read", "bytes_written",
        "slices_resumed", "seconds", "warnings",
    }  # fmt: skip
    assert done.stderr == ""


def test_a_dry_run_writes_nothing(scan, tmp_path, command):
    done = command("recon", "run", scan, "-o", tmp_path / "new/a.h5", "--dry-run")
    assert "would write 99.1KiB" in done.stdout
    assert os.listdir(tmp_path) == [scan.name]


@pytest.mark.parametrize(
    "flags",
    [
        ("--filter", "sharp"),
        ("--dataset", "/no"),
        ("--nonsense",),
        ("--strict", "--columns", "20:50"),
    ],
)
def test_a_mistake_gets_one_message_and_exit_code_2(scan, tmp_path, flags, command):
    done = command("recon", "run", scan, "-o", tmp_path / "a.h5", *flags)
    assert (done.returncode, done.stdout) == (2, "")
    assert flags[0] in done.stderr
    assert "Traceback" not in done.stderr
    assert os.listdir(tmp_path) == [scan.name]


def _allow_an_orderly_stop():
    console._GRACE_SECONDS = 60


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_job_that_shows_its_progress(tmp_path, monkeypatch, children, number):
    scan = tmp_path / "a.npy"
    np.save(scan, np.zeros((900, 400, 33), "u1"))
    monkeypatch.setenv("TERM", "xterm")
    ours, terminal = pty.openpty()
    # Its first slab takes far longer than the test waits.
    flags = "--angles", "0:180", "--values", "attenuation", "--center", 16, "--size", 700
    arguments = "run", scan, "-o", tmp_path / "b.h5", *flags, "--algorithm=direct", "--device=cpu"
    job = start_forked(
        children, "recon", *arguments, stderr=os.ttyname(terminal), prepare=_allow_an_orderly_stop
    )
    shown = b""
    # The bar has been drawn again, so it is up and running.
    while shown.count(b"/400") < 2:
        assert select.select([ours], [], [], 60)[0], shown
        shown += os.read(ours, 4096)
    os.kill(job.pid, number)
    job.join()
    os.close(ours)
    os.close(terminal)
    assert job.exitcode == 128 + number
    assert os.listdir(tmp_path) == ["a.npy"]


def test_help_lists_every_option_and_imports_nothing_heavy():
    done = run("recon", "run", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert all(flag(name) in done.stdout for name in specs(ALL_GROUPS))
    assert "click" in done.stderr
    assert not any(module in done.stderr for module in ("numpy", "h5py", "numba", "cupy"))


def test_the_public_names():
    assert dir(recon) == [
        "Projector",
        "Scan",
        "Step",
        "Volume",
        "align",
        "convert",
        "export",
        "fbp",
        "find_center",
        "open_scan",
        "open_volume",
        "preview",
        "reconstruct",
        "stitch",
        "tune",
        "view",
    ]
    assert all(callable(getattr(recon, name)) for name in dir(recon))
