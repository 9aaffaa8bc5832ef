"""Other programs, timed beside ours wherever they can be imported."""

from collections.abc import Callable, Mapping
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


def leap_sirt(
    leap: Any, truth: Array, degrees: np.ndarray, lengths: Mapping[str, Any]
) -> Callable[[int], Array]:
    """A function that does that many more iterations on LEAP's own views of `truth`.

    `lengths` has a cone beam's three keywords, or none. Voxels are of unit size.
    """
    device, (rows, columns, _) = device_of(truth), truth.shape
    model, pixel = leap.tomographicModels(), lengths.get("pixel_size", 1)
    model.set_log_error()
    model.set_gpu(device.index if device.is_gpu else -1)
    middle = (rows - 1) / 2, (columns - 1) / 2
    detector = len(degrees), rows, columns, pixel, pixel, *middle, degrees.astype(np.float32)
    if lengths:
        model.set_conebeam(*detector, lengths["source_to_axis"], lengths["source_to_detector"])
    else:
        model.set_parallelbeam(*detector)
    model.set_volume(columns, columns, rows, 1.0, 1.0)
    # Otherwise it leaves out the corners, which we and ASTRA solve.
    model.set_diameterFOV(2.0 * columns)
    views = device.xp.zeros((len(degrees), rows, columns), np.float32)
    volume = device.xp.zeros_like(truth)
    # It takes a GPU's arrays only as PyTorch's.
    shared = import_module("torch").from_dlpack if device.is_gpu else np.asarray
    model.project(shared(views), shared(truth))

    def run(count: int) -> Array:
        model.SIRT(shared(views), shared(volume), count)
        return volume

    return run
