"""Iterative methods: an iteration's time, the time to a good image, and I-large, beyond memory."""

import json
import re
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import recon
from benchmarks.common import (
    direct_read_seconds,
    direct_write_seconds,
    flags_of,
    log,
    ratios,
    recon_command,
    remove,
    require,
    run_recon,
    say,
)
from benchmarks.kernels import gpu_seconds
from benchmarks.peers import leap_sirt, peer
from benchmarks.projecting import WORKLOADS, astra_geometries
from benchmarks.runs import _watched
from gdsbatch.runtime.device import Array, choose_device, to_numpy
from gdsbatch.runtime.sizes import parse_size
from recon.algorithms.solvers.base import Solver

_FEW, _MANY, _COUNTS = 1, 6, 2000
# ASTRA's error is looked at after every this many iterations.
_STEP = 20
_LARGE = {"pixel_size": 2, "source_to_axis": 4096, "source_to_detector": 8192, "center": 511.5}


def _phantom(shape: tuple[int, ...], xp: Any) -> Array:
    """An ellipsoid with 40 others inside, whose longest chord has an attenuation of about 2."""
    z, y, x = (xp.linspace(-1, 1, size, dtype=np.float32) for size in shape)
    random, volume = np.random.default_rng(0), xp.zeros(shape, np.float32)
    inner = [(*random.uniform(-0.4, 0.4, 3), random.uniform(0.03, 0.12)) for _ in range(40)]
    for a, b, c, radius in [(0, 0, 0, 0.85), *inner]:
        volume += (z[:, None, None] - a) ** 2 + (y[:, None] - b) ** 2 + (x - c) ** 2 < radius**2
    return volume * np.float32(2 / shape[-1])


def _astra_sirt(astra: Any, name: str, views: Array, like: Array) -> Callable[[int], np.ndarray]:
    """A function that does that many more iterations. ASTRA's solvers take arrays on the host."""
    geometry, grid = astra_geometries(astra, name)
    sinograms = np.ascontiguousarray(to_numpy(views).swapaxes(0, 1))
    volume, settings = np.zeros(like.shape, np.float32), astra.astra_dict("SIRT3D_CUDA")
    settings["ProjectionDataId"] = astra.data3d.link("-sino", geometry, sinograms)
    settings["ReconstructionDataId"] = astra.data3d.link("-vol", grid, volume)
    algorithm = astra.algorithm.create(settings)

    def run(count: int, keep: Array = sinograms) -> np.ndarray:
        astra.algorithm.run(algorithm, count)
        return volume

    return run


def _measure(name: str, rounds: int) -> None:
    (degrees, rows, columns, options), xp = WORKLOADS[name], choose_device("cuda").xp
    projector, astra = (
        recon.Projector(degrees, rows=rows, columns=columns, **options),
        peer("astra"),
    )
    truth = _phantom(projector.volume_shape, xp)
    views = projector.forward(truth)
    views += (
        xp.exp(views / 2)
        / _COUNTS**0.5
        * xp.random.default_rng(0).standard_normal(views.shape, "f4")
    )
    theirs = astra and _astra_sirt(astra, name, views, truth)

    def ours(algorithm: str, count: int | None) -> Array:
        given = {"algorithm": algorithm, "iterations": count, "center": (columns - 1) / 2}
        return recon.fbp(views, degrees, **options | given)

    def each(run: Callable[[int], Any]) -> list[float]:
        """The difference between a long run and a short one leaves out the set-up."""
        run(_FEW)
        spent = [
            gpu_seconds(lambda: run(_MANY)) - gpu_seconds(lambda: run(_FEW)) for _ in range(rounds)
        ]
        return [time / (_MANY - _FEW) for time in spent]

    def error(volume: Array) -> float:
        return float(xp.linalg.norm(volume - truth) / xp.linalg.norm(truth))

    def timed_inside(algorithm: str) -> list[float]:
        """The set-up takes as long as dozens of iterations, so those are timed one by one."""
        iterate, spent = Solver.iterate, []
        with mock.patch.object(
            Solver, "iterate", lambda s: spent.append(gpu_seconds(lambda: iterate(s)))
        ):
            ours(algorithm, _FEW + rounds)
        return spent[_FEW:]

    other = each(theirs) if theirs else [np.nan] * rounds
    for algorithm in ("sirt", "cgls", "tv"):
        own = timed_inside(algorithm)
        say(f"{name}, `{algorithm}`", seconds=own, times_as_fast_as_ASTRA=ratios(other, own))
    if leap := peer("leapctype"):
        run = leap_sirt(leap, truth, degrees, options)
        of_leap, own = each(run), timed_inside("sirt")
        require(error(run(_FEW)) < 0.7, "LEAP's SIRT does not come near the truth")
        say(f"{name}, SIRT", seconds=own, times_as_fast_as_LEAP=ratios(of_leap, own))
        del run
    if theirs and name == "I-cone":
        fresh, errors = _astra_sirt(astra, name, views, truth), [np.inf]
        while (latest := error(xp.asarray(fresh(_STEP))[:, ::-1])) < errors[-1]:
            errors.append(latest)
            log("ASTRA's SIRT", iterations=_STEP * (len(errors) - 1), error=latest)
        count = next(
            (n for n in (1, 2, 3, 4, 6, 8, 12, 16, 24) if error(ours("tv", n)) < errors[-1]), 0
        )
        require(count, f"tv does not reach the error of SIRT, {errors[-1]}")
        own = [gpu_seconds(lambda: ours("tv", count)) for _ in range(rounds)]
        best = [_STEP * (len(errors) - 1) * time for time in other]
        say(
            "I-cone, `tv` to SIRT's least error",
            seconds=own,
            times_as_fast_as_ASTRA=ratios(best, own),
            iterations=count,
            iterations_of_ASTRA=_STEP * (len(errors) - 1),
        )


def iterating(_: Path, rounds: int) -> None:
    for name in WORKLOADS:
        _measure(name, rounds)
        choose_device("cuda").trim()


def _disk_traffic() -> np.ndarray:
    """The bytes that this process's finished children have read and written, as Linux counts."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return 512 * np.array([usage.ru_inblock, usage.ru_oublock])


def beyond_memory(folder: Path, rounds: int) -> None:
    """Five iterations of `tv` under 2 GiB, against the same in memory and against the disk."""
    scan, output, size = folder / "I-large" / "scan.h5", folder / "out.npy", 4 * 1024**3
    shape = {"views": 1024, "rows": 1024, "columns": 1024, "arc": 360}
    run_recon("simulate", "-o", scan, "--overwrite", *flags_of(shape | _LARGE))
    flags = flags_of(_LARGE | {"algorithm": "tv", "iterations": 5})
    command = recon_command("run", scan, "-o", output, "--json", "--quiet", "--overwrite", *flags)
    computing = json.loads(_watched(command)[0])["time_spent"]["computing"]
    expected = np.load(output, mmap_mode="r")[500].copy()
    for _ in range(rounds):
        before = _disk_traffic()
        printed, figures = _watched([*command, "--memory-limit", "2GiB"])
        read, written = (_disk_traffic() - before) / size
        image = np.load(output, mmap_mode="r")[500]
        require(
            np.linalg.norm(image - expected) < 1e-3 * np.linalg.norm(image), "the limit matters"
        )
        moved = parse_size(re.findall(r"an iteration moved (\S+)", printed)[0])
        moving = read * direct_read_seconds(output) + written * direct_write_seconds(folder, size)
        floor = max(computing, moving)
        say(
            "I-large",
            **figures,
            times_the_floor=figures["seconds"] / floor,
            volumes_moved=moved / size,
            volumes_read_in_all=read,
            volumes_written_in_all=written,
        )
    remove(output)
    remove(scan.parent)
