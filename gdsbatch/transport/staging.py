"""A client's staging: a few equal buffers, registered with its engine and made on demand."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gdsbatch.runtime.device import Device
from gdsbatch.runtime.errors import StorageError
from gdsbatch.runtime.sizes import format_size
from gdsbatch.transport.engines.base import Buffer, Engine


class Staging:
    def __init__(self, engine: Engine, device: Device, size: int, count: int) -> None:
        self.size, self.count = size, count
        self._engine, self._device = engine, device
        self._free = threading.Semaphore(count)
        self._idle: list[Buffer] = []

    def acquire(self) -> Buffer:
        """Take a buffer, waiting while all are in use."""
        self._free.acquire()
        with suppress(IndexError):
            return self._idle.pop()
        try:
            with self._device.current():
                buffer = Buffer(self._device, self.size)
                self._engine.register(buffer)
        except Exception as error:
            self._free.release()
            raise StorageError(
                f"cannot set up {format_size(self.size)} of staging memory on {self._device} "
                f"for the {self._engine.name} engine: {error}"
            ) from error
        return buffer

    def release(self, buffer: Buffer) -> None:
        if not buffer.retired:
            self._idle.append(buffer)
        self._free.release()

    @contextmanager
    def borrowed(self) -> Iterator[Buffer]:
        """A buffer for the duration of a `with` block."""
        buffer = self.acquire()
        try:
            yield buffer
        finally:
            self.release(buffer)

    def close(self) -> None:
        with self._device.current(), suppress(IndexError):
            while True:
                self._engine.deregister(self._idle.pop())
