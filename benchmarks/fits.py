"""P as a series of FITS files, against P from HDF5."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fitsio
import numpy as np

from benchmarks.common import CENTERS, mapped_frames, remove, workload
from benchmarks.runs import Runs


def as_fits(scan: Path) -> Path:
    """Unsigned frames, which FITS stores big-endian and less its BZERO of 32768."""
    (folder := scan.with_name("fits")).mkdir(exist_ok=True)

    def write(path: Path, frame: np.ndarray) -> None:
        fitsio.write(path, np.array(frame), clobber=True)

    with ThreadPoolExecutor(8) as pool:
        for name, stem in (("data", "view"), ("data_white", "ob"), ("data_dark", "dc")):
            frames = mapped_frames(scan, name)
            paths = [folder / f"{stem}_{n:04}.fits" for n in range(len(frames))]
            list(pool.map(write, paths, frames))
    return folder


def parallel_from_fits(folder: Path, rounds: int) -> None:
    runs, output = Runs(workload("P", folder), CENTERS["P"]), folder / "out.h5"
    series = as_fits(runs.scan)
    for _ in range(rounds):
        runs.run("P from 1800 FITS files", series, output, "--angles", "0:180")
        runs.run("P", runs.scan, output)
    remove(series)
    runs.report("P from 1800 FITS files", "reads", plain_P=runs.seconds("P"))
