"""cuFile's batch API, through `cuda.bindings.cufile`."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gdsbatch.runtime.driver import install_advice
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.lazy import lazy_module, load
from gdsbatch.runtime.mounts import is_in_memory
from gdsbatch.runtime.sizes import MIB
from gdsbatch.transport.costs import CostModel
from gdsbatch.transport.engines.base import Buffer, Completion, Engine, Entry, open_direct
from gdsbatch.transport.gds import has_dma_route

bindings = lazy_module("cuda.bindings.cufile")

MODULES = Path("/proc/modules")

_BATCH_MODE, _OPAQUE_FD = 1, 1
_WAITING, _PENDING, _COMPLETE = 1, 2, 16
_STATUSES = {4: "invalid", 8: "cancelled", 32: "timed out", 64: "failed"}
_HANDLE_NOT_REGISTERED = 5027
_POLL_INTERVAL = 100e-6


def quieten_cufile() -> None:
    """Keep cuFile from leaving `cufile.log` in the working folder."""
    os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)


def load_cufile() -> Any:
    """The bindings, with the driver open."""
    if not MODULES.exists():
        raise InputError(
            f"the cufile engine cannot run: {MODULES} is missing, as in some sandboxes, "
            'and cuFile would wait for it for ever. Use `engine="posix"`'
        )
    quieten_cufile()
    try:
        library = load(bindings)
        library.driver_open()
    except Exception as error:
        raise InputError(
            f'the cufile engine cannot run ({error}). {install_advice()}, or use `engine="posix"`'
        ) from error
    return library


class _Handle(NamedTuple):
    descriptor: int
    registered: int


@dataclass
class _Batch:
    """A batch handle, which serves one submission at a time, and the entries still out on it."""

    handle: int
    entries: dict[int, Entry] = field(default_factory=dict)
    # cuFile may read these until the batch has ended.
    parameters: np.ndarray | None = None


class CufileEngine(Engine):
    name = "cufile"
    costs = CostModel(seconds_per_request=20e-6, bytes_per_second=3e9)
    # Compatibility mode has 64 bounce buffers for the whole process, and hangs when it runs out.
    depth = deepest = 64
    batch_size = 8

    def __init__(self, library: Any = None) -> None:
        self._library = library or load_cufile()
        # In compatibility mode, entries of over 1 MiB make libcufile take 1 GiB of bounce buffers.
        self.largest = 16 * MIB if has_dma_route() else MIB
        self._idle: list[_Batch] = []
        self._busy: list[_Batch] = []
        self._refused: list[Completion] = []
        self._events = np.zeros(self.batch_size, self._library.io_events_dtype)
        self._count = np.zeros(1, np.uint32)
        self._no_wait = np.zeros(2, np.int64)

    def open(self, path: Path, write: bool, aligned: bool) -> _Handle:
        descriptor = open_direct(path, write)
        description = np.zeros(1, self._library.descr_dtype)
        description["type"], description["handle"]["fd"] = _OPAQUE_FD, descriptor
        try:
            return _Handle(descriptor, self._library.handle_register(description.ctypes.data))
        except Exception as error:
            os.close(descriptor)
            raise InputError(
                f'cuFile does not accept {path}: {_why_refused(path, error)}. Use `engine="posix"`'
            ) from error

    def close(self, handle: _Handle) -> None:
        self._library.handle_deregister(handle.registered)
        os.close(handle.descriptor)

    def register(self, buffer: Buffer) -> None:
        self._library.buf_register(buffer.address, buffer.size, 0)

    def deregister(self, buffer: Buffer) -> None:
        self._library.buf_deregister(buffer.address)

    def room(self, in_flight: int) -> int:
        # Whole batches only: topping up entry by entry would shrink every batch to one.
        return (self.deepest - in_flight) // self.batch_size * self.batch_size

    def submit(self, entries: list[Entry]) -> None:
        for device in {entry.buffer.device for entry in entries}:
            own = [entry for entry in entries if entry.buffer.device == device]
            with device.current():
                for first in range(0, len(own), self.batch_size):
                    self._submit_batch(own[first : first + self.batch_size])

    def _submit_batch(self, entries: list[Entry]) -> None:
        parameters = np.zeros(len(entries), self._library.io_params_dtype)
        parameters["mode"] = _BATCH_MODE
        parameters["fh"] = [entry.handle.registered for entry in entries]
        parameters["opcode"] = [entry.write for entry in entries]
        parameters["cookie"] = np.arange(1, len(entries) + 1)
        # The base must be the registered address itself, or cuFile bounces the transfer.
        parameters["u"]["batch"] = [(e.buffer.address, e.offset, e.start, e.size) for e in entries]
        batch = None
        try:
            set_up = self._library.batch_io_set_up
            batch = self._idle.pop() if self._idle else _Batch(set_up(self.batch_size))
            self._library.batch_io_submit(batch.handle, len(entries), parameters.ctypes.data, 0)
        except Exception as error:
            self._refused += [(entry, error) for entry in entries]
            if batch:
                self._library.batch_io_destroy(batch.handle)
            return
        batch.entries, batch.parameters = dict(enumerate(entries, 1)), parameters
        self._busy.append(batch)

    def poll(self, seconds: float) -> list[Completion]:
        deadline = time.monotonic() + seconds
        ended, self._refused = self._refused, []
        while True:
            for batch in self._busy:
                ended += self._collect(batch)
            self._idle += [batch for batch in self._busy if not batch.entries]
            self._busy = [batch for batch in self._busy if batch.entries]
            if ended or time.monotonic() >= deadline:
                return ended
            time.sleep(_POLL_INTERVAL)

    def _collect(self, batch: _Batch) -> list[Completion]:
        self._count[0] = len(batch.entries)
        self._library.batch_io_get_status(
            batch.handle,
            0,
            self._count.ctypes.data,
            self._events.ctypes.data,
            self._no_wait.ctypes.data,
        )
        ended: list[Completion] = []
        for cookie, status, returned in self._events[: self._count[0]].tolist():
            if status not in (_WAITING, _PENDING) and cookie in batch.entries:
                ended.append((batch.entries.pop(cookie), _outcome(status, returned)))
        return ended

    def cancel(self, entries: list[Entry]) -> None:
        # cuFile cancels whole batches, so one that also carries other entries runs on.
        for batch in self._busy:
            if set(batch.entries.values()) <= set(entries):
                self._library.batch_io_cancel(batch.handle)


def _outcome(status: int, returned: int) -> int | Exception:
    # The field is unsigned, but holds negative error numbers.
    if returned >= 1 << 63:
        number = (1 << 64) - returned
        return OSError(number, os.strerror(number) if number < 5000 else f"cuFile error {number}")
    if status != _COMPLETE:
        return OSError(f"cuFile reports the batch entry as {_STATUSES.get(status, status)}")
    return returned


def _why_refused(path: Path, error: Exception) -> str:
    if is_in_memory(path):
        return "it is on a file system in memory, where there is no disk to read directly"
    if getattr(error, "status", None) == _HANDLE_NOT_REGISTERED:
        return (
            "udev has no record of its disk (error 5027); "
            "in a container, mount the host's /run/udev read-only"
        )
    return str(error)
