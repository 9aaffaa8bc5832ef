"""The queue that `gdsbatch.open_queue` returns: it runs a kernel and serves its reads."""

import threading
import time
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from gdsbatch.read.coalesce import Requests
from gdsbatch.read.counts import Counts
from gdsbatch.read.fetcher import Fetcher
from gdsbatch.read.ranges import fetch_to, is_fillable, is_outside, outside_error
from gdsbatch.read.reader import Reader
from gdsbatch.read.relay.board import Board, Status
from gdsbatch.read.relay.partition import confined_stream
from gdsbatch.read.relay.requester_cpu import ThreadStream
from gdsbatch.runtime import foreign
from gdsbatch.runtime.device import Device, address_of, device_of
from gdsbatch.runtime.errors import InputError, StorageError
from gdsbatch.runtime.files import File
from gdsbatch.runtime.freeing import nothing_freed

_IDLE_SECONDS = 20e-6


class RequestQueue(Reader):
    """A file that kernels read from, as `gdsbatch.open_queue` returns it.

    It runs one kernel at a time.

    Attributes
    ----------
    device : str
        Where the kernels run.
    stats : Counts
        What has been read so far.

    Examples
    --------
    >>> with gdsbatch.open_queue("links.bin") as queue:
    ...     queue.run(kernel, (4,), (256,), (nodes,))
    ...     print(queue.stats.requests)
    """

    def __init__(self, file: File, board: Board, fetcher: Fetcher) -> None:
        super().__init__(fetcher)
        self._file, self._board = file, board
        self._running = threading.Lock()
        if board.device.is_gpu:
            confined_stream(board.device)
            _warm_up(fetcher, file)

    def __repr__(self) -> str:
        engine = self._fetcher.engine.name
        return f"<gdsbatch queue for {self._file.path}, to {self.device} by {engine}>"

    def run(
        self,
        kernel: Any,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[Any] = (),
        *,
        shared_mem: int = 0,
    ) -> None:
        """Launch a kernel, and serve its requests until it ends.

        It starts after the work on the current stream. On return, every request has been read.

        Parameters
        ----------
        kernel : cupy.RawKernel or callable
            Its first parameter is a `gdsbatch::Queue`. On the CPU it is a Python function of the
            queue, the thread's number and `arguments`.
        grid, block : tuple of int
            The launch shape, as in CuPy.
        arguments : sequence
            The kernel's other arguments. Each destination must be inside one of these arrays.
        shared_mem : int
            The bytes of dynamic shared memory.

        Raises
        ------
        InputError
            If a request was out of range, or the queue was full.
        StorageError
            If a read failed or timed out.

        Examples
        --------
        >>> queue.run(kernel, (4,), (256,), (nodes,))
        """
        board, device = self._board, self._board.device
        _check_launch(device, kernel, grid, block)
        with self._running, device.current():
            self._fetcher.check_open()
            arguments = [foreign.shared(each) for each in arguments]
            board.clear()
            device.synchronize()
            # Freeing GPU memory waits for all kernels, and this kernel waits for us.
            with nothing_freed():
                if device.is_gpu:
                    stream, values = confined_stream(device), (board.argument(), *arguments)
                    with stream:
                        kernel(tuple(grid), tuple(block), values, shared_mem=shared_mem)
                else:
                    stream = ThreadStream(board, kernel, (*grid, *block), arguments)
                refusal = self._relay(stream, arguments)
            self._raise_faults(refusal)

    def _relay(self, stream: Any, arguments: Sequence[Any]) -> InputError | None:
        """Serve requests until the kernel ends. Returns the error for the first invalid one."""
        board, refusal, answered = self._board, None, 0
        try:
            arrays = [a for a in arguments if is_fillable(a) and device_of(a) == board.device]
            spans = [(address_of(array), address_of(array) + array.nbytes) for array in arrays]
            while True:
                has_ended, slots = stream.done, board.take(answered)
                if answered := len(slots):
                    refused = self._serve(slots, spans)
                    refusal = refusal or refused
                elif has_ended:
                    return refusal
                else:
                    time.sleep(_IDLE_SECONDS)
        except BaseException:
            board.stop()
            raise
        finally:
            stream.synchronize()

    def _serve(self, slots: np.ndarray, spans: list[tuple[int, int]]) -> InputError | None:
        offset, size, destination = self._board.requests[slots].T
        is_beyond, has_room = is_outside(self._file, offset, size), size == 0
        for start, end in spans:
            has_room |= (destination >= start) & (size <= end - destination)
        is_good = has_room & ~is_beyond
        requests = Requests(np.zeros(is_good.sum(), np.int64), offset[is_good], size[is_good])
        fetch_to(self._fetcher, requests, destination[is_good])
        self._board.answer(slots, np.where(is_good, Status.DONE.value, Status.BAD_RANGE.value))
        self._fetcher.tally.add(Counts(len(requests.size)))
        if is_good.all():
            return None
        first = np.argmin(is_good)
        if is_beyond[first]:
            return outside_error(self._file, "a kernel's request", offset[first], size[first])
        return InputError(
            f"a kernel asked for {size[first]} bytes at offset {offset[first]} of "
            f"{self._file.path}, but their destination is not within one of the contiguous "
            "arrays among its arguments"
        )

    def _raise_faults(self, refusal: InputError | None) -> None:
        board, path = self._board, self._file.path
        was_full, timed_out = board.faults()
        if timed_out:
            raise StorageError(
                f"a kernel had no answer from {path} in {board.timeout:g} s; timeout= sets the wait"
            )
        if was_full:
            raise InputError(
                f"a kernel had more than {board.capacity} requests in flight for {path}; "
                "capacity= sets the number"
            )
        if refusal:
            raise refusal


def _check_launch(device: Device, kernel: Any, grid: Any, block: Any) -> None:
    for name, shape in (("grid", grid), ("block", block)):
        is_shape = isinstance(shape, tuple | list) and 1 <= len(shape) <= 3
        if not is_shape or not all(isinstance(n, Integral) and int(n) > 0 for n in shape):
            raise InputError(f"{name} must be a tuple of 1 to 3 positive integers, not {shape!r}")
    if not callable(kernel) or hasattr(kernel, "attributes") != device.is_gpu:
        kind = "a cupy.RawKernel" if device.is_gpu else "a Python function"
        raise InputError(f"on {device}, a kernel must be {kind}, not {kernel!r}")


def _warm_up(fetcher: Fetcher, file: File) -> None:
    """Read once now: loading a module or registering memory would wait for a running kernel."""
    fetcher.warm_up(file)
    byte, first = fetcher.device.xp.empty(1, np.uint8), np.zeros(min(file.size, 1), np.int64)
    fetch_to(fetcher, Requests(first, first, first + 1), first + address_of(byte))
    fetcher.tally.counts = Counts()
