"""P and C from disk to disk, and P in its other forms."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import tifffile

import recon
from benchmarks.common import (
    CENTERS,
    START_UP,
    direct_read_seconds,
    direct_write_seconds,
    log,
    mapped_frames,
    remove,
    say,
    workload,
)
from benchmarks.runs import Runs

CORRECTIONS = {
    "rings": "all",
    "zingers": 0.2,
    "phase": "paganin",
    "energy": 25,
    "pixel_size": "1.3um",
    "propagation_distance": 100,
    "delta_beta": 100,
}


def as_tiffs(scan: Path) -> Path:
    (folder := scan.with_name("tiffs")).mkdir(exist_ok=True)
    with ThreadPoolExecutor(8) as pool:
        for name, stem in (("data", "view"), ("data_white", "flat"), ("data_dark", "dark")):
            frames = mapped_frames(scan, name)
            paths = [folder / f"{stem}_{n:04}.tif" for n in range(len(frames))]
            list(pool.map(tifffile.imwrite, paths, frames))
    return folder


def as_virtual(scan: Path) -> Path:
    path, frames = scan.with_name("virtual.h5"), mapped_frames(scan, "data")
    layout = h5py.VirtualLayout(frames.shape, frames.dtype)
    for first in range(0, len(frames), 100):
        with h5py.File(scan.with_name(f"part{first}.h5"), "w") as file:
            part = file.create_dataset("data", data=frames[first : first + 100])
            layout[first : first + 100] = h5py.VirtualSource(part)
    with h5py.File(scan) as whole, h5py.File(path, "w") as file:
        file.create_virtual_dataset("exchange/data", layout)
        for name in ("data_white", "data_dark", "theta"):
            whole.copy(f"exchange/{name}", file["exchange"])
    return path


def _floor(scan: Path, output_bytes: int) -> float:
    reading, writing = direct_read_seconds(scan), direct_write_seconds(scan.parent, output_bytes)
    log("floor", reading=reading, writing=writing)
    return reading + writing + START_UP


def parallel_on_disk(folder: Path, rounds: int) -> None:
    runs, floors = Runs(workload("P", folder), CENTERS["P"]), []
    for _ in range(rounds):
        floors.append(_floor(runs.scan, 4 * 1024 * 2048**2))
        for engine in ("auto", "cufile"):
            for kind, name in (("HDF5", "out.h5"), ("TIFFs", "out")):
                runs.run(f"P to {kind}, `{engine}`", runs.scan, folder / name, "--engine", engine)
    for label in runs.figures:
        runs.report(label, "reads", "journal", the_floor=floors)


def parallel_forms(folder: Path, rounds: int) -> None:
    runs, output = Runs(workload("P", folder), CENTERS["P"]), folder / "out.h5"
    tiffs, virtual = as_tiffs(runs.scan), as_virtual(runs.scan)
    for _ in range(rounds):
        runs.run("P from 1800 TIFFs", tiffs, output, "--angles", "0:180")
        runs.run("P", runs.scan, output)
        runs.run("P from a virtual dataset of 18 files", virtual, output)
        runs.run("P with corrections", runs.scan, output, corrections=CORRECTIONS)
    for path in (tiffs, virtual, *virtual.parent.glob("part*.h5")):
        remove(path)
    for label in runs.figures:
        runs.report(label, "reads", plain_P=runs.seconds("P"))


def parallel_in_memory(folder: Path, rounds: int) -> None:
    runs = Runs(workload("P", folder), CENTERS["P"])
    cases = {
        "P on tmpfs, to TIFFs": "",
        "The same, 16 GiB limit": "--memory-limit 16GiB",
        "The same, 2 GiB limit": "--memory-limit 2GiB",
        "A tenth of the rows, 2 GiB limit": "--memory-limit 2GiB --rows 650:752",
    }
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        scan = Path(shutil.copy(runs.scan, memory))
        for label, flags in cases.items():
            # The runs under a limit are there for their memory, which does not vary.
            for _ in range(1 if flags else rounds):
                runs.run(label, scan, Path(memory, "out"), *flags.split())
    for label in cases:
        runs.report(label)


def cone_on_disk(folder: Path, rounds: int) -> None:
    runs, floors = Runs(workload("C", folder), CENTERS["C"]), []
    plan = recon.reconstruct(
        runs.scan, folder / "out.h5", center=runs.center, memory_limit="2GiB", dry_run=True
    )
    for _ in range(rounds):
        floors.append(_floor(runs.scan, 4 * 2048**3))
        runs.run("C", runs.scan, folder / "out.h5", "--memory-limit", "16GiB")
    runs.report("C", "reads", "journal", the_floor=floors)
    say("C's plan for a 2 GiB limit", reads=plan.bytes_read / runs.scan.stat().st_size)
