"""Previews of what a slice is made from, grids, and sweeps of ranges and coefficients."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import recon
from tests.commands import refusal
from tests.truth import counts_scan, relative_error, write_scan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SCAN, CENTER = counts_scan(40, 5, 48, 24.25, "u2"), {"center": 24.25}


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return write_scan(tmp_path_factory.mktemp("scan") / "scan.h5", **SCAN)


def test_views_sinograms_and_the_flat(scan, device):
    dark = SCAN["data_dark"].mean(axis=0)
    flat = SCAN["data_white"].mean(axis=0) - dark
    attenuation = -np.log((SCAN["data"] - dark) / flat)
    views, rows, flats = (
        recon.preview(scan, show=each, device=device) for each in ("view", "sinogram", "flat")
    )
    assert views.labels == ["view 5", "view 15", "view 25", "view 35"]
    assert relative_error(views.images, attenuation[5::10]) < 1e-5
    assert relative_error(rows.images, attenuation.swapaxes(0, 1)) < 1e-5
    assert relative_error(flats.images, [flat]) < 1e-6


def test_a_swept_sinogram_shows_the_correction(scan):
    plain, hardened = recon.preview(scan, show="sinogram", sweep="beam-hardening=0,0.5").images
    assert relative_error(hardened, plain + 0.5 * plain**2) < 1e-6


def test_the_grey_window_is_the_one_given(scan):
    def white(window):
        png = recon.preview(scan, output_range=window, slices="2:3", **CENTER).png
        return (np.array(Image.open(io.BytesIO(png)))[70:] == 255).mean()

    assert white("-1:-0.5") > 0.9 > 0.05 > white("0:1")


@pytest.mark.parametrize(("sweep", "name", "values"), [
    ("views=0:40,0:40:2", "views", ["0:40", "0:40:2"]),
    ("views=0:9,20:40;0:30", "views", ["0:9,20:40", "0:30"]),
    ("beam-hardening=0:0.3:0.2", "beam_hardening", ["1,0", "1,0.2"]),
    ("beam-hardening=1,0.1;0.9,0.2,0.1", "beam_hardening", ["1,0.1", "0.9,0.2,0.1"]),
])  # fmt: skip
def test_sweeps_of_ranges_and_coefficients(scan, sweep, name, values):
    expected = [recon.reconstruct(scan, **CENTER, **{name: each}).volume[2] for each in values]
    assert relative_error(recon.preview(scan, sweep=sweep, **CENTER).images, expected) < 1e-5


def test_two_sweeps_make_a_grid(scan, tmp_path, command):
    flags = "--sweep", "filter=ramp,hann", "--sweep", "center=23:26", "--json"
    ended = command("recon", "preview", scan, "-o", tmp_path / "a.png", *flags)
    grid = recon.preview(scan, sweep={"filter": ["ramp", "hann"], "center": [23, 24, 25]})
    assert json.loads(ended.stdout)["labels"] == grid.labels
    assert grid.labels[3] == "filter hann, center 23"
    assert (
        relative_error(grid.images[3], recon.reconstruct(scan, filter="hann", center=23).volume[2])
        < 1e-5
    )
    with refusal("two different ones"):
        recon.preview(scan, sweep=["center=1,2", "center=3,4"])
