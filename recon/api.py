"""The functions that users call."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from gdsbatch.device import Array, device_of
from gdsbatch.errors import InputError
from recon.center import locate_center
from recon.job import Job
from recon.options import (
    ALL_GROUPS,
    IMAGE_GROUPS,
    RESOURCES,
    SCAN_GROUPS,
    parse_options,
    takes_options,
)
from recon.report import Messages, Result
from recon.scans import Scan
from recon.stages import Step

ScanOrPath = Scan | str | os.PathLike[str]


@takes_options(*ALL_GROUPS)
def reconstruct(
    scan: ScanOrPath,
    output: str | os.PathLike[str] | None = None,
    *,
    steps: Sequence[Step] = (),
    **options: Any,
) -> Result:
    """Reconstruct a scan to an HDF5 file or a folder of TIFFs; with no output, to `result.volume`.

    The options are the flags of `recon run`, with underscores.
    """
    if not isinstance(output, str | os.PathLike | None):
        raise InputError(f"the output must be a path, not {type(output).__name__}")
    job = Job(scan, parse_options(options, ALL_GROUPS), Messages(), steps)
    return job.to_numpy() if output is None else job.to_disk(output)


@takes_options(*SCAN_GROUPS, RESOURCES)
def find_center(scan: ScanOrPath, **options: Any) -> float:
    """The column of the file that the rotation axis projects onto. It warns when it is unsure."""
    messages = Messages()
    job = Job(scan, parse_options(options, (*SCAN_GROUPS, RESOURCES)), messages)
    with job.device.computing():
        return locate_center(job.selection, job.reader, messages).center


@takes_options(*IMAGE_GROUPS, RESOURCES)
def fbp(attenuation: Array, angles: Any, **options: Any) -> Array:
    """Filtered back-projection of (views, rows, columns) to (slices, y, x), all in memory.

    A CuPy array is reconstructed on its GPU, on the current stream, and gives a CuPy array; a NumPy
    array gives a NumPy array. One sinogram of (views, columns) gives one image. With
    `source_to_axis`, `source_to_detector` and `pixel_size`, this is FDK.
    """
    home = device_of(attenuation)
    attenuation = attenuation if home.is_gpu else np.asarray(attenuation)
    parsed = parse_options({"values": "attenuation", **options}, (*IMAGE_GROUPS, RESOURCES))
    if home.is_gpu and parsed.get("device", "auto") == "auto":
        parsed["device"] = str(home)
    is_sinogram = attenuation.ndim == 2
    scan = Scan(attenuation[:, None] if is_sinogram else attenuation)
    job = Job(scan, {**parsed, "angles": angles, "quiet": True}, Messages())
    volume = job.to_device_array() if job.device == home else home.put(job.to_numpy().volume)
    return volume[0] if is_sinogram else volume
