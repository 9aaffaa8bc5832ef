"""Adaptation and fair shares, on simulated storage and on the disk.

A row beside a stream waits for the transfers that the storage has already been given. On tmpfs it
waits instead for the interpreter and for a core. So the quickest reads are slowed the most.
"""

import functools
import heapq
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import gdsbatch
from benchmarks.common import mapped_frames, ratios, remove, require, say, seconds, workload
from gdsbatch.cli.bench import drop_from_cache
from gdsbatch.runtime.sizes import KIB, MIB
from gdsbatch.transport import queue
from gdsbatch.transport.costs import CostModel, Pace
from gdsbatch.transport.engines import ENGINES
from gdsbatch.transport.engines.base import Buffer
from gdsbatch.transport.engines.posix import PosixEngine
from gdsbatch.transport.transfers import Handle, Task, Transfers

_BANDWIDTH = 300e6
# Each one's seconds for a request, and the requests that it works on at once.
_STORAGE = {
    "50 us, 1 at once": (50e-6, 1),
    "50 us, 64 at once": (50e-6, 64),
    "5 ms, 1 at once": (5e-3, 1),
    "5 ms, 64 at once": (5e-3, 64),
}
_DEPTHS, _GAPS = (4, 48, 128), (16 * KIB, 256 * KIB, 4 * MIB)
_SHAPE, _LIMIT = (256, 256, 1024), "128MiB"
_ROWS = [np.s_[:, row] for row in range(_SHAPE[1])]


class _Simulated(PosixEngine):
    """A request waits for a free slot, then for its latency, and then for its turn on one link."""

    def __init__(self, latency: float, slots: int) -> None:
        self._latency, self._slots, self._link = latency, [0.0] * slots, 0.0
        self._lock = threading.Lock()

    def open(self, path: Path, write: bool, aligned: bool) -> Handle:
        return Handle(os.open(path, os.O_RDONLY))

    def tasks(self, buffer: Buffer, transfers: Transfers, write: bool, pace: Pace) -> list[Task]:
        tasks = super().tasks(buffer, transfers, write, pace)
        for task in tasks:
            task.move = functools.partial(self._move, task.transfers.size.tolist(), task.move)
        return tasks

    def _move(self, sizes: list[int], move: Callable[..., None], handles: list[Handle]) -> None:
        for size in sizes:
            with self._lock:
                answered = max(time.perf_counter(), self._slots[0]) + self._latency
                due = self._link = max(self._link, answered) + size / _BANDWIDTH
                heapq.heapreplace(self._slots, due)
            time.sleep(max(due - time.perf_counter(), 0))
        move(handles)


@contextmanager
def _storage(latency: float, slots: int) -> Iterator[None]:
    with (
        mock.patch.dict(ENGINES, posix=lambda: _Simulated(latency, slots)),
        mock.patch.dict(queue._lanes, clear=True),
        mock.patch("gdsbatch.transport.pace.is_cached", return_value=False),
    ):
        yield


@contextmanager
def _scan(folder: Path) -> Iterator[tuple[Path, np.ndarray]]:
    values = np.random.default_rng(0).integers(0, 60000, _SHAPE, np.uint16)
    np.save(path := folder / "simulated.npy", values)
    yield path, values
    remove(path)


def _open(path: Path) -> Any:
    return gdsbatch.open(path, device="cpu", engine="posix", memory_limit=_LIMIT)


def _streaming_seconds(array: Any, values: np.ndarray, keys: list[Any] = _ROWS) -> float:
    last: deque[np.ndarray] = deque(maxlen=1)
    elapsed = seconds(lambda: last.extend(array.stream(keys)))
    require((gdsbatch.to_numpy(last[0]) == values[keys[-1]]).all(), "a streamed row")
    return elapsed


def _fixed_seconds(path: Path, values: np.ndarray, depth: int, gap: int) -> float:
    pace = Pace(CostModel(gap / _BANDWIDTH, _BANDWIDTH), depth)
    with mock.patch("gdsbatch.read.fetcher.measured_pace", return_value=pace), _open(path) as array:
        return _streaming_seconds(array, values)


def adaptation(folder: Path, rounds: int) -> None:
    """The best fixed setting is found first, and then alternates with the adapted one."""
    with _scan(folder) as (path, values):
        for name, model in _STORAGE.items():
            with _storage(*model):
                settings = itertools.product(_DEPTHS, _GAPS)
                tried = {each: _fixed_seconds(path, values, *each) for each in settings}
            best = min(tried, key=tried.__getitem__)
            fixed, adapted, opening = [], [], []
            for _ in range(rounds):
                with _storage(*model):
                    fixed.append(_fixed_seconds(path, values, *best))
                    start = time.perf_counter()
                    with _open(path) as array:
                        opening.append(time.perf_counter() - start)
                        adapted.append(_streaming_seconds(array, values))
            say(
                name,
                speed_against_the_best_setting=ratios(fixed, adapted),
                the_worst_setting=tried[best] / max(tried.values()),
                seconds_to_open=opening,
            )


def fairness(folder: Path, rounds: int) -> None:
    with _scan(folder) as (path, values):
        for name, model in _STORAGE.items():
            with _storage(*model), _open(path) as one, _open(path) as other:
                share(name, one, other, values, rounds)


def fairness_on_disk(folder: Path, rounds: int) -> None:
    drop_from_cache(path := workload("P", folder))
    with (
        gdsbatch.open(path, memory_limit="2GiB") as one,
        gdsbatch.open(path, memory_limit="2GiB") as other,
    ):
        share("P on disk", one, other, mapped_frames(path, "data")[:, :256].copy(), rounds)


def share(name: str, one: Any, other: Any, values: np.ndarray, rounds: int) -> None:
    apart, idle, beside = [], [], []
    _streaming_seconds(one, values, _ROWS[:1])
    with ThreadPoolExecutor(2) as pool:
        for _ in range(rounds):
            times = list(pool.map(_streaming_seconds, (one, other), (values, values)))
            apart.append(max(times) / min(times))
            idle.append(_streaming_seconds(one, values, _ROWS[:1]))
            enough = threading.Event()
            bulk = pool.submit(_stream_until, other, enough)
            time.sleep(0.3)
            beside.append(_streaming_seconds(one, values, _ROWS[:1]))
            enough.set()
            bulk.result()
    say(
        name,
        slower_stream_to_faster=apart,
        seconds_for_a_row=idle,
        times_that_beside_a_stream=ratios(beside, idle),
    )


def _stream_until(array: Any, enough: threading.Event) -> None:
    for _ in array.stream(itertools.cycle(_ROWS)):
        if enough.is_set():
            return
