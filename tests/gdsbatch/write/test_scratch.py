"""The file that holds a solver's arrays."""

import time
from contextlib import closing

import numpy as np
import pytest

from gdsbatch import StorageError, to_numpy
from gdsbatch.runtime.mounts import is_in_memory
from gdsbatch.runtime.page_cache import is_cached
from gdsbatch.toolkit import MIB, Record, ScratchFile, choose_device
from gdsbatch.transport.client import Client

RECORD = Record((3, 1000), "float32")


def store(file, on, offsets, values):
    with file.writing(offsets, RECORD) as records:
        records[...] = on.put(values)


def test_records_come_back_and_stay_out_of_the_page_cache(tmp_path, device):
    if is_in_memory(tmp_path):
        pytest.skip("a folder in memory is always cached")
    on, path, random = choose_device(device), tmp_path / "a.scratch", np.random.default_rng(0)
    values = random.random((8, 64, *RECORD.shape), np.float32)
    offsets = random.permutation(512).reshape(8, 64) * RECORD.stride
    with closing(ScratchFile(path, 512 * RECORD.stride, on, "posix", MIB)) as file:
        for batch in zip(offsets, values, strict=True):
            store(file, on, *batch)
        read = [to_numpy(each).copy() for each in file.reading(offsets[::-1, ::-1], RECORD)]
    np.testing.assert_array_equal(read, values[::-1, ::-1])
    assert not is_cached(path)


def test_a_read_sees_the_last_write_however_slow_the_writes_are(tmp_path, device, monkeypatch):
    def slow(client, *arguments):
        time.sleep(next(delays) * client.write)
        run(client, *arguments)

    on, random, run = choose_device(device), np.random.default_rng(0), Client.run
    delays, expected = iter(0.004 * random.random(1000)), np.zeros((13, *RECORD.shape), np.float32)
    monkeypatch.setattr(Client, "run", slow)
    with closing(ScratchFile(tmp_path / "a", 12 * RECORD.stride, on, "posix", MIB)) as file:
        for _ in range(20):
            for _ in range(3):
                numbers = random.permutation(12)[:4]
                expected[numbers] = random.random((4, *RECORD.shape))
                store(file, on, numbers * RECORD.stride, expected[numbers])
            # Number -1 asks for zeros.
            batches = random.integers(-1, 12, (3, 2))
            read = file.reading(batches * RECORD.stride, RECORD)
            for numbers, records in zip(batches, read, strict=True):
                np.testing.assert_array_equal(to_numpy(records), expected[numbers])


def test_after_a_failed_write_nothing_is_read_or_flushed(tmp_path, monkeypatch):
    def full(*_):
        raise StorageError("the disk is full")

    on, offsets = choose_device("cpu"), np.array([0])
    with closing(ScratchFile(tmp_path / "a", RECORD.stride, on, "posix", MIB)) as file:
        with monkeypatch.context() as patch:
            patch.setattr(Client, "run", full)
            store(file, on, offsets, np.ones(RECORD.shape))
        for call in (file.flush, lambda: next(file.reading([offsets], RECORD)), file.flush):
            with pytest.raises(StorageError, match="full"):
                call()
