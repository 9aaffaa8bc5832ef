"""Running the codecs' kernels on the CPU, so that a machine without a GPU still tests them.

A block's threads are coroutines, each of which runs alone from one barrier to the next. Their order
changes at every barrier, so that a missing one shows as wrong bytes.
"""

import ctypes
import subprocess
import threading
from contextlib import nullcontext
from importlib import resources
from types import SimpleNamespace

import numpy as np
import pytest

from gdsbatch.formats.codecs import blockwise, chunkwise
from gdsbatch.read.decoder import Decoder
from gdsbatch.runtime.kernels import Kernel

# Leaves out the `decoder` that uses only the host's libraries.
with_kernels = pytest.mark.parametrize(
    "decoder", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)

_KERNELS = {"bitshuffle": ("walk", "decode", "encode", "seal"), "expand": ("decode",)}
_BEFORE = """
#include <cstring>
#include <ucontext.h>
#include <utility>
#define __global__
#define __device__
#define __shared__
#define __launch_bounds__(...)
struct { unsigned x; } static threadIdx, blockIdx, blockDim;
static ucontext_t scheduler, threads[512];
static bool any, any_before;
static void __syncthreads() { swapcontext(&threads[threadIdx.x], &scheduler); }
static void __syncwarp() { __syncthreads(); }
static bool __syncthreads_or(bool own) { any |= own; __syncthreads(); return any_before; }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class T> void atomicExch(T* to, T value) { *to = value; }
template <class T> void atomicMin(T* to, T value) { *to = min(*to, value); }
template <class T> T atomicAdd(T* to, T value) { return std::exchange(*to, *to + value); }
static unsigned __brev(unsigned bits) {
    unsigned reversed = 0;
    for (int n = 0; n < 32; ++n) reversed = reversed << 1 | (bits >> n & 1);
    return reversed;
}
extern "C" { unsigned long long shared[8192]; }
"""
_AFTER = """
static long long* arguments;
static void (*kernel)();
static bool ended[512];
static char stacks[512][1 << 16];
template <class... T, size_t... N> void call(void (*function)(T...), std::index_sequence<N...>) {
    function((T)arguments[N]...);
}
template <class... T> void call(void (*function)(T...)) {
    call(function, std::index_sequence_for<T...>());
}
static void thread() { kernel(), ended[threadIdx.x] = true; }
// Returns 1 if a block's threads part ways at a barrier, and 2 if shared memory is overrun.
extern "C" int run(void (*chosen)(), int blocks, int count, int shared_bytes, long long* given) {
    static unsigned order;
    kernel = chosen, arguments = given, blockDim.x = count;
    for (blockIdx.x = 0; blockIdx.x < (unsigned)blocks; ++blockIdx.x) {
        memset(shared, 0xA5, sizeof shared);
        for (int n = 0; n < count; ++n) {
            getcontext(&threads[n]);
            threads[n].uc_stack = {stacks[n], 0, sizeof stacks[n]};
            threads[n].uc_link = &scheduler;
            makecontext(&threads[n], thread, 0);
            ended[n] = false;
        }
        for (int left = count; left; any_before = std::exchange(any, false)) {
            order = order * 5 + 7;
            for (int n = 0; n < count; ++n) {
                threadIdx.x = n ^ order % count;
                swapcontext(&scheduler, &threads[threadIdx.x]);
                left -= ended[threadIdx.x];
            }
            if (left % count) return 1;
        }
        for (unsigned n = shared_bytes; n < sizeof shared; ++n)
            if (((byte*)shared)[n] != 0xA5) return 2;
    }
    return 0;
}
"""
_GPU = SimpleNamespace(is_gpu=True, xp=np, put=np.asarray, aside=nullcontext)


def build(folder, *flags):
    """A library for each file of kernels."""
    libraries = {}
    for file, names in _KERNELS.items():
        kernels = resources.files("gdsbatch.formats.codecs").joinpath(f"{file}.cu").read_text()
        entries = "".join(f'extern "C" void call_{n}() {{ call({n}); }}\n' for n in names)
        (folder / f"{file}.cpp").write_text(_BEFORE + kernels + _AFTER + entries)
        command = ["g++", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", *flags, f"{file}.cpp"]
        subprocess.run([*command, "-o", f"{file}.so"], cwd=folder, check=True)
        libraries[f"{file}.cu"] = ctypes.CDLL(str(folder / f"{file}.so"))
    return libraries


def _as_on_a_gpu(function):
    def call(first, buffer, *rest):
        staged = SimpleNamespace(device=_GPU, array=buffer.array, scratch=buffer.scratch)
        return function(first, staged, *rest)

    return call


def install(libraries, monkeypatch):
    """Send the CPU's chunks through the code that launches kernels."""
    lock, kernels = threading.Lock(), chunkwise.ChunkKernel

    def launch(kernel, grid, threads, /, shared=0, **named):
        assert shared <= 48 << 10
        arguments = kernel.arguments(named)
        values = np.array([each if type(each) is int else each.ctypes.data for each in arguments])
        library = libraries[kernel.path.name]
        with lock:
            entry = getattr(library, f"call_{kernel.name}")
            assert library.run(entry, *grid, *threads, shared, values.ctypes) == 0

    monkeypatch.setattr(Kernel, "launch", launch)
    for name in ("walk_blocks", "decode_blocks"):
        monkeypatch.setattr(f"gdsbatch.read.blocks.{name}", _as_on_a_gpu(getattr(blockwise, name)))
    # With fewer threads it is quicker, and a small chunk still takes several rounds.
    monkeypatch.setattr(chunkwise, "_THREADS", 32)
    monkeypatch.setattr(kernels, "decode", _as_on_a_gpu(kernels.decode))
    monkeypatch.setattr(Decoder, "kernel_on", lambda decoder, _: decoder.chunk_kernel)
