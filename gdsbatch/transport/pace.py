"""Finding the pace of some storage, so that transfers and their number can suit it.

Files in memory have a pace of their own. Storage that answers within a millisecond keeps its
engine's settings, and slower storage is measured. That happens when a file is opened, and not while
it is read, so that a plan holds for as long as the array is open.
"""

import logging
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gdsbatch.runtime.device import cpu_count
from gdsbatch.runtime.files import File
from gdsbatch.runtime.mounts import is_in_memory
from gdsbatch.runtime.page_cache import is_cached
from gdsbatch.runtime.sizes import BLOCK, MIB, round_down
from gdsbatch.transport.client import Client
from gdsbatch.transport.costs import CostModel, Pace
from gdsbatch.transport.engines.posix import MAPPED_FILE
from gdsbatch.transport.staging import Staging
from gdsbatch.transport.transfers import Transfers

log = logging.getLogger(__name__)

_SLOW = 1e-3
# Files smaller than this are read too quickly for measuring to be worth its time.
_LEAST_BYTES = 64 * MIB
_LATENCY_SAMPLES, _LARGE_SAMPLES = 5, 4
_LEAST_DEPTH = 4
_SECONDS_VALID = 300.0
# What one core copies from a file in memory. An eighth of the cores is left for Python, which all
# the others wait for. The kernel lets few threads fill one file at once.
_MEMORY = CostModel(seconds_per_request=1.5e-6, bytes_per_second=3e9)
_MOST_THREADS, _THREADS_FOR_ONE_FILE = 32, 6


def _memory_pace(client: Client, threads: int) -> Pace:
    """Readers and writers share it, as they share the cores."""
    pace = Pace(_MEMORY, min(cpu_count() - cpu_count() // 8, threads), is_fast=True, is_memory=True)
    return client.lane.paces.setdefault(f"{threads} threads in memory", (pace, 0.0))[0]


def assumed_pace(client: Client, path: Path, file_size: int) -> Pace:
    """The pace for our own files of this size on the storage of `path`, with nothing measured."""
    if client.engine.name != "posix" or not is_in_memory(path):
        return client.lane.usual
    is_mapped = client.write and file_size >= MAPPED_FILE
    return _memory_pace(client, _THREADS_FOR_ONE_FILE if is_mapped else _MOST_THREADS)


def measured_pace(client: Client, staging: Staging, files: Sequence[File]) -> Pace:
    """The pace of the storage that holds these files, which `client` reads."""
    lane, file = client.lane, max(files, key=lambda each: each.size)
    is_large = sum(each.size for each in files) >= _LEAST_BYTES
    samples = {files[n].path for n in (0, len(files) // 2, -1)}
    if lane.engine.name == "posix" and (
        all(map(is_in_memory, samples)) or (is_large and all(map(is_cached, samples)))
    ):
        return _memory_pace(client, _MOST_THREADS)
    if not is_large or min(file.size, staging.size) < MIB:
        return lane.usual
    known, since = lane.paces.get(file.device, (lane.usual, -_SECONDS_VALID - 1))
    # Do not measure while other transfers are in flight: any storage would seem slow.
    if (known is not lane.usual and time.monotonic() - since < _SECONDS_VALID) or lane.is_busy:
        return known
    places = random.Random()

    def timed(count: int, size: int) -> float:
        offsets = [round_down(places.randint(0, file.size - size)) for _ in range(count)]
        start = time.perf_counter()
        client.run(buffer, [file.path], Transfers.of(offsets, size, 0))
        return time.perf_counter() - start

    with staging.borrowed() as buffer:
        # Take requests to be slow, so that no two are made one after the other.
        client.pace = Pace(CostModel(1.0, lane.usual.costs.bytes_per_second), lane.engine.deepest)
        # The first transfer of all also starts a worker and loads its code.
        timed(1, BLOCK)
        largest = round_down(min(file.size, buffer.size, lane.engine.largest))
        pace = _measure(timed, lane.engine.deepest, largest) or lane.usual
    log.info("measured the storage of %s: %s", file.path, pace)
    lane.paces[file.device] = pace, time.monotonic()
    return pace


def _measure(timed: Callable[[int, int], float], deepest: int, largest: int) -> Pace | None:
    """`timed(count, size)` is the seconds that so many reads take together."""
    latency = float("inf")
    for _ in range(_LATENCY_SAMPLES):
        if (latency := min(latency, timed(1, BLOCK))) < _SLOW:
            return None
    # Requests may be served one after another, or side by side. A few show which, quickly.
    count = 16
    each = timed(count, BLOCK) / count
    if each < latency / 2:
        count = 2 * deepest
        each = min(timed(count, BLOCK) / count, each)
    seconds = timed(_LARGE_SAMPLES, largest)
    moving = max(seconds - max(latency, _LARGE_SAMPLES * each), seconds / 4)
    # Twice the requests that the storage works on at once, so that it never waits for one.
    depth = min(max(round(2 * latency / each), _LEAST_DEPTH), deepest)
    return Pace(CostModel(each, _LARGE_SAMPLES * largest / moving), depth)
