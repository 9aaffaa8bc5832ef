"""A loop of reads that each depend on the last, driven by the kernel and by the host.

Each walker reads 4 KiB of P from a cold disk, and that block chooses its next. On a busy host every
core also runs a spinning process. The host issues every transfer in both forms, so they run at
about one speed.
"""

import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import gdsbatch
from benchmarks.common import ratios, require, say, seconds, workload
from gdsbatch.cli.bench import drop_from_cache
from gdsbatch.runtime.device import choose_device, cpu_count
from gdsbatch.runtime.sizes import BLOCK

# Walkers, and the steps that each takes.
_WALKS = {1: 60, 32: 25, 1024: 3}
# A walker reads a block of P's noisy frames, and its first word chooses the next block.
_SOURCE = """
#include <gdsbatch.cuh>
typedef unsigned long long word;

extern "C" __global__ void step(word* offsets, const word* blocks, long long count) {
    offsets[blockIdx.x] = (blocks[512 * blockIdx.x] + offsets[blockIdx.x]) % count * 4096;
}

extern "C" __global__ void walk(
    gdsbatch::Queue queue, word* offsets, word* blocks, long long count, long long steps) {
    word *block = blocks + 512 * blockIdx.x, *offset = offsets + blockIdx.x;
    while (steps-- && queue.read(*offset, 4096, block) == gdsbatch::DONE) {
        *offset = (*block + *offset) % count * 4096;
    }
}
"""


@contextmanager
def _busy_cores(count: int) -> Iterator[None]:
    with ExitStack() as spinning:
        for _ in range(count):
            command = [sys.executable, "-Sc", "print(flush=True)\nwhile True: pass"]
            child = spinning.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            spinning.callback(child.kill)
            child.stdout.readline()
        yield


def _end_of_walk(path: Path, offset: int, count: int, steps: int) -> int:
    with open(path, "rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for _ in range(steps):
            word = int.from_bytes(os.pread(file.fileno(), 8, offset), sys.byteorder)
            offset = (word + offset) % 2**64 % count * BLOCK
    return offset


def chasing(folder: Path, rounds: int) -> None:
    """The host reads with `read_ranges`, which keeps its file and engine between calls."""
    device, path = choose_device("cuda"), workload("P", folder)
    xp, count, random = device.xp, path.stat().st_size // BLOCK, np.random.default_rng(0)
    module = xp.RawModule(code=_SOURCE, options=(f"-I{gdsbatch.get_include()}",))

    def by_kernel(offsets: Any, blocks: Any, steps: int) -> None:
        queue.run(module.get_function("walk"), offsets.shape, (1,), (offsets, blocks, count, steps))

    def by_host(offsets: Any, blocks: Any, steps: int) -> None:
        for _ in range(steps):
            gdsbatch.read_ranges(path, offsets, BLOCK, out=blocks)
            module.get_function("step")(offsets.shape, (1,), (offsets, blocks, count))
        device.synchronize()

    def timed(form: Any, walkers: int, steps: int) -> float:
        starts = random.integers(0, count, walkers) * BLOCK
        offsets, blocks = xp.asarray(starts), xp.empty(walkers * BLOCK, np.uint8)
        elapsed = seconds(functools.partial(form, offsets, blocks, steps))
        require(offsets[-1] == _end_of_walk(path, int(starts[-1]), count, steps), "a walk's end")
        drop_from_cache(path)
        return 1e3 * elapsed / steps

    forms = by_kernel, by_host
    drop_from_cache(path)
    with gdsbatch.open_queue(path) as queue:
        for form in forms:
            timed(form, max(_WALKS), 1)
        for host, cores in (("idle", 0), ("busy", cpu_count())):
            with _busy_cores(cores):
                for walk in _WALKS.items():
                    times = [[timed(form, *walk) for form in forms] for _ in range(rounds)]
                    ours, theirs = map(list, zip(*times, strict=True))
                    say(
                        f"{walk[0]} at once, {host} host",
                        ms_a_step=ours,
                        times_as_fast_as_the_hosts_loop=ratios(theirs, ours),
                    )
