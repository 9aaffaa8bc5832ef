"""The CPU version of include/gdsbatch.cuh. A kernel is a Python function, run in threads."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from gdsbatch.read.relay.board import NEXT, TAKEN, TICKETS, TIMED_OUT, TURN, WAS_FULL, Board, Status
from gdsbatch.runtime.device import address_of

# As on a GPU, only so many threads run at once, and the rest start as these end.
_MOST_THREADS = 128
_WORD = 1 << 32


@dataclass
class Ticket:
    status: Status
    slot: int = 0
    turn: int = 0


class Requester:
    """The Python equivalent of `gdsbatch::Queue`. A lock replaces its atomic operations."""

    def __init__(self, board: Board) -> None:
        self._board, self._lock = board, threading.Lock()

    def post(self, offset: int, size: int, destination: np.ndarray) -> Ticket:
        board, counters = self._board, self._board.counters
        if status := self._halted():
            return Ticket(status)
        # Only the address is sent, so the array must be contiguous and large enough.
        is_usable = destination.flags.c_contiguous and size <= destination.nbytes
        with self._lock:
            if counters[TICKETS] == board.capacity:
                counters[WAS_FULL] = 1
                return Ticket(Status.QUEUE_FULL)
            while board.turns[slot := int(counters[NEXT])] & TAKEN:
                counters[NEXT] = (slot + 1) % board.capacity
            board.requests[slot] = offset, size, address_of(destination) * is_usable
            board.posted[slot] = turn = (int(board.turns[slot]) + TURN) % _WORD
            board.turns[slot] |= TAKEN
            counters[TICKETS] += 1
        return Ticket(Status.PENDING, slot, turn)

    def poll(self, ticket: Ticket) -> Status:
        board = self._board
        if ticket.status == Status.PENDING:
            answer = int(board.answers[ticket.slot])
            if answer - answer % TURN != ticket.turn:
                ticket.status = self._halted()
                return ticket.status
            with self._lock:
                if board.turns[ticket.slot] == (ticket.turn - TURN) % _WORD | TAKEN:
                    board.turns[ticket.slot] = ticket.turn
                    board.counters[TICKETS] -= 1
            ticket.status = Status(answer % TURN)
        return ticket.status

    def wait(self, ticket: Ticket) -> Status:
        start = time.monotonic()
        while self.poll(ticket) == Status.PENDING:
            waited = time.monotonic() - start
            if waited > self._board.timeout:
                self._board.counters[TIMED_OUT] = 1
            # Sleep, so that waiting threads do not keep the GIL from the relay.
            time.sleep(min(1e-3 + waited / 4, 0.02))
        return ticket.status

    def read(self, offset: int, size: int, destination: np.ndarray) -> Status:
        return self.wait(self.post(offset, size, destination))

    def _halted(self) -> Status:
        if self._board.answers[-1]:
            return Status.STOPPED
        return Status.TIMED_OUT if self._board.counters[TIMED_OUT] else Status.PENDING


class ThreadStream:
    """Calls `kernel(requester, thread, *arguments)` for each thread's number.

    It is waited for like the CuPy stream on which a GPU kernel runs.
    """

    def __init__(
        self,
        board: Board,
        kernel: Callable[..., Any],
        shape: Sequence[int],
        arguments: Sequence[Any],
    ) -> None:
        requester, count = Requester(board), math.prod(shape)
        numbers, workers = iter(range(count)), min(count, _MOST_THREADS)

        def work() -> None:
            for number in numbers:
                kernel(requester, number, *arguments)

        self._pool = ThreadPoolExecutor(workers, "gdsbatch-kernel")
        self._workers = [self._pool.submit(work) for _ in range(workers)]

    @property
    def done(self) -> bool:
        return all(worker.done() for worker in self._workers)

    def synchronize(self) -> None:
        self._pool.shutdown()
        for worker in self._workers:
            worker.result()
