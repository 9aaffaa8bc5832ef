"""cuFile's batch API and its plain calls, through `cuda.bindings.cufile`."""

import ctypes
import functools
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch.runtime.driver import install_advice
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.lazy import lazy_module, load
from gdsbatch.runtime.mounts import is_in_memory
from gdsbatch.runtime.sizes import MIB
from gdsbatch.transport.costs import CostModel, Pace
from gdsbatch.transport.engines.base import Buffer, Engine, batches, open_direct
from gdsbatch.transport.gds import has_dma_route
from gdsbatch.transport.transfers import Handle, Task, TransferError, Transfers, timeout_seconds

bindings = lazy_module("cuda.bindings.cufile")

MODULES = Path("/proc/modules")

_BATCH_MODE, _OPAQUE_FD = 1, 1
_WAITING, _PENDING, _COMPLETE = 1, 2, 16
_STATUSES = {4: "invalid", 8: "cancelled", 32: "timed out", 64: "failed"}
_HANDLE_NOT_REGISTERED = 5027
_BATCH = 16
# Between two polls a worker sleeps for an eighth of its wait so far, within these bounds.
_SHORTEST_SLEEP, _LONGEST_SLEEP = 50e-6, 2e-3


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


class _Batch:
    """A cuFile batch handle, which serves one submission at a time."""

    def __init__(self, library: Any) -> None:
        self._library, self.handle = library, library.batch_io_set_up(_BATCH)
        self._events = np.zeros(_BATCH, library.io_events_dtype)
        self._count, self._no_wait = np.zeros(1, np.uint32), np.zeros(2, np.int64)
        self._addresses = [each.ctypes.data for each in (self._count, self._events, self._no_wait)]

    def wait(self, count: int) -> dict[int, tuple[int, int]]:
        """Each entry's status and result, by its cookie. Overdue entries are cancelled."""
        ended: dict[int, tuple[int, int]] = {}
        start, is_cancelled = time.monotonic(), False
        while True:
            self._count[0] = count - len(ended)
            self._library.batch_io_get_status(self.handle, 0, *self._addresses)
            for cookie, status, result in self._events[: self._count[0]].tolist():
                if status not in (_WAITING, _PENDING):
                    ended[cookie] = status, result
            if len(ended) == count:
                return ended
            waited = time.monotonic() - start
            # A little after the queue's own time-out, which names the cause better.
            if not is_cancelled and waited > 1.5 * timeout_seconds():
                self._library.batch_io_cancel(self.handle)
                is_cancelled = True
            time.sleep(min(max(waited / 8, _SHORTEST_SLEEP), _LONGEST_SLEEP))


class CufileEngine(Engine):
    """A task is one batch."""

    name, registers = "cufile", True
    costs = CostModel(seconds_per_request=20e-6, bytes_per_second=3e9)
    # Compatibility mode has 64 bounce buffers for the whole process, and hangs when it runs out.
    # One client gets fewer, so that others can go on if its storage stalls.
    depth = deepest = 3 * _BATCH
    most_in_flight = 64

    def __init__(self, library: Any = None) -> None:
        self._library = library or load_cufile()
        self.is_fast = has_dma_route()
        # In compatibility mode, entries of over 1 MiB make libcufile take 1 GiB of bounce buffers.
        self.largest = 16 * MIB if has_dma_route() else MIB
        self._idle: list[_Batch] = []

    def open(self, path: Path, write: bool, aligned: bool) -> Handle:
        handle = open_direct(path, write)
        description = np.zeros(1, self._library.descr_dtype)
        description["type"], description["handle"]["fd"] = _OPAQUE_FD, handle.descriptor
        try:
            handle.own = self._library.handle_register(description.ctypes.data)
        except Exception as error:
            os.close(handle.descriptor)
            raise InputError(
                f'cuFile does not accept {path}: {_why_refused(path, error)}. Use `engine="posix"`'
            ) from error
        return handle

    def close(self, handles: list[Handle]) -> None:
        for handle in handles:
            self._library.handle_deregister(handle.own)
            os.close(handle.descriptor)

    def register(self, buffer: Buffer) -> None:
        self._library.buf_register(buffer.address, buffer.size, 0)

    def deregister(self, buffer: Buffer) -> None:
        self._library.buf_deregister(buffer.address)

    def tasks(self, buffer: Buffer, transfers: Transfers, write: bool, pace: Pace) -> list[Task]:
        entries = np.zeros(len(transfers.size), self._library.io_params_dtype)
        entries["mode"], entries["opcode"] = _BATCH_MODE, write
        entries["cookie"] = np.arange(1, len(entries) + 1)
        base, start = _places(buffer, transfers.staged)
        fields = entries["u"]["batch"]
        columns = base, transfers.offset, start, transfers.size
        for name, column in zip(fields.dtype.names or (), columns, strict=True):
            fields[name] = column
        move = functools.partial(self._move, buffer, entries, transfers.needed.tolist())
        return batches(transfers, _BATCH, pace, move)

    def _move(
        self,
        buffer: Buffer,
        entries: np.ndarray,
        needed: list[int],
        rows: slice,
        which: list[int],
        handles: Sequence[Handle],
    ) -> None:
        entries = entries[rows]
        entries["fh"] = [handles[n].own for n in which] if handles[1:] else handles[0].own
        with buffer.device.current():
            try:
                batch = self._idle.pop()
            except IndexError:
                batch = _Batch(self._library)
            try:
                self._library.batch_io_submit(batch.handle, len(entries), entries.ctypes.data, 0)
            except Exception:
                self._library.batch_io_destroy(batch.handle)
                raise
            try:
                ended = batch.wait(len(entries))
            except Exception:
                # Its entries may still be in flight.
                buffer.retired = True
                raise
        self._idle.append(batch)
        for number, least in enumerate(needed[rows]):
            status, result = ended[rows.start + number + 1]
            if status != _COMPLETE or not least <= result < 1 << 63:
                raise TransferError(number, _outcome(status, result))


class PlainCufileEngine(CufileEngine):
    """A task is one `cuFileRead` or `cuFileWrite`. GPFS, Weka and BeeGFS give only those DMA."""

    depth = deepest = _BATCH

    def __init__(self, library: Any = None) -> None:
        super().__init__(library)
        # Through ctypes, because the bindings drop these calls' results: a short read would pass.
        c_library = library or ctypes.CDLL("libcufile.so.0", use_errno=True)
        self._calls = c_library.cuFileRead, c_library.cuFileWrite
        for call in self._calls:
            call.restype, call.argtypes = ctypes.c_int64, [ctypes.c_int64] * 5

    def tasks(self, buffer: Buffer, transfers: Transfers, write: bool, pace: Pace) -> list[Task]:
        listed = list(transfers.each())

        def move(rows: slice, which: list[int], handles: Sequence[Handle]) -> None:
            _, offset, size, needed, staged = listed[rows.start]
            base, start = _places(buffer, staged)
            with buffer.device.current():
                moved = self._calls[write](handles[0].own, base, size, offset, start)
            if moved < needed:
                result = -ctypes.get_errno() if moved == -1 else moved
                raise TransferError(0, _outcome(_COMPLETE, result % (1 << 64)))

        return batches(transfers, 1, pace, move)


def _places(buffer: Buffer, staged: Any) -> tuple[Any, Any]:
    """The base addresses and the offsets from them that cuFile needs.

    For DMA the base must be the registered address itself. In unregistered memory, some versions
    ignore the offset.
    """
    return (buffer.address, staged) if buffer.is_registered else (buffer.address + staged, 0)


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
