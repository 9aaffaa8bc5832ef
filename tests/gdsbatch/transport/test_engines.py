"""The contract that every engine keeps, and the queue above them."""

import errno
import fcntl
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gdsbatch
from gdsbatch import InputError, StorageError, to_numpy
from gdsbatch.cli.bench import drop_from_cache
from gdsbatch.runtime.device import CPU, choose_device
from gdsbatch.transport import queue
from gdsbatch.transport.engines import aio, cufile, posix
from gdsbatch.transport.engines.base import Buffer, Entry
from gdsbatch.transport.engines.posix import PosixEngine
from gdsbatch.transport.staging import Staging
from tests.doubles import COMPLETE, FAILED, CufileDouble

BYTES = np.random.default_rng(0).integers(0, 256, 3_000_123, np.uint8)


@pytest.fixture
def file(tmp_path):
    BYTES.tofile(tmp_path / "bytes.bin")
    return tmp_path / "bytes.bin"


def carry_out(engine, entries):
    waiting, ended, deadline = list(entries), [], time.monotonic() + 60
    while len(ended) < len(entries) and time.monotonic() < deadline:
        room = engine.room(len(entries) - len(waiting) - len(ended))
        engine.submit(waiting[:room])
        del waiting[:room]
        ended += engine.poll(0.01)
    assert len(ended) == len(dict(ended)) == len(entries)
    return [dict(ended)[entry] for entry in entries]


@pytest.mark.gpu_quick
def test_the_engine_contract(file, route):
    engine, device = queue.lane(route["engine"]).engine, choose_device(route["device"])
    buffer = Buffer(device, 200 * 8192)
    engine.register(buffer)
    reading, writing = engine.open(file, False, True), engine.open(file, True, True)

    # More entries than fit at once, each to its own place.
    order = np.random.default_rng(1).permutation(200).tolist()
    reads = [Entry(reading, 8192 * n, 8192, buffer, 8192 * k, False) for k, n in enumerate(order)]
    assert carry_out(engine, reads) == [8192] * 200
    shuffled = BYTES[: buffer.size].reshape(200, -1)[order].ravel()
    np.testing.assert_array_equal(to_numpy(buffer.array), shuffled)

    writes = [Entry(writing, 8192 * n, 8192, buffer, 8192 * n, True) for n in range(200)]
    assert carry_out(engine, writes) == [8192] * 200
    np.testing.assert_array_equal(np.fromfile(file, np.uint8), [*shuffled, *BYTES[buffer.size :]])

    # A read across the end is short, not an error.
    tail = len(BYTES) // 4096 * 4096 - 4096
    assert carry_out(engine, [Entry(reading, tail, 8192, buffer, 0, False)]) == [len(BYTES) - tail]
    np.testing.assert_array_equal(to_numpy(buffer.array[: len(BYTES) - tail]), BYTES[tail:])

    # A failure comes back as a completion, and the engine works on.
    (outcome,) = carry_out(engine, [Entry(reading, 0, 4096, buffer, 0, True)])
    assert isinstance(outcome, Exception)
    assert carry_out(engine, reads[:3]) == [8192] * 3
    engine.close(reading)
    engine.close(writing)
    engine.deregister(buffer)


@pytest.mark.gpu
def test_the_double_has_the_real_structures():
    real = pytest.importorskip("cuda.bindings.cufile")
    for name in ("io_params_dtype", "io_events_dtype", "descr_dtype"):
        ours, theirs = getattr(CufileDouble, name), getattr(real, name)
        assert ours.itemsize == theirs.itemsize
        assert all(ours.fields[field][1] == theirs.fields[field][1] for field in ours.names)


@pytest.mark.gpu_quick
def test_read_ranges_in_any_order_with_overlaps(file, route):
    random = np.random.default_rng(0)
    offsets = np.append(random.integers(0, 2_900_000, 3000), [0, len(BYTES) - 1, len(BYTES)])
    sizes = np.append(random.integers(0, 300, 3000), [2_000_001, 1, 0])
    expected = np.concatenate([BYTES[o : o + n] for o, n in zip(offsets, sizes, strict=True)])
    got = gdsbatch.read_ranges(file, offsets, sizes, memory_limit="4MiB", **route)
    np.testing.assert_array_equal(to_numpy(got), expected)
    out = choose_device(route["device"]).xp.zeros(6, np.uint8)
    assert gdsbatch.read_ranges(file, [9, 2], 3, out=out, engine=route["engine"]) is out
    assert out.tolist() == BYTES[[9, 10, 11, 2, 3, 4]].tolist()
    assert gdsbatch.read_ranges(file, [], [], **route).size == 0


@pytest.mark.parametrize(
    ("offsets", "sizes", "out"),
    [
        ([len(BYTES)], [1], None),
        ([-1], [1], None),
        ([0], [-1], None),
        ([2**63 - 1], [2**63 - 1], None),
        ([0.5], [1], None),
        ([0, 1], [1], None),
        ([0], [4], np.zeros(5, np.uint8)),
        ([0], [4], np.zeros(8, np.uint8)[::2]),
    ],
)
def test_bad_ranges_are_refused(file, offsets, sizes, out):
    with pytest.raises(InputError):
        gdsbatch.read_ranges(file, offsets, sizes, out=out)


def test_many_readers_share_one_limit_on_entries_in_flight(file, cufile_double):
    offsets = np.arange(0, 2_900_000, 70_000)

    def read(shift):
        got = gdsbatch.read_ranges(file, offsets + shift, 1, device="cpu", engine="cufile")
        return (got == BYTES[offsets + shift]).all()

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(read, range(32)))
    assert max(cufile_double.submitted) > 1
    assert not cufile_double.files
    assert not cufile_double.buffers


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        ((COMPLETE, 4096), "only 4096 bytes"),
        ((FAILED, 0), "failed"),
        ((COMPLETE, -errno.EIO), "Input/output"),
    ],
)
def test_a_short_or_failed_entry_names_the_file_and_offset(file, cufile_double, outcome, message):
    cufile_double.fault = lambda opcode, offset, size: outcome if offset == 1 << 20 else None
    with pytest.raises(StorageError, match=rf"offset 1048576 of .*bytes\.bin: .*{message}"):
        gdsbatch.read_ranges(file, [0, 1 << 20], 9000, device="cpu", engine="cufile")


def test_stalled_storage_times_out_and_its_buffer_is_never_reused(file, gated, monkeypatch):
    monkeypatch.setenv("GDSBATCH_TIMEOUT", "0.2")
    client, staging = queue.Client("posix", write=False), Staging(gated, CPU, 8192, 1)
    gated.holds = lambda entry: True
    buffer = staging.acquire()
    with pytest.raises(StorageError, match=r"offset 4096 of .*bytes\.bin: no answer in 0\.2 s"):
        client.run(buffer, [queue.Transfer(file, 4096, 4096, 4096, 0)])
    staging.release(buffer)
    assert staging.acquire() is not buffer


def test_a_small_reader_is_served_beside_a_bulk_one(file, gated):
    gated.depth, served = 2, []
    bulk, small = (queue.Client("posix", write=False) for _ in range(2))
    buffers = Buffer(CPU, 4096), Buffer(CPU, 4096)
    gated.holds = lambda entry: True
    transfer = queue.Transfer(file, 0, 4096, 4096, 0)
    threads = [
        threading.Thread(target=client.run, args=(buffer, [transfer] * count))
        for client, buffer, count in zip((bulk, small), buffers, (50, 1), strict=True)
    ]
    for number, thread in enumerate(threads, 1):
        thread.start()
        while len(queue.lane("posix")._tickets) < number or not gated.held:
            time.sleep(0.001)
    gated.holds = lambda entry: served.append(entry.buffer)
    for thread in threads:
        thread.join()
    assert served.index(buffers[1]) < 5


def test_a_named_engine_that_cannot_run_is_an_error(file, monkeypatch, tmp_path):
    monkeypatch.setattr(cufile, "MODULES", tmp_path / "absent")
    monkeypatch.setattr(queue, "_lanes", {})
    with pytest.raises(InputError, match="cufile engine cannot run"):
        gdsbatch.read_ranges(file, [0], [1], engine="cufile")


@pytest.mark.parametrize(("has_dma", "largest"), [(False, 1 << 20), (True, 12 << 20)])
def test_without_dma_cufile_keeps_to_its_small_bounce_buffers(
    tmp_path, install_engine, monkeypatch, has_dma, largest
):
    monkeypatch.setattr(cufile, "has_dma_route", lambda: has_dma)
    library, sizes = CufileDouble(), []
    library.fault = lambda opcode, offset, size: sizes.append(size)
    install_engine("cufile", cufile.CufileEngine(library))
    values = np.resize(BYTES, (1, 3 << 10, 4 << 10))
    route = {"device": "cpu", "engine": "cufile"}
    with gdsbatch.create(tmp_path / "a.h5", values.shape, "u1", **route) as volume:
        volume[:] = values
    with gdsbatch.open(tmp_path / "a.h5", **route) as array:
        assert np.array_equal(array[...], values)
    assert max(sizes) == largest


def test_posix_reads_a_cached_file_from_the_page_cache_even_in_condas_python(file, monkeypatch):
    def is_direct():
        with os.fdopen(PosixEngine().open(file, False, True)) as opened:
            return bool(fcntl.fcntl(opened, fcntl.F_GETFL) & os.O_DIRECT)

    def waits():
        with open(file, "rb") as opened:
            try:
                return not os.preadv(opened.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
            except BlockingIOError:
                return True

    try:
        drop_from_cache(file)
        assert waits()
    except (AttributeError, OSError, AssertionError):
        pytest.skip("there is no independent way here to tell what is in the page cache")
    monkeypatch.delattr(os, "RWF_NOWAIT")
    assert is_direct()
    file.read_bytes()
    assert not is_direct()


@pytest.fixture
def runs(monkeypatch):
    """The number of reads in each of posix's runs."""
    try:
        assert aio.IS_KNOWN
        aio.Context(1)
    except (AssertionError, OSError):
        pytest.skip("Linux's asynchronous I/O is not available here")
    read, lengths = aio.Context.read, []
    monkeypatch.setattr(aio.Context, "read", lambda c, r: lengths.append(len(r)) or read(c, r))
    monkeypatch.setattr(posix, "kind_of", lambda path: "ext4")
    return lengths


@pytest.mark.parametrize("is_cached", [False, True])
def test_neighbours_in_a_buffer_are_read_together(file, device, runs, monkeypatch, is_cached):
    monkeypatch.setattr(posix, "_is_cached", lambda path: is_cached)
    monkeypatch.setattr(os, "preadv", None)
    engine, buffers = PosixEngine(), [Buffer(choose_device(device), 12 * 4096) for _ in range(2)]
    handle, places = engine.open(file, False, True), [0, 1, 2, 4, 5, 6, 7, 8]
    for buffer in buffers:
        buffer.array.fill(7)
    choose_device(device).synchronize()
    reads = [
        Entry(handle, (50 * place + number) * 4096, 4096, buffer, place * 4096, False)
        for place in places
        for number, buffer in enumerate(buffers)
    ]
    assert carry_out(engine, reads) == [4096] * 16
    assert sorted(runs) == [3, 3, 5, 5]
    blocks = BYTES[: 500 * 4096].reshape(-1, 4096)
    for number, buffer in enumerate(buffers):
        expected = np.full((12, 4096), 7)
        expected[places] = blocks[50 * np.array(places) + number]
        np.testing.assert_array_equal(to_numpy(buffer.array), expected.ravel())
    engine.close(handle)


@pytest.mark.parametrize("fault", ["the end", "a closed file", "no context"])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_fault_in_a_run_is_that_of_one_entry(file, device, runs, monkeypatch, fault, place):
    engine, buffer = PosixEngine(), Buffer(choose_device(device), 3 * 4096)
    handle, tail = engine.open(file, False, True), len(BYTES) // 4096 * 4096
    reads = [Entry(handle, 8192 * n, 4096, buffer, 4096 * n, False) for n in range(3)]
    if fault == "the end":
        reads[place].offset = tail
    elif fault == "a closed file":
        reads[place].handle = 1 << 30
        engine._groupable.add(1 << 30)
    else:
        monkeypatch.setattr(aio, "_SETUP", -1)
    outcomes = carry_out(engine, reads)
    assert runs == ([] if fault == "no context" else [3])
    if fault == "a closed file":
        assert outcomes.pop(place).errno == errno.EBADF
        del reads[place]
    for entry, outcome in zip(reads, outcomes, strict=True):
        expected = BYTES[entry.offset :][:4096]
        assert outcome == len(expected)
        np.testing.assert_array_equal(to_numpy(buffer.array[entry.start :][:outcome]), expected)
    engine.close(handle)


def test_each_read_of_a_network_disk_has_its_own_thread(file, runs, monkeypatch):
    monkeypatch.setattr(posix, "kind_of", lambda path: "fuse.sshfs")
    monkeypatch.setattr(posix, "is_in_memory", lambda path: False)
    monkeypatch.setattr(posix, "_is_cached", lambda path: False)
    engine, buffer = PosixEngine(), Buffer(CPU, 3 * 4096)
    handle, everyone, preadv = engine.open(file, False, True), threading.Barrier(3), os.preadv
    monkeypatch.setattr(os, "preadv", lambda *given: [everyone.wait(30), preadv(*given)][1])
    reads = [Entry(handle, 8192 * n, 4096, buffer, 4096 * n, False) for n in range(3)]
    assert carry_out(engine, reads) == [4096] * 3
    assert not runs
    engine.close(handle)
