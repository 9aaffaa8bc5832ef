"""Reading byte ranges of any file, for `gdsbatch.read_ranges` and the request queue."""

import os
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import closing
from typing import Any

import numpy as np

from gdsbatch.read.coalesce import Parts, Requests, coalesce
from gdsbatch.read.fetcher import Fetcher, finish, staging_for
from gdsbatch.read.kept import Setup, fetchers
from gdsbatch.runtime.device import Array, Device, address_of, choose_device, device_of, to_numpy
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.files import File
from gdsbatch.runtime.sizes import BLOCK, MIB, format_size, limit_too_small, parse_size
from gdsbatch.transport import scatter
from gdsbatch.transport.engines.base import Buffer
from gdsbatch.transport.queue import Flow

# A call that reads up to this much uses a kept Fetcher, whose staging is that of a small limit.
_SMALL_CALL, _SMALL_LIMIT = 32 * MIB, 256 * MIB


def read_requests(
    file: File,
    requests: Requests,
    out: Array | None,
    device: Device,
    engine: str,
    memory_limit: int | str | None,
) -> Array:
    """Read the requests end to end into `out`, or into a new array, and return that."""
    total = int(requests.size.sum())
    is_small = total + BLOCK * len(requests.size) <= _SMALL_CALL
    if not is_small:
        limit = device.memory_limit(memory_limit)
    else:
        # Asking how much memory is free would take longer than the read.
        limit = (
            _SMALL_LIMIT if memory_limit is None else min(parse_size(memory_limit), _SMALL_LIMIT)
        )
    size, count = staging_for(limit)
    result = total if out is None else 0
    if result + size * count > limit:
        raise limit_too_small(limit, 1.1 * result + size, f"reading {format_size(total)}")
    setup = Setup(device, engine, size, count)
    with (
        device.current(),
        fetchers.borrowed(file, setup) if is_small else closing(Fetcher([file], *setup)) as fetcher,
    ):
        out = device.xp.empty(total, np.uint8) if out is None else out
        fetch_ranges(fetcher, requests, out)
    return out


def fetch_ranges(fetcher: Fetcher, requests: Requests, out: Array) -> None:
    """Fill `out` with the requests, after the work already queued on the current stream."""
    targets = address_of(out) + np.cumsum(requests.size) - requests.size
    fetch_to(fetcher, requests, targets, fetcher.device.mark())


def fetch_to(
    fetcher: Fetcher,
    requests: Requests,
    targets: np.ndarray,
    ready: Callable[[], None] = lambda: None,
) -> None:
    """Read each request to its address in `targets`. `ready` is called before any is written."""

    def deliver(buffer: Buffer, parts: Parts) -> None:
        ready()
        places = buffer.address + parts.staged, targets[parts.request] + parts.skip
        scatter.copy_ranges(fetcher.device, *places, parts.size)
        fetcher.device.synchronize()

    futures = fetcher.start(coalesce(requests, fetcher.limits), deliver, Flow(is_awaited=True))
    try:
        finish(futures)
    finally:
        # The caller's array must not change after an error has been raised.
        wait(futures)


def regular_file(path: str | os.PathLike[str]) -> File:
    if not (file := File.at(path)).path.is_file():
        raise InputError(f"{file.path} is not a regular file")
    return file


def is_outside(file: File, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return (offsets < 0) | (sizes < 0) | (sizes > file.size - offsets)


def outside_error(file: File, name: str, offset: int, size: int) -> InputError:
    return InputError(
        f"{name} ({size} bytes at offset {offset}) is outside {file.path}, "
        f"which has {file.size} bytes"
    )


def is_fillable(array: Any) -> bool:
    """Whether this is a writable, contiguous array, so that bytes can be copied to its address."""
    is_writable = (
        array.flags.writeable if isinstance(array, np.ndarray) else device_of(array).is_gpu
    )
    return is_writable and array.flags.c_contiguous and not array.dtype.hasobject


def checked_requests(file: File, offsets: Any, sizes: Any) -> Requests:
    offsets, sizes = np.atleast_1d(to_numpy(offsets)), to_numpy(sizes)
    if offsets.ndim != 1 or sizes.shape not in ((), offsets.shape):
        raise InputError(
            f"offsets and sizes must be lists of one length, not of shapes {offsets.shape} "
            f"and {sizes.shape}"
        )
    if any(each.size and each.dtype.kind not in "iu" for each in (offsets, sizes)):
        raise InputError("offsets and sizes must be integers")
    offsets, sizes = np.broadcast_arrays(offsets.astype(np.int64), sizes.astype(np.int64))
    if len(outside := np.flatnonzero(is_outside(file, offsets, sizes))):
        raise outside_error(file, f"range {outside[0]}", offsets[outside[0]], sizes[outside[0]])
    return Requests(np.zeros_like(offsets), offsets, sizes)


def device_of_output(out: Array, total: int, name: str) -> Device:
    device = device_of(out)
    if not is_fillable(out) or out.dtype != np.uint8 or out.size != total:
        raise InputError(f"out must be a writable, contiguous uint8 array of {total} bytes")
    if name != "auto" and choose_device(name) != device:
        raise InputError(f"out is on {device}, but device is {name}")
    return device
