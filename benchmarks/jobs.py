"""P and C: the whole `recon run` command, from a cold page cache until the output is flushed."""

import json
import re
import shutil
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tifffile

import recon
from benchmarks.common import (
    START_UP,
    direct_read_seconds,
    direct_write_seconds,
    ratios,
    recon_command,
    remove,
    require,
    say,
    workload,
)
from gdsbatch.bench import drop_from_cache
from gdsbatch.device import choose_device
from gdsbatch.sizes import GIB

_CENTERS = {"P": 1030.25, "C": 1023.5}
_CHECKED_SLICE = 700
_BARE_CONTEXT = "import cupy, time; cupy.zeros(1).get(); time.sleep(0.3)"


def _watched(command: list[str]) -> tuple[str, dict[str, float]]:
    """Run a command, sampling its memory every 20 ms."""
    free = choose_device("cuda").xp.cuda.runtime.memGetInfo
    peaks, before, ended = {"host_GiB": 0.0, "gpu_GiB": 0.0}, free()[0], threading.Event()

    def watch(status: Path) -> None:
        while not ended.wait(0.02):
            with suppress(OSError):
                # Pinned memory counts as shared.
                held = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status.read_text())
                peaks["host_GiB"] = max(peaks["host_GiB"], sum(map(int, held)) * 1024 / GIB)
                peaks["gpu_GiB"] = max(peaks["gpu_GiB"], (before - free()[0]) / GIB)

    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        watcher = threading.Thread(target=watch, args=(Path(f"/proc/{child.pid}/status"),))
        watcher.start()
        printed = child.communicate()[0]
    elapsed = time.perf_counter() - start
    ended.set()
    watcher.join()
    require(child.returncode == 0, f"{command} failed")
    return printed, {"seconds": elapsed, **peaks}


class _Runs:
    """Runs a workload, checks each volume, and gathers the figures under a label."""

    def __init__(self, name: str, folder: Path) -> None:
        self.scan, self._center = workload(name, folder), _CENTERS[name]
        self.figures: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        # This compiles the kernels too.
        slices = slice(_CHECKED_SLICE, _CHECKED_SLICE + 1)
        options: dict[str, Any] = {"center": self._center, "slices": slices}
        recon.reconstruct(self.scan, folder / "one.h5", **options)
        with h5py.File(folder / "one.h5") as file:
            self._expected = file["exchange/data"][0]
        remove(folder / "one.h5")
        self._context = _watched([sys.executable, "-c", _BARE_CONTEXT])[1]["gpu_GiB"]

    def run(self, label: str, scan: Path, output: Path, *flags: str, floor: float = np.nan) -> None:
        drop_from_cache(scan)
        given = "--center", self._center, "--json", "--quiet", *flags
        printed, figures = _watched(recon_command("run", scan, "-o", output, *given))
        if output.is_dir():
            image = tifffile.imread(output / f"slice_{_CHECKED_SLICE:05d}.tif")
        else:
            with h5py.File(output) as file:
                image = file["exchange/data"][_CHECKED_SLICE]
        remove(output)
        error = np.linalg.norm(image - self._expected) / np.linalg.norm(image)
        require(error < 1e-5, f"{label} differs by {error} from that slice alone")
        result = json.loads(printed)
        figures["gpu_GiB"] -= self._context
        figures |= result["time_spent"] | {
            "read_per_input": result["bytes_read"] / scan.stat().st_size
        }
        for key, value in (figures | {"floor": floor}).items():
            self.figures[label][key].append(value)

    def floor(self, output_bytes: int) -> float:
        reading = direct_read_seconds(self.scan)
        return reading + direct_write_seconds(self.scan.parent, output_bytes) + START_UP

    def report(self) -> None:
        for label, figures in self.figures.items():
            floors = figures.pop("floor")
            if not np.isnan(floors[0]):
                figures |= {"floor": floors, "ratio": ratios(figures["seconds"], floors)}
            say(label, **figures)


def parallel_on_disk(folder: Path, rounds: int) -> None:
    runs = _Runs("P", folder)
    for _ in range(rounds):
        for engine in ("auto", "cufile"):
            floor = runs.floor(4 * 1024 * 2048**2)
            for kind, name in (("HDF5", "out.h5"), ("TIFFs", "out")):
                label = f"P to {kind}, {engine}"
                runs.run(label, runs.scan, folder / name, "--engine", engine, floor=floor)
    runs.report()


def parallel_in_memory(folder: Path, rounds: int) -> None:
    runs, memory = _Runs("P", folder), Path("/dev/shm/gdsbatch-benchmark")
    memory.mkdir()
    try:
        scan = Path(shutil.copy(runs.scan, memory))
        for _ in range(rounds):
            runs.run("P on tmpfs", scan, memory / "out")
        for limit in ("2GiB", "16GiB"):
            runs.run(f"P on tmpfs, {limit}", scan, memory / "out", "--memory-limit", limit)
    finally:
        shutil.rmtree(memory)
    runs.report()


def cone_on_disk(folder: Path, rounds: int) -> None:
    # C and its volume need 52 GB.
    remove(folder / "P.h5")
    runs = _Runs("C", folder)
    plan = recon.reconstruct(
        runs.scan, folder / "out.h5", center=1023.5, memory_limit="2GiB", dry_run=True
    )
    say("C planned for 2GiB", read_per_input=plan.bytes_read / runs.scan.stat().st_size)
    for _ in range(rounds):
        floor = runs.floor(4 * 2048**3)
        runs.run("C", runs.scan, folder / "out.h5", "--memory-limit", "16GiB", floor=floor)
    remove(runs.scan)
    runs.report()
