"""The functions that users call."""

import functools
import gc
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import CPU, Array, device_of
from recon.jobs.cluster import connected
from recon.jobs.resumable import Storing
from recon.pipeline.job import Job
from recon.pipeline.result import Result
from recon.prepare.center import locate_center
from recon.prepare.steps import Step
from recon.scans.scan import Scan
from recon.settings.messages import Messages
from recon.settings.options import (
    ALL_GROUPS,
    IMAGE_GROUPS,
    RESOURCES,
    SCAN_GROUPS,
    parse_options,
    takes_options,
)

ScanOrPath = Scan | str | os.PathLike[str]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def freeing_if_interrupted(function: _Function) -> _Function:
    """A notebook keeps the last traceback, whose frames would keep all of a job's memory."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except (KeyboardInterrupt, MemoryError) as error:
            traceback.clear_frames(error.__traceback__)
            error.__traceback__ = error.__context__ = None
            gc.collect()
            if (cupy := sys.modules.get("cupy")) and cupy.is_available():
                cupy.get_default_memory_pool().free_all_blocks()
            raise error from None

    return cast(_Function, call)


def store(
    scan: ScanOrPath,
    output: str | os.PathLike[str],
    options: dict[str, Any],
    messages: Messages,
    steps: Sequence[Step] = (),
    client: Any = None,
) -> Result:
    with connected(options, client) as workers:
        # The GPUs are left to the workers.
        job = Job.open(scan, options, messages, steps, CPU if workers else None)
        storing = Storing(job, output, workers)
        storing.compute()
        return storing.finish()


@freeing_if_interrupted
@takes_options(*ALL_GROUPS)
def reconstruct(
    scan: ScanOrPath,
    output: str | os.PathLike[str] | None = None,
    *,
    steps: Sequence[Step] = (),
    client: Any = None,
    **options: Any,
) -> Result:
    """Reconstruct a scan to a file or a folder; with no output, to `result.volume`.

    The options are the flags of `recon run`, with underscores. A job that was stopped continues
    where it was. `client` is a `distributed.Client` whose workers share the job.
    """
    if not isinstance(output, str | os.PathLike | None):
        raise InputError(f"the output must be a path, not {type(output).__name__}")
    parsed = parse_options(options, ALL_GROUPS)
    if output is not None:
        return store(scan, output, parsed, Messages(), steps, client)
    if client or parsed.keys() & {"workers", "scheduler"}:
        raise InputError("workers write their own slices, so they need an output path")
    if parsed.get("compress"):
        raise InputError("--compress needs an output named .zarr")
    return Job.open(scan, parsed, Messages(), steps).to_numpy()


@freeing_if_interrupted
@takes_options(*SCAN_GROUPS, RESOURCES)
def find_center(scan: ScanOrPath, **options: Any) -> float:
    """The column of the file that the rotation axis projects onto. It warns when it is unsure."""
    job = Job.open(scan, parse_options(options, (*SCAN_GROUPS, RESOURCES)), Messages())
    with job.device.computing():
        return locate_center(job.selection, job.loader, job.messages).center


@freeing_if_interrupted
@takes_options(*IMAGE_GROUPS, RESOURCES)
def fbp(attenuation: Array, angles: Any, **options: Any) -> Array:
    """Filtered back-projection of (views, rows, columns) to (slices, y, x), all in memory.

    A CuPy array is reconstructed on its GPU, on the current stream, and gives a CuPy array; a NumPy
    array gives a NumPy array. One sinogram of (views, columns) gives one image. With
    `source_to_axis`, `source_to_detector` and `pixel_size`, this is FDK.
    """
    home = device_of(attenuation)
    attenuation = attenuation if home.is_gpu else np.asarray(attenuation)
    parsed = {"values": "attenuation"} | parse_options(options, (*IMAGE_GROUPS, RESOURCES))
    if home.is_gpu and parsed.get("device", "auto") == "auto":
        parsed["device"] = str(home)
    is_sinogram = attenuation.ndim == 2
    axes = parsed.pop("axes", ("views", "columns") if is_sinogram else None)
    scan = Scan(attenuation, axes=axes)
    job = Job.open(scan, {**parsed, "angles": angles, "quiet": True}, Messages())
    if job.device == home:
        with home.current():
            job.settle()
            volume = job.to_device_array()
            job.conclude()
    else:
        volume = home.put(job.to_numpy().volume)
    return volume[0] if is_sinogram else volume
