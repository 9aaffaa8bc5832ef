"""Finding settings by looking: previews, the widget, and life in a notebook."""

import gc
import json
import os
import threading
import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

import gdsbatch
import recon
from gdsbatch.runtime.device import choose_device
from tests.commands import refusal
from tests.truth import counts_scan, relative_error, write_scan

PHASE = {"phase": "paganin", "energy": 25, "pixel_size": "2um", "propagation_distance": 50}


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    return write_scan(tmp_path_factory.mktemp("scan") / "<b>.h5", **counts_scan(rows=200))


def slice_of(scan, number, **options):
    return recon.reconstruct(scan, slices=slice(number, number + 1), **options).volume[0]


def test_a_few_slices_are_the_volumes_own(scan, tmp_path, device):
    made = recon.preview(scan, tmp_path / "a.png", center=33.25, device=device)
    assert made.labels == ["slice 25", "slice 75", "slice 125", "slice 175"]
    assert relative_error(made.images[2], slice_of(scan, 125, center=33.25)) < 1e-5
    assert made._repr_png_() == (tmp_path / "a.png").read_bytes()
    assert np.array(Image.open(tmp_path / "a.png")).std() > 30


def test_only_the_rows_needed_are_read(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((8, 512, 1024), "f4"))
    made = recon.preview(tmp_path / "a.npy", angles="0:180", flat_value=1, center=500, size=32)
    assert made.bytes_read <= 4 * 8 * 2 * 4096


@pytest.mark.parametrize(
    ("sweep", "values", "options"),
    [
        ("center=32:34:0.5", [32, 32.5, 33, 33.5], {}),
        ("filter=ramp,hann", ["ramp", "hann"], {}),
        ("bin=1:3", [1, 2], {}),
        ("delta-beta=20,5", [20, 5], PHASE),
        ("detector_roll=2,-1", [2, -1], {}),
    ],
)
def test_a_sweep_equals_separate_runs_and_reads_once(scan, device, sweep, values, options):
    options, name = options | {"center": 33.25, "device": device}, sweep.split("=")[0]
    name = name.replace("-", "_")
    made = recon.preview(scan, sweep=sweep, **options)
    assert made.labels == [f"{name} {value}" for value in values]
    for value, image in zip(values, made.images, strict=True):
        middle = 50 if (name, value) == ("bin", 2) else 100
        assert relative_error(image, slice_of(scan, middle, **options | {name: value})) < 1e-4
    thrice = recon.preview(scan, sweep=(name, values * 3), **options)
    assert thrice.bytes_read == made.bytes_read


def test_the_command_writes_a_labelled_stack(scan, tmp_path, command):
    arguments = "recon", "preview", scan, "-o", tmp_path / "a.tif", "--sweep", "center=33:35"
    assert json.loads(command(*arguments, "--json").stdout)["labels"] == ["center 33", "center 34"]
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        assert file.imagej_metadata["Labels"] == ["center 33", "center 34"]
        assert relative_error(file.asarray()[1], slice_of(scan, 100, center=34)) < 1e-5
    assert "--overwrite" in command(*arguments).stderr


@pytest.mark.parametrize(
    "sweep", ["center", "center=3:1", "center=1:2:0", "center=0:1e9", "centre=1:3", "filter=a,b"]
)
def test_a_bad_sweep_is_refused(scan, sweep):
    with refusal(r"--sweep|did you mean center|--filter"):
        recon.preview(scan, sweep=sweep)


def test_the_widget_hands_back_the_settings_of_its_image(scan, tmp_path, device):
    tuner = recon.tune(scan, sliders={"delta_beta": "10:50:10"}, device=device, **PHASE)
    assert tuner.options["center"] == pytest.approx(33.25, abs=0.2)
    before = tuner.picture.value
    tuner.controls["center"].value = 35.5
    tuner.controls["filter"].value = "hann"
    tuner.controls["delta_beta"].value = 20
    tuner.slice.value = 7
    assert tuner.picture.value != before
    assert (tuner.options["center"], tuner.options["delta_beta"]) == (35.5, 20)
    (tmp_path / "a.toml").write_text(tuner.toml)
    for options in (tuner.options, {"config": tmp_path / "a.toml"}):
        assert relative_error(gdsbatch.to_numpy(tuner.image), slice_of(scan, 7, **options)) < 1e-4


def test_rich_displays_keep_names_as_text(scan):
    result = recon.reconstruct(scan, scan.with_name("<i>.h5"), center=33, dry_run=True)
    with gdsbatch.open(scan) as frames:
        plan = frames.plan([np.s_[:, 3]])
    pages = [each._repr_html_() for each in (recon.open_scan(scan), result, plan)]
    assert "&lt;b&gt;.h5" in pages[0]
    assert "&lt;i&gt;.h5" in pages[1]
    assert f">{plan.requests}<" in pages[2]


@pytest.mark.parametrize("name", [None, "out.h5"])
def test_an_interrupt_frees_everything(scan, tmp_path, device, name):
    def interrupt(block, rows):
        if rows.start:
            raise KeyboardInterrupt
        return block

    def held():
        pool = choose_device(device).xp.get_default_memory_pool() if device == "cuda" else None
        threads = [t for t in threading.enumerate() if t.name.startswith(("recon", "gdsbatch-w"))]
        return len(threads), len(os.listdir("/proc/self/fd")), pool and pool.total_bytes()

    output = name and tmp_path / name
    options = {"center": 33, "size": 200, "device": device}
    recon.reconstruct(scan, name and tmp_path / "warm.h5", **options)
    gc.collect()
    before = held()
    tracemalloc.start()
    try:
        # As in a notebook, the error and its traceback live on.
        with pytest.raises(KeyboardInterrupt) as kept:
            recon.reconstruct(scan, output, steps=[recon.Step(interrupt)], **options)
        now, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept.value.__traceback__
    assert now < max(peak / 20, 500_000)
    assert all((a or 0) <= (b or 0) for a, b in zip(held(), before, strict=True))
