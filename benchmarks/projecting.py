"""I-parallel, I-sparse and I-cone: `Projector` forward and back, from GPU memory to GPU memory."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import recon
from benchmarks.common import ratios, require, say
from benchmarks.kernels import _alternating, _difference
from benchmarks.peers import peer
from gdsbatch.runtime.device import Array, choose_device, device_of

# The source is 4 widths from the axis, where a pixel is 1 mm.
_TO_AXIS = 2048
_CONE: dict[str, Any] = {
    "pixel_size": 2,
    "source_to_axis": _TO_AXIS,
    "source_to_detector": 2 * _TO_AXIS,
}
# The angles, rows, columns and other keywords.
WORKLOADS: dict[str, tuple[np.ndarray, int, int, dict[str, Any]]] = {
    "I-parallel": (np.arange(1800) / 10, 32, 2048, {}),
    "I-sparse": (np.arange(225) * 0.8, 32, 2048, {}),
    "I-cone": (np.arange(512) * 360 / 512, 512, 512, _CONE),
}


def astra_geometries(astra: Any, name: str) -> tuple[Any, Any]:
    """Those of the views and of the volume."""
    degrees, rows, columns, cone = WORKLOADS[name]
    size = rows, columns, np.radians(degrees)
    if cone:
        geometry = astra.create_proj_geom("cone", 2, 2, *size, _TO_AXIS, _TO_AXIS)
    else:
        geometry = astra.create_proj_geom("parallel3d", 1, 1, *size)
    return geometry, astra.create_vol_geom(columns, columns, rows)


def _astra_pair(astra: Any, name: str, volume: Array) -> list[Callable[[], Array]]:
    """ASTRA's forward projection and back-projection, set up but not yet run."""
    (degrees, rows, columns, _), xp = WORKLOADS[name], device_of(volume).xp
    geometry, grid = astra_geometries(astra, name)
    sinograms = xp.zeros((rows, len(degrees), columns), np.float32)

    def prepared(kind: str, key: str, voxels: Array) -> Callable[[], Array]:
        settings = astra.astra_dict(kind)
        settings["ProjectionDataId"] = astra.data3d.link("-sino", geometry, sinograms)
        settings[key] = astra.data3d.link("-vol", grid, voxels)
        algorithm = astra.algorithm.create(settings)

        def run(keep: Array = voxels) -> Array:
            astra.algorithm.run(algorithm)
            return sinograms.swapaxes(0, 1)

        return run

    # ASTRA's y grows with the row's index.
    return [
        prepared("FP3D_CUDA", "VolumeDataId", xp.ascontiguousarray(volume[:, ::-1])),
        prepared("BP3D_CUDA", "ReconstructionDataId", xp.zeros_like(volume)),
    ]


def _mismatch(projector: recon.Projector, xp: Any) -> float:
    """How far the adjoint is from the transpose, on random arrays."""
    shapes, random = (projector.volume_shape, projector.data_shape), xp.random.default_rng(0)
    x, y = (random.standard_normal(shape, np.float32) for shape in shapes)
    forward, back = projector.forward(x), projector.adjoint(y)

    def dot(one: Array, other: Array) -> float:
        return float((one * other).sum(dtype=np.float64))

    scale = (dot(forward, forward) * dot(y, y) / y.size) ** 0.5
    return abs(dot(forward, y) - dot(x, back)) / scale


def _measure(name: str, rounds: int) -> None:
    (degrees, rows, columns, options), xp = WORKLOADS[name], choose_device("cuda").xp
    projector = recon.Projector(degrees, rows=rows, columns=columns, **options)
    mismatch = _mismatch(projector, xp)
    require(mismatch < 1e-4, f"the adjoint is {mismatch} from the transpose")

    # A blob off the axis, so that a mirrored geometry would show.
    z, y, x = (
        xp.exp(-((xp.linspace(-8, 8, size, dtype=np.float32) - middle) ** 2) / 2)
        for size, middle in zip(projector.volume_shape, (0.5, 2, -1), strict=True)
    )
    volume = z[:, None, None] * y[:, None] * x
    views, astra = projector.forward(volume), peer("astra")
    theirs: list[Any] = _astra_pair(astra, name, volume) if astra else [None, None]
    difference = _difference(views, theirs[0]()) if astra else np.nan
    if astra:
        theirs[1]()
    forward = _alternating(lambda: projector.forward(volume), theirs[0], rounds)
    back = _alternating(lambda: projector.adjoint(views), theirs[1], rounds)
    for direction, (own, other), error in (
        ("forward", forward, {"from_ASTRA_by": difference}),
        ("back", back, {"from_the_transpose_by": mismatch}),
    ):
        say(f"{name}, {direction}", seconds=own, times_as_fast_as_ASTRA=ratios(other, own), **error)


def projecting(_: Path, rounds: int) -> None:
    for name in WORKLOADS:
        _measure(name, rounds)
        choose_device("cuda").trim()
