"""Jobs that are interrupted or fail, and are run again."""

import builtins
import errno
import io
import itertools
import json
import os
import shutil
import time

import h5py
import numpy as np
import pytest

import recon
from gdsbatch import Error, InputError, StorageError
from gdsbatch.formats.volumes.base import Format
from gdsbatch.runtime.durable import draft_of
from recon.jobs import checkpoints as recording
from tests.commands import refusal
from tests.doubles import FAILED
from tests.recon.jobs.stopping import (
    CONE,
    OPTIONS,
    ROOMY,
    ROWS,
    attempt,
    every_format,
    interrupt,
    slices_recorded,
)
from tests.truth import counts_scan, read_volume, relative_error, write_scan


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


@pytest.mark.parametrize("text", ["", '{"format_version": 99}', "[1]"])
def test_an_unreadable_journal_is_kept_until_restart(scan, tmp_path, text):
    interrupt(scan, tmp_path / "out.h5")
    (tmp_path / "out.h5.journal").write_text(text)
    with refusal(r"cannot resume from .*--restart"):
        attempt(scan, tmp_path / "out.h5")
    assert attempt(scan, tmp_path / "out.h5", restart=True, **ROOMY).slices_resumed == 0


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


@pytest.mark.parametrize("restart", [False, True])
def test_an_interrupt_says_what_is_kept_and_how_to_continue(scan, tmp_path, restart):
    (note,) = interrupt(scan, tmp_path / "out.h5", restart=restart).__notes__
    assert f"kept: {slices_recorded(tmp_path / 'out.h5')} of the {ROWS} slices" in note
    assert ("again without `restart=True`" in note) == restart
    assert "finished no slice" in interrupt(scan, tmp_path / "early.h5", at=0).__notes__[0]


@pytest.mark.parametrize("fault", ["stale", "moved", "unopened"])
def test_a_doubt_about_the_input_costs_no_finished_slice(
    scan, expected, tmp_path, monkeypatch, fault
):
    output, away, stat = tmp_path / "out.npy", tmp_path / "away.h5", os.stat
    monkeypatch.setattr("gdsbatch.runtime.files._PAUSES", ())

    def stale(path, **keywords):
        if path == scan:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return stat(path, **keywords)

    def at_the_end(rows):
        if rows.stop == ROWS and fault == "stale":
            patch.setattr(os, "stat", stale)
        elif rows.stop == ROWS and fault == "moved":
            scan.rename(away)
        elif rows.stop == ROWS:
            raise InputError("cannot open it") from OSError(errno.EMFILE, "too many open files")

    with monkeypatch.context() as patch, pytest.raises(Error):
        attempt(scan, output, at_the_end, memory_limit="4MiB")
    if away.exists():
        away.rename(scan)
    assert attempt(scan, output, **ROOMY).slices_resumed > ROWS // 2
    assert relative_error(read_volume(output), expected) < 1e-5


@every_format
def test_a_partial_that_cannot_be_read_just_now_is_not_begun_again(
    scan, tmp_path, monkeypatch, name
):
    def failing(real, skipped):
        def call(path, *arguments, **keywords):
            if ".partial" in str(path) and next(calls) >= skipped:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return real(path, *arguments, **keywords)

        return call

    interrupt(scan, tmp_path / name)
    done = slices_recorded(tmp_path / name)
    # First its record cannot be read, and then its slices cannot be found.
    for skipped in (0, 1):
        calls = itertools.count()
        with monkeypatch.context() as patch, pytest.raises(Error, match="Input/output error"):
            for owner, function in ((builtins, "open"), (io, "open"), (h5py, "File")):
                patch.setattr(owner, function, failing(getattr(owner, function), skipped))
            if skipped:
                patch.setattr(Format, "holds", lambda _, level, __: open(level.paths[0]))  # noqa: SIM115
            attempt(scan, tmp_path / name)
    assert attempt(scan, tmp_path / name, **ROOMY).slices_resumed == done > 0
