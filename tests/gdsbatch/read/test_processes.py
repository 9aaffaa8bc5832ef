"""Arrays in other processes: pickled, spawned and forked."""

import functools
import gc
import multiprocessing
import operator
import os
import pickle
import signal
import sys
import threading
import traceback
import types
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import hdf5plugin
import numpy as np
import pytest
import tifffile

import gdsbatch
from gdsbatch import to_numpy
from gdsbatch.read.counts import Counts
from tests.arrays import noise, stored
from tests.commands import refusal

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

VALUES = noise((8, 40, 64))
STORAGE = {
    "plain": {},
    "gzip": {"chunks": (1, 40, 64), "compression": "gzip"},
    "bitshuffle": {"chunks": (1, 40, 64), **hdf5plugin.Bitshuffle()},
}


@pytest.fixture
def array(tmp_path):
    with gdsbatch.open(stored(tmp_path / "a.h5", VALUES), device="cpu") as opened:
        yield opened


def in_forked_child(work):
    """Fail if `work` raises there, or hangs."""
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(30)
        try:
            work()
            os._exit(0)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0


def check(array):
    np.testing.assert_array_equal(to_numpy(array[:, 3]), VALUES[:, 3])


@contextmanager
def meanwhile(work):
    """Run `work(begun, ended)` in a thread, and enter the block once it has set `begun`."""
    begun, ended = threading.Event(), threading.Event()
    thread = threading.Thread(target=work, args=(begun, ended))
    thread.start()
    try:
        assert begun.wait(60)
        yield
    finally:
        ended.set()
        thread.join()


def test_a_pickle_holds_the_path_and_options(tmp_path, monkeypatch, device):
    (tmp_path / "a.raw").write_bytes(b"header" + VALUES.astype(">u2").tobytes())
    raw = {"raw_shape": (-1, 40, 64), "raw_dtype": ">u2", "raw_offset": 6}
    monkeypatch.chdir(tmp_path)
    with gdsbatch.open("a.raw", **raw, device=device, engine="posix", memory_limit=70000) as array:
        check(array)
        monkeypatch.chdir("/")
        pickled = pickle.dumps(array)
    assert len(pickled) < 1000 + 2 * len(str(tmp_path))
    with pickle.loads(pickle.dumps(pickle.loads(pickled))) as copy:
        assert (copy.shape, copy.dtype, copy.stats) == (VALUES.shape, VALUES.dtype, Counts())
        check(copy)
        assert (copy.device, copy.engine) == (array.device, "posix")
        with refusal("--memory-limit"):
            copy[[0] * 20]
    for closed in (array, copy):
        with refusal("has been closed"):
            pickle.dumps(closed)


@pytest.mark.parametrize("change", ["rewritten", "replaced", "added"])
def test_a_copy_refuses_files_that_have_changed(tmp_path, change):
    for number, frame in enumerate(VALUES):
        tifffile.imwrite(tmp_path / f"frame_{number}.tif", frame)
    path = tmp_path / "frame_5.tif"
    os.utime(path, (1, 1))
    with gdsbatch.open(tmp_path / "frame_*.tif", device="cpu") as array:
        pickled = pickle.dumps(array)
    check(pickle.loads(pickled))
    other = {"rewritten": path, "replaced": tmp_path / "new", "added": tmp_path / "frame_8.tif"}
    tifffile.imwrite(other[change], VALUES[0])
    if change == "replaced":
        os.utime(other[change], (1, 1))
        other[change].replace(path)
    copy = pickle.loads(pickled)
    with refusal("has changed since"):
        copy[5]


def test_a_spawned_child_reads_it(tmp_path, device):
    with (
        gdsbatch.open(stored(tmp_path / "a.h5", VALUES), "data", device=device) as array,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        check(array)
        got = pool.submit(operator.getitem, array, np.s_[2, ::-1]).result()
    np.testing.assert_array_equal(to_numpy(got), VALUES[2, ::-1])


@pytest.mark.parametrize("storage", STORAGE)
def test_a_forked_child_reads_it_before_after_and_while_its_parent_does(tmp_path, storage):
    array = gdsbatch.open(stored(tmp_path / "a.h5", VALUES, **STORAGE[storage]), device="cpu")

    def keep_reading(begun, ended):
        begun.set()
        while not ended.is_set():
            np.testing.assert_array_equal(list(array), VALUES)

    def read_and_close():
        check(array)
        in_forked_child(lambda: check(array))
        array.close()

    with array:
        in_forked_child(lambda: check(array))
        with meanwhile(keep_reading):
            for _ in range(3):
                in_forked_child(read_and_close)
        check(array)


def test_a_fork_waits_for_a_thread_that_is_compiling(array):
    from numba.core.compiler_lock import global_compiler_lock

    def compile_briefly(begun, ended):
        with global_compiler_lock:
            begun.set()
            ended.wait(0.2)

    with meanwhile(compile_briefly):
        in_forked_child(global_compiler_lock.acquire)


def test_a_fork_waits_for_a_thread_that_is_importing(array, tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("import gate\ngate.begun.set()\ngate.ended.wait(0.2)\nx = 1")
    monkeypatch.setattr(gdsbatch, "__path__", [*gdsbatch.__path__, str(tmp_path)])

    def load(begun, ended):
        sys.modules["gate"] = types.SimpleNamespace(begun=begun, ended=ended)
        __import__("gdsbatch.slow")

    with meanwhile(load):
        in_forked_child(lambda: sys.modules["gdsbatch.slow"].x)
    del sys.modules["gate"], sys.modules["gdsbatch.slow"], gdsbatch.slow


def test_a_child_does_not_inherit_the_lock_of_a_cached_property(monkeypatch):
    class Planned:
        def __init__(self, work):
            self.work = work

        @functools.cached_property
        def plan(self):
            return self.work()

    monkeypatch.setattr("gdsbatch.read.array.Planned", Planned, raising=False)
    with meanwhile(lambda begun, ended: Planned(lambda: (begun.set(), ended.wait())).plan):
        in_forked_child(lambda: Planned(int).plan)


def test_a_parents_stream_is_refused_in_the_child_and_goes_on_in_the_parent(array):
    frames = iter(array)
    next(frames)

    def go_on():
        with refusal("begin a new one"):
            next(frames)
        np.testing.assert_array_equal(list(array), VALUES)

    in_forked_child(go_on)
    np.testing.assert_array_equal(list(frames), VALUES[1:])


def test_a_child_leaves_its_parents_output_alone(tmp_path):
    volumes = [gdsbatch.create(tmp_path / "a.npy", VALUES.shape, "u2", device="cpu")]
    volumes[0][:4] = VALUES[:4]

    def misuse():
        with refusal("only by the process that created it"), volumes.pop() as volume:
            volume[4] = 0
        del volume
        gc.collect(0)

    in_forked_child(misuse)
    with volumes[0] as volume:
        volume[4:] = VALUES[4:]
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), VALUES)


def test_a_forked_child_reads_ranges_of_a_file_that_its_parent_keeps(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"0123456789")

    def read():
        assert (
            gdsbatch.read_ranges(tmp_path / "a.bin", [7, 2], 2, device="cpu").tobytes() == b"7823"
        )

    read()
    in_forked_child(read)
    read()


@pytest.mark.gpu
def test_a_forked_child_is_told_that_it_cannot_use_the_gpu(tmp_path):
    def read():
        with refusal("forked process.*--device cpu.*spawn"):
            array[0]
        array.close()

    with gdsbatch.open(stored(tmp_path / "a.h5", VALUES), device="cuda") as array:
        check(array)
        in_forked_child(read)
        check(array)
