"""Arrays, files and keys for the tests of reading."""

import os
import resource
from contextlib import contextmanager

import h5py
import numpy as np
from hypothesis import strategies as st

import gdsbatch
from gdsbatch import to_numpy

TYPES = [
    "u1",
    "i1",
    "<u2",
    ">i2",
    ">f2",
    "<i4",
    ">u4",
    "<f4",
    ">f4",
    ">f8",
    "<i8",
    ">c8",
    "<c16",
    "?",
]


def noise(shape, dtype="u2"):
    values = np.random.default_rng(0).integers(0, 60000, shape)
    return (values % 2 if dtype == "?" else values).astype(dtype)


def stored(path, values, file=None, **options):
    with h5py.File(path, "w", **(file or {})) as hdf5:
        hdf5.create_dataset("data", data=values, **options)
    return path


@contextmanager
def few_open_files(spare):
    """Lets the process open only this many more files."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + spare, limits[1])
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@st.composite
def keys(draw, shape):
    items = [draw(st.integers(-n, n - 1) | st.slices(n) | st.just(slice(None))) for n in shape]
    if draw(st.booleans()):
        axis = draw(st.integers(0, len(shape) - 1))
        items[axis] = draw(st.lists(st.integers(0, shape[axis] - 1), min_size=1, max_size=9))
    return tuple(items)


def orthogonally(values, key):
    """Index as h5py does, where a list keeps its axis in place."""
    for axis, item in reversed(list(enumerate(key))):
        values = values[(slice(None),) * axis + (item,)]
    return values


def counts(shape, dtype="u2", seed=0):
    """Stretches of zeros, of a repeated pattern, of low counts and of pure noise."""
    random = np.random.default_rng(seed)
    size = int(np.prod(shape))
    kinds = [0, np.arange(size) % 37, random.poisson(9, size), random.integers(0, 60000, size)]
    values = np.choose(np.resize(random.integers(0, 4, 9).repeat(size // 9 + 1), size), kinds)
    return (values % 2 if dtype == "?" else values).astype(dtype).reshape(shape)


def check_keys(path, wanted, **options):
    with h5py.File(path) as file:
        whole = file["data"][...]
    with gdsbatch.open(path, **options) as array:
        assert array.engine != "h5py"
        for key, got in zip(wanted, array.stream(wanted), strict=True):
            expected = np.asarray(orthogonally(whole, key), array.dtype)
            assert (got.shape, to_numpy(got).tobytes()) == (expected.shape, expected.tobytes())
        return array.stats


def with_chunk(path, values, codec, change):
    """A file whose frame 2 is stored as `change` of its right bytes."""
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("data", data=values, chunks=(1, *values.shape[1:]), **codec)
        mask, chunk = dataset.id.read_direct_chunk((2, 0, 0))
        assert mask == 0
        dataset.id.write_direct_chunk((2, 0, 0), bytes(change(bytearray(chunk))))
    return path
