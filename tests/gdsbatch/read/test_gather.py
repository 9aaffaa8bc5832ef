"""Patches of a file in memory, which are gathered line by line."""

import itertools
import os
import threading

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gdsbatch
from gdsbatch import StorageError, to_numpy
from tests.arrays import noise

VALUES = noise((70, 50, 1000))


def index(extent, longest):
    def span(first, length, step):
        return slice(first, first + length, step)

    places, steps = st.integers(0, extent - 1), st.sampled_from([1, 1, 1, 3, -1])
    return places | st.just(slice(None)) | st.builds(span, places, st.integers(0, longest), steps)


@pytest.fixture(params=[None, (1, 50, 1000), (8, 50, 1000), (8, 25, 1000)])
def path(request, in_memory):
    with h5py.File(in_memory / "a.h5", "w") as file:
        data = file.create_dataset("data", VALUES.shape, VALUES.dtype, chunks=request.param)
        # Chunks then lie in the file out of order.
        data[40:], data[:40] = VALUES[40:], VALUES[:40]
    return in_memory / "a.h5"


@pytest.mark.gpu_quick
@settings(max_examples=15)
@given(keys=st.lists(st.tuples(index(70, 70), index(50, 50), index(1000, 99)), max_size=6))
def test_any_boxes_equal_numpy(path, device, keys):
    with gdsbatch.open(path, device=device) as array:
        for key, streamed in zip(keys * 2, array.stream(keys * 2), strict=True):
            for values in (streamed, array[key]):
                np.testing.assert_array_equal(to_numpy(values), VALUES[key], strict=True)


@pytest.mark.parametrize("mode", ["rb", "r+b"], ids=["with a lease", "without"])
def test_patches_cost_only_their_own_bytes(in_memory, device, mode):
    np.save(path := in_memory / "a.npy", VALUES)
    corners = np.random.default_rng(0).integers(0, (30, 10, 960), (90, 3))
    keys = [tuple(slice(n, n + 40) for n in corner) for corner in corners]
    with open(path, mode), gdsbatch.open(path, device=device) as array:
        patches = list(map(to_numpy, array.stream(keys)))
        np.testing.assert_array_equal(patches, [VALUES[key] for key in keys])
        assert array.stats == array.plan(keys)
        assert array.stats.bytes_read == 90 * 40**3 * 2


@pytest.mark.parametrize("lost", [10, 300_000])
def test_a_file_that_shrinks_is_an_error_and_not_a_crash(in_memory, device, lost):
    np.save(path := in_memory / "a.npy", VALUES)
    key = np.s_[-9:, -9:, -40:]
    with gdsbatch.open(path, device=device) as array:
        os.truncate(path, path.stat().st_size - lost)
        for read in (lambda: array[key], lambda: list(array.stream([key]))):
            with pytest.raises(StorageError, match=r"a\.npy: .*cut short"):
                read()


def test_a_file_that_shrinks_while_patches_are_copied(in_memory):
    keys = itertools.repeat(np.s_[:, :, -40:])
    for _ in range(10):
        np.save(path := in_memory / "a.npy", VALUES)
        with gdsbatch.open(path, device="cpu", memory_limit="8MiB") as array:
            patches, cutter = array.stream(keys), threading.Timer(0.01, os.truncate, (path, 0))
            cutter.start()
            with pytest.raises(StorageError, match="cut short"):
                for patch in patches:
                    assert np.array_equal(patch[-1], VALUES[-1, :, -40:])
            cutter.join()
