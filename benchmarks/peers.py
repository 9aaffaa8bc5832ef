"""Other programs, timed beside ours wherever they can be imported."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from benchmarks.common import log
from gdsbatch.runtime.device import Array, device_of


def peer(module: str) -> Any:
    try:
        return import_module(module)
    except (ImportError, OSError) as error:
        log(f"peer {module}", absent=str(error))
        return None


def astra_fdk(
    astra: Any, frames: Array, degrees: np.ndarray, to_axis: float, magnification: float
) -> Callable[[], Array]:
    """ASTRA's FDK on a centred detector, with voxels of unit size, set up but not yet run."""
    xp, (_, rows, columns) = device_of(frames).xp, frames.shape
    distances = to_axis, to_axis * (magnification - 1)
    detector = magnification, magnification, rows, columns
    geometry = astra.create_proj_geom("cone", *detector, np.radians(degrees), *distances)
    sinograms = xp.ascontiguousarray(frames.transpose(1, 0, 2))
    volume = xp.zeros((rows, columns, columns), np.float32)
    settings = astra.astra_dict("FDK_CUDA")
    settings["ProjectionDataId"] = astra.data3d.link("-sino", geometry, sinograms)
    grid = astra.create_vol_geom(columns, columns, rows)
    settings["ReconstructionDataId"] = astra.data3d.link("-vol", grid, volume)
    algorithm = astra.algorithm.create(settings)

    def run(keep: Array = sinograms) -> Array:
        astra.algorithm.run(algorithm)
        # ASTRA's y grows with the row's index.
        return volume[:, ::-1]

    return run


def nabu_fbp(nabu: Any, frames: Array, degrees: np.ndarray, center: float) -> Callable[[], Array]:
    """nabu's filtered back-projection of each row in turn, set up but not yet run."""
    xp, (views, rows, columns) = device_of(frames).xp, frames.shape
    sinograms = xp.ascontiguousarray(frames.transpose(1, 0, 2))
    volume = xp.zeros((rows, columns, columns), np.float32)
    projector = nabu.CudaBackprojector(
        (views, columns),
        angles=np.radians(degrees),
        rot_center=center,
        padding_mode="edges",
        extra_options={"centered_axis": True},
    )

    def run() -> Array:
        for sinogram, image in zip(sinograms, volume, strict=True):
            projector.fbp(sinogram, output=image)
        return volume

    return run
