"""`pread` and `pwrite` from worker threads, through pinned memory for a GPU's buffer.

A task is some transfers, one after another. All of its reads or writes, and the copies
between the bounce buffer and the GPU, are rows of one table for `calls.run`. So a thread takes the
GIL once for a task, however many transfers that has.
"""

import ctypes
import errno
import fcntl
import functools
import itertools
import math
import mmap
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from gdsbatch.runtime import calls
from gdsbatch.runtime.calls import ARGUMENTS, FUNCTION, LEAST, MOST
from gdsbatch.runtime.device import address_of
from gdsbatch.runtime.durable import libc
from gdsbatch.runtime.mounts import is_in_memory
from gdsbatch.runtime.page_cache import is_cached
from gdsbatch.runtime.sizes import BLOCK, MIB, round_down
from gdsbatch.transport.costs import CostModel, Pace
from gdsbatch.transport.engines import bounce as bounces
from gdsbatch.transport.engines.base import Buffer, Engine, open_direct
from gdsbatch.transport.transfers import Handle, Task, TransferError, Transfers

# The functions of a table.
_IO, _COPY, _SYNCHRONIZE = range(3)
# The bounds on a task's cost by the model. The upper keeps another flow from waiting long.
_SHORTEST_TASK, _LONGEST_TASK = 60e-6, 1.4e-3
# While every core copies memory, Python runs from cold caches and waits for the GIL. So a task
# holds the others up for about as long as copying this takes.
_PYTHON_FOR_A_TASK = 3e-3
# With longer tasks, too few are left to keep every core busy as a buffer nears its end.
_LONGEST_TASK_IN_MEMORY = 12e-3
# On the CPU, up to this many transfers are quicker through `os` than LLVM is to load.
_FEW = 32
# A task keeps its files open, and a process may have only so many.
_FILES_IN_A_TASK = 8
# Linux lets only one thread at a time `pwrite` to a file in memory, but many fill a mapping of it.
# That pays for a file of this size or more.
MAPPED_FILE = 256 * MIB
_MADV_POPULATE_WRITE = 23


class PosixEngine(Engine):
    name = "posix"
    costs = CostModel(seconds_per_request=20e-6, bytes_per_second=3e9)
    depth, deepest = 48, 128
    largest = 32 * MIB

    def open(self, path: Path, write: bool, aligned: bool) -> Handle:
        in_memory = is_in_memory(path)
        if aligned and not in_memory and (write or not is_cached(path)):
            return open_direct(path, write)
        handle = Handle(os.open(path, os.O_RDWR if write else os.O_RDONLY))
        if write and in_memory and os.fstat(handle.descriptor).st_size >= MAPPED_FILE:
            with suppress(OSError):
                handle.own = np.frombuffer(mmap.mmap(handle.descriptor, 0), np.uint8)
        return handle

    def open_like(self, first: Handle, paths: list[Path]) -> list[Handle | None]:
        flags = fcntl.fcntl(first.descriptor, fcntl.F_GETFL) | os.O_CLOEXEC
        opened = calls.call_each("open64", paths, flags)
        return [Handle(descriptor) if descriptor >= 0 else None for descriptor in opened]

    def opener_like(self, first: Handle) -> Callable[[Path], Handle]:
        flags = fcntl.fcntl(first.descriptor, fcntl.F_GETFL)
        return lambda path: Handle(os.open(path, flags))

    def close(self, handles: list[Handle]) -> None:
        for handle in handles:
            handle.own = None
        if len(handles) > 2 and calls.is_loaded():
            calls.call_each("close", [handle.descriptor for handle in handles])
            return
        for handle in handles:
            os.close(handle.descriptor)

    def tasks(self, buffer: Buffer, transfers: Transfers, write: bool, pace: Pace) -> list[Task]:
        is_gpu = buffer.device.is_gpu
        transfers = transfers.cut_at_multiples(bounces.HALF) if is_gpu else transfers
        seconds = pace.costs.seconds_for(transfers.size)
        begins_file = np.ones(len(seconds), bool)
        begins_file[1:] = transfers.file[1:] != transfers.file[:-1]
        begins = _task_starts(
            seconds, begins_file, pace, write, may_mix=write and is_gpu and pace.is_memory
        )
        firsts = np.flatnonzero(begins)
        if is_gpu:
            tables = _bounced_tables(transfers, begins, buffer.address, write)
        else:
            tables = np.split(_io_rows(transfers, transfers.staged), firsts[1:])
        # A task has a handle for each run of its transfers that are of one file.
        runs = np.flatnonzero(begins | begins_file)
        files, lengths = transfers.file[runs].tolist(), np.diff(runs, append=len(seconds)).tolist()
        own_runs = itertools.pairwise([*runs.searchsorted(firsts).tolist(), len(runs)])
        spans = itertools.pairwise([*firsts.tolist(), len(seconds)])
        costs, tasks = np.add.reduceat(seconds, firsts).tolist(), []
        for span, (first, stop), table, cost in zip(spans, own_runs, tables, costs, strict=True):
            own = transfers.rows(slice(*span))
            move = functools.partial(_move, buffer, own, table, write, lengths[first:stop])
            tasks.append(Task(own, files[first:stop], cost, 1, move))
        return tasks


def _task_starts(
    seconds: np.ndarray, begins_file: np.ndarray, pace: Pace, write: bool, may_mix: bool
) -> np.ndarray:
    """Which transfers begin a task. Only with `may_mix` does a task have several files."""
    ends = np.cumsum(seconds)
    total, middles = float(ends[-1]), ends - seconds / 2
    if pace.is_memory:
        # More tasks share the copying among more cores, but Python starts them one at a time.
        each = total / min(math.ceil(math.sqrt(total / _PYTHON_FOR_A_TASK)), pace.depth)
        each = min(each, _LONGEST_TASK_IN_MEMORY)
        if write and begins_file[1:].any():
            # Two threads that write to one file in memory would only wait for each other.
            middles = middles[begins_file][np.cumsum(begins_file) - 1]
    else:
        # Twice as many as run at once, so that a small read keeps its turn until it has ended.
        each = min(max(total / (2 * pace.depth), _SHORTEST_TASK), _LONGEST_TASK)
    number = middles // each
    begins = np.append(True, number[1:] != number[:-1])
    if may_mix:
        begins_file = begins_file & (np.cumsum(begins_file) % _FILES_IN_A_TASK == 1)
    return begins | begins_file


def _io_rows(transfers: Transfers, places: np.ndarray) -> np.ndarray:
    """Calls of `pread` or `pwrite`, lacking the descriptor and the base of `places`."""
    rows = np.zeros((len(places), calls.COLUMNS), np.int64)
    rows[:, ARGUMENTS + 1], rows[:, ARGUMENTS + 3] = places, transfers.offset
    rows[:, ARGUMENTS + 2] = rows[:, MOST] = transfers.size
    rows[:, LEAST] = transfers.needed
    return rows


def _bounced_tables(
    transfers: Transfers, begins_task: np.ndarray, address: int, write: bool
) -> list[np.ndarray]:
    """Each task's table, for a GPU's buffer at `address`.

    A run is neighbouring transfers that share a half of the bounce buffer and one copy. Runs use
    the halves in turn, and each has two rows besides its own reads or writes:

        reading   read run 0, wait, start copy 0, read run 1, wait, start copy 1, ..., wait
        writing   start copy 0, wait, start copy 1, write run 0, wait, start copy 2, write run 1...
    """
    staged, ends = transfers.staged, transfers.staged + transfers.size
    into = staged % bounces.HALF
    begins = begins_task | (into == 0)
    begins[1:] |= staged[1:] != ends[:-1]
    run, firsts = np.cumsum(begins) - 1, np.flatnonzero(begins)
    lasts = np.append(firsts[1:], len(run)) - 1
    places = into + run % 2 * bounces.HALF
    # Each task has one more row: its last wait, or its first copy.
    task = np.cumsum(begins_task) - 1
    row = np.arange(len(run)) + 2 * run + task + 3 * write
    table = np.zeros((len(run) + 2 * len(firsts) + task[-1] + 1, calls.COLUMNS), np.int64)
    table[:, FUNCTION] = _SYNCHRONIZE
    table[row] = _io_rows(transfers, places)
    if write:
        copies = np.where(begins_task[firsts], row[firsts] - 3, np.roll(row[firsts], 1) - 1)
    else:
        copies = row[lasts] + 2
    table[copies, FUNCTION] = _COPY
    table[copies, ARGUMENTS + write] = address + staged[firsts]
    table[copies, ARGUMENTS + 1 - write] = places[firsts]
    table[copies, ARGUMENTS + 2] = ends[lasts] - staged[firsts]
    edges = [*(row[begins_task] - 3 * write).tolist(), len(table)]
    return [table[start:stop] for start, stop in itertools.pairwise(edges)]


def _move(
    buffer: Buffer,
    transfers: Transfers,
    table: np.ndarray,
    write: bool,
    lengths: list[int],
    handles: Sequence[Handle],
) -> None:
    """Each of `handles` serves the next so many transfers of `lengths`."""
    handle = handles[0]
    if len(handles) > 1:
        descriptors = np.repeat([each.descriptor for each in handles], lengths)
        table[table[:, FUNCTION] == _IO, ARGUMENTS] = descriptors
        handle = Handle(0)
    if not buffer.device.is_gpu:
        if len(table) <= _FEW and handle.own is None:
            _move_each(buffer, transfers, write, handle)
        else:
            _run(table, transfers, write, handle, buffer.address, [])
        return
    with bounces.borrowed_bounce(buffer.device) as bounce:
        ends = (bounce.address, 0) if write else (0, bounce.address)
        copy = calls.function(bounce.copy, *ends, 0, bounce.stream)
        wait = calls.function(bounce.synchronize, bounce.stream)
        _run(table, transfers, write, handle, bounce.address, [copy, wait])


def _move_each(buffer: Buffer, transfers: Transfers, write: bool, handle: Handle) -> None:
    call = os.pwritev if write else os.preadv
    for number, (_, offset, size, needed, staged) in enumerate(transfers.each()):
        memory, done = buffer.array[staged : staged + size].data, 0
        while done < needed or not done:
            try:
                moved = call(handle.descriptor, [memory[done:]], offset + done)
            except OSError as error:
                raise TransferError(number, error) from None
            done += moved
            if _has_stopped(moved, done, write):
                break
        if done < needed:
            raise TransferError(number, done)


def _has_stopped(moved: int, done: int, write: bool) -> bool:
    """Whether to ask for no more. A read that ends inside a block has met the end of the file."""
    return not moved or (done % BLOCK > 0 and not write)


def _run(
    table: np.ndarray,
    transfers: Transfers,
    write: bool,
    handle: Handle,
    memory: int,
    others: list[tuple[int, ...]],
) -> None:
    """Make a table's calls. `memory` is the address that its reads or writes are relative to."""
    if handle.own is not None and _filled_through_mapping(table, transfers, handle, memory, others):
        return
    io = calls.address_in(None, "pwrite64" if write else "pread64")
    functions = np.array([calls.function(io, handle.descriptor, memory), *others])
    rest, ended = table, 0
    while True:
        try:
            return calls.run(rest, functions)
        except calls.CallFailedError as failed:
            # Change only a copy, since a task is run again if direct I/O is refused.
            rest, ended = rest[failed.row :].copy(), ended + failed.row
            number = int(np.count_nonzero(table[:ended, FUNCTION] == _IO))
            _continue_after(failed, rest[0], number, int(table[ended, MOST]), write)


def _continue_after(
    failed: calls.CallFailedError, row: np.ndarray, number: int, size: int, write: bool
) -> None:
    """Make the row of an interrupted or partial call ask for the rest. Raise for any other."""
    if row[FUNCTION] != _IO:
        raise OSError(f"a copy to or from the GPU failed with CUDA error {failed.result}")
    moved = max(failed.result, 0)
    row[[ARGUMENTS + 1, ARGUMENTS + 2, ARGUMENTS + 3, LEAST]] += moved, -moved, moved, -moved
    row[MOST] = row[ARGUMENTS + 2]
    if failed.result < 0 and failed.errno != errno.EINTR:
        raise TransferError(number, OSError(failed.errno, os.strerror(failed.errno)))
    if failed.result >= 0 and _has_stopped(moved, done := size - int(row[MOST]), write):
        raise TransferError(number, done)


def _filled_through_mapping(
    table: np.ndarray,
    transfers: Transfers,
    handle: Handle,
    memory: int,
    others: list[tuple[int, ...]],
) -> bool:
    """Write with `memcpy` into a mapping. False if `pwrite` must do it, or say what is wrong."""
    start = round_down(int(transfers.offset.min()), mmap.ALLOCATIONGRANULARITY)
    size = int((transfers.offset + transfers.size).max()) - start
    if size > 2 * transfers.size.sum() or start + size > len(handle.own):
        return False
    pages = ctypes.c_void_p(address_of(handle.own) + start), ctypes.c_size_t(size)
    # Allocate the pages first. If the memory were full, `memcpy` would kill the process.
    if libc.madvise(*pages, _MADV_POPULATE_WRITE):
        return False
    table, is_write = table.copy(), table[:, FUNCTION] == _IO
    table[is_write, ARGUMENTS] = transfers.offset
    table[is_write, LEAST : MOST + 1] = -(1 << 31), 1 << 31
    fill = calls.function(calls.address_in(None, "memcpy"), address_of(handle.own), memory)
    calls.run(table, np.array([fill, *others]))
    # The file keeps the pages, and they no longer count as this process's.
    libc.madvise(*pages, mmap.MADV_DONTNEED)
    return True
