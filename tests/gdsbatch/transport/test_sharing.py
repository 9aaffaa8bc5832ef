"""Adapting to the storage, and sharing it: the choices and the order, but no times."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import gdsbatch
from gdsbatch.runtime.sizes import BLOCK, MIB
from gdsbatch.transport import pace, queue
from tests.arrays import noise
from tests.doubles import GatedEngine
from tests.events import wait_until


def storage(latency, slots, bandwidth):
    """The seconds that reads take together, by following each through the slots and the link."""

    def timed(count, size):
        free, link = [0.0] * slots, 0.0
        for number in range(count):
            link = max(link, free[number % slots] + latency) + size / bandwidth
            free[number % slots] = link
        return link

    return timed


@pytest.mark.parametrize("slots", [1, 8, 64])
@pytest.mark.parametrize("bandwidth", [1e8, 2e9])
def test_the_measured_pace_keeps_slow_storage_busy(slots, bandwidth):
    found = pace._measure(storage(5e-3, slots, bandwidth), 128, 16 * MIB)
    assert slots <= found.depth <= max(2 * slots, 4)
    assert found.costs.seconds_per_request == pytest.approx(5e-3 / slots, rel=0.5)
    assert found.costs.bytes_per_second == pytest.approx(bandwidth, rel=0.1)


def test_quick_storage_is_asked_once_and_keeps_the_usual_pace():
    asked = []
    assert pace._measure(lambda *each: asked.append(each) or 50e-6, 128, 16 * MIB) is None
    assert asked == [(1, BLOCK)]


class OneAtATime(GatedEngine):
    """It serves one transfer at a time, each after `delay`."""

    depth = most_in_flight = 1

    def __init__(self, delay=0.0):
        super().__init__()
        self.holds = lambda entry: time.sleep(delay)


def test_slow_requests_make_a_plan_read_through_wider_gaps(tmp_path, install_engine, monkeypatch):
    monkeypatch.setattr(pace, "_LEAST_BYTES", 0)
    monkeypatch.setattr(pace, "is_cached", lambda path: False)
    np.save(path := tmp_path / "a.npy", values := noise((40, 40, 2048)))
    with monkeypatch.context() as patch:
        patch.setattr(pace, "_SLOW", float("inf"))
        with gdsbatch.open(path, device="cpu") as array:
            assert array.plan([np.s_[:, 3]]).transfers == 40
    install_engine("posix", OneAtATime(delay=0.01))
    with gdsbatch.open(path, device="cpu") as array:
        np.testing.assert_array_equal(array[:, 3], values[:, 3])
        assert array.stats == array.plan([np.s_[:, 3]])
        assert array.stats.transfers < 5


@pytest.fixture
def held(install_engine):
    engine = install_engine("posix", OneAtATime())
    engine.holds = lambda entry: True
    yield engine
    engine.open_gate()


def read_together(engine, *reads):
    """Each begins once the one before it is in the queue. Returns the offsets as served."""
    lane = queue.lane("posix")
    with ThreadPoolExecutor(len(reads)) as pool:
        results = []
        for read in reads:
            results.append(pool.submit(read))
            wait_until(lambda: len({each.flow for each in lane._tickets}) == len(results))
        engine.open_gate()
        for each in results:
            each.result()
    return np.array([entry.offset for entry in engine.served])


def test_two_equal_reads_take_turns(tmp_path, held):
    np.save(path := tmp_path / "a.npy", noise((200, 40, 2048)))
    with gdsbatch.open(path, device="cpu") as one, gdsbatch.open(path, device="cpu") as other:
        offsets = read_together(held, lambda: one[:100, 0], lambda: other[100:, 0])
    lead = np.cumsum(np.where(offsets < 100 * 40 * 4096, 1, -1))
    assert len(lead) == 200
    assert np.abs(lead).max() <= 2


@pytest.mark.parametrize("is_one_array", [False, True])
def test_a_small_read_passes_a_long_one(tmp_path, held, is_one_array):
    np.save(path := tmp_path / "a.npy", noise((210, 40, 2048)))
    with gdsbatch.open(path, device="cpu") as one, gdsbatch.open(path, device="cpu") as other:
        other = one if is_one_array else other
        offsets = read_together(held, lambda: one[:200, :16], lambda: other[200:, 0])
    small = np.flatnonzero(offsets >= 200 * 40 * 4096)
    assert len(small) == 10
    assert small.max() < 20


def test_a_new_flow_does_not_wait_for_the_tasks_of_a_stream(tmp_path, gated):
    np.save(path := tmp_path / "a.npy", values := noise((210, 40, 2048)))
    lane, gated.holds = queue.lane("posix"), lambda entry: entry.offset < 200 * 40 * 4096
    lane.usual.depth = 4
    with gdsbatch.open(path, device="cpu") as one, gdsbatch.open(path, device="cpu") as other:
        with ThreadPoolExecutor(1) as pool, mock.patch.object(queue, "_STALLED_SECONDS", 1e9):
            long = pool.submit(lambda: one[:199, 0])
            wait_until(lambda: len(gated.held) == 4)
            np.testing.assert_array_equal(other[201:, 0], values[201:, 0])
            assert len(gated.held) == 4
            gated.open_gate()
        np.testing.assert_array_equal(long.result(), values[:199, 0])
