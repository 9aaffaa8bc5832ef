"""P and C from disk to disk, and P in its other forms."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import tifffile

import recon
from benchmarks.common import (
    CENTERS,
    START_UP,
    direct_read_seconds,
    direct_write_seconds,
    mapped_frames,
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
    if not (folder := scan.with_name("tiffs")).exists():
        folder.mkdir()
        with ThreadPoolExecutor(8) as pool:
            for name, stem in (("data", "view"), ("data_white", "flat"), ("data_dark", "dark")):
                frames = mapped_frames(scan, name)
                paths = [folder / f"{stem}_{n:04}.tif" for n in range(len(frames))]
                list(pool.map(tifffile.imwrite, paths, frames))
    return folder


def as_virtual(scan: Path) -> Path:
    if (path := scan.with_name("virtual.h5")).exists():
        return path
    frames = mapped_frames(scan, "data")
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


class _Case(NamedTuple):
    label: str
    output: str = "out.h5"
    flags: tuple[str, ...] = ()
    form: Callable[[Path], Path] = Path
    corrections: Mapping[str, Any] | None = None


_PLAIN, _CUFILE = _Case("P to HDF5, auto"), ("--engine", "cufile")
P_CASES = {
    "P": [
        _Case("P to TIFFs, auto", "out"),
        _Case("P to HDF5, cufile", flags=_CUFILE),
        _Case("P to TIFFs, cufile", "out", _CUFILE),
    ],
    "P-inputs": [
        _Case("P from 1800 TIFFs", flags=("--angles", "0:180"), form=as_tiffs),
        _Case("P from a virtual dataset", form=as_virtual),
    ],
    "P-corrected": [_Case("P with corrections", corrections=CORRECTIONS)],
}


def _floor(scan: Path, output_bytes: int) -> float:
    reading, writing = direct_read_seconds(scan), direct_write_seconds(scan.parent, output_bytes)
    say("floor", reading=reading, writing=writing)
    return reading + writing + START_UP


def parallel_on_disk(folder: Path, rounds: int, names: Sequence[str]) -> None:
    """These share each round's floor and plain run."""
    runs, floors = Runs(workload("P", folder), CENTERS["P"]), []
    cases = [_PLAIN, *(case for name in names for case in P_CASES[name])]
    scans = [case.form(runs.scan) for case in cases]
    for _ in range(rounds):
        if "P" in names:
            floors.append(_floor(runs.scan, 4 * 1024 * 2048**2))
        for (label, output, flags, _, corrections), scan in zip(cases, scans, strict=True):
            runs.run(label, scan, folder / output, *flags, corrections=corrections)
    baselines = {"plain": runs.figures[_PLAIN.label]["seconds"]}
    for case in cases:
        runs.report(case.label, **baselines | ({"floor": floors} if floors else {}))


def parallel_in_memory(folder: Path, rounds: int) -> None:
    runs = Runs(workload("P", folder), CENTERS["P"])
    (memory := Path("/dev/shm/gdsbatch-benchmark")).mkdir()
    try:
        scan = Path(shutil.copy(runs.scan, memory))
        for _ in range(rounds):
            runs.run("P on tmpfs", scan, memory / "out")
        for limit in ("2GiB", "16GiB"):
            runs.run(f"P on tmpfs, {limit}", scan, memory / "out", "--memory-limit", limit)
    finally:
        shutil.rmtree(memory)
    runs.report("P on tmpfs")


def cone_on_disk(folder: Path, rounds: int) -> None:
    runs, floors = Runs(workload("C", folder), CENTERS["C"]), []
    plan = recon.reconstruct(
        runs.scan, folder / "out.h5", center=runs.center, memory_limit="2GiB", dry_run=True
    )
    say("C planned for 2GiB", read_per_input=plan.bytes_read / runs.scan.stat().st_size)
    for _ in range(rounds):
        floors.append(_floor(runs.scan, 4 * 2048**3))
        runs.run("C", runs.scan, folder / "out.h5", "--memory-limit", "16GiB")
    runs.report("C", floor=floors)
