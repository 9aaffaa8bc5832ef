"""Reads that are no longer wanted: those not begun are dropped, and stalled ones are given up."""

import threading

import numpy as np
import pytest

import gdsbatch
from gdsbatch import InputError, StorageError
from tests.events import wait_until

VALUES = np.random.default_rng(0).integers(0, 60000, (64, 128, 512), "u2")
FRAME = VALUES[0].nbytes
# Megabytes are read ahead, but staging holds only a sixteenth of the limit at once.
OPTIONS = {"device": "cpu", "engine": "posix", "memory_limit": "8MiB"}


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "a.npy", VALUES)
    return tmp_path / "a.npy"


def stalled_stream(array, gated):
    """A stream that has given its first frame, and whose reads past the middle are held up."""
    gated.holds = lambda entry: entry.offset > 33 * FRAME
    stream = array.stream(range(64))
    np.testing.assert_array_equal(next(stream), VALUES[0])
    wait_until(lambda: gated.held and all(map(gated.holds, gated.held)))
    return stream


def test_closing_a_stream_drops_the_reads_not_begun(path, gated):
    with gdsbatch.open(path, **OPTIONS) as array:
        stalled_stream(array, gated).close()
        gated.open_gate()
        np.testing.assert_array_equal(array[5], VALUES[5])
    assert array.stats.bytes_read < 42 * FRAME


def test_closing_an_array_drops_the_reads_not_begun_and_waits_for_the_rest(path, gated):
    array = gdsbatch.open(path, **OPTIONS)
    stream = stalled_stream(array, gated)
    closer = threading.Thread(target=array.close)
    closer.start()

    def is_closed():
        try:
            list(array.stream([]))
        except InputError:
            return True
        return False

    wait_until(is_closed)
    # Its buffers must outlive the reads that are filling them.
    closer.join(0.1)
    assert closer.is_alive()
    gated.open_gate()
    closer.join()
    assert array.stats.bytes_read < 42 * FRAME
    with pytest.raises(InputError, match="closed"):
        list(stream)


def test_reads_that_time_out_are_given_up_and_the_array_reads_on(path, gated, monkeypatch):
    with gdsbatch.open(path, **OPTIONS) as array:
        gated.holds = lambda entry: True
        with monkeypatch.context() as patch:
            patch.setenv("GDSBATCH_TIMEOUT", "0.2")
            with pytest.raises(StorageError, match="no answer"):
                array[3, :8]
        assert all(entry.buffer.retired for entry in gated.held)
        gated.open_gate()
        np.testing.assert_array_equal(array[4], VALUES[4])
