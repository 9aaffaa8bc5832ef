"""One reader's or writer's access to the queue, with a bounded pool of open files."""

import errno
import functools
import itertools
import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gdsbatch.runtime.errors import InputError, StorageError, cause, reported_as
from gdsbatch.runtime.mounts import mount_of
from gdsbatch.runtime.tracebacks import warn_user
from gdsbatch.transport.engines.base import Buffer, stop_direct
from gdsbatch.transport.queue import Account, Flow, Ticket, lane
from gdsbatch.transport.transfers import Handle, Task, TransferError, Transfers

_OPEN_FILES = 32
# Whether to read directly or from the page cache is decided once for this many files of a series.
_OPENED_ALIKE = 64
# The mounts that have been reported to refuse direct I/O.
_reported: set[Path] = set()


@dataclass
class _Open:
    handle: Handle
    users: int = 0


class Client:
    """Reads or writes through one engine.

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
        self._flow, self._account = Flow(), Account()
        self._aligned = aligned
        self._inodes = inodes or {}
        self._open: OrderedDict[Path, _Open] = OrderedDict()
        self._opening, self._opens = 0, itertools.count()
        self._opener: Callable[[Path], Handle] | None = None
        self._lock = threading.Lock()
        self._refused: Path | None = None

    def run(
        self, buffer: Buffer, paths: Sequence[Path], transfers: Transfers, flow: Flow | None = None
    ) -> None:
        """Carry out transfers and wait for them. Afterwards the buffer is free, or `retired`."""
        if len(transfers.size):
            tasks = self.engine.tasks(buffer, transfers, self.write, self.pace)
            self.perform(tasks, paths, flow, buffer)

    def perform(
        self,
        tasks: Iterable[Task],
        paths: Sequence[Path],
        flow: Flow | None = None,
        buffer: Buffer | None = None,
    ) -> None:
        """Have the queue's workers do these tasks, and wait for them."""

        def failure(task: Task, reason: str) -> StorageError:
            return self._error(paths, task, 0, reason)

        self._wait(tasks, functools.partial(self._move, paths), failure, flow, buffer)

    def check(self, path: Path) -> None:
        """Fail now, before any work, if the engine cannot use this file."""

        def try_opening(_: Task) -> None:
            with reported_as(InputError, f"open {path}"):
                self.acquire(path)
            self.release(path)

        def failure(_: Task, reason: str) -> StorageError:
            return StorageError(f"cannot open {path}: {reason}")

        self._wait([Task(Transfers.of(0, 0, 0), (), 0, 1, lambda _: None)], try_opening, failure)

    def _wait(
        self,
        tasks: Iterable[Task],
        perform: Callable[[Task], None],
        failure: Callable[[Task, str], StorageError],
        flow: Flow | None = None,
        buffer: Buffer | None = None,
    ) -> None:
        flow = flow or self._flow
        ticket = Ticket(deque(tasks), perform, failure, self._account, self.pace, flow)
        try:
            self.lane.run(ticket)
        finally:
            if buffer and ticket.flying:
                buffer.retired = True
        if refused := self._refused:
            self._refused = None
            _report_refusal_in(refused.parent)

    def _move(self, paths: Sequence[Path], task: Task) -> None:
        """Do a task in this thread, and word whatever goes wrong."""
        handles: list[Handle] = []
        spare: dict[int, Handle | None] = {}
        try:
            for file in task.files:
                handles.append(self.acquire(paths[file], spare.pop(file, None)))
                if len(handles) == 1 and self.write and len(others := set(task.files[1:])) > 1:
                    opened = self.engine.open_like(handles[0], [paths[each] for each in others])
                    spare = dict(zip(others, opened, strict=True))
            try:
                task.move(handles)
            except TransferError as fault:
                if not fault.is_misaligned:
                    raise
                # Some file systems open with O_DIRECT, but need larger blocks than ours.
                for handle in handles:
                    stop_direct(handle)
                task.move(handles)
        except TransferError as fault:
            raise self._error(paths, task, fault.number, fault.outcome) from None
        except Exception as error:
            unopened = task.files[len(handles) :]
            number = task.transfers.file.tolist().index(unopened[0]) if unopened else 0
            raise self._error(paths, task, number, error) from error
        finally:
            for file, handle in zip(task.files, handles, strict=False):
                self._refused = paths[file] if handle.is_refused else self._refused
                self.release(paths[file])
            self.engine.close([handle for handle in spare.values() if handle])
            self._close_idle(keep=_OPEN_FILES)

    def _error(
        self, paths: Sequence[Path], task: Task, number: int, outcome: Exception | int | str
    ) -> StorageError:
        file, offset, size = (int(column[number]) for column in task.transfers[:3])
        code = getattr(outcome, "errno", None)
        if isinstance(outcome, Exception):
            outcome = cause(outcome)
        elif isinstance(outcome, int):
            hint = "the disk may be full" if self.write else "the file may have been cut short"
            outcome = f"only {outcome} bytes got through; {hint}"
            code = errno.ENOSPC if self.write else None
        action = "write" if self.write else "read"
        error = StorageError(
            f"cannot {action} {size} bytes at offset {offset} of {paths[file]}: {outcome}"
        )
        error.errno = code
        return error

    def acquire(self, path: Path, fresh: Handle | None = None) -> Handle:
        """The file's handle, which stays open until `release`. No lock is held during any I/O.

        `fresh` is a handle that has just been opened for it, and is closed if it is not needed.
        """
        with self._lock:
            opened = self._open.setdefault(path, _Open(fresh)) if fresh else self._open.get(path)
            if opened:
                self._open.move_to_end(path)
                opened.users += 1
        if not opened:
            return self._open_afresh(path)
        if fresh and opened.handle is not fresh:
            self.engine.close([fresh])
        return opened.handle

    def _open_afresh(self, path: Path) -> Handle:
        """Idle files make room first, also for the files that other workers are opening."""
        with self._lock:
            self._opening += 1
            surplus = self._take_idle(keep=_OPEN_FILES)
        try:
            self.engine.close(surplus)
            if path in self._inodes and self._inodes[path] != os.stat(path).st_ino:
                raise StorageError("the file was replaced after it was opened")
            return self.acquire(path, self._open_file(path))
        finally:
            with self._lock:
                self._opening -= 1

    def _open_file(self, path: Path) -> Handle:
        """Each window of a long series opens every file again, so most follow an earlier choice."""
        if self.write or len(self._inodes) <= _OPEN_FILES:
            return self.engine.open(path, self.write, self._aligned)
        if next(self._opens) % _OPENED_ALIKE and (opener := self._opener):
            with suppress(OSError):
                return opener(path)
        handle = self.engine.open(path, self.write, self._aligned)
        self._opener = self.engine.opener_like(handle)
        return handle

    def release(self, path: Path) -> None:
        with self._lock:
            self._open[path].users -= 1

    def close(self) -> None:
        """Close the files that no task is using. A later task opens its file again."""
        self._close_idle(keep=0)

    def _close_idle(self, keep: int) -> None:
        if len(self._open) <= keep:
            return
        with self._lock:
            surplus = self._take_idle(keep)
        self.engine.close(surplus)

    def _take_idle(self, keep: int) -> list[Handle]:
        """Take the longest idle files out of the pool, to leave `keep`. It needs the lock."""
        idle = (path for path, opened in self._open.items() if not opened.users)
        surplus = list(itertools.islice(idle, max(len(self._open) + self._opening - keep, 0)))
        return [self._open.pop(path).handle for path in surplus]


@functools.lru_cache(maxsize=64)
def _report_refusal_in(folder: Path) -> None:
    if (mount := mount_of(folder).point) not in _reported:
        _reported.add(mount)
        warn_user(
            f"the file system at {mount} refuses direct I/O, so data passes through the page "
            "cache there, which may be slower. GDSBATCH_DIRECT_IO=0 chooses that silently"
        )
