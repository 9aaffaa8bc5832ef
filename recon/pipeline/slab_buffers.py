"""The memory that slabs are computed in, and what happens to it once they are finished."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from gdsbatch.toolkit import Array, Device
from recon.pipeline.job import Job
from recon.pipeline.planner import Plan

# A function that is given the number of a slice, and the slices from that one on.
Deliver = Callable[[int, Array], None]


class SlabBuffers:
    """A thread calls `deliver(first, slices)` for one buffer while the next is computed."""

    def __init__(self, deliver: Deliver, device: Device, job: Job, plan: Plan) -> None:
        shape = plan.slab, *job.shape[1:]
        self._deliver, self._device, self._together = deliver, device, plan.delivered_together
        self._buffers = deque(device.xp.empty(shape, np.float32) for _ in range(plan.buffers))
        self._deliveries: deque[Future[None]] = deque()
        self._thread = ThreadPoolExecutor(1, "recon-output", device.start_thread)
        self._open, self._is_closing = 0, False

    def buffer_for(self, slab: range) -> Array:
        """The array to compute this slab in, waiting for one if need be.

        Several slabs may be open at once. They must be finished in the order that they began.
        """
        if self._open + len(self._deliveries) == len(self._buffers):
            self._deliveries.popleft().result()
        self._open += 1
        self._buffers.rotate()
        return self._buffers[0][: len(slab)]

    def finished(self, slab: range, values: Array) -> None:
        """The array that `buffer_for` gave now holds the slab."""
        self._open -= 1
        self._deliveries.append(
            self._thread.submit(self._deliver_slab, slab, values, self._device.mark())
        )

    def _deliver_slab(self, slab: range, values: Array, computed: Callable[[], None]) -> None:
        computed()
        # In parts, so that a job that is stopping does not wait for a whole slab.
        for start in range(0, len(slab), self._together):
            if not self._is_closing:
                self._deliver(slab.start + start, values[start : start + self._together])
        self._device.synchronize()

    def drain(self) -> None:
        """Wait until every slab has been delivered."""
        while self._deliveries:
            self._deliveries.popleft().result()

    def close(self) -> None:
        self._is_closing = True
        self._thread.shutdown(cancel_futures=True)
        self._buffers.clear()
