"""What `read_ranges` keeps between calls, and the paths that the public functions take."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import gdsbatch
from gdsbatch import to_numpy
from gdsbatch.read import kept
from gdsbatch.read.fetcher import Fetcher
from tests.commands import refusal


@pytest.fixture
def made(monkeypatch):
    """The Fetchers that have been made to be kept."""
    fetchers, ours = [], kept.KeptFetchers()
    monkeypatch.setattr(kept, "Fetcher", lambda *a: fetchers.append(Fetcher(*a)) or fetchers[-1])
    monkeypatch.setattr("gdsbatch.read.ranges.fetchers", ours)
    yield fetchers
    ours.clear()


def read(path, offset=0, size=3, device="cpu", **options):
    return to_numpy(gdsbatch.read_ranges(path, [offset], size, device=device, **options)).tobytes()


def open_files_in(folder):
    found = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            found.add(os.readlink(link))
    return {name for name in found if name.startswith(str(folder))}


def test_a_loop_sets_up_once(tmp_path, made, device):
    (path := tmp_path / "a.bin").write_bytes(bytes(range(100)))
    assert [read(path, n, 1, device)[0] for n in range(20)] == list(range(20))
    assert len(made) == 1
    assert made[0].limits.staging <= 16 << 20


def test_a_file_that_changes_between_calls_is_read_as_it_is_now(tmp_path, made, device):
    path, other = tmp_path / "a.bin", tmp_path / "b.bin"
    path.write_bytes(b"old")
    assert read(path, device=device) == b"old"
    other.write_bytes(b"new")
    os.utime(other, ns=(0, path.stat().st_mtime_ns))
    other.replace(path)
    assert read(path, device=device) == b"new"
    assert open_files_in(tmp_path) == {str(path)}
    path.write_bytes(b"and longer")
    assert read(path, 4, 6, device) == b"longer"
    path.write_bytes(b"no")
    with refusal("which has 2 bytes"):
        read(path, device=device)
    path.unlink()
    with refusal("cannot open"):
        read(path, device=device)


def test_threads_share_it_and_few_files_stay_open(tmp_path, made):
    for number in range(12):
        (tmp_path / str(number)).write_bytes(bytes([number] * 3))
    numbers = np.random.default_rng(0).integers(0, 12, 100).tolist()
    with ThreadPoolExecutor(6) as pool:
        got = list(pool.map(lambda number: read(tmp_path / str(number))[0], numbers))
    assert got == numbers
    assert 1 <= len(open_files_in(tmp_path)) <= 4


def test_an_idle_file_is_closed_and_opened_again_when_needed(tmp_path, made, monkeypatch):
    monkeypatch.setattr(kept, "_IDLE_SECONDS", 0.02)
    (path := tmp_path / "a.bin").write_bytes(b"abc")
    for _ in range(2):
        assert read(path) == b"abc"
        deadline = time.monotonic() + 30
        while open_files_in(tmp_path):
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert len(made) == 1


def test_a_large_call_keeps_nothing_and_a_limit_holds_for_a_small_one(tmp_path, made, monkeypatch):
    (path := tmp_path / "a.bin").write_bytes(bytes(1 << 20))
    with refusal("--memory-limit"):
        read(path, size=1 << 20, memory_limit="1MiB")
    monkeypatch.setattr("gdsbatch.read.ranges._SMALL_CALL", 1 << 19)
    assert read(path, size=1 << 20) == bytes(1 << 20)
    assert not made
    assert not open_files_in(tmp_path)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with gdsbatch.create("~/a.npy", (1, 3), "u1", device="cpu") as volume:
        volume[0] = list(b"abc")
    assert np.load(tmp_path / "a.npy").tobytes() == b"abc"
    with gdsbatch.open(Path("~/a.npy"), device="cpu") as array:
        assert array[0].tobytes() == b"abc"
    assert read("~/a.npy", 1, 5) == b"NUMPY"
    with gdsbatch.open_queue("~/a.npy", device="cpu") as queue:
        assert str(tmp_path) in repr(queue)
    with refusal("must be a path, not int"):
        read(3)
