"""Batches, Dask arrays, and the manual's recipes."""

import itertools
import pickle
import re
import sys
from pathlib import Path

import dask
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gdsbatch
from gdsbatch import to_numpy
from gdsbatch.read.streamer import Streamer
from tests.arrays import keys, noise, orthogonally, stored
from tests.commands import refusal

VALUES = noise((20, 18, 24))
STORAGE = {
    "plain": {},
    "chunked": {"chunks": (3, 5, 7)},
    "gzip": {"chunks": (3, 18, 12), "compression": "gzip"},
    "bitshuffle": {"chunks": (1, 18, 24), **hdf5plugin.Bitshuffle()},
    "by h5py": {"scaleoffset": 0},
}


@pytest.fixture
def array(tmp_path, device):
    with gdsbatch.open(stored(tmp_path / "a.h5", VALUES), device=device) as opened:
        yield opened


@st.composite
def moved_keys(draw):
    """Keys of one shape: a key, shifted along some of its axes."""
    base, moving = draw(keys((9, 9, 9))), draw(st.sets(st.integers(0, 2)))

    def shifted(item, by):
        indices = np.arange(9)[item] + by
        if not isinstance(item, slice):
            return indices.tolist()
        if not len(indices):
            return slice(0)
        stop = indices[-1] + np.sign(item.step or 1)
        return slice(indices[0], None if stop < 0 else stop, item.step)

    return [
        tuple(shifted(item, draw(st.integers(0, 9 * (n in moving)))) for n, item in enumerate(base))
        for _ in range(draw(st.integers(0, 7)))
    ]


@pytest.mark.parametrize("storage", STORAGE)
@settings(max_examples=20)
@given(wanted=moved_keys(), size=st.integers(1, 5))
def test_batches_are_the_keys_stacked(tmp_path, device, storage, wanted, size):
    path = stored(tmp_path / "a.h5", VALUES, **STORAGE[storage])
    with gdsbatch.open(path, device=device) as array:
        batches = list(array.batches(wanted, size))
    for start, batch in zip(range(0, len(wanted), size), batches, strict=True):
        expected = np.stack([orthogonally(VALUES, key) for key in wanted[start : start + size]])
        np.testing.assert_array_equal(to_numpy(batch), expected, strict=True)
        assert batch.flags.c_contiguous


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_batch_of_shuffled_planes_is_one_selection(array, monkeypatch, axis):
    taken, stream = [], Streamer.stream
    monkeypatch.setattr(
        Streamer, "stream", lambda self, given: stream(self, (taken.append(s) or s for s in given))
    )
    order = np.random.default_rng(0).permutation(18)
    batches = array.batches([(*[slice(None)] * axis, n) for n in order], 6)
    got = np.concatenate([to_numpy(batch) for batch in batches])
    np.testing.assert_array_equal(got, np.moveaxis(VALUES, axis, 0)[order])
    assert len(taken) == 3


def test_endless_keys_under_a_limit(tmp_path, device, monkeypatch):
    monkeypatch.setattr("gdsbatch.read.stacking._COPIED_TOGETHER", 2000)
    patches = [np.s_[n : n + 8, n : n + 8, :6] for n in range(5)]
    path = stored(tmp_path / "a.h5", VALUES)
    with gdsbatch.open(path, device=device, memory_limit="64KiB") as array:
        for batch in itertools.islice(array.batches(itertools.cycle(patches), 5), 30):
            np.testing.assert_array_equal(to_numpy(batch), [VALUES[key] for key in patches])
        with refusal("--memory-limit"):
            next(array.batches(itertools.cycle(patches), 10**12))


def test_unequal_keys_and_bad_sizes_are_refused(array):
    with refusal(r"key 2 gives shape \(20, 24\), but the first gives \(18, 24\)"):
        list(array.batches([0, 1, np.s_[:, 0]], 2))
    for size in (0, -1, 2.5, "4", None):
        with refusal("size of a batch"):
            array.batches([0], size)


def test_a_dask_array_computes_the_same_values(array):
    with dask.config.set({"array.chunk-size": 3 * VALUES[0].nbytes}):
        lazy = array.to_dask()
    assert (lazy.chunksize, array.stats.requests) == ((3, 18, 24), 0)
    for work in (
        lambda a: a.sum(axis=0),
        lambda a: a[::-2, None, 5],
        lambda a: a[[7, 1, 1]][:, :, [3, 0]],
    ):
        np.testing.assert_array_equal(to_numpy(work(lazy).compute()), work(VALUES))
    sinograms = pickle.loads(pickle.dumps(array.to_dask((-1, 4, -1))))
    assert sinograms.chunksize == (20, 4, 24)
    np.testing.assert_array_equal(to_numpy(sinograms.compute()), VALUES)


@pytest.mark.parametrize(
    ("storage", "nbytes", "expected"),
    [
        ("plain", 10**6, (20, 18, 24)),
        ("plain", 200, (1, 4, 24)),
        ("gzip", 200, (3, 18, 12)),
        ("gzip", 7000, (6, 18, 24)),
        ("chunked", 1500, (3, 10, 24)),
        ("fortran", 1500, (20, 18, 2)),
    ],
)
def test_dasks_chunks_follow_the_storage(tmp_path, storage, nbytes, expected):
    if storage == "fortran":
        np.save(path := tmp_path / "a.npy", np.asfortranarray(VALUES))
    else:
        path = stored(tmp_path / "a.h5", VALUES, **STORAGE[storage])
    with gdsbatch.open(path, device="cpu") as array, dask.config.set({"array.chunk-size": nbytes}):
        assert array.to_dask().chunksize == expected


def test_dask_tells_two_arrays_of_one_file_apart(tmp_path):
    VALUES.tofile(path := tmp_path / "a.raw")
    options = {"raw_shape": VALUES.shape, "device": "cpu"}
    little, big = (gdsbatch.open(path, raw_dtype=each, **options) for each in ("<u2", ">u2"))
    with little, big:
        got = (little.to_dask() ^ big.to_dask()).compute()
    np.testing.assert_array_equal(got, VALUES ^ VALUES.byteswap())


def test_without_dask_the_refusal_names_the_extra(array, monkeypatch):
    monkeypatch.setitem(sys.modules, "dask.array", None)
    with refusal(r'pip install "\.\[dask\]"'):
        array.to_dask()


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_the_manuals_recipes(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    page = Path(__file__).parents[3] / "docs" / "loading.md"
    stored(tmp_path / "scan.h5", VALUES)
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, names)
    assert sorted(torch.cat(list(names["loader"])).tolist()) == sorted(VALUES.tolist())
    z, y, x = names["corners"][-1]
    assert len(names["batch"]) == 4
    np.testing.assert_array_equal(to_numpy(names["batch"][-1]), VALUES[z:, y:, x:][:16, :16, :16])
    np.testing.assert_allclose(names["mean_frame"], VALUES.mean(axis=0))
    assert isinstance(names["image"], torch.Tensor)
