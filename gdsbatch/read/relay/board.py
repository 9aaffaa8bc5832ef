"""The memory through which kernels and the relay talk, and the relay's side of the protocol.

A requester takes a slot, fills in its request, and writes the slot's next turn to `posted`. The
relay carries it out, and writes that turn plus a status to `answers`. Each side writes into the
other's memory and reads only its own, so that no waiting crosses the bus.
"""

import enum
import time
from typing import NamedTuple

import numpy as np

from gdsbatch.runtime.device import Device, address_of, to_numpy

# A slot's turns go up by `TURN`. In `turns`, which only requesters use, `TAKEN` marks it as held.
TAKEN, TURN = 1, 8
# The words of `counters`.
TICKETS, NEXT, WAS_FULL, TIMED_OUT = range(4)
_GATHERING_SECONDS = 2e-4


class Status(enum.IntEnum):
    """How a request stands. `gdsbatch.cuh` has the same names, and says what each means."""

    PENDING = 0
    DONE = 1
    BAD_RANGE = 2
    QUEUE_FULL = 3
    TIMED_OUT = 4
    STOPPED = 5


class Posts(NamedTuple):
    slot: np.ndarray
    offset: np.ndarray
    size: np.ndarray
    destination: np.ndarray


class Board:
    # What a slot takes of the device's memory, at most.
    SLOT_BYTES = 40

    def __init__(self, device: Device, capacity: int, timeout: float) -> None:
        self.device, self.capacity, self.timeout = device, capacity, timeout
        self.requests = device.shared_bytes(24 * capacity).view(np.int64).reshape(capacity, 3)
        self.posted = device.shared_bytes(4 * capacity).view(np.uint32)
        # After the slots comes one more word, which is set when the relay has stopped.
        self._given = device.shared_bytes(4 * capacity + 4).view(np.uint32)
        self.answers = device.xp.empty(capacity + 1, np.uint32)
        self.turns = device.xp.empty(capacity, np.uint32)
        self.counters = device.xp.empty(4, np.uint32)
        self._seen = np.empty(capacity, np.uint32)

    def clear(self) -> None:
        on_host = self.posted, self._given, self._seen
        for words in (*on_host, self.answers, self.turns, self.counters):
            words.fill(0)

    def argument(self) -> np.ndarray:
        """A `gdsbatch::Queue`. CuPy passes a NumPy array of one element by value."""
        arrays = self.requests, self.posted, self.answers, self.turns, self.counters
        fields = [*map(address_of, arrays), self.capacity, round(self.timeout * 1e9)]
        return np.array([(fields,)], [("fields", np.int64, len(fields))])

    def take(self, expected: int) -> Posts:
        """The requests posted since the last call. Each must be answered.

        It waits briefly for the `expected` number, since a round costs more than many requests.
        """
        deadline = time.perf_counter() + _GATHERING_SECONDS
        while len(slots := np.flatnonzero(self.posted != self._seen)) < expected:
            if time.perf_counter() > deadline:
                break
        self._seen[slots] = self.posted[slots]
        return Posts(slots, *self.requests[slots].T)

    def answer(self, slots: np.ndarray, statuses: np.ndarray) -> None:
        self._given[slots] = self._seen[slots] + statuses
        self._publish(slice(slots.min(), slots.max() + 1))

    def stop(self) -> None:
        """End every wait, and refuse what is posted later."""
        self._given[-1] = 1
        self._publish(slice(-1, None))

    def _publish(self, part: slice) -> None:
        if self.device.is_gpu:
            # A copy that runs late takes newer words, which are as true.
            self.answers[part].set(self._given[part], self.device.xp.cuda.get_current_stream())
        else:
            self.answers[part] = self._given[part]

    def faults(self) -> tuple[bool, bool]:
        """Whether any requester found the queue full, and whether any gave up waiting."""
        counters = to_numpy(self.counters)
        return bool(counters[WAS_FULL]), bool(counters[TIMED_OUT])
