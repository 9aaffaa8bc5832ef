"""The array that `gdsbatch.open` returns."""

import functools
import math
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from numbers import Integral
from typing import Any, Self

import numpy as np

from gdsbatch.formats.layout import Layout
from gdsbatch.formats.selection import Selection, select
from gdsbatch.read.cache.recent import recent
from gdsbatch.read.cache.routing import Router
from gdsbatch.read.counts import Counts
from gdsbatch.read.dask_chunks import as_dask
from gdsbatch.read.decoder import decoder_of
from gdsbatch.read.fetcher import Fetcher
from gdsbatch.read.origin import Origin, fingerprint
from gdsbatch.read.reader import Reader
from gdsbatch.read.stacking import groups_of, stacked
from gdsbatch.read.streamer import Streamer, limit_to_read, reading_overhead
from gdsbatch.runtime import forking
from gdsbatch.runtime.device import Array, Device, choose_device, cpu_count, to_numpy
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.sizes import format_size, limit_too_small
from gdsbatch.runtime.tracebacks import warn_user


class _Source(Reader):
    """An array's open files, threads and staging memory. They belong to one process."""

    def __init__(self, layout: Layout, device: Device, engine: str, limit: int) -> None:
        self._settings = layout, device, engine, limit
        self.layout, self.target, self._limit = layout, device, limit
        self.room = limit - reading_overhead(layout, device, limit)
        self.check_fits(1, f"reading {layout.name}")
        self.streamer = Streamer(*self._settings)
        super().__init__(self.streamer.fetcher)

    def close(self) -> None:
        super().close()
        self.streamer.unmap()

    def check_fits(self, elements: int, purpose: str = "") -> None:
        if (nbytes := elements * self.layout.stored.itemsize) > self.room:
            purpose = purpose or f"a result of {format_size(nbytes)} from {self.layout.name}"
            needed = limit_to_read(self.layout, self.target, nbytes)
            raise limit_too_small(self._limit, needed, purpose)

    def leave_to_parent(self) -> None:
        self._close.detach()
        forking.set_aside(self)

    def for_child(self) -> "_Source":
        if self.target.is_gpu:
            raise InputError(
                f"{self.layout.name} was opened on {self.target}, and CUDA cannot be used in a "
                'forked process: open it with `device="cpu"`, or start workers with "spawn"'
            )
        return _Source(*self._settings)


def _each(keys: Iterable[Any]) -> Iterator[Any]:
    try:
        return iter(keys)
    except TypeError:
        raise InputError(f"give a list of keys, such as [{keys!r}], not one key") from None


def _unpickled(origin: Origin, expected: str) -> _Source:
    layout, device = origin.layout(expected), choose_device(origin.device)
    return _Source(layout, device, origin.engine, device.memory_limit(origin.memory_limit))


class DiskArray:
    """An array in a file, as `gdsbatch.open` returns it.

    Index it like an h5py dataset, or `stream` many keys so that their reads are merged. Results
    are CuPy arrays on a GPU, and NumPy arrays on the CPU.

    It can be pickled, by its path and options, and read in other processes. A forked process can
    read only on the CPU.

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
        warn: Callable[[str], None] = warn_user,
        origin: Origin | None = None,
    ) -> None:
        self._begin(layout.name, layout.shape, layout.dtype, origin, warn)
        self._opened: _Source | None = _Source(layout, device, engine, limit)
        self._fingerprint = functools.partial(fingerprint, layout)

    def _begin(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: np.dtype,
        origin: Origin | None,
        warn: Callable[[str], None] = warn_user,
    ) -> None:
        self._name, self._shape, self._dtype = name, shape, dtype
        self._origin, self._warn = origin, warn
        self._opened = None
        self._is_closed, self._opening = False, threading.Lock()
        forking.in_child(self, DiskArray._after_fork)

    def __getstate__(self) -> tuple[Any, ...]:
        self._check_open()
        if not self._origin:
            raise TypeError("only an array from gdsbatch.open can be pickled")
        return self._name, self._shape, self._dtype, self._origin, self._fingerprint()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        # The file is opened at first use. An error here would kill a pool's worker unreported.
        name, shape, dtype, origin, expected = state
        self._begin(name, shape, dtype, origin)
        self._open: Callable[[], _Source] = functools.partial(_unpickled, origin, expected)
        self._fingerprint = functools.partial(str, expected)

    def _after_fork(self) -> None:
        self._opening = threading.Lock()
        if inherited := self._opened:
            inherited.leave_to_parent()
            self._opened, self._open = None, inherited.for_child

    @property
    def _source(self) -> _Source:
        if not self._opened:
            with self._opening:
                self._check_open()
                self._opened = self._opened or self._open()
        return self._opened

    @property
    def _fetcher(self) -> Fetcher:
        return self._source.streamer.fetcher

    def _check_open(self) -> None:
        if self._is_closed:
            raise InputError(f"{self._name} has been closed")

    def close(self) -> None:
        """Cancel reads that have not begun, free the staging memory and close the files."""
        with self._opening:
            self._is_closed = True
        if self._opened:
            self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the results: the stored type, in this machine's byte order."""
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def device(self) -> str:
        """Where results are put: "cpu" or "cuda:N"."""
        return self._source.device

    @property
    def engine(self) -> str:
        """The engine that reads the bytes, or the format's library where only that can."""
        fallback = self._source.layout.fallback
        return fallback.library if fallback else self._fetcher.engine.name

    @property
    def stats(self) -> Counts:
        """What this process has read so far: `requests`, `transfers`, `bytes_read` and more."""
        return self._opened.stats if self._opened else Counts()

    def __repr__(self) -> str:
        route = f", to {self.device} by {self.engine}" if self._opened else ""
        return f"<gdsbatch array {self._name}: {self.shape} {self.dtype}{route}>"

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
        selection = self._select(key)
        if (array := self._source.streamer.read_at_once(selection)) is None:
            (array,) = self._read([selection])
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
        return self._reader().plan(map(self._select, _each(keys)))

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
        return forking.in_this_process(self._read(map(self._select, _each(keys))))

    def batches(self, keys: Iterable[Any], size: int) -> Iterator[Array]:
        """Read keys that give one shape, and stack them `size` at a time, reading ahead.

        Parameters
        ----------
        keys : iterable
            Keys as for indexing, such as those of `numpy.s_`. It may be endless.
        size : int
            The keys in a batch. The last batch has fewer, if no more are left.

        Yields
        ------
        cupy.ndarray or numpy.ndarray
            A new contiguous array, whose first axis counts the keys.

        Examples
        --------
        >>> for frames in scan.batches(numpy.random.permutation(len(scan)), 32):
        ...     print(frames.shape)
        """
        if not isinstance(size, Integral) or int(size) < 1:
            raise InputError(f"the size of a batch must be a whole number from 1, not {size!r}")
        source, selections = self._source, (select(key, self.shape) for key in _each(keys))
        groups = groups_of(selections, int(size), source.check_fits)
        room = source.room // self.dtype.itemsize
        return forking.in_this_process(stacked(groups, self._read, self.shape, room))

    def to_dask(self, chunks: Any = None) -> Any:
        """Make a Dask array that reads from this one, which must stay open until it is computed.

        Parameters
        ----------
        chunks : optional
            As for `dask.array.from_array`. By default, blocks that lie together on disk, split no
            compressed chunk, and fit both Dask's `array.chunk-size` and the memory limit.

        Returns
        -------
        dask.array.Array
            Its chunks are CuPy arrays on a GPU, and NumPy arrays on the CPU.

        Examples
        --------
        >>> mean_frame = scan.to_dask().mean(axis=0).compute()
        """
        source = self._source
        with source.target.current():
            empty = source.target.xp.empty((0,) * self.ndim, self.dtype)
        # Dask reads a chunk on each core at once.
        most = source.room // cpu_count()
        return as_dask(self, source.layout, chunks, empty, most, self.__getstate__())

    def _read(self, selections: Iterable[Selection]) -> Generator[Array, None, None]:
        self._check_open()
        source, read = self._source, self._reader().stream
        if decoder_of(source.layout).is_needed:
            yield from recent.stream(source.layout, source.target, selections, read)
        else:
            yield from read(selections)

    def _reader(self) -> Router | Streamer:
        """Chunks that must be decoded whole may be quicker to read from the cache on disk."""
        streamer = self._source.streamer
        may_cache = decoder_of(streamer.layout).needs_whole_chunks
        return Router(streamer, self._warn) if may_cache else streamer

    def _select(self, key: Any) -> Selection:
        selection = select(key, self.shape)
        self._source.check_fits(selection.size)
        return selection
