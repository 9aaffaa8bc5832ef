"""Locks on the file systems of clusters, played by doubles of the two system calls."""

import errno
import fcntl
import os
import subprocess
import sys

import numpy as np
import pytest

import gdsbatch
import recon
from gdsbatch import StorageError
from gdsbatch.runtime.locks import UNSUPPORTED, Lock, Permit, revoke
from tests.commands import refusal


def create(path):
    return gdsbatch.create(path, (1, 2, 2), "f4", device="cpu")


def failing(number):
    def call(*_):
        raise OSError(number, os.strerror(number))

    return call


@pytest.fixture
def on_separate_nodes(monkeypatch):
    """As on GPFS, no `flock` sees another."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)


def test_a_job_on_another_node_is_kept_out(tmp_path, on_separate_nodes):
    with create(tmp_path / "a.npy") as volume:
        # The first refusal closes the lock's file, which would end a classic POSIX lock.
        for _ in range(2):
            with refusal("another job is writing"):
                create(tmp_path / "a.npy")
        code = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a'), 6)"
        other = subprocess.run(
            [sys.executable, "-S", "-c", code, tmp_path / "a.npy.lock"], capture_output=True
        )
        assert b"BlockingIOError" in other.stderr
        volume[:] = 1
    assert os.listdir(tmp_path) == ["a.npy"]


def test_a_write_on_another_node_delays_revoking_its_lease(tmp_path, on_separate_nodes):
    lease = Permit.issue(tmp_path / "lease")
    with lease.in_use():
        with lease.in_use():
            pass
        assert not revoke(lease.path, 0)
    assert revoke(lease.path, 0)
    with pytest.raises(StorageError, match="no valid write lease"), lease.in_use():
        pass


def test_a_release_that_takes_only_flock_and_this_one_exclude_each_other(tmp_path):
    with open(tmp_path / "a.npy.lock", "w") as old:
        fcntl.flock(old, fcntl.LOCK_EX)
        with refusal("another job is writing"):
            create(tmp_path / "a.npy")
    with create(tmp_path / "a.npy") as volume, open(tmp_path / "a.npy.lock") as old:
        with pytest.raises(BlockingIOError):
            fcntl.flock(old, fcntl.LOCK_EX | fcntl.LOCK_NB)
        volume[:] = 1


def test_a_mount_that_makes_both_kinds_one_does_not_lock_us_out(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", fcntl.lockf)
    first = Lock(tmp_path / "lock")
    assert first.take()
    assert not Lock(first.path).take()
    first.release()


@pytest.mark.parametrize("refused", ["flock", "fcntl"])
def test_either_kind_alone_is_enough(tmp_path, monkeypatch, refused):
    monkeypatch.setattr(fcntl, refused, failing(errno.ENOSYS))
    first = Lock(tmp_path / "lock")
    assert first.take()
    assert first.is_enforced
    assert not Lock(first.path).take()
    first.release()


@pytest.mark.parametrize("number", UNSUPPORTED)
def test_on_a_mount_without_locks_a_job_runs_and_says_so(tmp_path, monkeypatch, number):
    lines = np.pad(np.ones((40, 2, 16), "f4"), [(0, 0), (0, 0), (8, 8)])
    scan = recon.Scan(lines, "0:180", values="attenuation")
    options = {"center": 15.5, "device": "cpu"}
    assert not any("lock" in n for n in recon.reconstruct(scan, tmp_path / "a", **options).notes)
    for name in ("flock", "fcntl"):
        monkeypatch.setattr(fcntl, name, failing(number))
    result = recon.reconstruct(scan, tmp_path / "b.npy", **options)
    assert any("refuses locks" in note for note in result.notes)
    assert np.load(tmp_path / "b.npy").shape == (2, 32, 32)
