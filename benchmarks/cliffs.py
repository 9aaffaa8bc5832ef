"""C-kernel with one thing changed at a time, to find settings that are slow for their size."""

from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import recon
from benchmarks.common import ratios, require, say
from benchmarks.kernels import gpu_seconds
from gdsbatch.runtime.device import Array, choose_device
from recon.algorithms.cone import Cone
from recon.app.simulate import Simulation


class Case(NamedTuple):
    """`scan` changes the simulation and the reconstruction, and `volume` only the latter."""

    name: str
    scan: dict[str, Any]
    volume: dict[str, Any]
    degrees: float = 360


def _cases(size: int) -> list[Case]:
    region = f"{size // 2 + 3}:{3 * size // 4 + 3}"
    odd = {"rows": size - 23, "columns": size - 23}
    return [
        Case("Plain", {}, {}),
        Case("Voxels of half the size", {}, {"voxel_size": 0.5, "size": size}),
        Case("Voxels of 1.5 times the size", {}, {"voxel_size": 1.5}),
        Case("Voxels of twice the size", {}, {"voxel_size": 2}),
        Case(
            "Voxels of twice the size, in the plain field", {}, {"voxel_size": 2, "size": size // 2}
        ),
        Case("A roll of 2 degrees", {"detector_roll": 2}, {}),
        Case("An offset detector", {"center": size / 8}, {"size": size}),
        Case("A short scan", {}, {}, degrees=200),
        Case("A region a quarter as wide", {}, {"region": f"{region},{region}"}),
        Case("A wide cone", {"source_to_axis": size, "source_to_detector": 2 * size}, {}),
        Case("Odd sizes", odd | {"center": (size - 24) / 2}, {}),
    ]


def _timed(frames: Array, angles: np.ndarray, device: str, **options: Any) -> tuple[float, ...]:
    """The seconds of a whole `fbp`, and those of its back-projection for each voxel and view."""
    project, spent = Cone.project, []

    def timed_project(*arguments: Any) -> None:
        spent.append(gpu_seconds(lambda: project(*arguments), device))

    # The waits around each slab slow the whole, so that is timed in a run of its own.
    with mock.patch.object(Cone, "project", timed_project):
        updates = recon.fbp(frames, angles, **options).size * len(angles)
    require(spent, "the cone-beam algorithm was not used")
    whole = gpu_seconds(lambda: recon.fbp(frames, angles, **options), device)
    return whole, sum(spent) / updates


def cliffs(_: Path, rounds: int, size: int = 1024, device_name: str = "cuda") -> None:
    device, plain = choose_device(device_name), None
    lengths = {"pixel_size": 2, "source_to_axis": 4 * size, "source_to_detector": 8 * size}
    for case in _cases(size):
        settings: dict[str, Any] = {"center": (size - 1) / 2} | lengths | case.scan
        rows, columns = settings.pop("rows", size), settings.pop("columns", size)
        angles = np.arange(size) * case.degrees / size
        scan = Simulation(angles, rows, columns, center_row=(rows - 1) / 2, **settings)
        frames = scan.attenuation(range(size), device)
        # The first run compiles the kernels.
        runs = [
            _timed(frames, angles, device_name, **settings, **case.volume)
            for _ in range(rounds + 1)
        ]
        whole, an_update = zip(*runs[1:], strict=True)
        plain = plain or (whole, an_update)
        say(
            case.name,
            seconds=list(whole),
            times_plain=ratios(whole, plain[0]),
            times_plain_for_each_update=ratios(an_update, plain[1]),
        )
