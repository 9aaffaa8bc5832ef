"""The process's one queue of transfers.

It has a lane, with its own thread, for each engine in use. Only that thread submits and polls, so
the limit on entries in flight holds across every reader and writer in the process. The next entry
always comes from the flow (a stream of transfers) that has used the least storage time.
"""

import errno
import math
import os
import threading
import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gdsbatch.runtime.errors import InputError, StorageError, cause, reported_as
from gdsbatch.transport.costs import CostModel
from gdsbatch.transport.engines import ENGINES
from gdsbatch.transport.engines.base import Buffer, Engine, Entry

_OPEN_FILES = 32
_DEFAULT_TIMEOUT = 120.0
# While entries are in flight, new work waits at most this long to be noticed.
_POLL_SECONDS = 1e-3
# A new or idle flow gets this many seconds of priority over the others: enough for a small read.
_HEAD_START = 0.05


class Transfer(NamedTuple):
    """`size` bytes between `offset` in a file and `start` in a buffer; `needed` must arrive."""

    path: Path
    offset: int
    size: int
    needed: int
    start: int


@dataclass(eq=False)
class Flow:
    """One stream of transfers. Flows get equal shares of the storage's time."""

    # The lane's clock at the end of its last transfer, in the seconds of the cost model.
    served: float = -math.inf
    has_ended: bool = False


@dataclass(eq=False)
class Pace:
    """What transfers cost on some storage, and how many it is given at once."""

    costs: CostModel
    depth: int
    in_flight: int = 0


@dataclass(eq=False)
class _Ticket:
    """One caller's transfers, all on one buffer."""

    client: "Client"
    pace: Pace
    flow: Flow
    buffer: Buffer
    waiting: deque[Transfer]
    flying: dict[Entry, tuple[Transfer, float]] = field(default_factory=dict)
    error: StorageError | None = None
    ended: threading.Event = field(default_factory=threading.Event)

    def fail(self, transfer: Transfer, reason: str, number: int | None = None) -> None:
        if not self.error:
            self.error = StorageError(
                f"cannot {'write' if self.client.write else 'read'} {transfer.size} bytes at "
                f"offset {transfer.offset} of {transfer.path}: {reason}"
            )
            self.error.errno = number
        self.waiting.clear()

    def settle(self) -> None:
        if not self.waiting and not self.flying:
            self.ended.set()


class Lane:
    """The queue and the thread for one engine."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.usual = Pace(engine.costs, engine.depth)
        # By device number, with the time at which each was measured.
        self.measured: dict[int, tuple[Pace, float]] = {}
        self._clock = 0.0
        self._changed = threading.Condition()
        self._tickets: list[_Ticket] = []
        self._flying: dict[Entry, _Ticket] = {}
        self._to_cancel: list[Entry] = []
        self._last_progress = time.monotonic()
        self._broken: Exception | None = None
        # Buffers that a lost transfer may still touch. They are never freed.
        self._retired: list[Buffer] = []
        threading.Thread(target=self._pump, name=f"gdsbatch-{engine.name}", daemon=True).start()

    @property
    def is_busy(self) -> bool:
        return bool(self._flying)

    def run(self, ticket: _Ticket) -> None:
        timeout = _timeout()
        with self._changed:
            ticket.flow.served = max(ticket.flow.served, self._clock - _HEAD_START)
            if not self._flying:
                self._last_progress = time.monotonic()
            self._tickets.append(ticket)
            ticket.settle()
            self._changed.notify()
        # The caller checks the timeout, because the lane's own thread may be the one that is stuck.
        while not ticket.ended.wait(min(timeout / 4, 0.25)):
            with self._changed:
                self._give_up_if_stalled(ticket, timeout)
        if ticket.error:
            raise ticket.error

    def _give_up_if_stalled(self, ticket: _Ticket, timeout: float) -> None:
        if ticket.ended.is_set():
            return
        oldest = next(iter(ticket.flying.values()), None)
        transfer, since = oldest or (ticket.waiting[0], self._last_progress)
        if self._broken:
            ticket.fail(transfer, f"the {self.engine.name} engine failed: {cause(self._broken)}")
        elif time.monotonic() - since > timeout:
            ticket.fail(transfer, f"no answer in {timeout:g} s (GDSBATCH_TIMEOUT sets the wait)")
        else:
            return
        if ticket.flying:
            ticket.buffer.retired = True
            self._retired.append(ticket.buffer)
            self._to_cancel += ticket.flying
        ticket.ended.set()

    def _pump(self) -> None:
        try:
            while True:
                self._step()
        except Exception as error:
            self._broken = error

    def _step(self) -> None:
        with self._changed:
            self._tickets = [ticket for ticket in self._tickets if ticket.waiting]
            while not self._tickets and not self._flying:
                self._changed.wait()
            cancelled, self._to_cancel = self._to_cancel, []
        if cancelled:
            self.engine.cancel(cancelled)
        if entries := self._admit():
            self.engine.submit(entries)
        completions = self.engine.poll(_POLL_SECONDS) if self._flying else []
        with self._changed:
            for entry, outcome in completions:
                self._complete(entry, outcome)

    def _admit(self) -> list[Entry]:
        entries: list[Entry] = []
        for _ in range(self.engine.room(len(self._flying))):
            with self._changed:
                ready = [t for t in self._tickets if t.waiting and t.pace.in_flight < t.pace.depth]
                if not ready:
                    break
                ticket = min(ready, key=lambda each: each.flow.served)
                transfer, client = ticket.waiting.popleft(), ticket.client
                _, offset, size, _, start = transfer
                entry = Entry(None, offset, size, ticket.buffer, start, client.write)
                ticket.flying[entry] = transfer, time.monotonic()
                self._flying[entry] = ticket
                ticket.pace.in_flight += 1
                self._clock = max(self._clock, ticket.flow.served)
                ticket.flow.served += ticket.pace.costs.seconds_for(transfer.size)
            # Opening can stall like any I/O, so it happens outside the lock and counts towards the
            # timeout.
            try:
                entry.handle = client.acquire(transfer.path)
                entries.append(entry)
            except Exception as error:
                with self._changed:
                    self._complete(entry, error)
        return entries

    def _complete(self, entry: Entry, outcome: int | Exception) -> None:
        ticket = self._flying.pop(entry)
        transfer, _ = ticket.flying.pop(entry)
        ticket.pace.in_flight -= 1
        self._last_progress = time.monotonic()
        if entry.handle is not None:
            ticket.client.release(transfer.path)
        if isinstance(outcome, Exception):
            ticket.fail(transfer, cause(outcome), getattr(outcome, "errno", None))
        elif outcome < transfer.needed:
            hint = "the disk may be full" if entry.write else "the file may have been cut short"
            number = errno.ENOSPC if entry.write else None
            ticket.fail(transfer, f"only {outcome} bytes got through; {hint}", number)
        ticket.settle()


@dataclass
class _Open:
    handle: Any
    users: int = 0


class Client:
    """One reader's or writer's access to the queue, with a bounded pool of open files.

    `inodes` gives the inode that each path must still have, so that a replaced file is noticed.
    """

    def __init__(
        self,
        engine: str,
        *,
        write: bool,
        aligned: bool = True,
        inodes: dict[Path, int] | None = None,
    ) -> None:
        self.lane = lane(engine)
        self.engine, self.pace = self.lane.engine, self.lane.usual
        self.write = write
        self._flow = Flow()
        self._aligned = aligned
        self._inodes = inodes or {}
        self._open: OrderedDict[Path, _Open] = OrderedDict()
        self._lock = threading.Lock()

    def run(self, buffer: Buffer, transfers: list[Transfer], flow: Flow | None = None) -> None:
        """Carry out transfers and wait for them. Afterwards the buffer is free, or `retired`."""
        self.lane.run(_Ticket(self, self.pace, flow or self._flow, buffer, deque(transfers)))

    def check(self, path: Path) -> None:
        """Fail now, before any work, if the engine cannot use this file."""
        with reported_as(InputError, f"open {path}"):
            self.acquire(path)
        self.release(path)

    def acquire(self, path: Path) -> Any:
        with self._lock:
            if path in self._open:
                self._open.move_to_end(path)
                self._open[path].users += 1
                return self._open[path].handle
            self._close_idle(keep=_OPEN_FILES - 1)
        if path in self._inodes and self._inodes[path] != os.stat(path).st_ino:
            raise StorageError("the file was replaced after it was opened")
        opened = _Open(self.engine.open(path, self.write, self._aligned), users=1)
        with self._lock:
            self._open[path] = opened
        return opened.handle

    def release(self, path: Path) -> None:
        with self._lock:
            self._open[path].users -= 1

    def close(self) -> None:
        with self._lock:
            self._close_idle(keep=0)

    def _close_idle(self, keep: int) -> None:
        idle = [path for path, opened in self._open.items() if not opened.users]
        for path in idle[: max(len(self._open) - keep, 0)]:
            self.engine.close(self._open.pop(path).handle)


_lanes: dict[str, Lane] = {}
_lanes_lock = threading.Lock()
# Threads do not survive a fork, so a forked child starts lanes of its own.
os.register_at_fork(after_in_child=_lanes.clear)


def lane(engine: str) -> Lane:
    with _lanes_lock:
        if engine not in _lanes:
            _lanes[engine] = Lane(ENGINES[engine]())
        return _lanes[engine]


def _timeout() -> float:
    text = os.environ.get("GDSBATCH_TIMEOUT", _DEFAULT_TIMEOUT)
    try:
        return float(text)
    except ValueError:
        raise InputError(f"GDSBATCH_TIMEOUT must be a number of seconds, not {text!r}") from None
