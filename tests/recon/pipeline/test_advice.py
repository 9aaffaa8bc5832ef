"""Refusals and warnings whose advice must be right."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import recon
from gdsbatch import InputError
from tests.commands import limit_named_by
from tests.truth import counts_scan, sinogram, write_scan

CONE = {"source_to_axis": 300, "source_to_detector": 600, "pixel_size": 1, "angles": "0:360"}


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder, datasets = tmp_path_factory.mktemp("scans"), counts_scan(60, 20, 65, dtype="u2")
    chunks = {"chunks": (1, 20, 65), "compression": "gzip"}
    return [
        write_scan(folder / "plain.h5", **datasets),
        write_scan(folder / "gzip.h5", storage=chunks, **datasets),
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=10)
@given(
    number=st.integers(0, 1),
    limit=st.sampled_from([1, 8, 32, 64, 100]),
    task=st.sampled_from(["array", "file", "center", "preview"]),
    options=st.sampled_from([{}, CONE, {"detector_roll": 2}]),
    more=st.fixed_dictionaries({}, optional={"center": st.just(33), "dtype": st.just("uint8")}),
)
def test_the_advised_limit_works(scans, tmp_path_factory, number, limit, task, options, more):
    scan, output = scans[number], tmp_path_factory.mktemp("out") / "a.zarr"

    def work(limit):
        common = {"memory_limit": limit, "device": "cpu", **options}
        if task == "center":
            recon.find_center(scan, **common)
        elif task == "preview":
            recon.preview(scan, center=33, **common)
        else:
            recon.reconstruct(scan, output if task == "file" else None, **common, **more)

    try:
        work(limit << 10)
    except InputError as refused:
        assert f"limit of {limit}KiB" in str(refused)
        work(limit_named_by(refused))


@pytest.mark.parametrize("arc", [220, 350])
def test_an_offset_axis_without_a_full_turn_is_named(arc):
    angles = np.arange(0, arc, 2.0)
    views = sinogram(angles, 64, center=12, radius=10)
    with pytest.warns(UserWarning, match=rf"offset scan.* only {arc} of the 360"):
        recon.fbp(views, angles, center=12)
    recon.fbp(views, angles, center=12, offset_scan="off")


@pytest.mark.parametrize("flag", ["--arc", "--counts", "--center", "--pixel-size"])
@pytest.mark.parametrize("value", ["nan", "inf", "1e999m"])
def test_simulate_refuses_what_is_not_a_number(command, tmp_path, flag, value):
    done = command("recon", "simulate", "-o", tmp_path / "a.h5", flag, value)
    assert done.returncode == 2
    assert flag in done.stderr
