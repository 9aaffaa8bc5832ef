"""Jobs that are stopped, killed or failed, and run again."""

import errno
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import recon
from gdsbatch import InputError, StorageError
from gdsbatch.runtime.durable import draft_of
from recon import Step
from recon.jobs import checkpoints as recording
from tests.doubles import FAILED
from tests.truth import OUTPUTS, counts_scan, read_volume, relative_error, run, write_scan

ROWS = 300
# The limit makes slabs thin, so that a job has many moments to be stopped at.
OPTIONS = {"center": 16.25, "device": "cpu", "memory_limit": "760KiB"}
CONE = {"source_to_axis": 900, "source_to_detector": 1800, "pixel_size": 1, "angles": "0:360"}
every_format = pytest.mark.parametrize("name", OUTPUTS)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    datasets = counts_scan(views=40, rows=ROWS, columns=33, center=16.25, dtype="u2")
    return write_scan(tmp_path_factory.mktemp("scan") / "scan.h5", **datasets)


@pytest.fixture
def scan(original, tmp_path):
    return Path(shutil.copy(original, tmp_path))


@pytest.fixture(scope="module")
def expected(original):
    return recon.reconstruct(original, **OPTIONS).volume


class Trigger:
    """A step that changes nothing, and calls `action` with each block's rows."""

    def __init__(self, action=None):
        # In a list, so that it does not count as a part of the job.
        self.actions = [action] if action else []

    def __call__(self, block, rows):
        for action in self.actions:
            action(rows)
        return block


def attempt(scan, output, action=None, **options):
    return recon.reconstruct(scan, output, steps=[Step(Trigger(action))], **OPTIONS | options)


def interrupt(scan, output, at=150, **options):
    def stop(rows):
        if rows.stop > at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        attempt(scan, output, stop, **options)
    assert not output.exists()


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def _slowly(scan, output, log):
    def work(rows):
        time.sleep(0.05 * len(rows))
        with open(log, "a") as file:
            print(time.time(), rows.stop, file=file)

    attempt(scan, output, work)


@every_format
def test_killed_twenty_times(scan, expected, tmp_path, children, name):
    output, log, seeded = tmp_path / name, tmp_path / "log", random.Random(name)
    log.write_text("0 0\n")
    delays = [3.2, *(seeded.uniform(0, 0.9) for _ in range(19))]
    seeded.shuffle(delays)
    for delay in delays:
        child = children.Process(target=_slowly, args=(scan, output, log))
        child.start()
        # The long life counts from the first block, however slowly the child starts.
        while delay > 3 and child.is_alive() and log.read_text() == "0 0\n":
            time.sleep(0.02)
        time.sleep(delay)
        child.kill()
        killed = time.time()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        assert not output.exists()
        times, rows = np.loadtxt(log, ndmin=2).T
        log.write_text("0 0\n")
        assert attempt(scan, output, dry_run=True).slices_resumed >= rows[times < killed - 2].max()
    assert 0 < attempt(scan, output).slices_resumed < ROWS
    assert relative_error(read_volume(output), expected) < 1e-5
    assert names_in(tmp_path) == sorted(["log", name, "scan.h5"])


def _die_at_change(scan, output, count):
    """Die before this many renames and removals have been made."""
    changes = itertools.count()

    def watch(event, arguments):
        is_ours = str(arguments and arguments[0]).startswith(str(output))
        if event in ("os.rename", "os.remove", "os.rmdir") and is_ours and next(changes) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    attempt(scan, output, slices="0:2", overwrite=True)


@pytest.mark.parametrize("name", ["out.h5", "out"])
def test_killed_at_each_step_of_replacing_an_output(scan, expected, tmp_path, children, name):
    output, was_between_renames = tmp_path / name, False
    for count in itertools.count():
        old = attempt(scan, output, slices="0:2", filter="parzen", overwrite=True)
        old = read_volume(output)
        child = children.Process(target=_die_at_change, args=(scan, output, count))
        child.start()
        child.join()
        if output.exists():
            assert min(relative_error(read_volume(output), v) for v in (old, expected[:2])) < 1e-5
        was_between_renames |= not output.exists()
        attempt(scan, output, slices="0:2", overwrite=True)
        assert relative_error(read_volume(output), expected[:2]) < 1e-5
        assert names_in(tmp_path) == [name, "scan.h5"]
        if child.exitcode == 0:
            break
        assert child.exitcode == -signal.SIGKILL
    assert count > 3
    assert was_between_renames == (name == "out")


@every_format
@pytest.mark.parametrize("number", [errno.EIO, errno.ENOSPC], ids=["error", "full"])
def test_failed_writes_lose_only_their_own_slices(
    scan, expected, tmp_path, cufile_double, name, number
):
    output, seeded, done = tmp_path / name, random.Random(name), [0]
    for _ in range(20):
        writes, allowed = itertools.count(), seeded.randint(0, 2)
        cufile_double.fault = lambda opcode, *_, w=writes, a=allowed: (
            (FAILED, -number) if opcode and next(w) >= a else None
        )
        with pytest.raises(StorageError, match=f"offset .*{name}.*{os.strerror(number)}"):
            attempt(scan, output, engine="cufile")
        assert not output.exists()
        done.append(attempt(scan, output, dry_run=True).slices_resumed)
    assert done == sorted(done)
    assert attempt(scan, output, memory_limit=None).slices_resumed == done[-1] > 0
    assert relative_error(read_volume(output), expected) < 1e-5


@pytest.mark.parametrize("fate", ["kept", "deleted", "cut"])
def test_a_compressed_job_resumes_if_its_chunks_are_whole(scan, expected, tmp_path, fate):
    output, chunk = tmp_path / "out.zarr", tmp_path / "out.zarr.partial/1/c.7.0.0"
    interrupt(scan, output, 30, compress=True)
    with pytest.raises(InputError, match="--compress was True"):
        attempt(scan, output)
    draft_of(chunk).write_bytes(b"what a killed writer leaves")
    if fate == "deleted":
        chunk.unlink()
    elif fate == "cut":
        os.truncate(chunk, chunk.stat().st_size - 1)
    result = attempt(scan, output, compress=True, memory_limit=None)
    assert bool(result.slices_resumed) == (fate == "kept")
    assert relative_error(read_volume(output), expected) < 1e-5
    assert not list(output.rglob("*.tmp"))


def test_slices_whose_flush_failed_are_never_recorded(scan, expected, tmp_path, monkeypatch):
    output, fsync, state = tmp_path / "out.npy", os.fsync, {"row": 0}
    journal = tmp_path / "out.npy.journal"

    def fail_once(descriptor):
        is_data = os.readlink(f"/proc/self/fd/{descriptor}").endswith(".partial")
        if is_data and state["row"] > 100 and "done" not in state:
            state["done"] = json.loads(journal.read_text())["done"]
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        fsync(descriptor)

    monkeypatch.setattr(recording, "INTERVAL", 0.01)
    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(StorageError, match="flush"):
        attempt(scan, output, lambda rows: (state.update(row=rows.stop), time.sleep(0.01)))
    assert json.loads(journal.read_text())["done"] == state["done"]
    attempt(scan, output)
    assert relative_error(read_volume(output), expected) < 1e-5


@every_format
@pytest.mark.parametrize("fate", ["deleted", "replaced", "cut"])
def test_a_journal_vouches_only_for_its_own_partial(scan, expected, tmp_path, name, fate):
    output, partial = tmp_path / name, tmp_path / f"{name}.partial"
    interrupt(scan, output, 30)
    if fate == "cut":
        files = [partial, *sorted(partial.rglob("*"))] if partial.is_dir() else [partial]
        os.truncate(next(f for f in files if f.is_file() and f.suffix != ".json"), 500)
    else:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink()
    if fate == "replaced":
        interrupt(scan, tmp_path / f"other-{name}", 30, filter="hann")
        (tmp_path / f"other-{name}.partial").rename(partial)
    result = attempt(scan, output, memory_limit=None)
    assert result.slices_resumed == 0
    assert "begun again" in result.notes[-1]
    assert relative_error(read_volume(output), expected) < 1e-5


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"filter": "hann"}, "--filter was ramp, and is now hann"),
        ({"center": 17}, "--center was 16.25, and is now 17"),
        ({"slices": "0:200"}, "--slices was 0:300"),
        ({"angles": "0:181"}, "the angles"),
        ({"dark_value": 3}, "--dark-value"),
        ({"dtype": "float16"}, "--dtype"),
        ({}, "the input's projections"),
    ],
)
def test_another_job_is_refused_until_restart(scan, tmp_path, change, named):
    output = tmp_path / "out.h5"
    interrupt(scan, output, 30)
    if not change:
        with h5py.File(scan, "r+") as file:
            file["exchange/data"][3, 5] //= 2
    journal = (tmp_path / "out.h5.journal").read_bytes()
    with pytest.raises(InputError, match=f"{named}.*--restart"):
        attempt(scan, output, **change)
    assert (tmp_path / "out.h5.journal").read_bytes() == journal
    assert attempt(scan, output, restart=True, memory_limit=None, **change).slices_resumed == 0
    fresh = recon.reconstruct(scan, **OPTIONS | change | {"memory_limit": None}).volume
    assert relative_error(read_volume(output), fresh) < 1e-5


def test_a_changed_step_is_another_job(scan, tmp_path):
    def scaling(factor):
        def scale(block, rows):
            if rows.stop > 150:
                raise KeyboardInterrupt
            return block * factor

        return [Step(scale)]

    with pytest.raises(KeyboardInterrupt):
        recon.reconstruct(scan, tmp_path / "out.h5", steps=scaling(2), **OPTIONS)
    with pytest.raises(InputError, match="step 0 was"):
        recon.reconstruct(scan, tmp_path / "out.h5", steps=scaling(3), **OPTIONS)


def test_automatic_choices_and_findings_are_kept(scan, tmp_path, monkeypatch):
    with h5py.File(scan, "r+") as file:
        file["exchange/data"][3, 5, 7:9] = 0
    automatic = {"center": None, "dtype": "uint8", "memory_limit": "2MiB"}
    with pytest.warns(UserWarning, match="2 pixels"):
        whole = attempt(scan, tmp_path / "whole.npy", **automatic)
    interrupt(scan, tmp_path / "out.npy", at=280, **automatic)
    monkeypatch.delattr("recon.pipeline.job.locate_center")
    monkeypatch.delattr("recon.pipeline.job.span_of")
    with pytest.warns(UserWarning, match="2 pixels"):
        rest = attempt(scan, tmp_path / "out.npy", **automatic)
    assert rest.slices_resumed > 5
    for key in ("center", "output_range", "clipped_fraction", "warnings"):
        assert getattr(rest, key) == getattr(whole, key)
    assert np.array_equal(np.load(tmp_path / "out.npy"), np.load(tmp_path / "whole.npy"))


@pytest.mark.parametrize("geometry", [{}, CONE], ids=["parallel", "cone"])
def test_a_job_begun_on_any_route_ends_on_the_cpu(scan, tmp_path, route, geometry):
    (first := tmp_path / "first").mkdir()
    scan = scan.rename(first / scan.name)
    interrupt(scan, first / "out.h5", at=280, **geometry, **route, memory_limit="3MiB")
    # As another host might see them.
    moved = first.rename(tmp_path / "second")
    result = attempt(moved / "scan.h5", moved / "out.h5", **geometry, memory_limit=None)
    assert 0 < result.slices_resumed < ROWS
    whole = recon.reconstruct(moved / "scan.h5", **OPTIONS | geometry).volume
    is_half = geometry and route["device"] == "cuda"
    assert relative_error(read_volume(moved / "out.h5"), whole) < (1e-3 if is_half else 1e-5)


def test_a_second_job_is_kept_out(scan, expected, tmp_path):
    output, refusals = tmp_path / "out.h5", []

    def intrude(rows):
        if rows.start == 0:
            refusals.append(run("recon", "run", scan, "-o", output, "--restart", "--overwrite"))

    attempt(scan, output, intrude)
    assert refusals[0].returncode == 2
    assert "another job is writing" in refusals[0].stderr
    assert relative_error(read_volume(output), expected) < 1e-5


@pytest.mark.parametrize("text", ["", '{"format_version": 99}', "[1]"])
def test_an_unreadable_journal_is_kept_until_restart(scan, tmp_path, text):
    interrupt(scan, tmp_path / "out.h5")
    (tmp_path / "out.h5.journal").write_text(text)
    with pytest.raises(InputError, match=r"cannot resume from .*--restart"):
        attempt(scan, tmp_path / "out.h5")
    assert attempt(scan, tmp_path / "out.h5", restart=True).slices_resumed == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_the_command_continues_after_a_signal(scan, tmp_path, number):
    output, journal = tmp_path / "out.npy", tmp_path / "out.npy.journal"
    slow = {"algorithm": "direct", "size": 400, "memory_limit": "7MiB", "dtype": "float16"}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in (OPTIONS | slow).items()]
    command = [sys.executable, "-m", "recon", "run", scan, "-o", output, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        while not (journal.exists() and json.loads(journal.read_text())["done"]):
            assert job.poll() is None
            time.sleep(0.005)
        job.send_signal(number)
        assert job.communicate()[1] == f"stopped by {number.name}\n"
    assert job.returncode == 128 + number
    assert not output.exists()
    resumed = json.loads(run(*command[2:], "--json", "--memory-limit=1GiB").stdout)[
        "slices_resumed"
    ]
    assert 0 < resumed < ROWS
    seam = slice(resumed - 1, resumed + 1)
    whole = recon.reconstruct(scan, slices=seam, **OPTIONS | slow).volume
    assert relative_error(np.load(output, mmap_mode="r")[seam], whole) < 1e-3
