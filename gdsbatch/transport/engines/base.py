"""The contract between the queue and the engines."""

import errno
import fcntl
import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from gdsbatch.runtime.device import Array, Device, address_of
from gdsbatch.runtime.freeing import free
from gdsbatch.runtime.sizes import MIB
from gdsbatch.transport.costs import CostModel, Pace
from gdsbatch.transport.transfers import Handle, Task, Transfers

_POOLED = 8 * MIB


class Buffer:
    """Staging memory on a device. It is aligned for DMA, unless it `may_pool`."""

    def __init__(self, device: Device, size: int, may_pool: bool = False) -> None:
        self.device = device
        if may_pool and device.is_gpu and size <= _POOLED:
            # Asking the driver, and freeing, take longer than reading a small file does.
            self.array: Array = device.xp.empty(size, np.uint8)
            # Work on this stream may still be using what the pool hands out.
            device.synchronize()
        else:
            self.array = device.aligned_bytes(size)
        self.address = address_of(self.array)
        self.size = size
        self.is_registered = False
        # Set when a transfer that never ended may still touch this memory.
        self.retired = False

    @functools.cached_property
    def scratch(self) -> Array:
        """A second allocation of the same size, to decode into."""
        return self.device.aligned_bytes(self.size)

    def free(self) -> None:
        """Free the memory here, and not in whichever thread drops the buffer last."""
        free([vars(self).pop(name, None) for name in ("array", "scratch")])


class Engine(Protocol):
    """Cuts tables of transfers into tasks. Any thread may call any method."""

    name: str
    costs: CostModel
    # The usual number of requests in flight, the most for one client, and the most in all.
    depth: int
    deepest: int
    most_in_flight: float = math.inf
    # The bytes in the largest transfer.
    largest: int
    # Whether buffers are registered for DMA, which takes room in the GPU's BAR1 window.
    registers: bool = False
    # Whether the storage that it is meant for outruns Python.
    is_fast: bool = False

    def open(self, path: Path, write: bool, aligned: bool) -> Handle:
        """A handle for transfers that are all aligned, or (posix only) of any alignment."""

    def open_like(self, first: Handle, paths: list[Path]) -> list[Handle | None]:
        """Open more files as `first` was, in less time. None for those that `open` must try."""
        return [None] * len(paths)

    def opener_like(self, first: Handle) -> Callable[[Path], Handle] | None:
        """A quick way to open other files for reading as `first` was, even once it is closed."""
        return None

    def close(self, handles: list[Handle]) -> None: ...

    def register(self, buffer: Buffer) -> None:
        """Prepare a buffer for DMA. An engine also works, more slowly, with one that is not."""

    def deregister(self, buffer: Buffer) -> None:
        """Undo `register`."""

    def tasks(self, buffer: Buffer, transfers: Transfers, write: bool, pace: Pace) -> list[Task]:
        """Tasks that carry out the transfers, in any order. They raise `TransferError`."""


def batches(
    transfers: Transfers,
    size: int,
    pace: Pace,
    move: Callable[[slice, list[int], Sequence[Handle]], None],
) -> list[Task]:
    """Tasks of up to `size` transfers that are in flight together.

    Each calls `move(rows, which, handles)`, where `handles[which[n]]` is for its nth transfer.
    """
    files, sizes, step, tasks = (
        transfers.file.tolist(),
        transfers.size.tolist(),
        min(size, pace.depth),
        [],
    )
    for rows in (slice(start, start + step) for start in range(0, len(files), step)):
        own, count = list(dict.fromkeys(files[rows])), len(files[rows])
        work = functools.partial(move, rows, list(map(own.index, files[rows])))
        seconds = count * pace.costs.seconds_for(sum(sizes[rows]) / count)
        tasks.append(Task(transfers.rows(rows), own, seconds, count, work))
    return tasks


def open_direct(path: Path, write: bool) -> Handle:
    """Open with O_DIRECT. Where that is refused, O_DSYNC at least leaves no dirty pages."""
    mode = os.O_RDWR if write else os.O_RDONLY
    try:
        if os.environ.get("GDSBATCH_DIRECT_IO") != "0":
            return Handle(os.open(path, mode | os.O_DIRECT))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return Handle(os.open(path, mode | os.O_DSYNC), is_refused=True)
    return Handle(os.open(path, mode | os.O_DSYNC))


def stop_direct(handle: Handle) -> None:
    """Send an open file's transfers through the page cache from now on."""
    flags = fcntl.fcntl(handle.descriptor, fcntl.F_GETFL)
    fcntl.fcntl(handle.descriptor, fcntl.F_SETFL, flags & ~os.O_DIRECT)
    handle.is_refused |= bool(flags & os.O_DIRECT)
