"""One file's stall, or one exception, must not stop the others."""

import errno
import fcntl
import gc
import os
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tifffile

import gdsbatch
from gdsbatch import StorageError
from gdsbatch.runtime.device import CPU
from gdsbatch.transport import client as clients
from gdsbatch.transport import queue
from gdsbatch.transport.client import Client
from gdsbatch.transport.engines.base import Buffer
from gdsbatch.transport.engines.posix import PosixEngine
from gdsbatch.transport.staging import Staging
from gdsbatch.transport.transfers import Transfers
from tests.arrays import noise
from tests.doubles import COMPLETE, PENDING
from tests.events import wait_until
from tests.truth import read_volume

VALUES = noise((100, 20, 2048))


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "a.npy", VALUES)
    return tmp_path / "a.npy"


def test_stalled_storage_times_out_and_its_buffer_is_never_reused(path, gated, monkeypatch):
    monkeypatch.setenv("GDSBATCH_TIMEOUT", "0.2")
    client, staging = Client("posix", write=False), Staging(gated, CPU, 8192, 1)
    gated.holds = lambda entry: True
    buffer = staging.acquire()
    with pytest.raises(StorageError, match=r"offset 4096 of .*a\.npy: no answer in 0\.2 s"):
        client.run(buffer, [path], Transfers.of(4096, 4096, 0))
    staging.release(buffer)
    assert staging.acquire() is not buffer


def test_stalled_reads_leave_other_files_their_full_depth(path, gated, monkeypatch):
    monkeypatch.setattr(queue, "_STALLED_SECONDS", 0.01)
    monkeypatch.setattr(queue, "_WATCH_SECONDS", 0.01)
    # Without a head start, only writing the stalled reads off can let others in.
    monkeypatch.setattr(queue, "_HEAD_START", 0)
    queue.lane("posix").usual.depth = 4
    together = threading.Barrier(4, timeout=60)
    gated.holds = lambda entry: entry.offset < 50 * VALUES[0].nbytes or together.wait() < 0
    with gdsbatch.open(path, device="cpu") as dead, gdsbatch.open(path, device="cpu") as healthy:
        with ThreadPoolExecutor(1) as pool:
            stalled = pool.submit(lambda: dead[:40, 0])
            wait_until(lambda: len(gated.held) == 4)
            np.testing.assert_array_equal(healthy[60:, 0], VALUES[60:, 0])
            assert len(gated.held) == 4
            gated.open_gate()
        np.testing.assert_array_equal(stalled.result(), VALUES[:40, 0])


def test_stalled_batches_leave_room_for_other_files_and_are_cancelled(
    path, cufile_double, monkeypatch
):
    half = 50 * VALUES[0].nbytes
    cufile_double.fault = lambda opcode, offset, size: (PENDING, 0) if offset < half else None
    route, lane = {"device": "cpu", "engine": "cufile"}, queue.lane("cufile")
    with gdsbatch.open(path, **route) as dead, gdsbatch.open(path, **route) as healthy:
        with ThreadPoolExecutor(1) as pool:
            monkeypatch.setenv("GDSBATCH_TIMEOUT", "2")
            stalled = pool.submit(lambda: dead[:49, 0])
            wait_until(lambda: sum(cufile_double.submitted) == 48)
            np.testing.assert_array_equal(healthy[60:, 0], VALUES[60:, 0])
            with pytest.raises(StorageError, match="no answer"):
                stalled.result()
        wait_until(lambda: not lane._flying)


def test_a_stalled_open_fails_by_itself(tmp_path, path, monkeypatch):
    for number in range(3):
        tifffile.imwrite(tmp_path / f"frame_{number}.tif", VALUES[number])
    real, is_stalled, may_go_on = PosixEngine.open, threading.Event(), threading.Event()

    def stalling(engine, file, *rest):
        if file.name == "frame_2.tif":
            is_stalled.set()
            may_go_on.wait()
        return real(engine, file, *rest)

    with gdsbatch.open(tmp_path / "frame_*.tif", device="cpu") as series:
        monkeypatch.setattr(PosixEngine, "open", stalling)
        with monkeypatch.context() as patch:
            patch.setenv("GDSBATCH_TIMEOUT", "0.5")
            with pytest.raises(StorageError, match=r"frame_2\.tif: no answer"):
                series[2]
        assert is_stalled.is_set()
        np.testing.assert_array_equal(series[1], VALUES[1])
        with gdsbatch.open(path, device="cpu") as healthy:
            np.testing.assert_array_equal(healthy[:, 3], VALUES[:, 3])
        may_go_on.set()


@pytest.mark.parametrize("failing", [0, 1, 2])
def test_a_worker_that_cannot_start_costs_only_time(path, install_engine, monkeypatch, failing):
    install_engine("posix", PosixEngine())
    start, tried = threading.Thread.start, []

    def start_or_fail(thread):
        tried.extend([thread] * (thread.name == "gdsbatch-posix"))
        if tried[failing : failing + 1] == [thread]:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_fail)
    with gdsbatch.open(path, device="cpu") as array:
        while len(tried) <= failing:
            np.testing.assert_array_equal(array[:, 3], VALUES[:, 3])
        np.testing.assert_array_equal(array[:, 4], VALUES[:, 4])


@pytest.mark.parametrize("call", ["batch_io_set_up", "batch_io_submit", "batch_io_get_status"])
def test_an_exception_in_an_engine_fails_one_read(path, cufile_double, monkeypatch, call):
    with gdsbatch.open(path, device="cpu", engine="cufile") as array:
        with monkeypatch.context() as patch:
            patch.setattr(cufile_double, call, lambda *_: 1 / 0)
            with pytest.raises(StorageError, match="division by zero"):
                array[3]
        np.testing.assert_array_equal(array[:9, 3], VALUES[:9, 3])


def test_collecting_a_reader_or_a_writer_waits_for_no_transfer(tmp_path, path, gated):
    dropped = {"array": gdsbatch.open(path, device="cpu", memory_limit="4MiB")}
    dropped |= {"self": dropped, "stream": dropped["array"].stream(range(100))}
    dropped["volume"] = gdsbatch.create(tmp_path / "b.npy", (9, 64, 64), "f4", device="cpu")
    gated.holds = lambda entry: entry.write or entry.offset > 25 * VALUES[0].nbytes
    next(dropped["stream"])
    dropped["volume"][0] = 1
    wait_until(lambda: {entry.write for entry in gated.held} == {False, True})
    files = dropped["array"]._fetcher._client._open
    del dropped
    # The collector may interrupt any thread, even one that holds the queue's lock.
    with queue.lane("posix")._changed:
        gc.collect()
    gated.open_gate()
    wait_until(lambda: not files and not list(tmp_path.glob("b.npy*")))


@pytest.fixture
def unreported(monkeypatch):
    clients._report_refusal_in.cache_clear()
    monkeypatch.setattr(clients, "_reported", set())


def round_trip(folder, **route):
    with gdsbatch.create(folder / "b.h5", VALUES.shape, VALUES.dtype, **route) as volume:
        volume[:] = VALUES
    np.testing.assert_array_equal(read_volume(folder / "b.h5"), VALUES)
    with gdsbatch.open(folder / "b.h5", **route) as array:
        np.testing.assert_array_equal(array[:, 3], VALUES[:, 3])


@pytest.mark.usefixtures("unreported", "cufile_double")
@pytest.mark.parametrize("engine", ["posix", "cufile"])
def test_direct_io_that_needs_larger_blocks_is_given_up_with_one_warning(
    tmp_path, monkeypatch, engine
):
    def fussy(real):
        def call(descriptor, buffers, offset, *flags):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT and offset % 65536:
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
            return real(descriptor, buffers, offset, *flags)

        return call

    monkeypatch.setattr("gdsbatch.transport.engines.posix.is_cached", lambda path: False)
    for name in ("preadv", "pwritev"):
        monkeypatch.setattr(os, name, fussy(getattr(os, name)))
    with pytest.warns(UserWarning, match="refuses direct I/O") as warned:
        round_trip(tmp_path, device="cpu", engine=engine)
    assert len(warned) == 1


@pytest.mark.usefixtures("unreported")
def test_direct_io_that_is_refused_at_opening_or_turned_off(tmp_path, monkeypatch):
    real, tried = os.open, []

    def refusing(path, flags, *rest, **keywords):
        if flags & os.O_DIRECT:
            tried.append(path)
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real(path, flags, *rest, **keywords)

    monkeypatch.setattr(os, "open", refusing)
    with monkeypatch.context() as patch, warnings.catch_warnings(action="error"):
        patch.setenv("GDSBATCH_DIRECT_IO", "0")
        round_trip(tmp_path, device="cpu")
    assert not tried
    (tmp_path / "b.h5").unlink()
    with pytest.warns(UserWarning, match="GDSBATCH_DIRECT_IO=0"):
        round_trip(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("result", "words"), [(4096, "only 4096"), (-errno.EIO, "Input/output"), (-5011, "error 5011")]
)
def test_a_short_or_failed_plain_call_is_an_error(path, cufile_double, result, words):
    cufile_double.fault = lambda *_: (COMPLETE, result)
    client = Client("cufile-plain", write=False)
    buffer = Staging(client.engine, CPU, 8192, 1).acquire()
    with pytest.raises(StorageError, match=words):
        client.run(buffer, [path], Transfers.of(0, 8192, 0))


def test_idle_files_are_closed_before_many_others_are_opened(tmp_path, gated, monkeypatch):
    paths = [tmp_path / str(number) for number in range(64)]
    for each in paths:
        each.write_bytes(bytes(4096))
    client, real, together = (
        Client("posix", write=False),
        gated.open,
        threading.Barrier(33, timeout=60),
    )
    buffer, first, second = Buffer(CPU, 4096), np.arange(32), np.arange(32, 64)
    client.run(buffer, paths, Transfers.of(0, 4096, 0, first))
    monkeypatch.setattr(
        gated, "open", lambda *given: (together.wait(), together.wait(), real(*given))[2]
    )
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(client.run, buffer, paths, Transfers.of(0, 4096, 0, second))
        together.wait()
        still_open = [each for each in psutil.Process().open_files() if str(tmp_path) in each.path]
        together.wait()
        reading.result()
    client.close()
    assert not still_open
