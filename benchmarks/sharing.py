"""Stopping, batches and workers.

A batch of small scans is bound by Python: finding centres, checking geometry, opening files.
"""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np

from benchmarks.common import (
    CENTERS,
    ratios,
    recon_command,
    remove,
    require,
    run_recon,
    say,
    seconds,
    workload,
)

_MOMENTS = {"P": (0.8, 2.0, 3.1, 4.3), "C": (2.5, 4.2, 6.6)}


def _same(a: Path, b: Path) -> bool:
    with h5py.File(a) as first, h5py.File(b) as second:
        ours, theirs = first["exchange/data"][::7], second["exchange/data"][::7]
    return bool(np.linalg.norm(ours - theirs) < 1e-5 * np.linalg.norm(theirs))


def stopping(name: str, folder: Path, _: int) -> None:
    """Each run continues the last, and gets SIGTERM this long after it was started."""
    arguments = "run", workload(name, folder), "-o", folder / "out.h5", "--center", CENTERS[name]
    times, done = [], []
    for moment in _MOMENTS[name]:
        command = recon_command(*arguments, *["--memory-limit=16GiB"] * (name == "C"))
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
            time.sleep(moment)
            job.terminate()
            times.append(seconds(job.wait))
        require(job.returncode == 128 + signal.SIGTERM, f"the exit code is {job.returncode}")
        journal = folder / "out.h5.journal"
        spans = json.loads(journal.read_text())["done"] if journal.exists() else []
        done.append(sum(stop - start for start, stop in spans))
    require(done[-1] > 0, "no slice was kept")
    for path in folder.glob("out.h5.*"):
        remove(path)
    say(f"SIGTERM to exit, at {len(times)} moments of {name}", seconds=times)


def batch(folder: Path, rounds: int) -> None:
    (folder := folder / "batch").mkdir()
    scans = [folder / f"{number}.h5" for number in range(20)]
    run_recon("simulate", "-o", scans[0], "--views", 181, "--rows", 2, "--columns", 640)
    for scan in scans[1:]:
        shutil.copy(scans[0], scan)
    run_recon("batch", scans[0], "-o", folder / "warm", "--quiet")
    together, apart = [], []
    for _ in range(rounds):
        together.append(seconds(lambda: run_recon("batch", *scans, "-o", folder / "a", "--quiet")))
        apart.append(
            seconds(lambda: [run_recon("run", s, "-o", folder / "b" / s.name) for s in scans])
        )
        require(_same(folder / "a/19.h5", folder / "b/19.h5"), "a batch's volume")
        remove(folder / "a")
        remove(folder / "b")
    remove(folder)
    say("A batch of 20", seconds=together, times_as_fast_as_20_commands=ratios(apart, together))


def cpu_workers(folder: Path, rounds: int) -> None:
    """The command and its scheduler share the workers' cores."""
    scan, cores = folder / "workers.h5", sorted(os.sched_getaffinity(0))
    sizes = "--views", 900, "--rows", 128, "--columns", 1024
    run_recon("simulate", "-o", scan, "--overwrite", "--center", 512, "--device", "cpu", *sizes)

    def timed(count: int) -> float:
        flags = "--center", 512, "--device", "cpu", "--algorithm", "direct", "--workers", count
        arguments = "run", scan, "-o", folder / f"{count}.h5", "--overwrite", *flags
        pin = {"preexec_fn": lambda: os.sched_setaffinity(0, cores[:count])}
        return seconds(lambda: run_recon(*arguments, **pin))

    one, two = map(list, zip(*((timed(1), timed(2)) for _ in range(rounds)), strict=True))
    require(_same(folder / "1.h5", folder / "2.h5"), "two workers' volume")
    for name in ("workers.h5", "1.h5", "2.h5"):
        remove(folder / name)
    say("Two workers with a core each", seconds=two, times_as_fast_as_one=ratios(one, two))


def gpu_workers(folder: Path, _: int) -> None:
    flags = workload("P", folder), "--center", CENTERS["P"], "--slices", "600:728", "--overwrite"
    one = seconds(lambda: run_recon("run", *flags, "-o", folder / "1.h5"))
    two = seconds(lambda: run_recon("run", *flags, "-o", folder / "2.h5", "--workers", 2))
    require(_same(folder / "1.h5", folder / "2.h5"), "two workers' volume")
    for name in ("1.h5", "2.h5"):
        remove(folder / name)
    say("Two workers on one GPU, 128 slices of P", seconds=two, one_process=one)
