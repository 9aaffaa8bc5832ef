"""The process's one queue of tasks.

It has a lane, with worker threads, for each engine in use. So a limit on requests in flight holds
across every reader and writer in the process. The next task always comes from the flow (a stream of
transfers) that has used the least storage time.

Faults stay local. Whatever can fail or stall, opening a file too, happens inside a task. A spare
worker is always waiting, and a stalled task counts only against its own client.
"""

import itertools
import logging
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field

from gdsbatch.runtime.errors import StorageError
from gdsbatch.transport.costs import Pace
from gdsbatch.transport.engines import ENGINES, INTERNAL_ENGINES
from gdsbatch.transport.engines.base import Engine
from gdsbatch.transport.transfers import Task, timeout_seconds

log = logging.getLogger(__name__)

# A new or idle flow gets this many seconds of priority over the others: enough for a small read.
_HEAD_START = 0.05
# A task counts as stalled after this long. A waiting caller looks for such tasks this often.
_STALLED_SECONDS, _WATCH_SECONDS = 0.5, 0.25


@dataclass(eq=False)
class Flow:
    """One stream of transfers. Flows get equal shares of the storage's time."""

    # The lane's clock at the end of its last task, and all that it has used, by the cost model.
    served: float = -math.inf
    spent: float = 0.0
    in_flight: int = 0
    number: int = field(default_factory=itertools.count().__next__)
    # Setting this drops the flow's work that has not begun. It takes no lock, so a finalizer may.
    has_ended: bool = False
    # Whether the thread that asks for its work has nothing else to do meanwhile.
    is_awaited: bool = False


@dataclass(eq=False)
class Account:
    """One client's requests that have stalled, and the time at which a task of its last ended."""

    stalled: int = 0
    last_progress: float = -math.inf


@dataclass(eq=False)
class Ticket:
    """The tasks that one caller waits for. A worker does each with `perform`."""

    waiting: deque[Task]
    perform: Callable[[Task], None]
    # The error for a task that cannot be done for this reason.
    failure: Callable[[Task, str], StorageError]
    account: Account
    pace: Pace
    flow: Flow
    # When each task in flight began. Some remain if the ticket ends by a time-out or an interrupt.
    flying: dict[Task, float] = field(default_factory=dict)
    error: BaseException | None = None
    ended: threading.Event = field(default_factory=threading.Event)

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.waiting.clear()
        self.settle()

    def settle(self) -> None:
        if not self.waiting and not self.flying:
            self.ended.set()


class Lane:
    """The queue and the workers for one engine."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.usual = Pace(engine.costs, engine.depth, engine.is_fast)
        # Other paces by a name or a device number, with the time at which each was found.
        self.paces: dict[str | int, tuple[Pace, float]] = {}
        self._clock = 0.0
        self._changed = threading.Condition(threading.Lock())
        self._tickets: list[Ticket] = []
        self._flying: dict[Task, Ticket] = {}
        self._stalled: set[Task] = set()
        self._in_flight = self._idle_workers = 0

    @property
    def is_busy(self) -> bool:
        return len(self._flying) > len(self._stalled)

    def run(self, ticket: Ticket) -> None:
        """Queue a ticket, and wait until it has ended."""
        timeout, since = timeout_seconds(), time.monotonic()
        try:
            with self._changed:
                ticket.flow.served = max(ticket.flow.served, self._clock - _HEAD_START)
                self._tickets.append(ticket)
                ticket.settle()
                room = ticket.pace.depth - ticket.pace.in_flight
                is_new = ticket.flow.spent < _HEAD_START
                self._changed.notify(
                    min(len(ticket.waiting), ticket.pace.depth if is_new else room)
                )
            self._keep_a_spare_worker()
            # The caller watches the time, because a worker may be stuck for good.
            while not ticket.ended.wait(min(timeout / 4, _WATCH_SECONDS)):
                self._watch(ticket, since, timeout)
                self._keep_a_spare_worker()
        except BaseException as error:
            with self._changed:
                ticket.fail(error)
        # An error's traceback would otherwise keep the ticket, and so its buffer, in a cycle.
        errors, ticket.error = [ticket.error], None
        if errors[0]:
            raise errors.pop()  # type: ignore[misc]

    def _watch(self, ticket: Ticket, since: float, timeout: float) -> None:
        with self._changed:
            now = time.monotonic()
            for task, owner in self._flying.items():
                if now - owner.flying[task] > _STALLED_SECONDS and task not in self._stalled:
                    self._stalled.add(task)
                    owner.pace.in_flight -= task.requests
                    owner.account.stalled += task.requests
                    self._changed.notify(task.requests)
            if ticket.flow.has_ended and ticket.waiting:
                ticket.fail(CancelledError())
            if ticket.ended.is_set():
                return
            oldest = next(iter(ticket.flying.items()), None)
            task, since = oldest or (ticket.waiting[0], max(since, ticket.account.last_progress))
            if now - since > timeout:
                reason = f"no answer in {timeout:g} s (GDSBATCH_TIMEOUT sets the wait)"
                ticket.fail(ticket.failure(task, reason))
                ticket.ended.set()
            # In case a place has come free without waking anyone.
            self._changed.notify()

    def _keep_a_spare_worker(self) -> None:
        with self._changed:
            if self._idle_workers:
                return
            self._idle_workers += 1
        try:
            # A daemon, so that a thread stuck on dead storage cannot keep the process alive.
            name = f"gdsbatch-{self.engine.name}"
            threading.Thread(target=self._work, name=name, daemon=True).start()
        except RuntimeError as error:
            # The other workers carry on, and a waiting caller soon tries again.
            log.warning("cannot start another worker: %s", error)
            with self._changed:
                self._idle_workers -= 1

    def _work(self) -> None:
        while True:
            # No local variable keeps a task's buffer while the worker waits.
            self._perform(*self._take())

    def _take(self) -> tuple[Ticket, Task]:
        with self._changed:
            while not (ticket := self._next_ticket()):
                self._changed.wait()
            task, flow = ticket.waiting.popleft(), ticket.flow
            ticket.flying[task], self._flying[task] = time.monotonic(), ticket
            self._count(ticket, task.requests)
            self._idle_workers -= 1
            self._clock = max(self._clock, flow.served)
            flow.served += task.seconds
            flow.spent += task.seconds
        if not self._idle_workers:
            self._keep_a_spare_worker()
        return ticket, task

    def _next_ticket(self) -> Ticket | None:
        best = None
        for ticket in self._tickets:
            if ticket.flow.has_ended and ticket.waiting:
                ticket.fail(CancelledError())
            is_better = ticket.waiting and (not best or ticket.flow.served < best.flow.served)
            if is_better and self._has_room(ticket):
                best = ticket
        self._tickets = [ticket for ticket in self._tickets if ticket.waiting]
        return best

    def _has_room(self, ticket: Ticket) -> bool:
        pace, flow, requests = ticket.pace, ticket.flow, ticket.waiting[0].requests
        if self._in_flight + requests > self.engine.most_in_flight:
            return False
        wanted = pace.in_flight + ticket.account.stalled + requests
        # The newest flow need not wait for the tasks of others to end, so a small read stays quick.
        return wanted <= pace.depth or (
            flow.spent < _HEAD_START
            and flow.in_flight + requests <= pace.depth
            and wanted <= 2 * pace.depth
            and all(flow.number >= other.flow.number for other in self._flying.values())
        )

    def _count(self, ticket: Ticket, requests: int) -> None:
        self._in_flight += requests
        ticket.pace.in_flight += requests
        ticket.flow.in_flight += requests

    def _perform(self, ticket: Ticket, task: Task) -> None:
        failure = None
        try:
            ticket.perform(task)
        except BaseException as error:
            failure = error
        with self._changed:
            if task in self._stalled:
                self._stalled.remove(task)
                ticket.pace.in_flight += task.requests
                ticket.account.stalled -= task.requests
            self._count(ticket, -task.requests)
            del ticket.flying[task], self._flying[task]
            self._idle_workers += 1
            ticket.account.last_progress = time.monotonic()
            if failure:
                ticket.fail(failure)
            ticket.settle()


_lanes: dict[str, Lane] = {}
_lanes_lock = threading.Lock()


def _forget_lanes() -> None:
    """Threads do not survive a fork, so a child starts lanes of its own."""
    global _lanes_lock
    _lanes_lock = threading.Lock()
    _lanes.clear()


os.register_at_fork(after_in_child=_forget_lanes)


def lane(engine: str) -> Lane:
    if known := _lanes.get(engine):
        return known
    with _lanes_lock:
        if engine not in _lanes:
            _lanes[engine] = Lane((ENGINES | INTERNAL_ENGINES)[engine]())
        return _lanes[engine]
