"""Reading patches of a file that is in memory, line by line.

A patch of 64 x 64 x 64 pixels is 4096 short lines. Reading whole disk blocks around them would move
32 times their bytes, which on a disk costs nothing extra, but in memory is all of the cost. So the
file is mapped, and only the lines are copied.

Reading a mapping beyond the end of its file kills the process. So a thread takes a read lease on
the file for the milliseconds that it copies, which makes anyone who would shorten it wait. Only a
file's owner gets a lease, and only while nobody has it open for writing. Without one, each line is
read with `pread`.
"""

import fcntl
import functools
import math
import mmap
import operator
import os
import signal
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from gdsbatch.formats.layout import Layout
from gdsbatch.formats.selection import Selection
from gdsbatch.runtime import calls
from gdsbatch.runtime.calls import ARGUMENTS, FUNCTION
from gdsbatch.runtime.device import Array, Device, address_of
from gdsbatch.runtime.mounts import kind_of
from gdsbatch.runtime.sizes import KIB
from gdsbatch.transport.engines import bounce as bounces
from gdsbatch.transport.transfers import Task, TransferError, Transfers

# The functions of a table.
_GATHER, _FCNTL, _READ, _COPY, _SYNCHRONIZE = range(5)
# The rows before and after the copying. By default, a lease that is broken sends a fatal signal.
_TAKE_LEASE = np.array(
    [
        calls.row(_FCNTL, 0, fcntl.F_SETSIG, signal.SIGURG),
        calls.row(_FCNTL, 0, fcntl.F_SETLEASE, fcntl.F_RDLCK),
        calls.row(_READ, 0, 0, 1, result=1),
    ]
)
_END_LEASE = np.array([calls.row(_FCNTL, 0, fcntl.F_SETLEASE, fcntl.F_UNLCK)])
_WAIT = np.array([calls.row(_SYNCHRONIZE)])
# Elsewhere, another host could shorten the file despite a lease.
_LOCAL = ("tmpfs", "ramfs", "ext4", "xfs", "btrfs", "overlay")

_MOST_LINES, _MOST_FRAMES = 1 << 16, 1 << 20
# Lines within these lengths are worth gathering, if they are this many times as far apart.
_SHORTEST_LINE, _LONGEST_LINE, _SPARSE = 32, KIB, 4
_SECONDS_PER_LINE = 0.1e-6
_FEWEST_LINES_IN_A_TASK = 1 << 14


class Lines(NamedTuple):
    """A patch's `total` lines of `length` bytes. They are the same wherever the patch lies."""

    length: int
    total: int
    # The steps to each of its frames; and for `gather`, the lines within a frame.
    frames: np.ndarray
    within: np.ndarray
    is_sparse: bool


Patch = tuple[Lines, Selection, Array]


class Gatherer:
    """Gathers patches of an uncompressed array whose frames (its first axis) are in one file."""

    def __init__(self, layout: Layout, device: Device) -> None:
        self._layout, self._device, (file,) = layout, device, layout.files
        self._descriptor = os.open(file.path, os.O_RDONLY)
        # A lease belongs to one opening of the file, so each thread at work needs its own.
        self._spare_descriptors: list[int] = []
        weakref.finalize(self, _close_all, self._descriptor, self._spare_descriptors)
        if os.fstat(self._descriptor).st_ino != file.inode:
            raise OSError("the file was replaced")
        self._mapping = mmap.mmap(self._descriptor, file.size, prot=mmap.PROT_READ)
        self._address = address_of(np.frombuffer(self._mapping, np.uint8))
        self._may_lease = kind_of(file.path) in _LOCAL
        item = layout.stored.itemsize
        strides = [item * math.prod(layout.shape[n + 1 :]) for n in range(len(layout.shape))]
        chunk, place = np.divmod(np.arange(layout.shape[0]), layout.chunks[0])
        self._frames = layout.extents.offset[chunk] + place * strides[0]
        self._strides = [0, *strides[1:]]
        self._lines_of = functools.lru_cache(64)(functools.partial(_lines, strides))

    @classmethod
    def for_layout(cls, layout: Layout, device: Device) -> "Gatherer | None":
        """None if this array cannot be gathered, here."""
        if (
            not (layout.filters or layout.fallback or layout.order or layout.fragments)
            and layout.stored.isnative
            and not layout.flips_sign
            and len(layout.files) == 1 < len(layout.shape)
            and layout.shape[0] <= _MOST_FRAMES
            and layout.chunks[1:] == layout.shape[1:]
            and len(layout.extents.chunk) == layout.grid[0]
            and (layout.extents.offset + layout.chunk_bytes <= layout.files[0].size).all()
        ):
            with suppress(OSError, ValueError):
                return cls(layout, device)
        return None

    def lines(self, selection: Selection) -> Lines | None:
        """The selection's lines, or None if it is not a small box."""
        pattern = selection.pattern
        return self._lines_of(pattern) if pattern else None

    def read(self, selection: Selection, lines: Lines) -> Array:
        """Gather one patch in this thread, after the work on the current stream."""
        device = self._device
        with device.current():
            if lines.total == 1:
                values = np.empty(selection.shape, self._layout.dtype)
                moved = os.preadv(self._descriptor, [values.data], self._offset_of(selection))
                if moved < lines.length:
                    raise TransferError(0, moved)
                return device.put(values)
            array = device.xp.empty(selection.shape, self._layout.dtype)
            stream = device.xp.cuda.get_current_stream().ptr if device.is_gpu else None
            self._fill([(lines, selection, array)], stream)
        return array

    def tasks(
        self, patches: Sequence[Patch], allocated: Callable[[], None], threads: int
    ) -> list[Task]:
        """About a task for each thread, which fill these patches once `allocated` has returned."""
        share = max(sum(lines.total for lines, _, _ in patches) / threads, _FEWEST_LINES_IN_A_TASK)
        groups: list[list[Patch]] = []
        for patch in patches:
            lines, last = patch[0], groups[-1] if groups else []
            if last and last[0][0] is lines and len(last) * lines.total < share:
                last.append(patch)
            else:
                groups.append([patch])
        return [self._task(group, allocated) for group in groups]

    def _task(self, patches: list[Patch], allocated: Callable[[], None]) -> Task:
        def move(_: object) -> None:
            allocated()
            self._fill(patches, None)

        lines, selection, _ = patches[0]
        # An error names the first line.
        named = np.array([[0], [self._offset_of(selection)], [lines.length], [lines.length], [0]])
        return Task(Transfers(*named), (), len(patches) * lines.total * _SECONDS_PER_LINE, 1, move)

    def _offset_of(self, selection: Selection) -> int:
        corner = selection.corner
        return self._frames.item(corner[0]) + sum(map(operator.mul, corner, self._strides))

    def _fill(self, patches: list[Patch], stream: int | None) -> None:
        """Gather patches that have the same lines."""
        lines, count = patches[0][0], len(patches)
        corners = np.array([selection.corner for _, selection, _ in patches])
        starts = self._frames[corners[:, :1] + lines.frames] + (corners @ self._strides)[:, None]
        gathers = np.zeros((count, calls.COLUMNS), np.int64)
        gathers[:, ARGUMENTS] = results = [address_of(array) for _, _, array in patches]
        gathers[:, ARGUMENTS + 1] = address_of(starts) + starts[0].nbytes * np.arange(count)
        gathers[:, ARGUMENTS + 2 : ARGUMENTS + 4] = len(lines.frames), address_of(lines.within)
        if not self._device.is_gpu:
            self._run(gathers, _WAIT[:0], [])
            return
        with bounces.borrowed_bounce(self._device) as bounce:
            # Each patch is gathered into the next slot of the bounce buffer, and copied from there.
            nbytes = lines.total * lines.length
            slots = np.arange(count) % (2 * bounces.HALF // nbytes)
            rows = np.zeros((count, 3, calls.COLUMNS), np.int64)
            rows[:, 1], rows[:, ::2, FUNCTION] = gathers, (_SYNCHRONIZE, _COPY)
            rows[:, 1, ARGUMENTS] = rows[:, 2, ARGUMENTS + 1] = bounce.address + slots * nbytes
            rows[:, 2, ARGUMENTS] = results
            is_kept = np.ones((count, 3), bool)
            is_kept[:, 0], is_kept[0, 0] = slots == 0, False
            stream = bounce.stream if stream is None else stream
            copy = calls.function(bounce.copy, 0, 0, nbytes, stream)
            self._run(rows[is_kept], _WAIT, [copy, calls.function(bounce.synchronize, stream)])

    def _run(self, rows: np.ndarray, last: np.ndarray, others: list[tuple[int, ...]]) -> None:
        """Make the calls of `rows` under a lease, or failing that with `pread`; and then `last`."""
        try:
            file = self._spare_descriptors.pop()
        except IndexError:
            file = os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY)
        last_byte, end = np.zeros(1, np.uint8), len(self._mapping) - 1
        functions = np.array(
            [
                calls.function(calls.gather_address(), 0, 0, 0, 0, self._address, file),
                calls.function(calls.address_in(None, "fcntl"), file),
                calls.function(
                    calls.address_in(None, "pread64"), file, address_of(last_byte), 0, end
                ),
                *others,
            ]
        )
        try:
            if self._may_lease:
                try:
                    # One table takes and ends the lease, so that its end never waits for the GIL.
                    return calls.run(
                        np.concatenate([_TAKE_LEASE, rows, _END_LEASE, last]), functions
                    )
                except calls.CallFailedError:
                    with suppress(OSError):
                        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            functions[_GATHER, 5] = 0
            calls.run(table := np.concatenate([rows, last]), functions)
        except calls.CallFailedError as failed:
            if table[failed.row, FUNCTION] != _GATHER:
                raise OSError(f"a copy to the GPU failed with CUDA error {failed.result}") from None
            raise TransferError(0, OSError("the file may have been cut short")) from None
        finally:
            self._spare_descriptors.append(file)


def _close_all(descriptor: int, others: list[int]) -> None:
    for each in (descriptor, *others):
        os.close(each)


def _lines(strides: list[int], pattern: tuple[tuple[int, int], ...]) -> Lines | None:
    """`pattern` has each axis's length and step."""
    # A line takes in the last axes, as far as their pixels follow each other in the file.
    length, outer = strides[-1], len(strides)
    while outer > 1 and length == strides[outer - 1] and pattern[outer - 1][1] == 1:
        outer -= 1
        length *= pattern[outer][0]
    total = math.prod(count for count, _ in pattern[:outer])
    if total > _MOST_LINES or not 0 < total * length <= 2 * bounces.HALF:
        return None
    within, apart = np.zeros(1, np.int64), pattern[0][1] * strides[0]
    for (count, step), stride in zip(pattern[1:outer], strides[1:outer], strict=True):
        within = (within[:, None] + np.arange(count) * step * stride).ravel()
        apart = step * stride if count > 1 else apart
    is_sparse = _SHORTEST_LINE <= length <= min(_LONGEST_LINE, apart // _SPARSE)
    frames = np.arange(pattern[0][0]) * pattern[0][1]
    return Lines(length, total, frames, np.append([length, len(within)], within), is_sparse)
