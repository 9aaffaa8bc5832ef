"""An open array as a Dask array. Dask is optional."""

import math
from typing import Any

from gdsbatch.formats.layout import Layout
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.lazy import lazy_module, load

dask = lazy_module("dask")
dask_array = lazy_module("dask.array")


def as_dask(array: Any, layout: Layout, chunks: Any, empty: Any, most: int, identity: Any) -> Any:
    """`empty` is of the kind that `array` returns. Chosen chunks have at most `most` bytes."""
    try:
        load(dask_array)
    except ImportError as error:
        raise InputError(
            'to_dask needs Dask. In a clone of gdsbatch, run: pip install ".[dask]"'
        ) from error
    if chunks is None:
        usual = dask.utils.parse_bytes(dask.config.get("array.chunk-size"))
        chunks = suitable_chunks(layout, min(usual, most))
    name = f"gdsbatch-{dask.base.tokenize(identity, chunks)}"
    # Dask must apply lists itself: here, as in h5py, a key may hold only one.
    return dask_array.from_array(array, chunks, name=name, asarray=False, fancy=False, meta=empty)


def suitable_chunks(layout: Layout, nbytes: int) -> tuple[int, ...]:
    """Blocks of about `nbytes` that lie together on disk, and split no compressed chunk."""
    shape = [max(extent, 1) for extent in layout.shape]
    block = [min(pair) for pair in zip(layout.chunks, shape, strict=True)]
    order, elements = layout.order or range(len(shape)), max(nbytes // layout.stored.itemsize, 1)
    if math.prod(block) <= elements:
        for axis in reversed(order):
            block[axis] = min(block[axis] * (elements // math.prod(block)), shape[axis])
    elif not layout.filters:
        for axis in order:
            block[axis] = min(max(elements * block[axis] // math.prod(block), 1), block[axis])
    return tuple(block)
