"""Jobs that are stopped, killed or failed, and run again."""

import errno
import functools
import itertools
import json
import os
import random
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import click
import h5py
import numpy as np
import pytest

import recon
from gdsbatch import InputError, StorageError
from gdsbatch.runtime import console
from gdsbatch.runtime.durable import draft_of
from gdsbatch.transport.engines import ENGINES
from recon import Step
from recon.jobs import checkpoints as recording
from tests.commands import refusal, start_forked
from tests.doubles import FAILED, GatedEngine
from tests.events import wait_until
from tests.truth import OUTPUTS, counts_scan, read_volume, relative_error, write_scan

ROWS = 120
# The limit makes slabs thin, so that a job has many moments to be stopped at.
OPTIONS = {"center": 16.25, "device": "cpu", "memory_limit": "760KiB"}
# For runs that need not be stopped, since thin slabs are slow.
ROOMY = {"memory_limit": None}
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
    return recon.reconstruct(original, **OPTIONS | ROOMY).volume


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


def interrupt(scan, output, at=30, **options):
    def stop(rows):
        if rows.stop > at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        attempt(scan, output, stop, **options)
    assert not output.exists()


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def slices_recorded(output):
    journal = Path(f"{output}.journal")
    spans = json.loads(journal.read_text())["done"] if journal.exists() else ()
    return sum(stop - start for start, stop in spans)


def _work_until(scan, output, tell_at, hang_at, parent):
    """Tell the parent of each block's first row from one row on, and hang at another."""
    recording.INTERVAL = 0.002

    def work(rows):
        if rows.start >= tell_at:
            parent.send(rows.start)
        if rows.start >= hang_at:
            threading.Event().wait()

    attempt(scan, output, work)


@every_format
def test_killed_twenty_times(scan, expected, tmp_path, children, name):
    """Four kills come as the files are made, eight in full flow, and eight when the job hangs."""
    output, seeded, resumed = tmp_path / name, random.Random(name), 0
    for life in range(20):
        finished = 0
        if life < 4:
            child = children.Process(target=_die_at_opening, args=(scan, output, life))
            child.start()
        else:
            row, hangs = 6 * (life - 3) + seeded.randrange(3), life % 2
            ours, theirs = children.Pipe(duplex=False)
            arguments = scan, output, row, row if hangs else row + 4, theirs
            child = children.Process(target=_work_until, args=arguments, daemon=True)
            child.start()
            theirs.close()
            reached = ours.recv()
            if hangs:
                # What is finished must reach the journal without any further work or a clean stop.
                finished = reached
                wait_until(lambda finished=finished: slices_recorded(output) >= finished)
            child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
        assert not output.exists()
        before, resumed = resumed, attempt(scan, output, dry_run=True).slices_resumed
        assert resumed >= max(before, finished)
    assert 96 <= attempt(scan, output, **ROOMY).slices_resumed == resumed < ROWS
    assert relative_error(read_volume(output), expected) < 1e-5
    assert names_in(tmp_path) == [name, "scan.h5"]


def test_a_kill_loses_at_most_two_seconds_of_work():
    # One interval may pass before a flush begins, and the flush needs time too.
    assert recording.INTERVAL <= 1


def _die_at(events, output, count):
    """Die before this many of these audit events have happened to the output's files."""
    seen = itertools.count()

    def watch(event, arguments):
        is_ours = event in events and str(arguments[0]).startswith(str(output))
        if is_ours and next(seen) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def _die_at_opening(scan, output, life):
    _die_at({"open", "os.mkdir", "os.rename"}, output, 2 + 2 * life)
    attempt(scan, output)


def _die_at_change(scan, output, count):
    _die_at({"os.rename", "os.remove", "os.rmdir"}, output, count)
    attempt(scan, output, slices="0:2", overwrite=True)


@pytest.mark.parametrize("name", ["out.h5", "out"])
def test_killed_at_each_step_of_replacing_an_output(scan, expected, tmp_path, children, name):
    output, was_between_renames = tmp_path / name, False
    for count in itertools.count():
        attempt(scan, output, slices="0:2", filter="parzen", overwrite=True)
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
    output, done = tmp_path / name, [0]
    for allowed in (0, 2, 1, 3):
        writes = itertools.count()
        cufile_double.fault = lambda opcode, *_, w=writes, a=allowed: (
            (FAILED, -number) if opcode and next(w) >= a else None
        )
        with pytest.raises(StorageError, match=f"offset .*{name}.*{os.strerror(number)}"):
            attempt(scan, output, engine="cufile")
        assert not output.exists()
        done.append(attempt(scan, output, dry_run=True).slices_resumed)
    assert done == sorted(done)
    assert attempt(scan, output, **ROOMY).slices_resumed == done[-1] > 0
    assert relative_error(read_volume(output), expected) < 1e-5


@pytest.mark.parametrize("fate", ["kept", "deleted", "cut"])
def test_a_compressed_job_resumes_if_its_chunks_are_whole(scan, expected, tmp_path, fate):
    output, chunk = tmp_path / "out.zarr", tmp_path / "out.zarr.partial/1/c.7.0.0"
    interrupt(scan, output, compress=True)
    with refusal("--compress was True"):
        attempt(scan, output)
    draft_of(chunk).write_bytes(b"what a killed writer leaves")
    if fate == "deleted":
        chunk.unlink()
    elif fate == "cut":
        os.truncate(chunk, chunk.stat().st_size - 1)
    result = attempt(scan, output, compress=True, **ROOMY)
    assert bool(result.slices_resumed) == (fate == "kept")
    assert relative_error(read_volume(output), expected) < 1e-5
    assert not list(output.rglob("*.tmp"))


def test_slices_whose_flush_failed_are_never_recorded(scan, expected, tmp_path, monkeypatch):
    output, fsync, state = tmp_path / "out.npy", os.fsync, {"row": 0}
    journal = tmp_path / "out.npy.journal"

    def fail_once(descriptor):
        is_data = os.readlink(f"/proc/self/fd/{descriptor}").endswith(".partial")
        if is_data and state["row"] > 30 and "done" not in state:
            state["done"] = json.loads(journal.read_text())["done"]
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        fsync(descriptor)

    monkeypatch.setattr(recording, "INTERVAL", 0.01)
    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(StorageError, match="flush"):
        attempt(scan, output, lambda rows: (state.update(row=rows.stop), time.sleep(0.01)))
    assert json.loads(journal.read_text())["done"] == state["done"]
    attempt(scan, output, **ROOMY)
    assert relative_error(read_volume(output), expected) < 1e-5


@every_format
@pytest.mark.parametrize("fate", ["deleted", "replaced", "cut"])
def test_a_journal_vouches_only_for_its_own_partial(scan, expected, tmp_path, name, fate):
    output, partial = tmp_path / name, tmp_path / f"{name}.partial"
    interrupt(scan, output)
    if fate == "cut":
        files = [partial, *sorted(partial.rglob("*"))] if partial.is_dir() else [partial]
        os.truncate(next(f for f in files if f.is_file() and f.suffix != ".json"), 500)
    else:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink()
    if fate == "replaced":
        interrupt(scan, tmp_path / f"other-{name}", filter="hann")
        (tmp_path / f"other-{name}.partial").rename(partial)
    result = attempt(scan, output, **ROOMY)
    assert result.slices_resumed == 0
    assert "begun again" in result.notes[-1]
    assert relative_error(read_volume(output), expected) < 1e-5


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"filter": "hann"}, "--filter was ramp, and is now hann"),
        ({"center": 17}, "--center was 16.25, and is now 17"),
        ({"slices": "0:80"}, "--slices was 0:120"),
        ({"angles": "0:181"}, "the angles"),
        ({"dark_value": 3}, "--dark-value"),
        ({"dtype": "float16"}, "--dtype"),
        ({}, "the input's projections"),
    ],
)
def test_another_job_is_refused_until_restart(scan, tmp_path, change, named):
    output = tmp_path / "out.h5"
    interrupt(scan, output)
    if not change:
        with h5py.File(scan, "r+") as file:
            file["exchange/data"][3, 5] //= 2
    journal = (tmp_path / "out.h5.journal").read_bytes()
    with refusal(f"{named}.*--restart"):
        attempt(scan, output, **change)
    assert (tmp_path / "out.h5.journal").read_bytes() == journal
    assert attempt(scan, output, restart=True, **ROOMY, **change).slices_resumed == 0
    fresh = recon.reconstruct(scan, **OPTIONS | change | ROOMY).volume
    assert relative_error(read_volume(output), fresh) < 1e-5


def test_a_changed_step_is_another_job(scan, tmp_path):
    def scaling(factor):
        def scale(block, rows):
            if rows.stop > 30:
                raise KeyboardInterrupt
            return block * factor

        return [Step(scale)]

    with pytest.raises(KeyboardInterrupt):
        recon.reconstruct(scan, tmp_path / "out.h5", steps=scaling(2), **OPTIONS)
    with pytest.raises(InputError, match="step 0 was"):
        recon.reconstruct(scan, tmp_path / "out.h5", steps=scaling(3), **OPTIONS)


def test_automatic_choices_and_findings_are_kept(scan, tmp_path):
    with h5py.File(scan, "r+") as file:
        file["exchange/data"][3, 5, 7:9] = 0
    automatic = {"center": None, "dtype": "uint8", "memory_limit": "2MiB"}
    with pytest.warns(UserWarning, match="2 pixels"):
        whole = attempt(scan, tmp_path / "whole.npy", **automatic)
    interrupt(scan, tmp_path / "out.npy", at=110, **automatic)
    with pytest.warns(UserWarning, match="2 pixels"):
        rest = attempt(scan, tmp_path / "out.npy", **automatic)
    assert rest.slices_resumed > 5
    for key in ("center", "output_range", "clipped_fraction", "warnings"):
        assert getattr(rest, key) == getattr(whole, key)
    assert np.array_equal(np.load(tmp_path / "out.npy"), np.load(tmp_path / "whole.npy"))


def test_automatic_choices_come_from_the_journal_and_are_not_made_again(scan, tmp_path):
    automatic = {"center": None, "dtype": "uint8", "memory_limit": "2MiB"}
    interrupt(scan, tmp_path / "out.npy", at=110, **automatic)
    journal = json.loads((tmp_path / "out.npy.journal").read_text())
    journal["state"] |= {"center": 15.5, "output_range": [-1, 2]}
    (tmp_path / "out.npy.journal").write_text(json.dumps(journal))
    rest = attempt(scan, tmp_path / "out.npy", **automatic)
    assert (rest.center, list(rest.output_range)) == (15.5, [-1, 2])


@pytest.mark.parametrize("geometry", [{}, CONE], ids=["parallel", "cone"])
def test_a_job_begun_on_any_route_ends_on_the_cpu(tmp_path, route, geometry):
    (first := tmp_path / "first").mkdir()
    # A GPU's slabs are thicker.
    scan = write_scan(first / "scan.h5", **counts_scan(40, 300, 33, 16.25, "u2"))
    interrupt(scan, first / "out.h5", at=280, **geometry, **route, memory_limit="3MiB")
    # As another host might see them.
    moved = first.rename(tmp_path / "second")
    result = attempt(moved / "scan.h5", moved / "out.h5", **geometry, **ROOMY)
    assert 0 < result.slices_resumed < 300
    whole = recon.reconstruct(moved / "scan.h5", **OPTIONS | ROOMY | geometry).volume
    is_half = geometry and route["device"] == "cuda"
    assert relative_error(read_volume(moved / "out.h5"), whole) < (1e-3 if is_half else 1e-5)


def test_a_second_job_is_kept_out(scan, expected, tmp_path, children):
    output, log, codes = tmp_path / "out.h5", tmp_path / "log", []
    arguments = "run", scan, "-o", output, "--restart", "--overwrite", "--device", "cpu"

    def intrude(rows):
        if rows.start == 0:
            intruder = start_forked(children, "recon", *arguments, stderr=log)
            intruder.join()
            codes.append(intruder.exitcode)

    attempt(scan, output, intrude, **ROOMY)
    assert codes[0] == 2
    assert "another job is writing" in log.read_text()
    assert relative_error(read_volume(output), expected) < 1e-5


@pytest.mark.parametrize("text", ["", '{"format_version": 99}', "[1]"])
def test_an_unreadable_journal_is_kept_until_restart(scan, tmp_path, text):
    interrupt(scan, tmp_path / "out.h5")
    (tmp_path / "out.h5.journal").write_text(text)
    with refusal(r"cannot resume from .*--restart"):
        attempt(scan, tmp_path / "out.h5")
    assert attempt(scan, tmp_path / "out.h5", restart=True, **ROOMY).slices_resumed == 0


def _signal_at_a_write(number):
    """Make this process signal itself a third of the way through its output."""
    # However busy the machine, the stop is orderly.
    console._GRACE_SECONDS = 60
    engine = GatedEngine()
    ENGINES["posix"] = lambda: engine

    def holds(entry):
        if entry.write and entry.offset > 40 * 33 * 33 * 4:
            engine.open_gate()
            os.kill(os.getpid(), number)
        return False

    engine.holds = holds


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_the_command_continues_after_a_signal(scan, expected, tmp_path, children, command, number):
    output, log = tmp_path / "out.npy", tmp_path / "log"
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in OPTIONS.items()]
    arguments = "recon", "run", scan, "-o", output, *flags
    prepare = functools.partial(_signal_at_a_write, number)
    job = start_forked(children, *arguments, stderr=log, prepare=prepare)
    job.join()
    assert (job.exitcode, log.read_text()) == (128 + number, f"stopped by {number.name}\n")
    assert not output.exists()
    result = json.loads(command(*arguments, "--json", "--memory-limit=1GiB").stdout)
    assert 30 < result["slices_resumed"] < ROWS
    assert relative_error(np.load(output), expected) < 1e-5


def _get_stuck(scan, output, unwound):
    """Run a job as a command whose main thread stops taking signals, as in a hung driver call."""
    recording.INTERVAL, console._GRACE_SECONDS = 0.002, 0.05

    def hang(rows):
        if rows.start >= 30:
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
            try:
                unwound.write_text("no")
                threading.Event().wait()
            finally:
                unwound.write_text("yes")

    sys.argv[1:] = []
    console.run(click.Command("stuck", callback=lambda: attempt(scan, output, hang)), "stuck")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stuck_command_still_ends_on_a_signal(scan, expected, tmp_path, children, number):
    output, unwound = tmp_path / "out.h5", tmp_path / "unwound"
    job = children.Process(target=_get_stuck, args=(scan, output, unwound), daemon=True)
    job.start()
    try:
        wait_until(lambda: unwound.exists() and slices_recorded(output) >= 30)
        os.kill(job.pid, number)
        job.join(60)
        assert (job.exitcode, unwound.read_text()) == (128 + number, "no")
    finally:
        job.kill()
    assert not output.exists()
    assert 30 <= attempt(scan, output, **ROOMY).slices_resumed < ROWS
    assert relative_error(read_volume(output), expected) < 1e-5


@every_format
def test_an_interrupt_keeps_the_finished_slices(scan, expected, tmp_path, monkeypatch, name):
    # So only the stop itself can have recorded them.
    monkeypatch.setattr(recording, "INTERVAL", 3600)
    interrupt(scan, tmp_path / name, at=60)
    rows = []
    result = attempt(scan, tmp_path / name, rows.extend, **ROOMY)
    assert 40 < result.slices_resumed <= 60
    assert rows == list(range(result.slices_resumed, ROWS))
    assert relative_error(read_volume(tmp_path / name), expected) < 1e-5
