"""KvikIO's threaded `pread` and `pwrite`, which use cuFile's plain calls where they can."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gdsbatch.runtime.driver import install_advice
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.lazy import lazy_module
from gdsbatch.runtime.sizes import MIB
from gdsbatch.transport.costs import CostModel, Pace
from gdsbatch.transport.engines.base import Buffer, Engine, batches
from gdsbatch.transport.engines.cufile import MODULES, quieten_cufile
from gdsbatch.transport.transfers import Handle, Task, TransferError, Transfers

kvikio = lazy_module("kvikio")
buffers = lazy_module("kvikio.buffer")
defaults = lazy_module("kvikio.defaults")

_THREADS = 16


class KvikioEngine(Engine):
    name, registers = "kvikio", True
    costs = CostModel(seconds_per_request=60e-6, bytes_per_second=3e9)
    depth = deepest = 2 * _THREADS
    largest = 32 * MIB

    def __init__(self) -> None:
        quieten_cufile()
        try:
            # Its default is one thread. A number that the user chose stands.
            if defaults.get("num_threads") == 1 and "KVIKIO_NTHREADS" not in os.environ:
                defaults.set("num_threads", _THREADS)
            if not MODULES.exists():
                defaults.set("compat_mode", kvikio.CompatMode.ON)
        except Exception as error:
            raise InputError(
                f"the kvikio engine cannot run ({error}). {install_advice()}, "
                'or use `engine="posix"`'
            ) from error

    def open(self, path: Path, write: bool, aligned: bool) -> Handle:
        try:
            file = kvikio.CuFile(path, "r+" if write else "r")
        except RuntimeError as error:
            raise InputError(
                f'KvikIO cannot open {path} ({error}). Use `engine="posix"`'
            ) from error
        return Handle(file.fileno(), file)

    def close(self, handles: list[Handle]) -> None:
        for handle in handles:
            handle.own.close()

    def register(self, buffer: Buffer) -> None:
        if buffer.device.is_gpu:
            buffers.memory_register(buffer.array)

    def deregister(self, buffer: Buffer) -> None:
        if buffer.device.is_gpu:
            buffers.memory_deregister(buffer.array)

    def tasks(self, buffer: Buffer, transfers: Transfers, write: bool, pace: Pace) -> list[Task]:
        def move(rows: slice, which: list[int], handles: Sequence[Handle]) -> None:
            own = transfers.rows(rows)
            with buffer.device.current():
                started = [
                    _attempt(self._start, buffer, handles[n], write, offset, size, staged)
                    for n, (_, offset, size, _, staged) in zip(which, own.each(), strict=True)
                ]
            # Wait for all of them before raising, since they use the buffer until they end.
            outcomes = [
                each if isinstance(each, Exception) else _attempt(each.get) for each in started
            ]
            for number, (outcome, needed) in enumerate(zip(outcomes, own.needed, strict=True)):
                if isinstance(outcome, Exception) or outcome < needed:
                    raise TransferError(number, outcome)

        return batches(transfers, _THREADS // 4, pace, move)

    def _start(
        self, buffer: Buffer, handle: Handle, write: bool, offset: int, size: int, staged: int
    ) -> Any:
        memory = buffer.array[staged : staged + size]
        if write:
            return handle.own.pwrite(memory, size, offset, task_size=self.largest)
        # KvikIO's POSIX path treats the end of the file as an error, not as a short read.
        size = min(size, max(os.fstat(handle.descriptor).st_size - offset, 0))
        return handle.own.pread(memory, size, offset, task_size=self.largest)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """What the function returns, or the exception that it raises."""
    try:
        return function(*arguments)
    except Exception as error:
        return error
