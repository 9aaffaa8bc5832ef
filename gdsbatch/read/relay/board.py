"""The shared memory through which kernels send requests to the host, and the host's side of it.

A kernel thread claims a slot, fills in its request, and writes the slot's next sequence number (its
turn) to `posted`. The host reads the data, and writes that number plus a status to `answers`. Each
side writes to the other's memory and polls only its own, so polling never crosses PCIe.
"""

import enum
import time

import numpy as np

from gdsbatch.runtime.device import Device, address_of, to_numpy

# A slot's sequence number rises by `TURN`, which leaves the low bits for a status. In `turns`,
# which only kernels use, the `TAKEN` bit marks a slot as claimed.
TAKEN, TURN = 1, 8
# Indices into `counters`.
TICKETS, NEXT, WAS_FULL, TIMED_OUT = range(4)
_GATHERING_SECONDS = 2e-4


class Status(enum.IntEnum):
    """The state of a kernel's request. `gdsbatch.cuh` has the same names and values.

    Attributes
    ----------
    PENDING
        The bytes have not arrived yet.
    DONE
        The bytes are at their destination.
    BAD_RANGE
        The range is outside the file, or its destination is outside the kernel's arrays.
    QUEUE_FULL
        The queue already had `capacity` requests in flight.
    TIMED_OUT
        This request or another had no answer within `timeout`.
    STOPPED
        The host stopped serving, after a failed read or an interrupt.

    Examples
    --------
    >>> gdsbatch.Status(1)
    <Status.DONE: 1>
    """

    PENDING = 0
    DONE = 1
    BAD_RANGE = 2
    QUEUE_FULL = 3
    TIMED_OUT = 4
    STOPPED = 5


class Board:
    """The request slots and their answers, for `capacity` requests at once."""

    # An upper bound on the device memory for one slot.
    SLOT_BYTES = 40

    def __init__(self, device: Device, capacity: int, timeout: float) -> None:
        self.device, self.capacity, self.timeout = device, capacity, timeout
        self.requests = device.shared_bytes(24 * capacity).view(np.int64).reshape(capacity, 3)
        self.posted = device.shared_bytes(4 * capacity).view(np.uint32)
        # After the slots comes one more word, which is set when the relay has stopped.
        self._host_answers = device.shared_bytes(4 * capacity + 4).view(np.uint32)
        self.answers = device.xp.empty(capacity + 1, np.uint32)
        self.turns = device.xp.empty(capacity, np.uint32)
        self.counters = device.xp.empty(4, np.uint32)
        self._seen = np.empty(capacity, np.uint32)

    def clear(self) -> None:
        on_host = self.posted, self._host_answers, self._seen
        for words in (*on_host, self.answers, self.turns, self.counters):
            words.fill(0)

    def argument(self) -> np.ndarray:
        """The `gdsbatch::Queue` struct for a kernel. CuPy passes a one-element array by value."""
        arrays = self.requests, self.posted, self.answers, self.turns, self.counters
        fields = [*map(address_of, arrays), self.capacity, round(self.timeout * 1e9)]
        return np.array([(fields,)], [("fields", np.int64, len(fields))])

    def take(self, expected: int) -> np.ndarray:
        """The slots of the requests posted since the last call. Each must be answered.

        It waits briefly for `expected` of them, since serving many costs little more than serving
        one.
        """
        deadline = time.perf_counter() + _GATHERING_SECONDS
        while len(slots := np.flatnonzero(self.posted != self._seen)) < expected:
            if time.perf_counter() > deadline:
                break
        self._seen[slots] = self.posted[slots]
        return slots

    def answer(self, slots: np.ndarray, statuses: np.ndarray) -> None:
        self._host_answers[slots] = self._seen[slots] + statuses
        self._publish(slice(slots.min(), slots.max() + 1))

    def stop(self) -> None:
        """Make all waiting and future requests end with `STOPPED`."""
        self._host_answers[-1] = 1
        self._publish(slice(-1, None))

    def _publish(self, part: slice) -> None:
        if self.device.is_gpu:
            # The copy is asynchronous. If it runs late it carries newer answers, which are also
            # valid.
            self.answers[part].set(
                self._host_answers[part], self.device.xp.cuda.get_current_stream()
            )
        else:
            self.answers[part] = self._host_answers[part]

    def faults(self) -> tuple[bool, bool]:
        """Whether any requester found the queue full, and whether any gave up waiting."""
        counters = to_numpy(self.counters)
        return bool(counters[WAS_FULL]), bool(counters[TIMED_OUT])
