"""Reads that kernels ask for: by the CPU twin, by the header compiled for the CPU, and on a GPU."""

import ctypes
import gc
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import gdsbatch
from gdsbatch import InputError, Status, StorageError, to_numpy
from gdsbatch.read.relay import serving
from gdsbatch.runtime.device import choose_device

SOURCE = Path(__file__).with_name("requesters.cu").read_text()
NODES = 8 * np.random.default_rng(0).permutation(1 << 19)
BYTES = NODES.view("u1")
# What CUDA gives a kernel, for threads of the CPU.
_HOST = """
#include <time.h>
#define __global__
#define __device__
#define ORDER __ATOMIC_RELAXED
#define atomicAdd(to, n) __atomic_fetch_add(to, n, ORDER)
#define atomicSub(to, n) __atomic_fetch_sub(to, n, ORDER)
#define atomicOr(to, n) __atomic_fetch_or(to, n, ORDER)
#define atomicCAS __sync_val_compare_and_swap
#define __threadfence_system __sync_synchronize
static void __nanosleep(long n) { timespec pause{0, 100 * n}; nanosleep(&pause, 0); }
static long long clock_now() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}
static thread_local struct { int x; } threadIdx, blockIdx, blockDim;
extern "C" void become(int thread) { threadIdx.x = thread; }
"""


def gather(queue, thread, table, out, statuses):
    offset, size, place = table[thread]
    statuses[thread] = queue.read(offset, size, out[place:])


def chase(queue, thread, nodes, statuses, steps):
    for _ in range(steps):
        statuses[thread] = queue.read(nodes[thread], 8, nodes[thread:])


def burst(queue, thread, out, statuses, awaited):
    tickets = {n: queue.post(8 * n, 8, out[n:]) for n in range(8 * thread, 8 * thread + 8)}
    for n in list(tickets)[::-1][:awaited]:
        queue.wait(type(tickets[n])(**vars(tickets[n])))
        statuses[n] = queue.poll(tickets[n])


def on_gpu(name):
    options = (f"-I{gdsbatch.get_include()}",)
    return choose_device("cuda").xp.RawKernel(SOURCE, name, options=options)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("running a kernel on the CPU needs g++")
    folder = tmp_path_factory.mktemp("header")
    header = Path(gdsbatch.get_include(), "gdsbatch.cuh").read_text()
    clock = 'asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time))'
    (folder / "gdsbatch.cuh").write_text(header.replace(clock, "time = clock_now()"))
    (folder / "a.cpp").write_text(_HOST + SOURCE)
    command = ["g++", "-O2", "-I.", "-shared", "-fPIC", "a.cpp", "-o", "a.so"]
    subprocess.run(command, cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "a.so"))

    class Queue(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_int64 * 7),)

    def kernel(name, queue, thread, *arguments):
        library.become(thread)
        values = [ctypes.c_int64(a if type(a) is int else a.ctypes.data) for a in arguments]
        getattr(library, name)(Queue.from_buffer(queue._board.argument()), *values)

    return lambda name: lambda *arguments: kernel(name, *arguments)


@pytest.fixture
def file(tmp_path):
    NODES.tofile(tmp_path / "nodes.bin")
    return tmp_path / "nodes.bin"


class Kernels:
    def __init__(self, find, file, route):
        self.find, self.file, self.route = find, file, route
        self.xp = choose_device(route["device"]).xp

    def open(self, **options):
        return gdsbatch.open_queue(self.file, **self.route, **options)

    def run(self, queue, function, threads, *arguments):
        block = math.gcd(threads, 128)
        queue.run(self.find(function.__name__), (threads // block,), (block,), arguments)


@pytest.fixture
def kernels(request, file, route):
    """On the CPU, one engine serves the twin and the other the header."""
    if route["device"] == "cuda":
        return Kernels(on_gpu, file, route)
    find = globals().get if route["engine"] == "posix" else request.getfixturevalue("compiled")
    return Kernels(find, file, route)


def test_thousands_of_requesters_get_their_bytes_in_few_transfers(kernels):
    xp, count, random = kernels.xp, 2048 if kernels.xp is np else 32768, np.random.default_rng(0)
    sizes = random.integers(0, 300, count)
    sizes[7] = 3 << 20
    offsets, places = random.integers(0, len(BYTES) - sizes + 1), np.cumsum(sizes + 1) - sizes
    expected = np.full(places[-1] + sizes[-1], 7, "u1")
    for offset, size, place in zip(offsets, sizes, places, strict=True):
        expected[place : place + size] = BYTES[offset : offset + size]
    table = xp.asarray(np.column_stack([offsets, sizes, places]))
    with kernels.open(memory_limit="16MiB") as queue:
        for _ in range(2):
            out, statuses = xp.full(len(expected), 7, "u1"), xp.zeros(count, "i4")
            kernels.run(queue, gather, count, table, out, statuses)
            assert (to_numpy(statuses) == Status.DONE).all()
            np.testing.assert_array_equal(to_numpy(out), expected)
        assert queue.stats.requests == 2 * count
        assert queue.stats.transfers < queue.stats.requests * (1 if xp is np else 0.1)


@pytest.mark.gpu_quick
def test_chasing_pointers_with_no_slot_to_spare(kernels):
    xp, (count, steps) = kernels.xp, (48, 8) if kernels.xp is np else (3000, 20)
    expected = NODES[:count]
    nodes, statuses = xp.array(expected), xp.zeros(count, "i4")
    with kernels.open(capacity=count) as queue:
        kernels.run(queue, chase, count, nodes, statuses, steps)
    for _ in range(steps):
        expected = NODES[expected // 8]
    np.testing.assert_array_equal(to_numpy(nodes), expected)


@pytest.mark.parametrize("awaited", [8, 0])
def test_requests_are_served_whether_or_not_they_are_awaited(kernels, awaited):
    out, statuses = kernels.xp.zeros(8, "i8"), kernels.xp.zeros(8, "i4")
    with kernels.open(capacity=8) as queue:
        kernels.run(queue, burst, 1, out, statuses, awaited)
        assert queue._board.counters[0] == 8 - awaited
    np.testing.assert_array_equal(to_numpy(out), NODES[:8])
    assert statuses.tolist().count(Status.DONE) == awaited


def test_a_full_queue_is_an_error_and_the_queue_can_be_used_again(kernels):
    out, statuses = kernels.xp.zeros(8, "i8"), kernels.xp.zeros(8, "i4")
    with kernels.open(capacity=5) as queue:
        with pytest.raises(InputError, match=r"more than 5 requests.*capacity="):
            kernels.run(queue, burst, 1, out, statuses, 8)
        assert statuses.tolist() == [Status.DONE] * 5 + [Status.QUEUE_FULL] * 3
        assert out.tolist() == [*NODES[:5], 0, 0, 0]
        kernels.run(queue, chase, 5, out, statuses, 1)
    assert out[:5].tolist() == NODES[NODES[:5] // 8].tolist()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ((-1, 4, 8), "outside"),
        ((len(BYTES) - 3, 4, 8), "outside"),
        ((8, -4, 8), "outside"),
        ((8, (1 << 63) - 1, 8), "outside"),
        ((8, 9, 8), "destination"),
    ],
)
def test_a_bad_range_is_refused_and_the_others_are_served(kernels, row, message):
    xp = kernels.xp
    whole, statuses = xp.zeros(64, "u1"), xp.zeros(2, "i4")
    with kernels.open() as queue, pytest.raises(InputError, match=message):
        kernels.run(queue, gather, 2, xp.array([(16, 8, 0), row]), whole[:16], statuses)
    assert statuses.tolist() == [Status.DONE, Status.BAD_RANGE]
    assert whole.view("i8").tolist() == [NODES[2]] + [0] * 7


@pytest.mark.parametrize("fault", ["stuck", "interrupted", "cut short"])
def test_a_kernel_outlives_its_relay(kernels, monkeypatch, fault):
    """It would take hours, if each step waited for its answer."""
    nodes, statuses = kernels.xp.array(NODES[:4]), kernels.xp.zeros(4, "i4")

    def fail(*_):
        if fault == "interrupted":
            raise KeyboardInterrupt
        while not any(queue._board.faults()):
            time.sleep(0.01)

    errors = {"stuck": "no answer", "interrupted": None, "cut short": "cut short"}
    with kernels.open(timeout=0.05 if fault == "stuck" else 3600) as queue:
        if fault == "cut short":
            os.truncate(kernels.file, 0)
        else:
            monkeypatch.setattr(serving, "fetch_to", fail)
        with pytest.raises((StorageError, KeyboardInterrupt), match=errors[fault]):
            kernels.run(queue, chase, 4, nodes, statuses, 5000)
    assert statuses.tolist() == [Status.TIMED_OUT if fault == "stuck" else Status.STOPPED] * 4


def crowd(file, engine):
    with gdsbatch.open_queue(file, engine=engine, timeout=10) as queue:
        for size in (5, 2000, 3000):
            out = choose_device("cuda").xp.zeros((690, size), "u1")
            queue.run(on_gpu("crowd"), (690,), (1024,), (out, size))
            expected = BYTES[: 2 * out.size].reshape(690, 2, size)[:, 0]
            np.testing.assert_array_equal(out.get(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["cufile", "kvikio", "posix"])
def test_a_kernel_that_fills_the_gpu_is_served_in_a_process_with_nothing_loaded(file, engine):
    code = f"import runpy; runpy.run_path({__file__!r})['crowd']({str(file)!r}, {engine!r})"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
def test_read_ranges_takes_offsets_and_sizes_that_a_kernel_is_still_making(file):
    xp = choose_device("cuda").xp
    slow = xp.ElementwiseKernel(
        "", "int64 n", "for (int k = 0; k < 99; ++k) __nanosleep(999999); n = i"
    )
    with xp.cuda.Stream(non_blocking=True):
        numbers = slow(xp.zeros(99, "i8"))
        got = gdsbatch.read_ranges(file, 1000 * numbers, numbers.astype("u2")).get()
    assert got.tobytes() == b"".join(BYTES[1000 * n :][:n].tobytes() for n in range(99))


def test_refusals(file):
    for options in ({"capacity": 0}, {"capacity": 1.5}, {"timeout": np.inf}, {"timeout": "1"}):
        with pytest.raises(InputError, match=next(iter(options))):
            gdsbatch.open_queue(file, **options)
    with pytest.raises(InputError, match="too small"):
        gdsbatch.open_queue(file, memory_limit="1MiB")
    with gdsbatch.open_queue(file, device="cpu") as queue:
        with pytest.raises(InputError, match="grid"):
            queue.run(chase, 4, (1,))
        with pytest.raises(InputError, match="Python function"):
            queue.run(SOURCE, (1,), (1,))
        with pytest.raises(ZeroDivisionError):
            queue.run(lambda _, thread: 1 / thread, (2,), (2,))
    with pytest.raises(InputError, match="closed"):
        queue.run(chase, (1,), (1,))


@pytest.mark.parametrize("was_collecting", [False, True])
def test_a_run_leaves_the_garbage_collector_as_it_was(file, was_collecting):
    during, frozen = [], gc.get_freeze_count()
    try:
        gc.enable() if was_collecting else gc.disable()
        with gdsbatch.open_queue(file, device="cpu") as queue:
            queue.run(lambda *_: during.append(gc.isenabled()), (1,), (1,))
        assert (during, gc.isenabled()) == ([False], was_collecting)
    finally:
        gc.enable()
    # The tests' own objects were frozen when they were collected.
    assert gc.get_freeze_count() > 0.9 * frozen > 0


@pytest.mark.gpu
def test_an_array_that_is_closed_during_a_run_does_not_stall_the_kernel(file, monkeypatch):
    other = gdsbatch.open(file, device="cuda", raw_shape=NODES.shape, raw_dtype=NODES.dtype)
    other[:9]
    kernels, fetch = Kernels(on_gpu, file, {"device": "cuda"}), serving.fetch_to
    nodes, statuses = kernels.xp.zeros(1, "i8"), kernels.xp.zeros(1, "i4")
    with kernels.open(timeout=5) as queue:
        monkeypatch.setattr(serving, "fetch_to", lambda *given: (other.close(), fetch(*given)))
        kernels.run(queue, chase, 1, nodes, statuses, 2)
    assert nodes.tolist() == [NODES[NODES[0] // 8]]
