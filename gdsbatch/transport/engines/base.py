"""The contract between the queue and the engines."""

import errno
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from gdsbatch.runtime.device import Array, Device, address_of
from gdsbatch.transport.costs import CostModel


class Buffer:
    """Aligned staging memory on a device."""

    def __init__(self, device: Device, size: int) -> None:
        self.device = device
        self.array: Array = device.aligned_bytes(size)
        self.address = address_of(self.array)
        self.size = size
        # Set when a transfer that never ended may still touch this memory.
        self.retired = False

    @functools.cached_property
    def scratch(self) -> Array:
        """A second allocation of the same size, to decode into."""
        return self.device.aligned_bytes(self.size)


@dataclass(slots=True, eq=False)
class Entry:
    """One read or write between `buffer[start:start + size]` and an open file."""

    handle: Any
    offset: int
    size: int
    buffer: Buffer
    start: int
    write: bool


# An entry that has ended, with the bytes it moved or the reason it failed.
Completion = tuple[Entry, int | Exception]


class Engine(Protocol):
    """Moves bytes. Only the queue's thread calls `submit`, `poll` and `cancel`."""

    name: str
    costs: CostModel
    # The usual number of entries in flight, the maximum number, and the largest entry in bytes.
    depth: int
    deepest: int
    largest: int

    def open(self, path: Path, write: bool, aligned: bool) -> Any:
        """A handle for entries that are all aligned, or (posix only) of any alignment."""

    def close(self, handle: Any) -> None: ...

    def register(self, buffer: Buffer) -> None:
        """Prepare a buffer for transfers. By default any memory will do as it is."""

    def deregister(self, buffer: Buffer) -> None:
        """Undo `register`."""

    def room(self, in_flight: int) -> int:
        """How many more entries to submit now."""
        return self.deepest - in_flight

    def submit(self, entries: list[Entry]) -> None:
        """Start entries. Each is later returned by `poll` exactly once, even if it cannot start."""

    def poll(self, seconds: float) -> list[Completion]:
        """The entries that have ended, waiting about this long for the first."""

    def cancel(self, entries: list[Entry]) -> None:
        """Ask for entries to end early. Their buffers are in use until `poll` returns them.

        By default this does nothing, since a system call or a KvikIO task cannot be taken back.
        """


def open_direct(path: Path, write: bool) -> int:
    """Open with O_DIRECT. Where that is unsupported, O_DSYNC at least leaves no dirty pages."""
    mode = os.O_RDWR if write else os.O_RDONLY
    try:
        return os.open(path, mode | os.O_DIRECT)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    return os.open(path, mode | os.O_DSYNC)
