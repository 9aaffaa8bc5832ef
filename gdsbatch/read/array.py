"""The array that `gdsbatch.open` returns."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gdsbatch.formats.layout import Layout
from gdsbatch.formats.selection import Selection, select
from gdsbatch.read.cache.recent import recent
from gdsbatch.read.cache.routing import Router
from gdsbatch.read.counts import Counts
from gdsbatch.read.decoder import decoder_of
from gdsbatch.read.reader import Reader
from gdsbatch.read.streamer import Streamer, limit_to_read, reading_overhead
from gdsbatch.runtime.device import Array, Device, to_numpy
from gdsbatch.runtime.sizes import format_size, limit_too_small


class DiskArray(Reader):
    """An array in a file, as `gdsbatch.open` returns it.

    Index it like an h5py dataset, or `stream` many keys so that their reads are merged. Results
    are CuPy arrays on a GPU, and NumPy arrays on the CPU.

    Attributes
    ----------
    shape, dtype, ndim, nbytes
        As for a NumPy array.
    device, engine : str
        Where results are put, and what reads them.
    stats : Counts
        What has been read so far.

    Examples
    --------
    >>> with gdsbatch.open("scan.h5") as scan:
    ...     first_view, sinogram = scan[0], scan[:, 100]
    """

    def __init__(
        self,
        layout: Layout,
        device: Device,
        engine: str,
        limit: int,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        self._layout, self._device, self._limit, self._warn = layout, device, limit, warn
        self._room = limit - reading_overhead(layout, device, limit)
        self._check_fits(layout.stored.itemsize, f"reading {layout.name}")
        self._source = Streamer(layout, device, engine, limit)
        super().__init__(self._source.fetcher)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the results: the stored type, in this machine's byte order."""
        return self._layout.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def engine(self) -> str:
        """The engine that reads the bytes, or the format's library where only that can."""
        return self._layout.fallback.library if self._layout.fallback else self._fetcher.engine.name

    def __repr__(self) -> str:
        return (
            f"<gdsbatch array {self._layout.name}: {self.shape} {self.dtype}, "
            f"to {self.device} by {self.engine}>"
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Array:
        """Read one selection.

        Parameters
        ----------
        key : index
            Integers, slices, `...`, and at most one list or mask.

        Returns
        -------
        cupy.ndarray or numpy.ndarray
            A new array with the values.

        Examples
        --------
        >>> rows = scan[:, 100:108]
        """
        (array,) = self.stream([key])
        return array

    def __iter__(self) -> Iterator[Array]:
        return self.stream(range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(to_numpy(self[...]), dtype)

    def plan(self, keys: Iterable[Any]) -> Counts:
        """Count the reads that `stream(keys)` would make, without reading any data.

        Parameters
        ----------
        keys : iterable
            Keys as for indexing, such as those of `numpy.s_`.

        Returns
        -------
        Counts
            `requests`, `transfers` and `bytes_read`. For bitshuffle-LZ4 they are estimates.

        Examples
        --------
        >>> scan.plan(numpy.s_[:, row] for row in range(64)).transfers
        """
        return self._reader().plan(map(self._select, keys))

    def stream(self, keys: Iterable[Any]) -> Iterator[Array]:
        """Read many keys with merged transfers, reading ahead while the caller works.

        Parameters
        ----------
        keys : iterable
            Keys as for indexing, such as those of `numpy.s_`. It may be endless.

        Yields
        ------
        cupy.ndarray or numpy.ndarray
            `self[key]` for each key, in order.

        Examples
        --------
        >>> for sinogram in scan.stream(numpy.s_[:, row] for row in range(64)):
        ...     print(sinogram.mean())
        """
        self._fetcher.check_open()
        selections, read = map(self._select, keys), self._reader().stream
        if decoder_of(self._layout).is_needed:
            yield from recent.stream(self._layout, self._device, selections, read)
        else:
            yield from read(selections)

    def _reader(self) -> Router | Streamer:
        """Chunks that must be decoded whole may be quicker to read from the cache on disk."""
        may_cache = decoder_of(self._layout).needs_whole_chunks
        return Router(self._source, self._warn) if may_cache else self._source

    def _select(self, key: Any) -> Selection:
        selection = select(key, self.shape)
        nbytes = selection.size * self.dtype.itemsize
        self._check_fits(nbytes, f"a result of {format_size(nbytes)} from {self._layout.name}")
        return selection

    def _check_fits(self, nbytes: int, purpose: str) -> None:
        if nbytes > self._room:
            needed = limit_to_read(self._layout, self._device, nbytes)
            raise limit_too_small(self._limit, needed, purpose)
