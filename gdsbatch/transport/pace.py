"""Measuring storage that is slow to answer, so that transfers and their number can suit it.

Storage that answers within a millisecond keeps its engine's own settings. It is measured when a
file is opened, and not while it is read, so that a plan holds for as long as the array is open.
"""

import logging
import random
import time
from collections.abc import Callable, Sequence

from gdsbatch.runtime.files import File
from gdsbatch.runtime.sizes import BLOCK, MIB, round_down
from gdsbatch.transport.costs import CostModel
from gdsbatch.transport.queue import Client, Pace, Transfer
from gdsbatch.transport.staging import Staging

log = logging.getLogger(__name__)

_SLOW = 1e-3
# Files smaller than this are read too quickly for measuring to be worth its time.
_LEAST_BYTES = 64 * MIB
_LATENCY_SAMPLES, _LARGE_SAMPLES = 5, 4
_LEAST_DEPTH = 4
_SECONDS_VALID = 300.0


def measured_pace(client: Client, staging: Staging, files: Sequence[File]) -> Pace:
    """The pace of the storage that holds these files, which `client` reads."""
    lane, file = client.lane, max(files, key=lambda each: each.size)
    if sum(each.size for each in files) < _LEAST_BYTES or min(file.size, staging.size) < MIB:
        return lane.usual
    known, since = lane.measured.get(file.device, (lane.usual, -_SECONDS_VALID - 1))
    # Do not measure while other transfers are in flight: any storage would seem slow.
    if (known is not lane.usual and time.monotonic() - since < _SECONDS_VALID) or lane.is_busy:
        return known
    places = random.Random()

    def timed(count: int, size: int) -> float:
        offsets = (round_down(places.randint(0, file.size - size)) for _ in range(count))
        transfers = [Transfer(file.path, offset, size, size, 0) for offset in offsets]
        start = time.perf_counter()
        client.run(buffer, transfers)
        return time.perf_counter() - start

    with staging.borrowed() as buffer:
        client.pace = Pace(lane.usual.costs, lane.engine.deepest)
        largest = round_down(min(file.size, buffer.size, lane.engine.largest))
        pace = _measure(timed, lane.engine.deepest, largest) or lane.usual
    log.info("measured the storage of %s: %s", file.path, pace)
    lane.measured[file.device] = pace, time.monotonic()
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
