"""L, a parallel beam about a tilted axis, and H, a helical cone beam: in the GPU and on disk."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import recon
from benchmarks.common import flags_of, ratios, remove, require, run_recon, say
from benchmarks.jobs import _floor
from benchmarks.kernels import _alternating, _difference, _noisy
from benchmarks.peers import peer
from benchmarks.runs import Runs
from gdsbatch.runtime.device import Array, device_of
from recon.app.simulate import Simulation
from recon.geometry.orbit import Orbit

CENTER = 511.5
# The source is 4 widths from the axis, where a pixel is 1 mm.
_CONE: dict[str, Any] = {"pixel_size": 2, "source_to_axis": 4096, "source_to_detector": 8192}
_TURN, _TURNS = np.arange(1024) * 360 / 1024, np.arange(4096) * 360 / 1024
L = Simulation(_TURN, 1024, 1024, CENTER, 511.5, axis_tilt=30)
H = Simulation(_TURNS, 256, 1024, CENTER, 127.5, heights=256 * _TURNS / 360, **_CONE)
OPTIONS: dict[str, dict[str, Any]] = {"L": {"axis_tilt": 30}, "H": {"pitch": 256, **_CONE}}


def _astra_back_projection(
    astra: Any, scan: Simulation, frames: Array, slices: int
) -> Callable[[], Array]:
    """ASTRA's back-projection, with no filter, set up but not yet run."""
    xp, heights = device_of(frames).xp, scan.heights
    angles, tilt = np.radians(scan.angles), np.radians(scan.axis_tilt)
    # Its volume is centred on the origin.
    heights = None if heights is None else heights - heights.mean()
    path = Orbit(angles, scan.center, scan.center_row, scan.source, tilt, heights).path()
    middle = path.corner + scan.center * path.across + scan.center_row * path.down
    vectors = np.hstack([path.beam, middle, path.across, path.down])
    kind = "parallel3d_vec" if path.is_parallel else "cone_vec"
    geometry = astra.create_proj_geom(kind, scan.rows, scan.columns, vectors)
    sinograms = xp.ascontiguousarray(frames.transpose(1, 0, 2))
    volume = xp.zeros((slices, scan.columns, scan.columns), np.float32)
    settings = astra.astra_dict("BP3D_CUDA")
    settings["ProjectionDataId"] = astra.data3d.link("-sino", geometry, sinograms)
    grid = astra.create_vol_geom(scan.columns, scan.columns, slices)
    settings["ReconstructionDataId"] = astra.data3d.link("-vol", grid, volume)
    algorithm = astra.algorithm.create(settings)

    def run(keep: Array = sinograms) -> Array:
        astra.algorithm.run(algorithm)
        return volume

    return run


def _kernel(name: str, scan: Simulation, rounds: int) -> None:
    frames = _noisy(scan)
    run = functools.partial(recon.fbp, frames, scan.angles, center=CENTER, **OPTIONS[name])
    ours = run()
    error = _difference(ours[480:544], run(algorithm="direct", slices="480:544"))
    require(error < 1e-3, f"half precision is {error} from float32")
    slices, astra = len(ours), peer("astra")
    del ours
    theirs = astra and _astra_back_projection(astra, scan, frames, slices)
    own, other = _alternating(run, theirs, rounds)
    say(
        f"{name}-kernel",
        slices=slices,
        seconds=own,
        times_as_fast_as_ASTRA=ratios(other, own),
        from_float32_by=error,
    )


def l_kernel(_: Path, rounds: int) -> None:
    _kernel("L", L, rounds)


def h_kernel(_: Path, rounds: int) -> None:
    _kernel("H", H, rounds)


def _on_disk(name: str, scan: Simulation, folder: Path, rounds: int) -> None:
    path, options, views = folder / name / "scan.h5", OPTIONS[name], len(scan.angles)
    size = {"views": views, "rows": scan.rows, "columns": scan.columns, "arc": views * 360 / 1024}
    if not path.exists():
        run_recon("simulate", "-o", path, "--center", CENTER, *flags_of(size | options))
    plan = recon.reconstruct(path, folder / "out.h5", center=CENTER, dry_run=True, **options)
    runs, floors = Runs(path, CENTER), []
    for _ in range(rounds):
        floors.append(_floor(path, plan.bytes_written))
        runs.run(name, path, folder / "out.h5", "--memory-limit", "2GiB", corrections=options)
    runs.report(name, "reads", the_floor=floors)
    remove(path.parent)


def laminography_on_disk(folder: Path, rounds: int) -> None:
    _on_disk("L", L, folder, rounds)


def helix_on_disk(folder: Path, rounds: int) -> None:
    _on_disk("H", H, folder, rounds)
