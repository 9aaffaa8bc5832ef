"""Real instruments' files. The tooth, fan-beam and neutron scans are tested with their methods."""

import json

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest

import gdsbatch
import recon
from gdsbatch import InputError
from tests.commands import run_here
from tests.truth import relative_error


@pytest.mark.filterwarnings("ignore:.*interpolated", "ignore:the detector's edges")
def test_diamonds_tiffs_and_their_mrc_agree(data, device):
    folder = data / "diamond-tiff"
    options = {"angles": folder / "angles.txt", "device": device}
    frames = {"flats": folder / "flat_00001.tiff", "darks": folder / "dark_00001.tiff"}
    with pytest.warns(UserWarning, match="111 angles for 91 views"):
        scan = recon.open_scan(folder / "tiffs", angles=folder / "angles.txt")
        tiffs = recon.reconstruct(folder / "tiffs", **frames, **options)
        options |= {"values": "transmission", "center": tiffs.center}
        mrc = recon.reconstruct(folder / "projections.mrc", **options)
    assert (scan.views, scan.rows, scan.columns) == (91, 135, 160)
    assert scan.angles[[0, -1]] == pytest.approx([-88.2, 91.8], abs=0.01)
    assert tiffs.center == pytest.approx(85.85, abs=0.75)
    # The MRC's transmissions differ from those that this flat and dark give by up to 0.02.
    assert relative_error(mrc.volume, tiffs.volume) < 0.08


def test_diads_nexus(data):
    scan = recon.open_scan(data / "diad-nexus/k11-18014.nxs")
    assert (scan.views, scan.rows, scan.columns) == (3001, 22, 26)
    assert (scan.flats, scan.darks) == (100, 100)
    assert scan.angles[[0, -1]] == pytest.approx([89.995, 269.995], abs=1e-3)


def test_a_bitshuffled_frame(data, device):
    path = data / "detector-frame/bitshuffle.h5"
    with gdsbatch.open(path, "/entry/data/data", device=device) as frames, h5py.File(path) as file:
        assert frames[0, 1372, 613] == 922
        np.testing.assert_array_equal(gdsbatch.to_numpy(frames[0]), file["entry/data/data"][0])


@pytest.mark.parametrize(
    ("name", "lost"), [("24888.nxs", "24888"), ("Therm_6_2.nxs", "_000001.h5")]
)
def test_incomplete_files_name_what_is_missing(data, name, lost):
    with pytest.raises(InputError) as refusal:
        recon.reconstruct(data / "incomplete" / name, angles="0:180", flat_value=1)
    assert lost in str(refusal.value).replace(name, "")


LEGO = "nikon/Lego_alignment test_1 [2023-10-18 11.22.08]"
LUMBAR = "bruker/MML0514A_gg_lumbar1_al_26.8um_2k_.log"


@pytest.mark.parametrize(
    ("name", "views", "arc", "distances"),
    [
        (LEGO, 1570, 361, (33.97571, 679.5143)),
        ("nikon/example.xtekct", 2512, 360, (392.0726, 967.3210)),
        ("bruker/DRP_P21_3.log", 471, 188, (200.709, 270.98833)),
        (LUMBAR, 1200, 239.8, (197.738, 364)),
    ],
)
def test_scanners_settings_without_their_frames(data, name, views, arc, distances):
    facts = json.loads(run_here("recon", "info", data / name, "--json").stdout)
    assert facts["views"] == views
    assert abs(facts["last_angle"] - facts["first_angle"]) == pytest.approx(arc, abs=0.5)
    assert (facts["source_to_axis"], facts["source_to_detector"]) == pytest.approx(distances)
    with pytest.raises(InputError, match=r"frames of .* are missing"):
        recon.reconstruct(data / name)
