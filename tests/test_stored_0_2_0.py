"""The exports, series and checkpoints of release 0.2.0 still open and resume. See stored/."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

import recon
from tests.truth import read_volume, relative_error


@pytest.fixture(autouse=True)
def _stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("stored") / "0.2.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["views.nxs", "sinograms.h5"])
def test_an_export_gives_its_scans_volume_with_no_options(name):
    volume = recon.reconstruct(name, device="cpu").volume
    assert relative_error(volume, np.load("volume.npy")) < 1e-4


def test_a_series_opens_whole():
    recon.convert("series.zarr", "copy.npy")
    assert np.load("copy.npy").shape == (2, 6, 17, 17)
    np.testing.assert_array_equal(np.load("copy.npy"), np.load("series.npy"))


@pytest.mark.parametrize("algorithm", ["sirt", "cgls", "tv"])
def test_a_stopped_solver_continues_from_its_checkpoint(algorithm):
    output, options = Path(f"stopped/{algorithm}.h5"), {"center": 8.25, "pixel_size": "2um"}
    result = recon.reconstruct(
        "scan.h5", output, algorithm=algorithm, iterations=4, device="cpu", **options
    )
    assert "continued after iteration 2" in result.notes
    assert relative_error(read_volume(output), np.load(f"{algorithm}.npy")) < 1e-3
