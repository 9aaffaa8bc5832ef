"""Reading from storage as fast as memory, with tmpfs in the place of an array of NVMe drives."""

import ctypes
import functools
import itertools
import statistics
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import gdsbatch
from benchmarks.common import in_memory, mapped_frames, ratios, require, say, seconds, workload
from benchmarks.compressed import as_chunks
from benchmarks.queueing import share
from gdsbatch.runtime.device import CPU, choose_device, cpu_count
from gdsbatch.runtime.sizes import MIB
from gdsbatch.transport import queue
from gdsbatch.transport.client import Client
from gdsbatch.transport.engines import ENGINES
from gdsbatch.transport.engines.base import Buffer
from gdsbatch.transport.engines.cufile import CufileEngine, bindings
from gdsbatch.transport.transfers import Transfers

_PATCHES, _SMALL_READS = 4000, 1000


def _timed(results: Callable[[], Iterable[Any]], last: np.ndarray) -> float:
    kept: deque[Any] = deque(maxlen=1)
    elapsed = seconds(lambda: (kept.extend(results()), choose_device("cuda").synchronize()))
    require((kept[0].get() == last).all(), "the last result")
    return elapsed


def _streamed(path: Path, keys: list[Any], last: np.ndarray, limit: str | None) -> float:
    with gdsbatch.open(path, memory_limit=limit) as frames:
        return _timed(functools.partial(frames.stream, keys), last)


def _by_kvikio(path: Path, frames: np.memmap, target: Any) -> float:
    """One `pread` of all the frames, by a thread for each core."""
    import kvikio
    import kvikio.defaults

    settings = {"num_threads": cpu_count(), "compat_mode": kvikio.CompatMode.ON}
    with kvikio.defaults.set(settings), kvikio.CuFile(path) as file:
        file.pread(target[:64], file_offset=frames.offset).get()

        def read() -> Iterable[Any]:
            file.pread(target, file_offset=frames.offset).get()
            return [target[-1]]

        return _timed(read, frames[-1])


def streams(folder: Path, rounds: int) -> None:
    path = workload("P", in_memory(folder))
    frames = mapped_frames(path, "data")
    rows = [np.s_[:, row] for row in range(frames.shape[1])]
    cases = {
        "M-frames": (list(range(len(frames))), None),
        "M-rows, 8 GiB limit": (rows, "8GiB"),
        "M-rows, 2 GiB limit": (rows, "2GiB"),
    }
    target = choose_device("cuda").xp.empty(frames.shape, frames.dtype)
    for name, (keys, limit) in cases.items():
        ours = functools.partial(_streamed, path, keys, frames[keys[-1]], limit)
        times = [(ours(), _by_kvikio(path, frames, target)) for _ in range(rounds + 1)][1:]
        rates, theirs = (
            [frames.nbytes / t / 1e9 for t in each] for each in zip(*times, strict=True)
        )
        say(name, GB_a_second=rates, KvikIO=theirs, against_KvikIO=ratios(rates, theirs))


def patches(folder: Path, rounds: int) -> None:
    """Both readers keep their mapping, and have been through other patches before."""
    path, put = workload("P", in_memory(folder)), choose_device("cuda").xp.asarray
    frames, random = np.asarray(mapped_frames(path, "data")), np.random.default_rng(0)

    def rates(array: Any) -> list[float]:
        corners = random.integers(0, np.subtract(frames.shape, 64), (_PATCHES, 3)).tolist()
        keys = [tuple(slice(n, n + 64) for n in corner) for corner in corners]
        by_memmap = (put(np.ascontiguousarray(frames[key])) for key in keys)
        readers = (
            lambda: array.stream(keys),
            lambda: map(array.__getitem__, keys),
            lambda: by_memmap,
        )
        return [_PATCHES / _timed(read, frames[keys[-1]]) for read in readers]

    def milliseconds(array: Any) -> float:
        keys = list(map(tuple, random.integers(0, frames.shape[:2], (_SMALL_READS, 2)).tolist()))
        require((array[keys[0]].get() == frames[keys[0]]).all(), "a small read")
        return 1e3 * statistics.median(seconds(lambda k=key: array[k]) for key in keys)

    with gdsbatch.open(path) as array:
        *ours, theirs = map(list, zip(*[rates(array) for _ in range(rounds + 1)][1:], strict=True))
        for name, each in zip(("M-patches", "The same, indexed one by one"), ours, strict=True):
            say(name, a_second=each, memmap=theirs, times_memmap=ratios(each, theirs))
        say("One read of 4 KiB", ms=[milliseconds(array) for _ in range(rounds)])


def bitshuffle(folder: Path, rounds: int) -> None:
    plain = workload("P at 100 counts", in_memory(folder))
    packed, frames = as_chunks(plain, "bitshuffle-LZ4"), mapped_frames(plain, "data")
    cases = {
        "frames": list(range(len(frames))),
        "eight rows": [np.s_[:, row : row + 8] for row in range(0, frames.shape[1], 8)],
    }
    for name, keys in cases.items():
        times = [_streamed(packed, keys, frames[keys[-1]], "8GiB") for _ in range(rounds + 1)][1:]
        rates = [frames.nbytes / each / 1e9 for each in times]
        say(f"Bitshuffle-LZ4 at 100 counts, by {name}", GB_a_second_of_output=rates)


def fairness(folder: Path, rounds: int) -> None:
    path = workload("P", in_memory(folder))
    with (
        gdsbatch.open(path, memory_limit="2GiB") as one,
        gdsbatch.open(path, memory_limit="2GiB") as other,
    ):
        share("P on tmpfs", one, other, mapped_frames(path, "data")[:, :256].copy(), rounds)


class _InstantCufile:
    """A cuFile whose batches end as soon as they are submitted, and move nothing."""

    def __init__(self) -> None:
        for name in ("io_params_dtype", "io_events_dtype", "descr_dtype"):
            setattr(self, name, getattr(bindings, name))
        self.submitted: list[int] = []
        self._events: list[np.ndarray] = []

    def handle_register(self, _: int) -> int:
        return 1

    def handle_deregister(self, _: int) -> None:
        pass

    def batch_io_set_up(self, count: int) -> int:
        self._events.append(events := np.zeros(count, self.io_events_dtype))
        events["status"], events["ret"] = 16, MIB
        return next(n for n, each in enumerate(self._events) if each is events)

    def batch_io_submit(self, batch: int, count: int, entries: int, _: int) -> None:
        given = ctypes.string_at(entries, count * self.io_params_dtype.itemsize)
        self._events[batch]["cookie"][:count] = np.frombuffer(given, self.io_params_dtype)["cookie"]
        self.submitted.append(count)

    def batch_io_get_status(self, batch: int, _: int, count: int, events: int, wait: int) -> None:
        ctypes.memmove(events, self._events[batch].tobytes(), self._events[batch].nbytes)


def transfers_a_second(folder: Path, rounds: int) -> None:
    """Eight threads keep asking for a staging buffer's worth, as a reader's do."""
    (path := folder / "empty").touch()
    library, buffer = _InstantCufile(), Buffer(CPU, 32 * MIB)
    transfers = Transfers.of(np.arange(32) * MIB, MIB, np.arange(32) * MIB)
    with (
        mock.patch.dict(ENGINES, cufile=lambda: CufileEngine(library)),
        mock.patch.dict(queue._lanes, clear=True),
        closing(Client("cufile", write=False)) as client,
        ThreadPoolExecutor(8) as pool,
    ):

        def ask(_: object) -> None:
            for _ in itertools.repeat(None, 200):
                client.run(buffer, [path], transfers)

        times = [seconds(lambda: list(pool.map(ask, range(8)))) for _ in range(rounds)]
    path.unlink()
    require(sum(library.submitted) == rounds * 8 * 200 * 32, "the number of transfers")
    say("M-queue", transfers_a_second=[8 * 200 * 32 / each for each in times])
