"""KvikIO's threaded `pread` and `pwrite`, which use cuFile's plain calls where they can."""

import os
import time
from pathlib import Path
from typing import Any

from gdsbatch.runtime.driver import install_advice
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.lazy import lazy_module
from gdsbatch.runtime.sizes import MIB
from gdsbatch.transport.costs import CostModel
from gdsbatch.transport.engines.base import Buffer, Completion, Engine, Entry
from gdsbatch.transport.engines.cufile import MODULES, quieten_cufile

kvikio = lazy_module("kvikio")
buffers = lazy_module("kvikio.buffer")
defaults = lazy_module("kvikio.defaults")

_THREADS = 16
_POLL_INTERVAL = 100e-6


class KvikioEngine(Engine):
    name = "kvikio"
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
        self._futures: dict[Entry, Any] = {}
        self._refused: list[Completion] = []

    def open(self, path: Path, write: bool, aligned: bool) -> Any:
        try:
            return kvikio.CuFile(path, "r+" if write else "r")
        except RuntimeError as error:
            raise InputError(
                f'KvikIO cannot open {path} ({error}). Use `engine="posix"`'
            ) from error

    def close(self, handle: Any) -> None:
        handle.close()

    def register(self, buffer: Buffer) -> None:
        if buffer.device.is_gpu:
            buffers.memory_register(buffer.array)

    def deregister(self, buffer: Buffer) -> None:
        if buffer.device.is_gpu:
            buffers.memory_deregister(buffer.array)

    def submit(self, entries: list[Entry]) -> None:
        for entry in entries:
            try:
                self._futures[entry] = self._start(entry)
            except Exception as error:
                self._refused.append((entry, error))

    def _start(self, entry: Entry) -> Any:
        size, call = entry.size, entry.handle.pwrite
        if not entry.write:
            # KvikIO's POSIX path treats the end of the file as an error, not as a short read.
            size = min(size, max(os.fstat(entry.handle.fileno()).st_size - entry.offset, 0))
            call = entry.handle.pread
        with entry.buffer.device.current():
            memory = entry.buffer.array[entry.start : entry.start + entry.size]
            return call(memory, size, entry.offset, task_size=self.largest)

    def poll(self, seconds: float) -> list[Completion]:
        deadline = time.monotonic() + seconds
        ended, self._refused = self._refused, []
        while True:
            for entry in [entry for entry, future in self._futures.items() if future.done()]:
                try:
                    ended.append((entry, self._futures.pop(entry).get()))
                except Exception as error:
                    ended.append((entry, error))
            if ended or time.monotonic() >= deadline:
                return ended
            time.sleep(_POLL_INTERVAL)
