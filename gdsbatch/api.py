"""The public functions. Each checks its arguments and hands over to `read` or `write`."""

import operator
import os
from collections.abc import Sequence
from contextlib import closing
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch.formats.flat import Raw
from gdsbatch.formats.layout import check_dtype
from gdsbatch.formats.opening import open_layout
from gdsbatch.formats.volumes.base import Description
from gdsbatch.read.array import DiskArray
from gdsbatch.read.fetcher import Fetcher, staging_for
from gdsbatch.read.ranges import checked_requests, device_of_output, fetch_ranges, regular_file
from gdsbatch.read.relay.board import Board
from gdsbatch.read.relay.serving import RequestQueue
from gdsbatch.runtime.device import Array, choose_device, device_of
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.sizes import GIB, format_size, limit_too_small
from gdsbatch.write.array import WritableArray
from gdsbatch.write.publishing import PendingOutput
from gdsbatch.write.writers.base import least_staging

_MOST_CAPACITY, _LONGEST_TIMEOUT = 1 << 22, 3600


def open(
    path: str | os.PathLike[str],
    dataset: str | None = None,
    *,
    raw_shape: Sequence[int] | None = None,
    raw_dtype: Any = None,
    raw_offset: int = 0,
    device: str = "auto",
    engine: str = "auto",
    memory_limit: int | str | None = None,
) -> DiskArray:
    """Open an array for reading into GPU memory, or host memory on the CPU.

    `path` is an HDF5, TIFF, `.npy`, MRC or raw file, a Zarr store, or a folder or pattern of TIFFs.
    `dataset` defaults to `/exchange/data`, or to the file's only dataset. `memory_limit` bounds
    the staging and the results that have been read ahead.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the path of a file, not {type(path).__name__}")
    layout = open_layout(Path(path), dataset, Raw.of(raw_shape, raw_dtype, raw_offset))
    chosen = choose_device(device)
    return DiskArray(layout, chosen, engine, chosen.memory_limit(memory_limit))


def create(
    path: str | os.PathLike[str],
    shape: Sequence[int],
    dtype: Any,
    *,
    dataset: str = "/exchange/data",
    overwrite: bool = False,
    compress: bool = False,
    device: str = "auto",
    engine: str = "auto",
    memory_limit: int | str | None = None,
) -> WritableArray:
    """Create a volume to write slices to: `.h5`, `.tif`, `.zarr`, `.npy`, or a folder of TIFFs.

    Only `.zarr` takes `compress`.
    """
    try:
        extents = tuple(operator.index(n) for n in np.atleast_1d(shape))
        stored = np.dtype(dtype).newbyteorder("=")
    except TypeError as error:
        raise InputError(f"cannot create {path} as {shape!r} {dtype!r}: {error}") from error
    if not extents or min(extents) < 1:
        raise InputError(f"cannot create {path}: every axis of {extents} must be at least 1")
    check_dtype(stored, str(path))
    output = PendingOutput(path, overwrite=overwrite, compress=compress)
    chosen = choose_device(device)
    limit = chosen.memory_limit(memory_limit)
    volume = Description(extents, stored, dataset)
    # Half is staging, and half is left for converting sources.
    if limit < (least := 2 * least_staging(volume.slice_bytes if compress else 0)):
        raise limit_too_small(limit, least, f"writing {path}")
    return WritableArray(output, volume, chosen, engine, limit // 2)


def read_ranges(
    path: str | os.PathLike[str],
    offsets: Any,
    sizes: Any,
    *,
    out: Array | None = None,
    device: str = "auto",
    engine: str = "auto",
    memory_limit: int | str | None = None,
) -> Array:
    """Read byte ranges into one uint8 array, end to end in the order given.

    Ranges may overlap and come in any order. `sizes` may be one number for all. Both may lie in
    GPU memory, where they are taken after the work on the current stream. `out` is a contiguous
    uint8 array of their total size to fill and return; it decides the device.
    """
    file, home = regular_file(path), device_of(offsets)
    requests = checked_requests(file, offsets, sizes)
    total = int(requests.size.sum())
    if out is not None:
        chosen = device_of_output(out, total, device)
    else:
        chosen = home if home.is_gpu and device == "auto" else choose_device(device)
    limit = chosen.memory_limit(memory_limit)
    size, count = staging_for(limit)
    result = total if out is None else 0
    if result + size * count > limit:
        raise limit_too_small(limit, 1.1 * result + size, f"reading {format_size(total)}")
    with chosen.current(), closing(Fetcher([file], chosen, engine, size, count)) as fetcher:
        out = chosen.xp.empty(total, np.uint8) if out is None else out
        fetch_ranges(fetcher, requests, out)
    return out


def open_queue(
    path: str | os.PathLike[str],
    *,
    capacity: int = 1 << 16,
    timeout: float = 30.0,
    device: str = "auto",
    engine: str = "auto",
    memory_limit: int | str | None = None,
) -> RequestQueue:
    """Open any file for kernels to read from, through the header in `get_include()`.

    At most `capacity` requests may be out at once, and none is waited for over `timeout` seconds.
    """
    if not isinstance(capacity, Integral) or not 1 <= int(capacity) <= _MOST_CAPACITY:
        raise InputError(f"capacity must be from 1 to {_MOST_CAPACITY}, not {capacity!r}")
    if not isinstance(timeout, Real) or not 0 < float(timeout) <= _LONGEST_TIMEOUT:
        raise InputError(f"timeout must be over 0 and up to {_LONGEST_TIMEOUT} s, not {timeout!r}")
    file, chosen = regular_file(path), choose_device(device)
    limit, slots = chosen.memory_limit(memory_limit), int(capacity) * Board.SLOT_BYTES
    size, count = staging_for(min(limit, GIB))
    if slots + size * count > limit:
        raise limit_too_small(limit, 1.1 * slots + size, f"a queue of {capacity} requests")
    with chosen.current():
        board = Board(chosen, int(capacity), float(timeout))
        return RequestQueue(file, board, Fetcher([file], chosen, engine, size, count))


def get_include() -> str:
    """x"""
    return str(Path(__file__).parent / "read" / "relay" / "include")
