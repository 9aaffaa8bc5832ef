"""Arrays, files and keys for the tests of reading."""

import h5py
import numpy as np
from hypothesis import strategies as st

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
