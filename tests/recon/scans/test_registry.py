"""Opening a path asks the readers in turn, and a new instrument needs only its own reader."""

import json
import logging
import subprocess
import sys

import numpy as np
import pytest

import recon
from gdsbatch import InputError
from gdsbatch.toolkit import Raw, open_layout
from recon.scans import readers
from recon.scans.contents import ScanContents, StoredAngles
from recon.scans.stacks import Stack
from tests.truth import counts_scan, uniform_mean

HEADER_BYTES = 4096


class Toy:
    """A `.toy` file is a JSON header, followed by one flat, one dark and the views."""

    @staticmethod
    def sniff(location):
        return location.path.suffix == ".toy"

    @staticmethod
    def read(location):
        header = json.loads(location.path.read_bytes()[:HEADER_BYTES])
        raw = Raw((-1, *header["frame"]), np.dtype("<u2"), HEADER_BYTES)
        frames = Stack(open_layout(location.path, None, raw))
        flat, dark, views = map(frames.part, np.split(np.arange(len(frames)), [1, 2]))
        angles = StoredAngles(np.array(header["degrees"]), "deg", "the header")
        contents = ScanContents(views, location.path, (flat,), (dark,), angles)
        contents.set("pixel_size", header["pixel"], "the header")
        return contents


@pytest.fixture
def toy_scan(tmp_path):
    views, flats, darks, degrees = counts_scan(dtype="<u2").values()
    header = json.dumps({"frame": views.shape[1:], "degrees": degrees.tolist(), "pixel": 0.5})
    frames = np.concatenate([flats[:1], darks[:1], views])
    (tmp_path / "scan.toy").write_bytes(header.ljust(HEADER_BYTES).encode() + frames.tobytes())
    return tmp_path / "scan.toy"


def test_a_registered_reader_is_enough_to_reconstruct(toy_scan, monkeypatch, caplog):
    with pytest.raises(InputError, match="not an HDF5 file"):
        recon.open_scan(toy_scan)
    monkeypatch.setattr(readers, "READERS", [Toy, *readers.READERS])
    with caplog.at_level(logging.INFO, "recon"):
        result = recon.reconstruct(toy_scan, center=33.25, device="cpu")
    assert "with the reader Toy" in caplog.text
    per_pixel = [0.5 * uniform_mean(image, 0.45 * 65) for image in result.volume]
    assert per_pixel == pytest.approx(np.linspace(0.5, 1, 6), rel=0.005)


def test_asking_the_readers_loads_no_other_formats_library(tmp_path):
    np.save(tmp_path / "scan.npy", np.ones((4, 2, 8)))
    code = "import recon, sys; recon.open_scan(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", code, tmp_path / "scan.npy"]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert "recon.scans.readers.nexus" in loaded
    assert not loaded & {"h5py", "zarr", "tifffile"}
