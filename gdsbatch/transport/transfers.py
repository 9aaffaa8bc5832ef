"""Tables of transfers, and the tasks that an engine cuts them into."""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gdsbatch.runtime.errors import InputError

_DEFAULT_TIMEOUT = 120.0


class Transfers(NamedTuple):
    """Reads or writes, as int64 columns: `size` bytes between `offset` in a numbered `file` and
    byte `staged` of a buffer.

    The first `needed` bytes must get through. The rest is padding, which may pass the file's end.
    """

    file: np.ndarray
    offset: np.ndarray
    size: np.ndarray
    needed: np.ndarray
    staged: np.ndarray

    @classmethod
    def of(cls, offset: Any, size: Any, staged: Any, file: Any = 0) -> "Transfers":
        """Transfers with no padding. One number serves for a whole column."""
        given = (np.array(each, np.int64, ndmin=1) for each in (file, offset, size, size, staged))
        return cls(*np.broadcast_arrays(*given))

    def rows(self, chosen: slice | np.ndarray) -> "Transfers":
        return Transfers(*[column[chosen] for column in self])

    def each(self) -> Iterator[tuple[int, ...]]:
        """Each transfer's columns as Python integers."""
        return zip(*(column.tolist() for column in self), strict=True)

    def cut_at_multiples(self, step: int) -> "Transfers":
        """The same bytes, in transfers that cross no multiple of `step` in the buffer."""
        first = self.staged // step
        counts = (self.staged + self.size - 1) // step - first + 1
        if counts.max() == 1:
            return self
        owner, rank = repeat_counted(counts)
        file, offset, size, needed, staged = self.rows(owner)
        edge = (first[owner] + rank) * step - staged
        skip = np.maximum(edge, 0)
        size = np.minimum(edge + step, size) - skip
        return Transfers(file, offset + skip, size, np.clip(needed - skip, 0, size), staged + skip)


@dataclass(eq=False)
class Handle:
    """An open file. `own` is whatever else the engine needs for it."""

    descriptor: int
    own: Any = None
    # Whether direct I/O was wanted, and the file system refused it.
    is_refused: bool = False


@dataclass(eq=False, slots=True)
class Task:
    """Some transfers for one worker thread, which calls `move` with a handle for each of `files`.

    `seconds` is its cost by the model, and `requests` how many reads or writes it has in flight.
    """

    transfers: Transfers
    files: Sequence[int]
    seconds: float
    requests: int
    move: Callable[[Sequence[Handle]], None]


class TransferError(Exception):
    """A task's transfer `number` failed. `outcome` is the error, or the bytes that got through."""

    def __init__(self, number: int, outcome: Exception | int) -> None:
        self.number, self.outcome = number, outcome

    @property
    def is_misaligned(self) -> bool:
        """Whether this is how a file system refuses direct I/O of this alignment."""
        return getattr(self.outcome, "errno", None) == errno.EINVAL


def repeat_counted(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts [2, 0, 3]: the owners [0, 0, 2, 2, 2] and the ranks [0, 1, 0, 1, 2]."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def timeout_seconds() -> float:
    """How long a transfer may go without an answer."""
    text = os.environ.get("GDSBATCH_TIMEOUT", _DEFAULT_TIMEOUT)
    try:
        return float(text)
    except ValueError:
        raise InputError(f"GDSBATCH_TIMEOUT must be a number of seconds, not {text!r}") from None
