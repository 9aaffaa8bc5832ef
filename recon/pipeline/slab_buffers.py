"""Where finished slabs go."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import numpy as np

from gdsbatch.toolkit import Array, Device
from recon.pipeline.planner import Plan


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
    """A thread delivers each slab, with its first slice's number, while the next is computed."""

    def __init__(
        self,
        deliver: Callable[[int, Array], None],
        device: Device,
        shape: tuple[int, ...],
        plan: Plan,
    ) -> None:
        self._deliver, self._device, self._together = deliver, device, plan.delivered_together
        self._buffers = deque(device.xp.empty(shape, np.float32) for _ in range(plan.buffers))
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
        # In parts, so that a job that is stopping does not wait for a whole slab.
        for start in range(0, len(slab), self._together):
            if not self._is_closing:
                self._deliver(slab.start + start, values[start : start + self._together])
        self._device.synchronize()

    def drain(self) -> None:
        while self._leaving:
            self._leaving.popleft().result()

    def close(self) -> None:
        self._is_closing = True
        self._thread.shutdown(cancel_futures=True)
        self._buffers.clear()
