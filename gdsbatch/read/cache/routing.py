"""Choosing, for each window, between the compressed source and decoded tiles in the disk cache."""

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

# Smaller files decode quickly, so they are cached only if one stream would decode a chunk twice.
_WORTH_KEEPING = 16 * MIB


class Router:
    """Reads one stream of an array whose chunks must be decoded whole.

    Consecutive windows that the same set of tiles can serve form a run. If the cache fails, `warn`
    is called once and the rest comes from the source.
    """

    def __init__(self, source: Streamer, warn: Callable[[str], None]) -> None:
        self._source, self._warn = source, warn
        self._is_usable = disk_limit() > 0 and bool(source.layout.shape)
        self._tiles = Tiles.existing(source) if self._is_usable else None
        # The tiles that serve the current run, and that run's number.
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
        yield from tiles.windows_to_fill(tiles.covering(first) - self._ready)
        self._ready |= tiles.covering(first)
        tiled = tiles.layout(dict.fromkeys(self._ready, source.layout.files[0]))
        yield from source.windows_for_layout(tiled, _selections([first], windows))

    def _run_of(self, window: Window) -> int:
        """The window's run number, or 0 to read the source. Needing more tiles starts a run."""
        if not self._is_usable or not any(slab.box_count for slab in window.slabs):
            return 0
        is_wasteful = self._is_wasteful(window)
        if is_wasteful and not self._tiles:
            self._tiles = Tiles.for_window(self._source, window)
        if not self._tiles:
            return 0
        wanted = self._tiles.covering(window)
        if wanted <= self._ready:
            return self._runs
        if not wanted <= self._tiles.stored().keys() and not (
            is_wasteful and self._may_fill(wanted)
        ):
            return 0
        self._runs += 1
        return self._runs

    def _is_wasteful(self, window: Window) -> bool:
        """Whether the window would discard most of what it decodes, which a later read may need."""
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
            self._stop_using_cache(error)
        return self._is_usable

    def _stop_using_cache(self, error: Exception) -> None:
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
        source, unserved = self._source, deque(_selections([first]))
        # An error from a later key, raised while reading ahead, must not be blamed on the cache.
        key_errors: list[Exception] = []

        def wanted() -> Iterator[Selection]:
            yield from list(unserved)
            try:
                for window in others:
                    unserved.extend(_selections([window]))
                    yield from _selections([window])
            except Exception as error:
                key_errors.append(error)
                raise

        def mark_served(array: Array) -> Array:
            source.fetcher.check_open()
            unserved.popleft()
            return array

        try:
            with self._tiles.entry.in_use():
                layout = self._filled_for(first)
                source.fetcher.free_idle_staging()
                settings = source.device, source.engine, source.limit, source.fetcher.tally
                streamer = Streamer(layout, *settings)
                with closing(streamer.fetcher):
                    yield from map(mark_served, streamer.stream(wanted()))
        except (Error, OSError) as error:
            if key_errors:
                raise
            source.fetcher.check_open()
            self._stop_using_cache(error)
        return itertools.chain(source.windows(unserved), others)

    def _filled_for(self, window: Window) -> Layout:
        tiles = self._tiles
        assert tiles
        if not tiles.covering(window) <= tiles.stored().keys():
            with tiles.entry.filling():
                # Another process may have filled the entry meanwhile, with tiles of another shape.
                self._tiles = tiles = Tiles.existing(self._source) or tiles
                tiles.fill(tiles.covering(window))
        if not tiles.covering(window) <= (files := tiles.stored()).keys():
            raise StorageError("its tiles were removed")
        self._ready = set(files)
        return tiles.layout(files)


def _selections(*parts: Iterable[Window]) -> Iterator[Selection]:
    return (slab.selection for window in itertools.chain(*parts) for slab in window.slabs)
