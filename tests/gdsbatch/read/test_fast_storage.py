"""Streaming from memory to a GPU, which plans larger batches than other storage gets."""

import h5py
import hdf5plugin
import numpy as np
import pytest

import gdsbatch
from gdsbatch.transport.engines.base import Buffer
from tests.arrays import counts

pytestmark = pytest.mark.gpu
LIMIT = 256 << 20


@pytest.fixture(scope="module")
def values():
    return np.resize(counts(1_000_003), (220, 256, 2048))


@pytest.fixture
def staged(monkeypatch):
    """The sizes of the staging buffers that exist."""
    sizes, make, free = [], Buffer.__init__, Buffer.free
    monkeypatch.setattr(Buffer, "__init__", lambda *a, **k: sizes.append(a[2]) or make(*a, **k))
    monkeypatch.setattr(Buffer, "free", lambda buffer: sizes.remove(buffer.size) or free(buffer))
    return sizes


@pytest.mark.parametrize("codec", [{}, hdf5plugin.Bitshuffle()], ids=["plain", "bitshuffle"])
def test_large_batches_give_the_values_and_make_way_for_a_large_key(
    in_memory, values, staged, codec, monkeypatch
):
    # Otherwise bitshuffle would need a limit of gigabytes to get larger buffers.
    monkeypatch.setattr("gdsbatch.read.streamer._LARGE_STAGING_SHARE", 2)
    with h5py.File(in_memory / "a.h5", "w") as file:
        file.create_dataset("data", data=values, chunks=(1, *values.shape[1:]), **codec)
    with gdsbatch.open(in_memory / "a.h5", device="cuda", memory_limit=LIMIT) as array:
        for keys in (range(220), [np.s_[:, row : row + 4] for row in range(0, 256, 4)]):
            for key, result in zip(keys, array.stream(keys), strict=True):
                assert np.array_equal(result.get(), values[key])
        assert max(staged) > LIMIT // 32
        whole = array[...]
        assert whole.nbytes + sum(staged) <= LIMIT
        assert np.array_equal(whole.get(), values)
    assert not staged
