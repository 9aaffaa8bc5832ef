"""Finding settings by looking: previews, and what a notebook shows of results."""

import gc
import io
import json
import os
import re
import threading
import tracemalloc

import numpy as np
import pytest
import tifffile
from PIL import Image

import gdsbatch
import recon
from gdsbatch.runtime.device import choose_device
from recon.app import pictures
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


@pytest.mark.parametrize("name", ["flats", "darks"])
def test_each_swept_array_gives_its_own_image(name):
    stored = counts_scan(rows=1)
    own = {"flats": stored["data_white"], "darks": stored["data_dark"]}
    scan = recon.Scan(stored["data"], stored["theta"], **own, center=33.25)
    values = [own[name], own[name] * 1.3]
    made = recon.preview(scan, sweep=(name, values))
    assert made.labels == [f"{name} array 1", f"{name} array 2"]
    assert relative_error(*made.images) > 1e-3
    for value, image in zip(values, made.images, strict=True):
        assert relative_error(image, slice_of(scan, 0, **{name: value})) < 1e-5


def test_a_warning_is_not_repeated_for_every_image(scan):
    with pytest.warns(UserWarning, match="arc are missing") as shown:
        made = recon.preview(scan, center=33.25, sweep=("views", ["0:50", "0:60", "0:70"]))
    assert made.labels == ["views 0:50", "views 0:60", "views 0:70"]
    assert (len(shown), len(made.warnings)) == (1, 3)


def test_a_sweep_may_include_the_default(scan):
    made = recon.preview(scan, sweep=("center", ["auto", 30, 31]))
    assert made.labels[0] == "center auto"
    assert relative_error(made.images[0], slice_of(scan, 100)) < 1e-5


@pytest.mark.parametrize("count", [1, 4, 12, 13, 40, 256])
def test_a_sheet_is_narrow_enough_for_a_notebook_to_show_it_unshrunk(count):
    layout = pictures.SheetLayout.for_images(count)
    tile = pictures.tile_of(np.eye(40, dtype="f4"), "/a/long/path" * 30, (0.5, 0.5), layout)
    sheet = pictures.contact_sheet([tile] * count, layout, "caf\udce9\n" * 100, "1/mm")
    assert Image.open(io.BytesIO(sheet)).width <= 1000


def _disc(y, x, radius):
    down, across = np.ogrid[:512, :512]
    return np.hypot(down - y, across - x) < radius


@pytest.mark.parametrize(
    ("sample", "clutter"),
    [
        (_disc(120, 400, 20), 0),
        (_disc(256, 490, 15), 0),
        (_disc(30, 30, 20), 0),
        (_disc(256, 256, 245) & ~_disc(256, 256, 232), 0),
        # A ring in the air, dark beside bright, and stronger than the sample.
        (
            _disc(380, 140, 50),
            3.0 * _disc(256, 256, 26) - 6.0 * _disc(256, 256, 24) + 3.0 * _disc(256, 256, 22),
        ),
    ],
    ids=["small", "at the rim", "in a corner", "a tube", "beside a ring"],
)
def test_the_detail_shows_the_sample_and_not_air(sample, clutter):
    image = sample + clutter + np.random.default_rng(0).normal(0, 2, sample.shape)
    y, x = (int(512 * fraction) for fraction in pictures.busiest_place(image))
    assert (sample & _disc(y, x, 20)).any()


def test_the_detail_avoids_the_rim_of_a_sample_wider_than_the_detector():
    image = 1 + 0.1 * _disc(300, 200, 15) + 3.0 * (_disc(256, 256, 256) & ~_disc(256, 256, 248))
    place = 512 * np.array(pictures.busiest_place(image))
    assert np.abs(place - (300, 200)).max() < 20


def test_each_of_a_few_slices_has_its_own_detail(monkeypatch):
    angles, columns = np.radians(np.arange(0, 180, 2))[:, None], np.arange(128) - 63.5
    rods = [np.sqrt(np.maximum(64 - (columns - x * np.cos(angles)) ** 2, 0)) for x in (-40, 40)]
    scan = recon.Scan(np.stack(rods, axis=1) / 20, "0:180", values="attenuation", center=63.5)
    tiles = []
    monkeypatch.setattr(pictures, "contact_sheet", lambda shown, *_: tiles.extend(shown))
    recon.preview(scan)
    assert [np.sum(tile.detail > 0.0125) > 100 for tile in tiles] == [True, True]


def test_a_result_shows_warnings_first_and_rounded_numbers_with_units(scan):
    options = {"pixel_size": 0.00065 + 1e-15, "dtype": "uint8", "output_range": (-1 / 3, 200 / 3)}
    with pytest.warns(UserWarning, match="arc"):
        result = recon.reconstruct(scan, center=100 / 3, slices="0:1", views="0:60", **options)
    page = result._repr_html_()
    assert page.index("arc are missing") < page.index("<table")
    assert all(text in page for text in ("0.65 µm", "-0.3333 to 66.67 (1/mm)", "column 33.333<"))
    assert not re.search(r"\.\d{5}", page)
    assert repr(result).startswith("warning: ")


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
