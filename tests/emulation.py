"""Running kernels/bitshuffle.cu on the CPU, so that a machine without a GPU still tests it.

A warp's 32 threads are coroutines, each of which runs alone from one `__syncwarp` to the next.
Their order changes at every barrier, so that a missing one shows as wrong bytes.
"""

import ctypes
import subprocess
import threading
from importlib import resources
from types import SimpleNamespace

import numpy as np

from gdsbatch.codecs import blockwise

_BEFORE = """
#include <cstring>
#include <ucontext.h>
#define __global__
#define __device__ static
#define __shared__
struct { unsigned x; } static threadIdx, blockIdx, blockDim = {32};
static ucontext_t scheduler, lanes[32];
static void __syncwarp() { swapcontext(&lanes[threadIdx.x], &scheduler); }
static void atomicExch(int* to, int value) { *to = value; }
extern "C" { unsigned long long shared[8192]; }
"""
_AFTER = """
static long long* a;
static bool is_walk, ended[32];
static char stacks[32][1 << 16];
static void lane() {
    if (is_walk) walk((byte*)a[0], (long long*)a[1], a[2], (long long*)a[3], a[4], a[5], a[6]);
    else decode((byte*)a[0], (long long*)a[1], (byte*)a[2], (int*)a[3], a[4], a[5]);
    ended[threadIdx.x] = true;
}
// Returns 1 if a warp's threads part ways at a barrier, and 2 if shared memory is overrun.
extern "C" int run(bool walks, int blocks, int shared_bytes, long long* arguments) {
    static unsigned turn;
    is_walk = walks, a = arguments;
    for (blockIdx.x = 0; blockIdx.x < (unsigned)blocks; ++blockIdx.x) {
        memset(shared, 0xA5, sizeof shared);
        for (int n = 0; n < 32; ++n) {
            getcontext(&lanes[n]);
            lanes[n].uc_stack = {stacks[n], 0, sizeof stacks[n]};
            lanes[n].uc_link = &scheduler;
            makecontext(&lanes[n], lane, 0);
            ended[n] = false;
        }
        for (int left = 32; left;) {
            turn = turn * 5 + 7;
            for (int n = 0; n < 32; ++n) {
                threadIdx.x = n ^ (turn & 31);
                swapcontext(&scheduler, &lanes[threadIdx.x]);
                left -= ended[threadIdx.x];
            }
            if (left % 32) return 1;
        }
        for (unsigned n = shared_bytes; n < sizeof shared; ++n)
            if (((byte*)shared)[n] != 0xA5) return 2;
    }
    return 0;
}
"""


def build(folder, *flags):
    kernels = resources.files("gdsbatch.kernels").joinpath("bitshuffle.cu").read_text()
    (folder / "emulated.cpp").write_text(_BEFORE + kernels + _AFTER)
    command = ["g++", "-O2", "-fno-strict-aliasing", "-shared", "-fPIC", *flags, "emulated.cpp"]
    subprocess.run([*command, "-o", "emulated.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "emulated.so"))


def install(library, monkeypatch):
    """Send the CPU's blocks through the code that launches kernels."""
    lock, gpu = threading.Lock(), SimpleNamespace(is_gpu=True, xp=np)

    def launch(package, kernel, grid, block, *arguments, shared=0):
        assert block == (32,)
        assert shared <= 48 << 10
        assert all(type(each) is int or each.flags.c_contiguous for each in arguments)
        values = np.array([each if type(each) is int else each.ctypes.data for each in arguments])
        with lock:
            assert library.run(kernel.endswith("walk"), *grid, shared, values.ctypes) == 0

    def as_on_a_gpu(function):
        def call(framing, buffer, *rest):
            staged = SimpleNamespace(device=gpu, array=buffer.array, spare=buffer.spare)
            return function(framing, staged, *rest)

        return call

    monkeypatch.setattr(blockwise, "launch", launch)
    for name in ("walk_blocks", "decode_blocks"):
        monkeypatch.setattr(f"gdsbatch.blocks.{name}", as_on_a_gpu(getattr(blockwise, name)))
