"""An array's decoded copy on disk: one uncompressed file for each tile, a block of whole chunks.

A tile's axes are reordered so that the axis which readers slice is outermost. For a scan with one
frame in each chunk, one detector row of all the tile's views is then contiguous. A file gets its
final name only once it is durable, and the name gives the tile's shape and axis order.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

import numpy as np

from gdsbatch.formats.layout import Extents, Layout
from gdsbatch.formats.selection import Selection, select
from gdsbatch.formats.volumes.base import file_per_slice
from gdsbatch.read.counts import Counts
from gdsbatch.read.slab import column_of
from gdsbatch.read.streamer import Streamer
from gdsbatch.read.window import Window
from gdsbatch.runtime.cache_folder import RECORD, CachedArray
from gdsbatch.runtime.cache_settings import disk_limit
from gdsbatch.runtime.durable import TEMPORARY, draft_of, reserve, write_whole
from gdsbatch.runtime.errors import StorageError
from gdsbatch.runtime.files import File
from gdsbatch.runtime.sizes import MIB, format_size, round_up
from gdsbatch.write.writers import attach
from gdsbatch.write.writers.base import LEAST_STAGING

_LARGEST_TILE = 64 * MIB
# Tiles in memory while filling: one as read, one reordered, one in the writer, and three read
# ahead.
_TILES_HELD = 6


def identity(layout: Layout) -> str:
    """The array's cache key: a hash that changes whenever one of its files does."""
    if "identity" not in layout.memo:
        # The device number is left out, since it differs between hosts that mount the same disk.
        files = [(str(f.path), f.inode, f.size, f.modified, f.changed) for f in layout.files]
        facts = layout.shape, layout.stored.str, layout.chunks, layout.order, layout.filters
        digest = hashlib.sha256(ascii((files, facts, str(layout.fill))).encode())
        for column in layout.extents:
            digest.update(np.ascontiguousarray(column).data)
        layout.memo["identity"] = digest.hexdigest()[:32]
    return layout.memo["identity"]


def _places(layout: Layout, window: Window) -> np.ndarray:
    """The grid coordinates of the window's chunks, as (axes, chunks)."""
    chunk = layout.extents.chunk[np.unique(column_of(window.slabs, "extent"))]
    return np.array(np.unravel_index(chunk, layout.grid))


class Tiles:
    """The tiles of one array, each of `shape` elements and stored with axis `outermost` first."""

    def __init__(self, source: Streamer, shape: tuple[int, ...], outermost: int) -> None:
        self._source, self._outermost = source, outermost
        self.entry = CachedArray.of(identity(source.layout))
        order = (outermost, *(axis for axis in range(len(shape)) if axis != outermost))
        self._tiled = dataclasses.replace(
            source.layout, stored=source.layout.dtype, chunks=shape, order=order, filters=()
        )
        self._prefix = f"{'x'.join(map(str, shape))}-axis{outermost}-"
        self.file_size = round_up(self._tiled.chunk_bytes)

    @classmethod
    def existing(cls, source: Streamer) -> Self | None:
        """The tiling that the cache already has for this array, if any."""
        record, chunks = CachedArray.of(identity(source.layout)).record(), source.layout.chunks
        with suppress(KeyError, TypeError, ValueError):
            shape, outermost = tuple(map(int, record["tile"])), int(record["outermost"])
            is_whole = all(n % c == 0 for n, c in zip(shape, chunks, strict=True))
            if is_whole and outermost in range(len(shape)):
                return cls(source, shape, outermost)
        return None

    @classmethod
    def for_window(cls, source: Streamer, window: Window) -> Self:
        """A new tiling: as large as memory allows, but not much larger than the window."""
        layout, shape = source.layout, list(source.layout.chunks)
        chunks = max(min(_LARGEST_TILE, source.room // _TILES_HELD) // layout.chunk_bytes, 1)
        reach = np.ptp(_places(layout, window), axis=1) + 1
        for axis in reversed(range(len(shape))):
            parts = -(-layout.grid[axis] // min(chunks, int(reach[axis])))
            shape[axis] *= (taken := -(-layout.grid[axis] // parts))
            chunks //= taken
        lengths = [axis.length for axis in window.slabs[0].selection.axes]
        return cls(source, tuple(shape), int(np.argmin(np.divide(lengths, layout.chunks))))

    def covering(self, window: Window) -> set[int]:
        """The numbers of the tiles that hold a window's chunks."""
        layout = self._source.layout
        chunks_per_tile = np.floor_divide(self._tiled.chunks, layout.chunks)
        places = _places(layout, window) // chunks_per_tile[:, None]
        return set(np.unique(np.ravel_multi_index(tuple(places), self._tiled.grid)).tolist())

    def _path(self, number: int) -> Path:
        return self.entry.path / f"{self._prefix}{number}.raw"

    def stored(self) -> dict[int, File]:
        files = {}
        for name, status in self.entry.files().items():
            number = name.removeprefix(self._prefix).removesuffix(".raw")
            if number.isdecimal() and status.st_size == self.file_size:
                files[int(number)] = File.of(self.entry.path / name, status)
        return files

    def layout(self, files: dict[int, File]) -> Layout:
        """The layout of the array in these tile files. Missing tiles read as unwritten chunks."""
        extents = Extents.of(list(files), 0, self._tiled.chunk_bytes, np.arange(len(files)))
        return dataclasses.replace(self._tiled, files=tuple(files.values()), extents=extents)

    def _selections(self, numbers: Iterable[int]) -> Iterator[Selection]:
        tiled = self._tiled
        for number in numbers:
            corner = zip(np.unravel_index(number, tiled.grid), tiled.chunks, strict=True)
            yield select(tuple(slice(n * c, (n + 1) * c) for n, c in corner), tiled.shape)

    def windows_to_fill(self, numbers: Iterable[int]) -> Iterator[Window]:
        return self._source.windows(self._selections(sorted(numbers)), self._source.room // 2)

    def check_can_fill(self, count: int) -> None:
        if (size := count * self.file_size) > disk_limit():
            raise StorageError(f"it would take {format_size(size)}, more than GDSBATCH_CACHE_SIZE")
        needed = _TILES_HELD * max(self._tiled.chunk_bytes, LEAST_STAGING)
        if needed > self._source.room:
            raise StorageError(f"filling it needs {format_size(needed)} of the memory limit")

    def fill(self, wanted: set[int]) -> None:
        """Decode and store those wanted tiles that are missing. Call it inside `filling()`."""
        if not (missing := sorted(wanted - self.stored().keys())):
            return
        self.check_can_fill(len(wanted))
        self._remove_unfinished()
        # Use unique names: if the entry is removed and recreated, two processes may be filling it.
        paths, layout = [draft_of(self._path(number)) for number in missing], self._source.layout
        source = "::".join([str(layout.files[0].path), *layout.name.split("::")[1:]])
        record = {"source": source, "tile": self._tiled.chunks, "outermost": self._outermost}
        try:
            with self.entry.room_for(len(missing) * self.file_size, source):
                write_whole(self.entry.path / RECORD, json.dumps(record).encode())
                for path in paths:
                    reserve(path, self.file_size)
            with self._source.device.current():
                self._write(missing, paths)
                self._source.device.trim()
        finally:
            self._remove_unfinished()

    def _remove_unfinished(self) -> None:
        for path in self.entry.path.glob(f"*{TEMPORARY}"):
            path.unlink(missing_ok=True)

    def _write(self, numbers: list[int], paths: list[Path]) -> None:
        source, tiled = self._source, self._tiled
        shape = tuple(tiled.chunks[axis] for axis in tiled.order)
        places = file_per_slice(paths, (len(paths), *shape), tiled.dtype)
        places = dataclasses.replace(places, padded=True)
        tile = source.device.xp.zeros(shape, tiled.dtype)

        def publish() -> None:
            for done in writer.checkpoint():
                paths[done.start].rename(self._path(numbers[done.start]))
                source.fetcher.tally.add(Counts(bytes_cached=self.file_size))

        decoded = source.read(self.windows_to_fill(numbers), source.room // 2)
        writer = attach(places, source.device, source.engine, source.room // _TILES_HELD)
        with closing(writer), closing(decoded):
            for slot in range(len(paths)):
                part = next(decoded).transpose(tiled.order)
                tile[tuple(map(slice, part.shape))] = part
                del part
                writer.write(slot, tile[None])
                publish()
            writer.wait()
            publish()
