"""Choosing, window by window, between an array's compressed chunks and their decoded tiles."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing

import numpy as np

from gdsbatch.formats.layout import Layout
from gdsbatch.formats.selection import Selection
from gdsbatch.read.cache.tiles import Tiles
from gdsbatch.read.counts import Counts
from gdsbatch.read.slab import column_of
from gdsbatch.read.streamer import Streamer, counts_of
from gdsbatch.read.window import Window
from gdsbatch.runtime.cache_settings import disk_folder, disk_limit
from gdsbatch.runtime.device import Array
from gdsbatch.runtime.errors import Error, StorageError, cause
from gdsbatch.runtime.sizes import MIB

# Smaller files are soon decoded again, so they are cached only for a stream that would do so.
_WORTH_KEEPING = 16 * MIB


class Router:
    """One stream of an array whose chunks are decoded whole. `warn` hears if the cache fails it."""

    def __init__(self, source: Streamer, warn: Callable[[str], None]) -> None:
        self._source, self._warn = source, warn
        self._is_usable = disk_limit() > 0 and bool(source.layout.shape)
        self._tiles = Tiles.existing(source) if self._is_usable else None
        # The tiles of the current run of windows, and how many such runs there have been.
        self._ready: set[int] = set()
        self._runs = 0

    def stream(self, selections: Iterable[Selection]) -> Generator[Array, None, None]:
        for run, windows in itertools.groupby(self._source.windows(selections), self._run_of):
            if run:
                windows = yield from self._from_tiles(next(windows), windows)
            yield from self._source.read(windows)

    def plan(self, selections: Iterable[Selection]) -> Counts:
        runs = itertools.groupby(self._source.windows(selections), self._run_of)
        planned = (self._plan_tiles(windows) if run else windows for run, windows in runs)
        return counts_of(itertools.chain.from_iterable(planned))

    def _plan_tiles(self, windows: Iterator[Window]) -> Iterator[Window]:
        source, tiles, first = self._source, self._tiles, next(windows)
        assert tiles
        self._ready |= tiles.stored().keys()
        yield from tiles.windows_to_fill(tiles.under(first) - self._ready)
        self._ready |= tiles.under(first)
        tiled = tiles.layout(dict.fromkeys(self._ready, source.layout.files[0]))
        yield from source.windows_as_if(tiled, _selections([first], windows))

    def _run_of(self, window: Window) -> int:
        """0 for a window to read from the source. Others begin a run if they need more tiles."""
        if not self._is_usable or not any(slab.box_count for slab in window.slabs):
            return 0
        is_wasteful = self._is_wasteful(window)
        if is_wasteful and not self._tiles:
            self._tiles = Tiles.suiting(self._source, window)
        if not self._tiles:
            return 0
        wanted = self._tiles.under(window)
        if wanted <= self._ready:
            return self._runs
        if not wanted <= self._tiles.stored().keys() and not (
            is_wasteful and self._may_fill(wanted)
        ):
            return 0
        self._runs += 1
        return self._runs

    def _is_wasteful(self, window: Window) -> bool:
        """Whether most of what it decodes is of no use to it, but may be to a later read."""
        layout = self._source.layout
        extents = np.unique(column_of(window.slabs, "extent"))
        if 2 * window.nbytes >= len(extents) * layout.chunk_bytes:
            return False
        is_shared = bool(np.isin(column_of(window.after, "extent"), extents).any())
        return is_shared or sum(file.size for file in layout.files) >= _WORTH_KEEPING

    def _may_fill(self, wanted: set[int]) -> bool:
        assert self._tiles
        try:
            self._tiles.check_can_fill(len(wanted))
        except StorageError as error:
            self._give_up(error)
        return self._is_usable

    def _give_up(self, error: Exception) -> None:
        self._is_usable = False
        self._warn(
            f"the cache in {disk_folder()} is not used for {self._source.layout.name}, so its "
            f"chunks may be decoded more than once: {cause(error)}"
        )

    def _from_tiles(
        self, first: Window, others: Iterator[Window]
    ) -> Generator[Array, None, Iterator[Window]]:
        """Yield the run's arrays, and return the windows that the cache failed to serve."""
        assert self._tiles
        source, owed = self._source, deque(_selections([first]))
        # A key's own error, met while looking ahead, is not the cache's.
        faults: list[Exception] = []

        def wanted() -> Iterator[Selection]:
            yield from list(owed)
            try:
                for window in others:
                    owed.extend(_selections([window]))
                    yield from _selections([window])
            except Exception as error:
                faults.append(error)
                raise

        def paid(array: Array) -> Array:
            source.fetcher.check_open()
            owed.popleft()
            return array

        try:
            with self._tiles.entry.in_use():
                layout = self._filled_for(first)
                source.fetcher.rest()
                settings = source.device, source.engine, source.limit, source.fetcher.tally
                with closing(Streamer(layout, *settings)) as streamer:
                    yield from map(paid, streamer.stream(wanted()))
        except (Error, OSError) as error:
            if faults:
                raise
            source.fetcher.check_open()
            self._give_up(error)
        return itertools.chain(source.windows(owed), others)

    def _filled_for(self, window: Window) -> Layout:
        tiles = self._tiles
        assert tiles
        if not tiles.under(window) <= tiles.stored().keys():
            with tiles.entry.filling():
                # The process that was waited for may have chosen tiles of another shape.
                self._tiles = tiles = Tiles.existing(self._source) or tiles
                tiles.fill(tiles.under(window))
        if not tiles.under(window) <= (files := tiles.stored()).keys():
            raise StorageError("its tiles were removed")
        self._ready = set(files)
        return tiles.layout(files)


def _selections(*parts: Iterable[Window]) -> Iterator[Selection]:
    return (slab.selection for window in itertools.chain(*parts) for slab in window.slabs)
