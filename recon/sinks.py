"""Where finished slabs go."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from gdsbatch.device import Array, Device, to_numpy


class Sink(Protocol):
    def room_for(self, slab: range) -> Array:
        """The array to compute this slab in, waiting for one if need be."""

    def accept(self, slab: range, values: Array) -> None:
        """Take the slab that `room_for` gave, now computed."""

    def drain(self) -> None:
        """Wait until every slab has been passed on."""

    def close(self) -> None: ...


class InPlace:
    """Slabs are computed where they belong, in an array on the device."""

    def __init__(self, volume: Array, slices: range) -> None:
        self._volume, self._first = volume, slices.start

    def room_for(self, slab: range) -> Array:
        return self._volume[slab.start - self._first : slab.stop - self._first]

    def accept(self, slab: range, values: Array) -> None:
        """It is there already."""

    def drain(self) -> None:
        """Nothing is queued."""

    def close(self) -> None:
        """Nothing is held."""


class HandOff:
    """A thread assigns each slab to a volume, on disk or the host, while the next is computed."""

    def __init__(self, volume: Any, slices: range, device: Device, slab: int, buffers: int) -> None:
        self._volume, self._first, self._device = volume, slices.start, device
        shape = slab, *volume.shape[1:]
        self._buffers = deque(device.xp.empty(shape, np.float32) for _ in range(buffers))
        self._leaving: deque[Future[None]] = deque()
        self._thread = ThreadPoolExecutor(1, "recon-output", device.start_thread)
        self._is_closing = False

    def room_for(self, slab: range) -> Array:
        if len(self._leaving) == len(self._buffers):
            self._leaving.popleft().result()
        self._buffers.rotate()
        return self._buffers[0][: len(slab)]

    def accept(self, slab: range, values: Array) -> None:
        self._leaving.append(self._thread.submit(self._assign, slab, values, self._device.mark()))

    def _assign(self, slab: range, values: Array, computed: Callable[[], None]) -> None:
        computed()
        if isinstance(self._volume, np.ndarray):
            values = to_numpy(values)
        # In parts, so that a job that is stopping does not wait for a whole slab.
        together = max((64 << 20) // values[0].nbytes, 1)
        for start in range(0, len(slab), together):
            if not self._is_closing:
                part, first = values[start : start + together], slab.start - self._first + start
                self._volume[first : first + len(part)] = part
        self._device.synchronize()

    def drain(self) -> None:
        while self._leaving:
            self._leaving.popleft().result()

    def close(self) -> None:
        self._is_closing = True
        self._thread.shutdown(cancel_futures=True)
        self._buffers.clear()
