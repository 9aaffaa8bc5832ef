"""The posix engine's tables of calls, run with a stand-in for the GPU whose copies come late."""

import ctypes
import errno
import os
from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

import gdsbatch
from gdsbatch import StorageError, to_numpy
from gdsbatch.runtime import calls
from gdsbatch.runtime.device import CPU, choose_device
from gdsbatch.transport import pace
from gdsbatch.transport.client import Client
from gdsbatch.transport.engines import bounce, posix
from gdsbatch.transport.engines.base import Buffer
from gdsbatch.transport.transfers import Transfers
from tests.arrays import noise
from tests.truth import OUTPUTS, read_volume

BYTES = np.random.default_rng(0).integers(0, 256, 400_000, np.uint8)
_C_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4, use_errno=True)


def address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


@contextmanager
def late_bounce(device):
    """A copy happens only at the next wait, so that a missing wait shows as wrong bytes."""
    memory, queued = CPU.aligned_bytes(2 * bounce.HALF), []

    def wait(*_):
        while queued:
            ctypes.memmove(*queued.pop(0))
        return 0

    copy = _C_FUNCTION(lambda *arguments: queued.append(arguments[:3]) or 0)
    wait = _C_FUNCTION(wait)
    yield SimpleNamespace(
        address=memory.ctypes.data, stream=0, copy=address(copy), synchronize=address(wait)
    )


@pytest.fixture(params=["cpu", "stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def buffer(request, monkeypatch):
    buffer = Buffer(choose_device("cuda" if request.param == "cuda" else "cpu"), len(BYTES))
    monkeypatch.setattr(posix, "_FEW", 0)
    monkeypatch.setattr(bounce, "HALF", 8192)
    monkeypatch.setattr(bounce, "_idle", bounce.defaultdict(list))
    if request.param == "stand-in":
        buffer.device = SimpleNamespace(is_gpu=True, put=CPU.put, synchronize=CPU.synchronize)
        monkeypatch.setattr(bounce, "borrowed_bounce", late_bounce)
    return buffer


def fill(buffer, values):
    buffer.array[:] = buffer.device.put(values)
    buffer.device.synchronize()


@settings(max_examples=25)
@given(
    rows=st.lists(
        st.tuples(st.integers(1, 20000), st.sampled_from([0, 0, 5]), st.integers(0, 3)),
        min_size=1,
        max_size=19,
    ),
    write=st.booleans(),
    is_memory=st.booleans(),
    depth=st.sampled_from([1, 3, 48]),
)
def test_any_table_moves_its_bytes_and_no_others(tmp_path, buffer, rows, write, is_memory, depth):
    size, gaps, file = np.transpose(rows)
    staged = np.cumsum(size + gaps) - size
    offset = len(BYTES) - staged - size
    paths, files = [tmp_path / name for name in "abcd"], [BYTES // n for n in range(2, 6)]
    memory = ~BYTES
    for path, values in zip(paths, files, strict=True):
        values.tofile(path)
    fill(buffer, memory)
    with closing(Client("posix", write=write, aligned=False)) as client:
        client.pace = pace.Pace(client.pace.costs, depth, is_memory=is_memory)
        client.run(buffer, paths, Transfers.of(offset, size, staged, file))
    for number, at, count, start in zip(file, offset, size, staged, strict=True):
        ends = files[number][at : at + count], memory[start : start + count]
        ends[not write][:] = ends[write]
    np.testing.assert_array_equal(to_numpy(buffer.array), memory)
    np.testing.assert_array_equal([np.fromfile(path, np.uint8) for path in paths], files)
    assert not [each for each in psutil.Process().open_files() if str(tmp_path) in each.path]


@pytest.fixture
def system_call(monkeypatch):
    """Put `function(real, descriptor, memory, size, offset)` in the place of a C function."""
    real, replaced = calls.address_in, {}

    def replace(name, function):
        original = _C_FUNCTION(real(None, name))
        replaced[name] = _C_FUNCTION(lambda *arguments: function(original, *arguments))

    def address_in(library, name):
        return address(replaced[name]) if name in replaced else real(library, name)

    monkeypatch.setattr(calls, "address_in", address_in)
    return replace


def failing(number):
    ctypes.set_errno(number)
    return -1


@pytest.mark.parametrize("write", [False, True])
def test_partial_and_interrupted_calls_are_continued(tmp_path, buffer, system_call, write):
    made = []

    def reluctant(real, descriptor, memory, size, offset):
        made.append(size)
        is_interrupted = len(made) % 3 == 0
        return failing(errno.EINTR) if is_interrupted else real(descriptor, memory, 4096, offset)

    system_call("pwrite64" if write else "pread64", reluctant)
    size = 12 * 8192
    (~BYTES if write else BYTES).tofile(path := tmp_path / "a")
    fill(buffer, BYTES if write else ~BYTES)
    with closing(Client("posix", write=write, aligned=False)) as client:
        client.run(buffer, [path], Transfers.of([0, size // 2], size // 2, [0, size // 2]))
    assert len(made) > 24
    for moved in (np.fromfile(path, np.uint8), to_numpy(buffer.array)):
        np.testing.assert_array_equal(moved[:size], BYTES[:size])


def test_a_failed_call_names_its_own_transfer(tmp_path, buffer, system_call):
    system_call("pread64", lambda real, *a: failing(errno.EIO) if a[3] == 57344 else real(*a))
    BYTES.tofile(path := tmp_path / "a")
    places = np.arange(40) * 4096
    with closing(Client("posix", write=False)) as client:
        client.pace = pace.Pace(client.pace.costs, 1)
        with pytest.raises(
            StorageError, match=r"4096 bytes at offset 57344 .*Input/output"
        ) as said:
            client.run(buffer, [path], Transfers.of(2 * places, 4096, places))
    assert said.value.errno == errno.EIO


@pytest.mark.parametrize("name", OUTPUTS)
def test_volumes_in_memory_are_written_through_a_mapping(in_memory, device, monkeypatch, name):
    filled, fill_mapping = [], posix._filled_through_mapping
    monkeypatch.setattr(posix, "MAPPED_FILE", 1)
    monkeypatch.setattr(
        posix, "_filled_through_mapping", lambda *a: filled.append(fill_mapping(*a)) or filled[-1]
    )
    values = noise((9, 301, 207))
    with gdsbatch.create(in_memory / name, values.shape, values.dtype, device=device) as volume:
        volume[4:] = values[4:]
        volume[:4] = values[:4]
    np.testing.assert_array_equal(read_volume(in_memory / name), values)
    if (in_memory / name).is_dir():
        # Its files are small enough to share tasks, which write with `pwrite`.
        return
    if not any(filled) and tuple(map(int, os.uname().release.split(".")[:2])) < (5, 14):
        pytest.skip("this kernel cannot allocate a mapping's pages beforehand")
    assert any(filled)


def test_a_task_keeps_few_files_open(buffer):
    transfers = Transfers.of(0, 100, np.arange(999) * 100, np.arange(999))
    for is_memory in (False, True):
        own = pace.Pace(posix.PosixEngine.costs, 14, is_memory=is_memory)
        tasks = posix.PosixEngine().tasks(buffer, transfers, True, own)
        assert max(len(task.files) for task in tasks) <= (8 if is_memory else 1)


def test_a_long_series_is_seldom_sampled_for_being_cached(tmp_path, monkeypatch):
    values = np.random.default_rng(0).integers(0, 9999, (150, 8, 64), np.uint16)
    for number, frame in enumerate(values):
        tifffile.imwrite(tmp_path / f"frame_{number:03}.tif", frame)
    asked = []
    monkeypatch.setattr(posix, "is_in_memory", lambda path: asked.append(path))
    with gdsbatch.open(tmp_path / "frame_*.tif", device="cpu", engine="posix") as series:
        for row in (2, 5):
            np.testing.assert_array_equal(series[:, row], values[:, row])
        assert 0 < len(asked) < 30
        (tmp_path / "other.tif").write_bytes((tmp_path / "frame_071.tif").read_bytes())
        (tmp_path / "other.tif").replace(tmp_path / "frame_070.tif")
        with pytest.raises(gdsbatch.StorageError, match=r"frame_070\.tif.*replaced"):
            series[:, 3]
