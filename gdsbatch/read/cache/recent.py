"""The results of small reads of compressed arrays, kept in host memory for sliders and sweeps."""

import itertools
import os
from collections.abc import Callable, Generator, Hashable, Iterable
from contextlib import closing

import numpy as np

from gdsbatch.formats.layout import Layout
from gdsbatch.formats.selection import Selection
from gdsbatch.read.cache.tiles import identity
from gdsbatch.runtime.cache_settings import memory_limit
from gdsbatch.runtime.device import Array, Device, to_numpy
from gdsbatch.runtime.lru import LruCache

# A stream is cached only if it has at most this many keys, and takes under 1/_SHARE of the limit.
_MOST_KEYS, _SHARE = 1024, 4
# The approximate bytes that an entry takes besides its values.
_ENTRY_OVERHEAD = 1024

Read = Callable[[Iterable[Selection]], Generator[Array, None, None]]


class Recent:
    """An LRU cache of results, keyed by the array's identity and the selection."""

    def __init__(self) -> None:
        self._kept: LruCache[np.ndarray] = LruCache()

    def stream(
        self, layout: Layout, device: Device, selections: Iterable[Selection], read: Read
    ) -> Generator[Array, None, None]:
        """Yield each selection from the cache, or else from `read`.

        A long stream bypasses the cache, so that it does not evict everything else.
        """
        limit, selections, head, nbytes = memory_limit(), iter(selections), [], 0
        for selection in selections:
            head.append(selection)
            nbytes += selection.size * layout.dtype.itemsize
            if nbytes >= limit // _SHARE or len(head) > _MOST_KEYS:
                yield from read(itertools.chain(head, selections))
                return
        keys = [(identity(layout), each.shape, *(axis.key for axis in each.axes)) for each in head]
        kept = list(map(self._kept.get, keys))
        missing = (each for each, values in zip(head, kept, strict=True) if values is None)
        with closing(read(missing)) as fresh:
            for key, values in zip(keys, kept, strict=True):
                if values is None:
                    yield self._keep(key, next(fresh), limit)
                else:
                    with device.current():
                        array = device.put(values) if device.is_gpu else values.copy()
                    yield array

    def _keep(self, key: tuple[Hashable, ...], array: Array, limit: int) -> Array:
        values = array.copy() if isinstance(array, np.ndarray) else to_numpy(array)
        size = values.nbytes + _ENTRY_OVERHEAD + len(repr(key))
        self._kept.put(key, values, limit=limit, size=size)
        return array


recent = Recent()
# A forked child may have inherited its lock held.
os.register_at_fork(after_in_child=lambda: Recent.__init__(recent))
