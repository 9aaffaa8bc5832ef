"""A client's staging: a few equal buffers, registered with its engine and made on demand."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gdsbatch.runtime.device import Device
from gdsbatch.runtime.errors import StorageError
from gdsbatch.runtime.sizes import format_size
from gdsbatch.transport.engines.base import Buffer, Engine

log = logging.getLogger(__name__)

# Buffers that a lost transfer may still touch. They are never freed.
_retired: list[Buffer] = []


class Staging:
    """Up to `count` buffers of `size` bytes.

    Registered buffers must fit the GPU's BAR1 window, which is only about 220 MB on some cards.
    When one does not, the staging makes do with those it has, if they are enough to overlap work.
    """

    def __init__(self, engine: Engine, device: Device, size: int, count: int) -> None:
        self.size, self.count = size, count
        self._engine, self._device = engine, device
        self._free = threading.Semaphore(count)
        self._idle: list[Buffer] = []
        self._registered = 0
        self._making = threading.Lock()

    def acquire(self) -> Buffer:
        """Take a buffer, waiting while all are in use."""
        while not (buffer := self._take()):
            pass
        return buffer

    @contextmanager
    def all_borrowed(self) -> Iterator[list[Buffer]]:
        """Every buffer that there can be, for the duration of a `with` block."""
        buffers: list[Buffer] = []
        try:
            while len(buffers) < self.count:
                buffers += filter(None, [self._take()])
            yield buffers
        finally:
            for buffer in buffers:
                self.release(buffer)

    def _take(self) -> Buffer | None:
        self._free.acquire()
        with suppress(IndexError):
            return self._idle.pop()
        try:
            with self._making, self._device.current():
                return self._new_buffer()
        except Exception as error:
            self._free.release()
            raise StorageError(
                f"cannot set up {format_size(self.size)} of staging memory on {self._device} "
                f"for the {self._engine.name} engine: {error}"
            ) from error

    def _new_buffer(self) -> Buffer | None:
        """A new buffer, or None if the staging has shrunk instead."""
        buffer = Buffer(self._device, self.size, may_pool=not self._engine.registers)
        try:
            self._engine.register(buffer)
        except Exception as error:
            log.warning("cannot register buffer %d for DMA: %s", self._registered + 1, error)
            if self._registered >= 2:
                self.count -= 1
                buffer.free()
                return None
        else:
            buffer.is_registered = self._engine.registers
            self._registered += buffer.is_registered
        return buffer

    def release(self, buffer: Buffer) -> None:
        if buffer.retired:
            # Otherwise the task that is still using it keeps it alive.
            _retired.extend([buffer] * self._engine.registers)
            self._registered -= buffer.is_registered
        else:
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
        """Free the idle buffers. They are made again if they are needed."""
        with self._making, self._device.current(), suppress(IndexError):
            while buffer := self._idle.pop():
                if buffer.is_registered:
                    self._registered -= 1
                    self._engine.deregister(buffer)
                buffer.free()
