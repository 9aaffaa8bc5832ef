"""Reading patches of a file that is in memory, line by line.

A patch of 64 x 64 x 64 pixels is 4096 short lines. Reading whole disk blocks around them would move
32 times their bytes, which on a disk costs nothing extra, but in memory is all of the cost. So the
file is mapped, and only the lines are copied. The kernel copies them (`process_vm_writev`), because
it returns an error where a file has been cut short. A `memcpy` there would kill the process.
"""

import ctypes
import functools
import math
import mmap
import operator
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from gdsbatch.formats.layout import Layout
from gdsbatch.formats.selection import Selection
from gdsbatch.runtime import calls
from gdsbatch.runtime.calls import ARGUMENTS, FUNCTION, LEAST, MOST
from gdsbatch.runtime.device import Array, Device, address_of
from gdsbatch.runtime.durable import libc
from gdsbatch.runtime.sizes import KIB
from gdsbatch.transport.engines.bounce import HALF, borrowed_bounce
from gdsbatch.transport.transfers import Task, TransferError, Transfers

# The functions of a table.
_PREFETCH, _GATHER, _COPY, _SYNCHRONIZE = range(4)
_LINES_IN_A_CALL = 1024
_MOST_LINES, _MOST_FRAMES = 1 << 16, 1 << 20
# Lines within these lengths are worth gathering, if they are this many times as far apart.
_SHORTEST_LINE, _LONGEST_LINE, _SPARSE = 32, KIB, 4
_SECONDS_PER_LINE = 0.2e-6


class Lines(NamedTuple):
    """The lines of a patch, from its first pixel. They are the same wherever the patch lies."""

    length: int
    # The steps to each of its frames, and the bytes to each line within a frame.
    frames: np.ndarray
    within: np.ndarray
    # The calls that gather one patch, lacking their addresses, and the first line of each.
    table: np.ndarray
    firsts: np.ndarray
    is_sparse: bool

    @property
    def total(self) -> int:
        return len(self.frames) * len(self.within)


class Gatherer:
    """Gathers patches of an uncompressed array whose frames (its first axis) are in one file."""

    def __init__(self, layout: Layout, device: Device) -> None:
        self._layout, self._device, item = layout, device, layout.stored.itemsize
        self._file = os.open(layout.files[0].path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        if os.fstat(self._file).st_ino != layout.files[0].inode:
            raise OSError("the file was replaced")
        self._mapping = mmap.mmap(self._file, layout.files[0].size, prot=mmap.PROT_READ)
        self._address = address_of(np.frombuffer(self._mapping, np.uint8))
        strides = [item * math.prod(layout.shape[n + 1 :]) for n in range(len(layout.shape))]
        chunk, place = np.divmod(np.arange(layout.shape[0]), layout.chunks[0])
        self._frames = self._address + layout.extents.offset[chunk] + place * strides[0]
        self._strides = np.array([0, *strides[1:]])
        self._lines_of = functools.lru_cache(64)(functools.partial(_lines, layout.shape, strides))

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
            and _is_allowed()
        ):
            with suppress(OSError, ValueError):
                return cls(layout, device)
        return None

    def lines(self, selection: Selection) -> Lines | None:
        """The selection's lines, or None if it is not a small box."""
        if not (pattern := selection.pattern):
            return None
        return self._lines_of(pattern) if selection.size else None

    def read(self, selection: Selection, lines: Lines) -> Array:
        """Gather one patch in this thread, after the work on the current stream."""
        device = self._device
        with device.current():
            if lines.total == 1:
                values = np.empty(selection.shape, self._layout.dtype)
                moved = os.preadv(self._file, [values.data], self._offset_of(selection))
                if moved < lines.length:
                    raise TransferError(0, moved)
                return device.put(values)
            array = device.xp.empty(selection.shape, self._layout.dtype)
            stream = device.xp.cuda.get_current_stream().ptr if device.is_gpu else None
            self._fill(lines, [selection], [array], stream)
        return array

    def tasks(
        self, patches: Sequence[tuple[Lines, Selection, Array]], allocated: Callable[[], None]
    ) -> list[Task]:
        """Tasks that fill these patches, once `allocated` has returned."""
        groups: list[list[tuple[Lines, Selection, Array]]] = []
        for patch in patches:
            lines, last = patch[0], groups[-1] if groups else []
            room = min(2 * HALF // lines.length, _MOST_LINES) // lines.total
            if last and last[0][0] is lines and len(last) < room:
                last.append(patch)
            else:
                groups.append([patch])
        return [self._task(*zip(*group, strict=True), allocated) for group in groups]  # type: ignore[call-arg]

    def _task(
        self,
        lines: Sequence[Lines],
        selections: Sequence[Selection],
        arrays: Sequence[Array],
        allocated: Callable[[], None],
    ) -> Task:
        def move(_: object) -> None:
            allocated()
            self._fill(lines[0], selections, arrays, None)

        seconds = len(lines) * lines[0].total * _SECONDS_PER_LINE
        return Task(self._first_line(selections[0], lines[0]), (), seconds, 1, move)

    def _first_line(self, selection: Selection, lines: Lines) -> Transfers:
        """What an error names."""
        offset = self._offset_of(selection)
        return Transfers(*np.array([[0], [offset], [lines.length], [lines.length], [0]]))

    def _offset_of(self, selection: Selection) -> int:
        corner = selection.corner
        within = sum(map(operator.mul, corner, self._strides.tolist()))
        return self._frames.item(corner[0]) - self._address + within

    def _fill(
        self,
        lines: Lines,
        selections: Sequence[Selection],
        arrays: Sequence[Array],
        stream: int | None,
    ) -> None:
        corners = np.array([each.corner for each in selections])
        starts = self._frames[corners[:, :1] + lines.frames] + (corners @ self._strides)[:, None]
        sources = np.empty((*starts.shape, len(lines.within), 2), np.int64)
        np.add(starts[:, :, None], lines.within, out=sources[..., 0])
        sources[..., 1] = lines.length
        results = np.array([address_of(array) for array in arrays])
        table = np.repeat(lines.table[None], len(arrays), axis=0)
        functions = [
            calls.function(calls.prefetch_address(), address_of(sources)),
            calls.function(_gather_address(), os.getpid(), address_of(sources)),
        ]
        if not self._device.is_gpu:
            self._run(lines, table[:, :-1], results, functions)
            return
        with borrowed_bounce(self._device) as bounce:
            stream = bounce.stream if stream is None else stream
            staged = bounce.address + np.arange(len(arrays)) * arrays[0].nbytes
            table[:, -1, ARGUMENTS], table[:, -1, ARGUMENTS + 1] = results, staged
            functions.append(calls.function(bounce.copy, 0, 0, arrays[0].nbytes, stream))
            functions.append(calls.function(bounce.synchronize, stream))
            self._run(lines, table, staged, functions)

    def _run(
        self, lines: Lines, table: np.ndarray, places: np.ndarray, functions: list[tuple[int, ...]]
    ) -> None:
        """Gather each patch, whose calls are a row of `table`, to its place in host memory."""
        count, stop = len(table), 2 * len(lines.firsts)
        targets = np.empty((count, len(lines.firsts), 2), np.int64)
        targets[..., 0] = places[:, None] + lines.firsts * lines.length
        targets[..., 1] = table[:, 1:stop:2, LEAST]
        before = np.arange(0, 16 * count, 16)[:, None]
        table[:, 0:stop:2, ARGUMENTS] += before * lines.total
        table[:, 1:stop:2, ARGUMENTS + 1] += before * lines.total
        table[:, 1:stop:2, ARGUMENTS + 3] += before * len(lines.firsts) + address_of(targets)
        rows = np.concatenate([table.reshape(-1, calls.COLUMNS), _WAIT[: len(functions) > 2]])
        try:
            calls.run(rows, np.array(functions))
        except calls.CallFailedError as failed:
            if rows[failed.row, FUNCTION] != _GATHER:
                raise OSError(f"a copy to the GPU failed with CUDA error {failed.result}") from None
            raise TransferError(0, OSError("the file may have been cut short")) from None
        # The rest of a shortened file's last page reads as zeros.
        if self._mapping.size() < len(self._mapping):
            raise TransferError(0, OSError("the file has been cut short"))


_WAIT = np.array([[_SYNCHRONIZE, *[0] * (calls.COLUMNS - 1)]])


def _lines(
    shape: tuple[int, ...], strides: list[int], pattern: tuple[tuple[int, int], ...]
) -> Lines | None:
    """`pattern` has each axis's length and step."""
    # A line takes in the last axes, as far as their pixels follow each other in the file.
    length, outer = strides[-1], len(shape)
    while outer > 1 and length == strides[outer - 1] and pattern[outer - 1][1] == 1:
        outer -= 1
        length *= pattern[outer][0]
    total = math.prod(count for count, _ in pattern[:outer])
    if total > _MOST_LINES or total * length > 2 * HALF:
        return None
    within, apart = np.zeros(1, np.int64), pattern[0][1] * strides[0]
    for (count, step), stride in zip(pattern[1:outer], strides[1:outer], strict=True):
        within = (within[:, None] + np.arange(count) * step * stride).ravel()
        apart = step * stride if count > 1 else apart
    firsts = np.arange(0, total, _LINES_IN_A_CALL)
    counts = np.minimum(total - firsts, _LINES_IN_A_CALL)
    table = np.zeros((2 * len(firsts) + 1, calls.COLUMNS), np.int64)
    prefetches, gathers = table[0:-1:2], table[1:-1:2]
    # The kernel's copy waits for each line in turn, unless the lines are already in the cache.
    prefetches[:, ARGUMENTS], prefetches[:, ARGUMENTS + 1] = 16 * firsts, counts
    prefetches[:, ARGUMENTS + 2] = min(length, _LONGEST_LINE) + 63
    gathers[:, FUNCTION], table[-1, FUNCTION] = _GATHER, _COPY
    gathers[:, ARGUMENTS + 1], gathers[:, ARGUMENTS + 2] = 16 * firsts, counts
    gathers[:, ARGUMENTS + 3], gathers[:, ARGUMENTS + 4] = 16 * np.arange(len(firsts)), 1
    gathers[:, LEAST : MOST + 1] = counts[:, None] * length
    is_sparse = _SHORTEST_LINE <= length <= min(_LONGEST_LINE, apart // _SPARSE)
    return Lines(length, np.arange(pattern[0][0]) * pattern[0][1], within, table, firsts, is_sparse)


def _gather_address() -> int:
    return calls.address_in(None, "process_vm_writev")


@functools.cache
def _is_allowed() -> bool:
    """Some sandboxes forbid the call."""
    words = np.array([1, 0])
    ranges = np.array([[address_of(words), 8], [address_of(words[1:]), 8]])
    source, target = (ctypes.c_void_p(address_of(each)) for each in ranges)
    one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
    return libc.process_vm_writev(os.getpid(), source, one, target, one, none) == 8
