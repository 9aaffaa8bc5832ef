"""Write an archive of the formats that are new in release 0.2.0. README.md says how to run it."""

import os
import sys
import tarfile
import tempfile
from contextlib import suppress
from unittest import mock

import recon
from recon.algorithms.solvers.base import Solver
from recon.pipeline.iterative import state
from tests.truth import counts_scan, write_scan

OPTIONS = {"center": 8.25, "pixel_size": "2um", "device": "cpu"}


def iterate_twice(solver, iterate=Solver.iterate):
    if solver.history.iterations == 2:
        raise KeyboardInterrupt
    iterate(solver)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def make():
    write_scan("scan.h5", **counts_scan(views=24, rows=6, columns=17, center=8.25, dtype="u2"))
    os.utime("scan.h5", (1_700_000_000, 1_700_000_000))
    recon.reconstruct("scan.h5", "volume.npy", **OPTIONS)
    recon.export("scan.h5", "views.nxs", **OPTIONS)
    recon.export("scan.h5", "sinograms.h5", order="rows", **OPTIONS)
    for name in ("series.npy", "series.zarr"):
        recon.reconstruct("scan.h5", name, series="22:2", **OPTIONS)
    for algorithm in ("sirt", "cgls", "tv"):
        options = OPTIONS | {"algorithm": algorithm, "iterations": 4}
        recon.reconstruct("scan.h5", f"{algorithm}.npy", **options)
        with (
            mock.patch.object(Solver, "iterate", iterate_twice),
            mock.patch.multiple(state, _LEAST_SECONDS=0, _SPACING=0),
            suppress(KeyboardInterrupt),
        ):
            recon.reconstruct("scan.h5", f"stopped/{algorithm}.h5", **options)


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "x:xz") as archive, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        make()
        for name in sorted(os.listdir()):
            archive.add(name, filter=anonymous)
