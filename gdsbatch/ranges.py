"""`gdsbatch.read_ranges`: byte ranges of any file, coalesced."""

import os
from concurrent.futures import wait
from contextlib import closing
from typing import Any

import numpy as np

from gdsbatch import scatter
from gdsbatch.coalesce import Parts, Requests, coalesce
from gdsbatch.device import Array, Device, address_of, choose_device, device_of, to_numpy
from gdsbatch.engines.base import Buffer
from gdsbatch.errors import InputError
from gdsbatch.fetcher import Fetcher, finish, staging_for
from gdsbatch.layouts.base import File
from gdsbatch.queue import Flow
from gdsbatch.sizes import format_size, limit_too_small

_BYTE_STRIDES = np.array([[0, 0, 1, 0, 0, 1]])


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

    Ranges may overlap and come in any order. `sizes` may be one number for all. `out` is a
    contiguous uint8 array of their total size to fill and return; it decides the device.
    """
    file = File.at(path)
    requests = _checked_requests(file, offsets, sizes)
    total = int(requests.size.sum())
    chosen = choose_device(device) if out is None else _device_for(out, total, device)
    limit = chosen.memory_limit(memory_limit)
    size, count = staging_for(limit)
    result = total if out is None else 0
    if result + size * count > limit:
        raise limit_too_small(limit, 1.1 * result + size, f"reading {format_size(total)}")
    with chosen.current(), closing(Fetcher([file], chosen, engine, size, count)) as fetcher:
        out = chosen.xp.empty(total, np.uint8) if out is None else out
        fetch_ranges(fetcher, requests, out)
    return out


def fetch_ranges(fetcher: Fetcher, requests: Requests, out: Array) -> None:
    """Fill `out` with the requests, after the work already queued on the current stream."""
    targets = address_of(out) + np.cumsum(requests.size) - requests.size
    ready = fetcher.device.mark()

    def deliver(buffer: Buffer, parts: Parts) -> None:
        table = np.zeros((len(parts.size), scatter.COLUMNS), np.int64)
        table[:, scatter.SOURCE] = buffer.address + parts.staged
        table[:, scatter.TARGET] = targets[parts.request] + parts.skip
        table[:, scatter.COUNTS] = 1
        table[:, scatter.COUNTS.stop - 1] = parts.size
        ready()
        scatter.scatter(fetcher.device, table, _BYTE_STRIDES, out.dtype)

    futures = fetcher.start(coalesce(requests, fetcher.limits), deliver, Flow())
    try:
        finish(futures)
    finally:
        # The caller's array must not change after an error has been raised.
        wait(futures)


def _checked_requests(file: File, offsets: Any, sizes: Any) -> Requests:
    if not file.path.is_file():
        raise InputError(f"{file.path} is not a regular file")
    offsets, sizes = np.atleast_1d(to_numpy(offsets)), to_numpy(sizes)
    if offsets.ndim != 1 or sizes.shape not in ((), offsets.shape):
        raise InputError(
            f"offsets and sizes must be lists of one length, not of shapes {offsets.shape} "
            f"and {sizes.shape}"
        )
    if any(each.size and each.dtype.kind not in "iu" for each in (offsets, sizes)):
        raise InputError("offsets and sizes must be integers")
    offsets, sizes = np.broadcast_arrays(offsets.astype(np.int64), sizes.astype(np.int64))
    outside = np.flatnonzero((offsets < 0) | (sizes < 0) | (sizes > file.size - offsets))
    if len(outside):
        first = outside[0]
        raise InputError(
            f"range {first} ({sizes[first]} bytes at offset {offsets[first]}) is outside "
            f"{file.path}, which has {file.size} bytes"
        )
    return Requests(np.zeros_like(offsets), offsets, sizes)


def _device_for(out: Array, total: int, name: str) -> Device:
    device = device_of(out)
    usable = (
        (device.is_gpu or (isinstance(out, np.ndarray) and out.flags.writeable))
        and out.dtype == np.uint8
        and out.flags.c_contiguous
    )
    if not usable or out.size != total:
        raise InputError(f"out must be a writable, contiguous uint8 array of {total} bytes")
    if name != "auto" and choose_device(name) != device:
        raise InputError(f"out is on {device}, but device is {name}")
    return device
