"""OLE compound files: a small file system inside one file. olefile parses its tables.

A stream is a chain of sectors, and a table gives the sector that follows each. olefile follows a
chain that loops or breaks off without complaint, so each chain is checked here before it is used.
"""

import re
from typing import Any

import numpy as np
import olefile

from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.files import File

# The faults that olefile only notes, although they lose a part of the directory.
_LOST_ENTRIES = re.compile("referenc|out of range|Duplicate filename")


class _Chains:
    """A table that gives the sector after each."""

    def __init__(self, table: Any, path: object) -> None:
        self._next, self._path = np.frombuffer(table, np.uint32), path
        is_jump = self._next != np.arange(1, len(self._next) + 1, dtype=np.uint32)
        self._run_ends = np.append(np.flatnonzero(is_jump), len(self._next) - 1)

    def runs(self, sector: int, count: int | None, what: str) -> np.ndarray:
        """The chain from `sector` as rows of (first sector, length). It needs `count` sectors."""
        runs, ends = [], set()
        while sector != olefile.ENDOFCHAIN:
            if sector >= len(self._next):
                raise InputError(f"{self._path} is cut short or damaged: {what} runs past its end")
            last = int(self._run_ends[self._run_ends.searchsorted(sector)])
            if last in ends:
                raise InputError(f"{self._path} is damaged: the chain of sectors of {what} loops")
            ends.add(last)
            runs.append((sector, last + 1 - sector))
            sector = int(self._next[last])
        if sum(length for _, length in runs) < (count or 0):
            raise InputError(f"{self._path} is damaged: the chain of {what} ends too early")
        return np.array(runs, np.int64).reshape(-1, 2)


class Compound(olefile.OleFileIO):
    """An open compound file. The names of its streams match in any case."""

    def __init__(self, file: File) -> None:
        self.file = file
        self._table_sectors: set[int] = set()
        self._small: tuple[_Chains, np.ndarray] | None = None
        super().__init__(str(file.path))
        for _, issue in self.parsing_issues:
            if _LOST_ENTRIES.search(issue):
                self.close()
                raise InputError(f"{file.path} is damaged: its directory loops or breaks ({issue})")

    def loadfat_sect(self, sect: Any) -> None:
        """Add sectors to the table. olefile's own method copies the whole table for each."""
        for number in self.sect2array(sect) if isinstance(sect, bytes) else sect:
            if number in (olefile.ENDOFCHAIN, olefile.FREESECT):
                break
            if (number + 2) * self.sectorsize > self.file.size:
                raise InputError(f"{self.file.path} is cut short: its table lies past its end")
            if number in self._table_sectors:
                raise InputError(f"{self.file.path} is damaged: the chain of its table loops")
            self._table_sectors.add(number)
            self.fat.extend(self.sect2array(self.getsect(number)))

    def loadfat(self, header: bytes) -> None:
        if max(self.num_fat_sectors, self.num_difat_sectors) > self.nb_sect:
            raise InputError(f"{self.file.path} is cut short or damaged: its table cannot fit")
        super().loadfat(header)

    def loaddirectory(self, sect: int) -> None:
        self._chains = _Chains(self.fat, self.file.path)
        self._checked(self._chains.runs(sect, 1, "its directory"), None, "its directory")
        super().loaddirectory(sect)

    def entry(self, name: str) -> Any:
        """A stream's or a folder's entry in the directory, or None."""
        found = self.root
        for part in name.lower().split("/"):
            found = found and found.kids_dict.get(part)
        return found

    def extents(self, name: str) -> np.ndarray:
        """Where the bytes of a stream that is not empty lie, as rows of (offset, size)."""
        entry = self.entry(name)
        if entry.size >= self.minisectorcutoff:
            count = -(-entry.size // self.sectorsize)
            return self._checked(self._chains.runs(entry.isectStart, count, name), entry.size, name)
        chains, places = self._small_streams()
        count = -(-entry.size // self.minisectorsize)
        runs = chains.runs(entry.isectStart, count, name)
        offsets = np.concatenate([places[first : first + n] for first, n in runs])[:count]
        firsts = np.flatnonzero(np.diff(offsets, prepend=0) != self.minisectorsize)
        sizes = np.diff(firsts * self.minisectorsize, append=entry.size)
        return np.stack([offsets[firsts], sizes], axis=1)

    def numbers(self, name: str, dtype: str, most: int) -> np.ndarray:
        """The first `most` numbers of a stream. There are none if it is absent."""
        size = np.dtype(dtype).itemsize
        if not (entry := self.entry(name)) or entry.size < size:
            return np.zeros(0, dtype)
        data = bytearray()
        for offset, length in self.extents(name):
            self.fp.seek(offset)
            data += self.fp.read(min(length, most * size - len(data)))
        return np.frombuffer(data, dtype, len(data) // size)

    def _checked(self, runs: np.ndarray, size: int | None, what: str) -> np.ndarray:
        """Runs of sectors as (offset, size) in bytes, up to `size` in all."""
        extents = (runs + np.array([1, 0])) * self.sectorsize
        if size is not None:
            ends = np.minimum(np.cumsum(extents[:, 1]), size)
            extents[:, 1] = np.diff(ends, prepend=0)
            extents = extents[extents[:, 1] > 0]
        if extents.sum(axis=1).max(initial=0) > self.file.size:
            raise InputError(f"{self.file.path} is cut short: {what} runs past its end")
        return extents

    def _small_streams(self) -> tuple[_Chains, np.ndarray]:
        """Small streams have small sectors, inside one ordinary stream: their table and offsets."""
        if not self._small:
            what, size = "its small streams", self.root.size
            table = self._chains.runs(self.minifatsect, self.num_mini_fat_sectors, what)
            if self._checked(table, None, what)[:, 1].sum() * self.minisectorsize < 4 * size:
                raise InputError(f"{self.file.path} is damaged: the table of {what} is too short")
            self.loadminifat()
            runs = self._chains.runs(self.root.isectStart, -(-size // self.sectorsize), what)
            extents = self._checked(runs, size, what)
            places = [np.arange(at, at + n, self.minisectorsize) for at, n in extents]
            self._small = _Chains(self.minifat, self.file.path), np.concatenate(places)
        return self._small
