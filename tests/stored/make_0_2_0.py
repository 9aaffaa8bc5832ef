"""Write an archive of the formats that are new in release 0.2.0. README.md says how to run it."""

import sys
from contextlib import suppress
from unittest import mock

from archiving import write_archive

import recon
from recon.algorithms.solvers.base import Solver
from recon.pipeline.iterative import state

OPTIONS = {"center": 8.25, "pixel_size": "2um", "device": "cpu"}


def iterate_twice(solver, iterate=Solver.iterate):
    if solver.history.iterations == 2:
        raise KeyboardInterrupt
    iterate(solver)


def make():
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
    write_archive(sys.argv[1], make)
