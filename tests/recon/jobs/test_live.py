"""Scans that are still being written, by another process or into a folder."""

import importlib
import itertools
import json
import logging
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import tifffile
import zarr

import gdsbatch
import recon
from gdsbatch import Error
from gdsbatch.formats.hdf5 import datasets
from gdsbatch.toolkit import open_layout
from recon.app import pictures
from recon.jobs.batch import watching
from recon.scans.growing import Samples
from recon.scans.stacks import Stack
from tests.commands import refusal
from tests.events import wait_until
from tests.recon.jobs.stopping import names_in
from tests.truth import counts_scan, read_volume, relative_error, write_scan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VIEWS, CENTER = 60, {"center": 24.25}
SCAN = counts_scan(VIEWS, 6, 48, 24.25, "u2")


def expected(count=VIEWS):
    frames = {"flats": SCAN["data_white"], "darks": SCAN["data_dark"]}
    scan = recon.Scan(SCAN["data"][:count], SCAN["theta"][:count], **frames)
    return recon.reconstruct(scan, **CENTER).volume


def _write_swmr(path, kind, pipe):
    """Each number that it is sent is how many views there should then be."""
    with h5py.File(path, "w", libver="latest") as file:
        for name in ("data_white", "data_dark"):
            file[f"exchange/{name}"] = SCAN[name]
        shape, depth = SCAN["data"].shape, 4 if kind in ("gzip", "set aside") else 1
        data = file.create_dataset(
            "exchange/data", (VIEWS * (kind == "set aside"), *shape[1:]), "u2",
            maxshape=(None, *shape[1:]), chunks=(depth, *shape[1:]),
            compression="gzip" if kind == "gzip" else None,
        )  # fmt: skip
        listed = SCAN["theta"][: 0 if kind == "growing angles" else None]
        theta = file.create_dataset("exchange/theta", data=listed, maxshape=(None,), chunks=(64,))
        theta.attrs["units"], file.swmr_mode, done = "degrees", True, 0
        while count := pipe.recv():
            data.resize(max(count, len(data)), axis=0)
            data[done:count], done = SCAN["data"][done:count], count
            theta.resize((max(count, len(theta)),))
            theta[:count] = SCAN["theta"][:count]
            file.flush()
            pipe.send(count)
    pipe.send(0)


@pytest.fixture
def swmr(children, tmp_path):
    """`swmr(kind)` starts a writer, and gives the function that makes it write."""
    started = []

    def start(kind="listed"):
        ours, theirs = children.Pipe()
        started.append(
            children.Process(target=_write_swmr, args=(tmp_path / "live.h5", kind, theirs))
        )
        started[-1].start()
        return lambda count: (ours.send(count), ours.recv())

    yield start
    for child in started:
        child.kill()


@contextmanager
def following(caplog, *arguments, **options):
    """Gives the job's future, and a function that waits until it has seen so many views."""
    with caplog.at_level(logging.INFO, "recon"), ThreadPoolExecutor(1) as thread:
        job = thread.submit(
            recon.reconstruct, *arguments, follow=True, **{"idle": 20} | CENTER | options
        )
        yield job, lambda n: wait_until(lambda: f"following: {n} of" in caplog.text or job.done())


@pytest.mark.parametrize("kind", ["listed", "gzip", "set aside", "growing angles"])
def test_the_views_so_far_of_an_open_file(swmr, tmp_path, kind):
    write, path = swmr(kind), tmp_path / "live.h5"
    write(41)
    with gdsbatch.open(path, device="cpu") as array:
        np.testing.assert_array_equal(array[40], SCAN["data"][40])
    if kind != "growing angles":
        with refusal("--allow-incomplete|never written"):
            recon.reconstruct(path, **CENTER)

    def grow(block, rows):
        write(50)
        return block

    result = recon.reconstruct(path, allow_incomplete=True, steps=[recon.Step(grow)], **CENTER)
    assert relative_error(result.volume, expected(41)) < 1e-5


@pytest.mark.parametrize("kind", ["listed", "gzip", "set aside"])
def test_a_followed_file_ends_at_its_count_though_it_stays_open(
    swmr, tmp_path, caplog, device, kind
):
    write = swmr(kind)
    with following(caplog, tmp_path / "live.h5", tmp_path / "out.h5", device=device) as (job, seen):
        for count in (1, 22, 59):
            write(count)
            seen(count)
        assert not job.done()
        write(VIEWS)
        assert not any("has not changed" in note for note in job.result().notes)
    assert relative_error(read_volume(tmp_path / "out.h5"), expected()) < 1e-5


def test_a_followed_preview_draws_a_sheet_while_it_waits(
    swmr, tmp_path, caplog, monkeypatch, device
):
    draw, sheets, write = pictures.sheet_of_one, [], swmr()
    monkeypatch.setattr(pictures, "sheet_of_one", lambda image: sheets.append(draw(image)))
    with caplog.at_level(logging.INFO, "recon"), ThreadPoolExecutor(1) as thread:
        options = {"follow": True, "idle": 20, "slices": "2:3", "device": device} | CENTER
        job = thread.submit(recon.preview, tmp_path / "live.h5", **options)
        for count in (1, 40, VIEWS):
            write(count)
            wait_until(lambda n=count: f"following: {n} of" in caplog.text)
        assert relative_error(job.result().images[0], expected()[2]) < 1e-5
    assert [sheet[1:4] for sheet in sheets] == [b"PNG"]


def test_one_slice_is_tried_while_waiting_and_its_failure_costs_nothing(
    swmr, tmp_path, caplog, monkeypatch
):
    def failing(request, _):
        tried.append((len(request.slices), len(request.selection.views)))
        raise ZeroDivisionError

    write, tried = swmr(), []
    monkeypatch.setattr("recon.jobs.following.reconstruct_in_memory", failing)
    with following(caplog, tmp_path / "live.h5") as (job, seen):
        for count in (5, 40, 50):
            write(count)
            seen(count)
        write(VIEWS)
        assert relative_error(job.result().volume, expected()) < 1e-5
    assert tried == [(1, 40)]


def test_a_followed_scan_is_read_while_it_grows(swmr, tmp_path, caplog, monkeypatch):
    write, asked, index = swmr(), [], Stack.index
    # The check of the geometry reads a few views of its own.
    monkeypatch.setattr("recon.pipeline.resolving.check_views", lambda *_: None)
    write(10)
    with following(caplog, tmp_path / "live.h5") as (job, seen):
        seen(10)
        write(VIEWS)
        seen(VIEWS)
        monkeypatch.setattr(
            "recon.scans.stacks.Stack.index",
            lambda s, key: asked.append(len(key[0])) or index(s, key),
        )
        volume = job.result().volume
    assert 0 < max(asked) < VIEWS
    assert relative_error(volume, expected()) < 1e-5


@pytest.mark.parametrize(("kind", "count", "message"), [
    ("listed", 40, "60 angles for 40 views"),
    ("set aside", 58, "only 58 of its 60 frames"),
    ("growing angles", 40, "cover 120 of the 180 degrees"),
])  # fmt: skip
def test_a_writer_that_stalls_leaves_no_volume(swmr, tmp_path, kind, count, message):
    swmr(kind)(count)
    options = CENTER | {"follow": True, "idle": 0.1}
    with pytest.raises(Error, match=f"has not changed for 0.1 s.*{message}"):
        recon.reconstruct(tmp_path / "live.h5", tmp_path / "out.h5", **options)
    assert names_in(tmp_path) == ["live.h5"]
    partial = recon.reconstruct(tmp_path / "live.h5", allow_incomplete=True, **options)
    assert relative_error(partial.volume, expected(count)) < 1e-5


def test_with_no_count_it_ends_once_the_arc_is_covered_and_nothing_comes(swmr, tmp_path):
    swmr("growing angles")(VIEWS)
    result = recon.reconstruct(tmp_path / "live.h5", follow=True, idle=0.1, **CENTER)
    assert relative_error(result.volume, expected()) < 1e-5


def test_a_rewritten_file_ends_the_job(swmr, tmp_path, caplog):
    write, path = swmr(), tmp_path / "live.h5"
    write(30)
    write(0)
    with following(caplog, path, tmp_path / "out.h5") as (job, seen):
        seen(30)
        write_scan(tmp_path / "other.h5", **SCAN | {"data": SCAN["data"][::-1]})
        path.write_bytes((tmp_path / "other.h5").read_bytes())
        with pytest.raises(Error, match="rewritten"):
            job.result()
    assert names_in(tmp_path) == ["live.h5", "other.h5"]


@pytest.mark.parametrize(("follow", "moment"), [(False, 1), (True, 1), (True, 2)])
def test_a_file_rewritten_just_before_it_is_sampled_is_read_as_it_now_is(
    swmr, tmp_path, monkeypatch, follow, moment
):
    """A follower samples once when it opens the file, and once for itself."""
    write, path, add, calls = swmr(), tmp_path / "live.h5", Samples.add, itertools.count(1)
    write(30)
    write(0)
    whole = write_scan(tmp_path / "other.h5", **SCAN).read_bytes()

    def add_late(*arguments):
        if next(calls) == moment:
            path.write_bytes(whole)
        add(*arguments)

    monkeypatch.setattr(Samples, "add", add_late)
    mode = {"follow": True, "idle": 0.1} if follow else {"allow_incomplete": True}
    volume = recon.reconstruct(path, **mode, **CENTER).volume
    assert relative_error(volume, expected()) < 1e-5


def test_a_file_rewritten_after_it_was_opened_is_refused_with_further_options_too(swmr, tmp_path):
    write, path = swmr(), tmp_path / "live.h5"
    write(30)
    write(0)
    scan = recon.open_scan(path, allow_incomplete=True)
    path.write_bytes(write_scan(tmp_path / "other.h5", **SCAN).read_bytes())
    with pytest.raises(Error, match="changed after it was opened"):
        recon.reconstruct(scan, pixel_size="2um", **CENTER)


def replace_before(monkeypatch, step, path, other):
    """Put the file `other` in the place of `path`, just before this function's first call."""
    module, name = step.rsplit(".", 1)
    function = getattr(importlib.import_module(module), name)

    def replacing(*arguments):
        if other.exists():
            other.replace(path)
        return function(*arguments)

    monkeypatch.setattr(step, replacing)


def test_a_file_replaced_while_it_is_opened_gives_its_views_their_own_angles(tmp_path, monkeypatch):
    path = write_scan(tmp_path / "a.h5", **SCAN | {"theta": SCAN["theta"] + 90})
    other = write_scan(tmp_path / "other.h5", **SCAN)
    replace_before(monkeypatch, "recon.scans.readers.data_exchange.open_stacks", path, other)
    assert relative_error(recon.reconstruct(path, **CENTER).volume, expected()) < 1e-5


def test_a_file_replaced_after_its_header_is_read_counts_as_changed(tmp_path, monkeypatch):
    np.save(path := tmp_path / "flats.npy", SCAN["data_white"])
    np.save(other := tmp_path / "other.npy", SCAN["data_white"].astype("f4"))
    replace_before(monkeypatch, "gdsbatch.formats.flat._contiguous", path, other)
    stale, fresh = open_layout(path), open_layout(path)
    assert (stale.dtype, stale.files[0].is_unchanged()) == ("u2", False)
    assert (fresh.dtype, fresh.files[0].is_unchanged()) == ("f4", True)


def test_so_does_a_source_of_a_virtual_dataset(tmp_path, monkeypatch):
    _write_behind_a_master(path := tmp_path / "a.h5", SCAN["data"])
    other = write_scan(tmp_path / "other.h5", data=SCAN["data"] + 1)
    open_file = datasets.open_file

    def open_and_replace(source):
        file = open_file(source)
        other.replace(source)
        return file

    monkeypatch.setattr(datasets, "open_file", open_and_replace)
    assert [file.is_unchanged() for file in open_layout(path).files] == [True, False]


def test_so_does_the_metadata_of_a_zarr_array(tmp_path, monkeypatch):
    zarr.create_array(path := tmp_path / "a.zarr", shape=(2, 3, 4), dtype="u2")
    zarr.create_array(other := tmp_path / "other.zarr", shape=(2, 3, 4), dtype="f4")
    step = "gdsbatch.formats.zarr._stored_files"
    replace_before(monkeypatch, step, path / "zarr.json", other / "zarr.json")
    stale = open_layout(path)
    assert (stale.dtype, stale.files[-1].is_unchanged()) == ("u2", False)


def _write_deep_chunks(path, views):
    """Its only chunk is compressed and not yet full, so no sample of it would stay the same."""
    write_scan(path, **{name: SCAN[name] for name in SCAN.keys() - {"data"}})
    with h5py.File(path, "r+") as file:
        shape = views.shape[1:]
        options = {"maxshape": (None, *shape), "chunks": (64, *shape), "compression": "gzip"}
        file.create_dataset("exchange/data", data=views, **options)


def _write_behind_a_master(path, views):
    """The master is written once, and the file of the views has room for them all."""
    source, data = path.with_name("views.h5"), np.zeros_like(SCAN["data"])
    data[: len(views)] = views
    write_scan(source, data=data)
    if not path.exists():
        layout = h5py.VirtualLayout(data.shape, data.dtype)
        layout[:] = h5py.VirtualSource(source, "exchange/data", data.shape)
        write_scan(path, **{name: SCAN[name] for name in SCAN.keys() - {"data"}})
        with h5py.File(path, "r+") as file:
            file.create_virtual_dataset("exchange/data", layout)


@pytest.mark.parametrize("write", [_write_deep_chunks, _write_behind_a_master])
def test_views_that_were_not_sampled_are_not_kept_from_before_a_rewrite(
    tmp_path, monkeypatch, write
):
    path = tmp_path / "live.h5"
    write(path, SCAN["data"][20:])
    steps = iter([lambda: write(path, SCAN["data"])])
    pause = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: next(steps, list)())
    monkeypatch.setattr("recon.jobs.following.time", pause)
    volume = recon.reconstruct(path, follow=True, idle=0.1, **CENTER).volume
    assert relative_error(volume, expected()) < 1e-5


def test_frames_that_change_during_the_run_are_no_growth(tmp_path):
    path = write_scan(tmp_path / "a.h5", **SCAN)

    def rewrite(block, rows):
        with h5py.File(path, "r+") as file:
            file["exchange/data"][20] += 1
        return block

    with pytest.raises(Error, match="changed after it was opened"):
        recon.reconstruct(path, allow_incomplete=True, steps=[recon.Step(rewrite)], **CENTER)


def test_an_unfinished_nxtomo(tmp_path):
    frames = np.concatenate([SCAN[name] for name in ("data_dark", "data_white", "data")])
    with h5py.File(tmp_path / "a.nxs", "w") as file:
        file["entry/instrument/detector/data"] = frames[:46]
        file["entry/instrument/detector/image_key"] = np.repeat([2, 1, 0], [3, 3, VIEWS])
        file["entry/sample/rotation_angle"] = np.r_[np.zeros(6), SCAN["theta"]]
        file["entry/sample/rotation_angle"].attrs["units"] = "degree"
    result = recon.reconstruct(tmp_path / "a.nxs", allow_incomplete=True, **CENTER)
    assert relative_error(result.volume, expected(40)) < 1e-5
    assert "40 of the 60 views are written so far" in result.notes


def write_frames(folder, numbers):
    folder.mkdir(exist_ok=True)
    for kind, name in (("flat", "data_white"), ("dark", "data_dark")):
        if not (folder / f"{kind}_0.tif").exists():
            tifffile.imwrite(folder / f"{kind}_0.tif", SCAN[name][0])
    for number in numbers:
        tifffile.imwrite(folder / f"p_{number:03d}.tif", SCAN["data"][number])


def test_a_followed_folder_never_takes_half_a_frame(tmp_path, caplog):
    folder, angles = tmp_path / "frames", tmp_path / "angles.txt"
    np.savetxt(angles, SCAN["theta"])
    write_frames(tmp_path / "whole", [10])
    with following(caplog, folder, angles=angles) as (job, seen):
        write_frames(folder, range(10))
        # One file has its room but not yet its values, and another is cut short.
        tifffile.imwrite(folder / "p_010.tif", 0 * SCAN["data"][0] + 1)
        write_frames(folder, [*range(11, 30), 31])
        (folder / "p_030.tif").write_bytes((folder / "p_029.tif").read_bytes()[:400])
        seen(30)
        with open(folder / "p_010.tif", "r+b") as file:
            file.write((tmp_path / "whole" / "p_010.tif").read_bytes())
        write_frames(folder, range(30, VIEWS))
        assert relative_error(job.result().volume, expected()) < 1e-5


@pytest.mark.parametrize("count", [VIEWS, 45])
def test_a_range_of_angles_is_trusted_only_if_the_views_close(tmp_path, count):
    write_frames(tmp_path / "frames", range(count))
    options = CENTER | {"angles": "0:180", "follow": True, "idle": 0.1}
    if count == VIEWS:
        assert (
            relative_error(recon.reconstruct(tmp_path / "frames", **options).volume, expected())
            < 1e-5
        )
        return
    with pytest.raises(Error, match="does not count the views"):
        recon.reconstruct(tmp_path / "frames", **options)


def test_a_watching_batch_takes_each_scan_once_it_is_whole(swmr, tmp_path, command, monkeypatch):
    monkeypatch.setattr(watching, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(watching, "REST_SECONDS", 0.05)
    write, out = swmr("growing angles"), tmp_path / "out"
    write(VIEWS - 1)
    write_scan(tmp_path / "first.h5", **SCAN)
    write_scan(tmp_path / "aborted.h5", **SCAN | {"data": SCAN["data"][:9]})

    def go_on():
        wait_until((out / "first.h5").exists)
        write(VIEWS)
        write(0)
        shutil.copy(tmp_path / "first.h5", tmp_path / "later.h5")

    (thread := threading.Thread(target=go_on)).start()
    flags = "--watch", "--idle", 1.5, "--center", 24.25, "--json"
    ended = command("recon", "batch", tmp_path, "-o", out, *flags)
    thread.join()
    rows = {os.path.basename(row["scan"]): row for row in json.loads(ended.stdout)["scans"]}
    assert (ended.returncode, rows.pop("aborted.h5")["status"]) == (1, "failed")
    assert sorted(rows) == ["first.h5", "later.h5", "live.h5"]
    for name in rows:
        assert relative_error(read_volume(out / name), expected()) < 1e-5


def test_a_batch_shares_a_centre_and_a_range_also_when_it_is_run_again(tmp_path, command):
    for name, center, power in (("a", 24, 1), ("b", 24.5, 2), ("c", 30, 1)):
        datasets = counts_scan(VIEWS, 2, 48, center)
        light = (datasets["data"] / datasets["data_white"][0]) ** power
        write_scan(tmp_path / f"{name}.h5", data=light, theta=datasets["theta"])
    flags = "-o", tmp_path / "out", "--values", "transmission", "--dtype", "uint8", "--json"

    def batch():
        ended = command(
            "recon", "batch", tmp_path / "*.h5", *flags, "--share", "center,output-range"
        )
        return json.loads(ended.stdout)["scans"]

    results = [row["result"] for row in batch()]
    assert len({(each["center"], *each["output_range"]) for each in results}) == 1
    assert results[0]["center"] == pytest.approx(24.5, abs=0.3)
    assert max(each["clipped_fraction"] for each in results) < 1e-3
    shutil.copy(tmp_path / "c.h5", tmp_path / "d.h5")
    rows = batch()
    assert [row["status"] for row in rows] == ["skipped"] * 3 + ["done"]
    assert rows[-1]["result"]["center"] == results[0]["center"]
