"""P and C from disk to disk, and P in its other forms."""

import subprocess
import sys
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
    in_memory,
    log,
    mapped_frames,
    remove,
    run_recon,
    say,
    seconds,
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


def _copy_floor(scan: Path, output: Path, *flags: str) -> float:
    command = [sys.executable, Path(__file__).with_name("copy_floor.py"), scan, output, *flags]
    elapsed = seconds(lambda: subprocess.run(command, check=True))
    remove(output)
    return elapsed


def parallel_in_memory(folder: Path, rounds: int) -> None:
    folder = in_memory(folder)
    runs, floors, one_file = Runs(workload("P", folder), CENTERS["P"]), [], []
    cases = {
        "M-job": ("out", ""),
        "M-job, 2 GiB limit": ("out", "--memory-limit 2GiB"),
        "uint16": ("out", "--dtype uint16"),
        "uint8": ("out", "--dtype uint8"),
        "Zarr": ("out.zarr", ""),
        "Compressed uint16 Zarr": ("out.zarr", "--dtype uint16 --compress"),
        "One HDF5 file": ("out.h5", ""),
    }

    def compile_kernels(label: str) -> None:
        name, flags = cases[label]
        given = "--center", runs.center, "--slices", "0:32", "--quiet", *flags.split()
        run_recon("run", runs.scan, "-o", folder / "warm" / label / name, *given)

    with ThreadPoolExecutor() as pool:
        floor_once = pool.submit(_copy_floor, runs.scan, folder / "out")
        list(pool.map(compile_kernels, cases))
        floor_once.result()
    remove(folder / "warm")
    for _ in range(rounds):
        floors.append(_copy_floor(runs.scan, folder / "out"))
        for label, (name, flags) in cases.items():
            runs.run(label, runs.scan, folder / name, *flags.split())
        one_file.append(_copy_floor(runs.scan, folder / "out", "--one"))
    for label in cases:
        floor = one_file if label == "One HDF5 file" else floors
        runs.report(label, the_floor=floor, M_job=runs.seconds("M-job"))
    say("The copy floor", seconds=floors)
    say("The same, to one file", seconds=one_file)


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
