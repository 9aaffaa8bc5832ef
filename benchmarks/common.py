"""Timing, the disk's own rates, and the workloads' files."""

import atexit
import functools
import json
import mmap
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gdsbatch.cli.bench import drop_from_cache
from gdsbatch.runtime.mounts import is_in_memory
from gdsbatch.runtime.sizes import MIB
from recon.settings.options import flag

_PIECE = 16 * MIB
# A disk-to-disk floor allows this for starting Python and CUDA.
START_UP = 1.0

CENTERS = {"P": 1030.25, "P at 100 counts": 1030.25, "C": 1023.5}
# The flags of `recon simulate` for each workload. C's source is 8192 voxels from the axis.
WORKLOADS = {
    "P": "--views 1800 --rows 1024 --columns 2048",
    "P at 100 counts": "--views 1800 --rows 1024 --columns 2048 --counts 100",
    "C": "--views 2048 --rows 2048 --columns 2048 "
    "--pixel-size 0.1 --source-to-axis 409.6 --source-to-detector 819.2",
}


# What the running benchmark has said.
results: list[dict[str, Any]] = []


def log(name: str, **figures: Any) -> dict[str, Any]:
    """Print a line. A list of samples becomes its median, least and greatest."""

    def short(value: Any) -> Any:
        if isinstance(value, list):
            return [short(f(value)) for f in (statistics.median, min, max)]
        return float(f"{value:.4g}") if isinstance(value, float) else value

    line = {"name": name, **{key: short(value) for key, value in figures.items()}}
    print(json.dumps(line), flush=True)
    return line


def say(name: str, **figures: Any) -> None:
    """Print a result, which is a row of the benchmark's table."""
    results.append(log(name, **figures))


def ratios(ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def require(condition: Any, what: str) -> None:
    if not condition:
        raise SystemExit(f"wrong result: {what}")


def recon_command(*arguments: Any) -> list[str]:
    return [sys.executable, "-m", "recon", *map(str, arguments)]


def run_recon(*arguments: Any, **settings: Any) -> str:
    command = recon_command(*arguments)
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **settings).stdout


def flags_of(options: Mapping[str, Any]) -> list[str]:
    return [f"{flag(name)}={value}" for name, value in options.items()]


def workload(name: str, folder: Path) -> Path:
    """Each has a folder of its own. Making one on a disk removes the others, for the space."""
    path = folder / name / "scan.h5"
    if not path.exists():
        for other in () if is_in_memory(folder) else WORKLOADS:
            remove(folder / other)
        run_recon("simulate", "-o", path, "--center", CENTERS[name], *WORKLOADS[name].split())
    return path


@functools.cache
def in_memory(folder: Path) -> Path:
    """A folder on tmpfs, which is removed at exit. It is `folder` itself if that is on tmpfs."""
    if is_in_memory(folder):
        return folder
    atexit.register(shutil.rmtree, made := Path(tempfile.mkdtemp(dir="/dev/shm")))
    return made


def mapped_frames(scan: Path, name: str) -> np.memmap:
    with h5py.File(scan) as file:
        data = file["exchange"][name]
        return np.memmap(scan, data.dtype, "r", data.id.get_offset(), data.shape)


def remove(path: Path) -> None:
    """Delete an output, and let the file system finish with it before the next timing."""
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    os.sync()


def _direct(descriptor: int, size: int, threads: int, write: bool) -> float:
    buffers = [mmap.mmap(-1, _PIECE) for _ in range(threads)]
    noise = os.urandom(_PIECE)
    for buffer in buffers:
        buffer.write(noise)
    offsets = iter(range(0, size, _PIECE))

    def serve(buffer: mmap.mmap) -> None:
        for offset in offsets:
            (os.pwritev if write else os.preadv)(descriptor, [buffer], offset)

    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(serve, buffers))
    os.fsync(descriptor)
    elapsed = time.perf_counter() - start
    os.close(descriptor)
    return elapsed


def direct_read_seconds(path: Path) -> float:
    drop_from_cache(path)
    return _direct(os.open(path, os.O_RDONLY | os.O_DIRECT), path.stat().st_size, 16, False)


def direct_write_seconds(folder: Path, size: int) -> float:
    path = folder / "floor.bin"
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(descriptor, 0, size)
    try:
        return _direct(descriptor, size, 8, True)
    finally:
        remove(path)
