"""Jobs whose process is killed, signalled or rivalled by another."""

import functools
import itertools
import json
import os
import random
import signal
import sys
import threading

import click
import numpy as np
import pytest

from gdsbatch.runtime import console
from gdsbatch.transport.engines import ENGINES
from recon.jobs import checkpoints as recording
from tests.commands import start_forked
from tests.doubles import GatedEngine
from tests.events import wait_until
from tests.recon.jobs.stopping import (
    OPTIONS,
    ROOMY,
    ROWS,
    attempt,
    every_format,
    names_in,
    slices_recorded,
)
from tests.truth import read_volume, relative_error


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
    stopped, kept = log.read_text().splitlines()
    assert (job.exitcode, stopped) == (128 + number, f"stopped by {number.name}")
    assert f"kept: {slices_recorded(output)} of the {ROWS} slices" in kept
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
