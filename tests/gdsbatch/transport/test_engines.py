"""The contract that every engine keeps, and the queue above them."""

import errno
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gdsbatch
from gdsbatch import InputError, StorageError, to_numpy
from gdsbatch.cli.bench import drop_from_cache
from gdsbatch.read import kept
from gdsbatch.runtime.device import choose_device
from gdsbatch.transport import queue
from gdsbatch.transport.client import Client
from gdsbatch.transport.engines import cufile
from gdsbatch.transport.engines.posix import PosixEngine
from gdsbatch.transport.staging import Staging
from gdsbatch.transport.transfers import Transfers
from tests.doubles import COMPLETE, FAILED, CufileDouble

BYTES = np.random.default_rng(0).integers(0, 256, 3_000_123, np.uint8)


@pytest.fixture
def file(tmp_path):
    BYTES.tofile(tmp_path / "bytes.bin")
    return tmp_path / "bytes.bin"


def check_the_contract(file, name, device):
    other = file.with_name("other.bin")
    (~BYTES).tofile(other)
    with (
        closing(Client(name, write=False)) as reader,
        closing(Client(name, write=True)) as writer,
        closing(Staging(reader.engine, device, 200 * 8192, 1)) as staging,
        staging.borrowed() as buffer,
    ):
        # More transfers than fit at once, from two files, each to its own place.
        order, places = np.random.default_rng(1).permutation(200), np.arange(200) * 8192
        reader.run(buffer, [file, other], Transfers.of(8192 * order, 8192, places, order // 150))
        both = np.append(BYTES[: 150 * 8192], ~BYTES[150 * 8192 : buffer.size])
        shuffled = both.reshape(200, -1)[order].ravel()
        np.testing.assert_array_equal(to_numpy(buffer.array), shuffled)

        writer.run(buffer, [file], Transfers.of(places, 8192, places))
        expected = np.append(shuffled, BYTES[buffer.size :])
        np.testing.assert_array_equal(np.fromfile(file, np.uint8), expected)

        # A read across the end is short, which is an error only if more was needed.
        tail = len(BYTES) // 4096 * 4096 - 4096
        across, left = Transfers.of(tail, 8192, 0), len(BYTES) - tail
        reader.run(buffer, [file], across._replace(needed=np.array([left])))
        np.testing.assert_array_equal(to_numpy(buffer.array[:left]), BYTES[tail:])
        with pytest.raises(StorageError, match=f"offset {tail} of .*only {left} bytes"):
            reader.run(buffer, [file], across)

        # After a failure, the engine works on.
        reader.run(buffer, [other], Transfers.of(0, 4096, 0))
        np.testing.assert_array_equal(to_numpy(buffer.array[:4096]), ~BYTES[:4096])


@pytest.mark.gpu_quick
def test_the_engine_contract(file, route):
    check_the_contract(file, route["engine"], choose_device(route["device"]))


@pytest.mark.gpu_quick
@pytest.mark.parametrize(
    "route", ["cpu-cufile", pytest.param("cuda-cufile", marks=pytest.mark.gpu)], indirect=True
)
def test_the_contract_holds_for_cufiles_plain_calls(file, route):
    check_the_contract(file, "cufile-plain", choose_device(route["device"]))


@settings(max_examples=30)
@given(
    rows=st.lists(st.tuples(st.integers(1, 9000), st.integers(0, 99)), min_size=1, max_size=30),
    step=st.sampled_from([512, 4096]),
)
def test_cutting_transfers_keeps_every_byte_in_its_place(rows, step):
    size, gaps = np.transpose(rows)
    staged = np.cumsum(size + gaps) - size
    whole = Transfers.of(7 * staged, size, staged)._replace(needed=size * 2 // 3)

    def places(transfers, column):
        rows = [(each[1], each[column], each[4]) for each in transfers.each()]
        return [(offset + n, start + n) for offset, size, start in rows for n in range(size)]

    parts = whole.cut_at_multiples(step)
    assert all(places(parts, column) == places(whole, column) for column in (2, 3))
    assert (parts.staged // step == (parts.staged + parts.size - 1) // step).all()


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
    kept.fetchers.clear()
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
        with os.fdopen(PosixEngine().open(file, False, True).descriptor) as opened:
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
