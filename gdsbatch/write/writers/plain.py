"""Writing uncompressed slices through staging buffers, in large aligned transfers."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gdsbatch.formats.volumes.base import SliceMap
from gdsbatch.runtime.device import Array, Device, address_of, to_numpy
from gdsbatch.runtime.durable import write_back
from gdsbatch.runtime.errors import StorageError, reported_as
from gdsbatch.runtime.sizes import BLOCK, MIB, round_down, round_up
from gdsbatch.transport.client import Client
from gdsbatch.transport.engines import lane_name
from gdsbatch.transport.engines.base import Buffer
from gdsbatch.transport.pace import assumed_pace
from gdsbatch.transport.scatter import copy_ranges
from gdsbatch.transport.transfers import Transfers, repeat_counted
from gdsbatch.write.pyramid import levels_of
from gdsbatch.write.writers.base import (
    LEAST_STAGING,
    Edge,
    PendingWrite,
    Share,
    Writer,
    usable_staging,
    write_or_evict,
)

# A buffer's size, for storage that outruns Python and for other. The extra blocks are for headers.
_LARGE_BUFFER, _BUFFER = 256 * MIB, 16 * MIB + 2 * BLOCK


class _FileRange(NamedTuple):
    """Bytes to write at `offset`. `parts` are their addresses on the device, and their sizes."""

    path: Path
    offset: int
    parts: list[tuple[int, int]]


@dataclass
class _Batch:
    """A staging buffer, the copies that will fill it, and the transfers that will write it out."""

    buffer: Buffer
    paths: dict[Path, int] = field(default_factory=dict)
    # Rows of offset, size, place in the buffer and file; and of source, target and size.
    transfers: list[list[int]] = field(default_factory=list)
    copies: list[tuple[int, int, int]] = field(default_factory=list)
    used: int = 0

    def add(self, piece: _FileRange) -> bool:
        """Take the piece, if it fits."""
        file, size = self.paths.get(piece.path), sum(size for _, size in piece.parts)
        last = self.transfers[-1] if self.transfers else None
        follows = last is not None and (last[3], last[0] + last[1]) == (file, piece.offset)
        # Align the place in the buffer like the offset, so that whole blocks can use direct I/O.
        start = self.used if follows else round_up(self.used) + piece.offset % BLOCK
        if start + size > self.buffer.size:
            return False
        if last and follows:
            last[1] += size
        else:
            file = self.paths.setdefault(piece.path, len(self.paths))
            self.transfers.append([piece.offset, size, start, file])
        for source, length in piece.parts:
            if length:
                self.copies.append((source, self.buffer.address + start, length))
            start += length
        self.used = start
        return True


class PlainWriter(Writer):
    """Writes slices unchanged, from the device's memory."""

    def __init__(
        self, places: SliceMap, device: Device, engine: str, staging: int, share: Share | None
    ) -> None:
        first = places.paths[0]
        client = Client(lane_name(engine, device, first, write=True), write=True)
        whole = places.shape[0] * (round_up(places.slice_bytes) + 2 * BLOCK)
        client.pace = assumed_pace(client, first, whole // len(places.paths))
        staging = usable_staging(client, device, staging)
        largest = _LARGE_BUFFER if client.pace.is_memory and device.is_gpu else _BUFFER
        size = min(largest, max(round_down(staging // 4), LEAST_STAGING), whole + BLOCK)
        super().__init__(client, device, size, max(staging // size, 1), share)
        self._places = places
        # A path is parsed when it is first hashed, which is far slower once the threads are busy.
        for level in places.levels():
            hash(level.paths)
        with self._permitted():
            client.check(first)
        # Partial blocks are written through the page cache, so that neighbouring bytes are kept.
        self._unaligned = Client("posix", write=True, aligned=False)
        self._shared_blocks = []
        if share and places.slices_per_slot > 1:
            ends, start = (share.slices.start, share.slices.stop), int(places.offsets[0])
            self._shared_blocks = [(start + end * places.slice_bytes) // BLOCK for end in ends]
        with device.current():
            self._zeros_and_header = device.put(np.frombuffer(bytes(BLOCK) + places.header, "u1"))

    def _stage(self, pending: PendingWrite, slices: Array) -> None:
        levels = self._places.levels()
        arrays = levels_of(self._device.xp.ascontiguousarray(slices), len(levels))
        batch = None
        try:
            for places, array in zip(levels, arrays, strict=True):
                for piece in self._file_ranges(places, pending.slices.start, array):
                    while not batch or not batch.add(piece):
                        if batch:
                            self._send_batch(pending, batch)
                        batch = _Batch(self._staging.acquire())
            if batch:
                self._send_batch(pending, batch)
        except BaseException:
            if batch and batch.copies:
                self._staging.release(batch.buffer)
            raise

    def close(self) -> None:
        super().close()
        self._unaligned.close()

    def _file_ranges(self, places: SliceMap, first: int, slices: Array) -> Iterator[_FileRange]:
        most, zeros = self._staging.size - 2 * BLOCK, address_of(self._zeros_and_header)
        slot_bytes, done = places.slices_per_slot * places.slice_bytes, 0
        while done < slices.nbytes:
            slot, into = divmod(first * places.slice_bytes + done, slot_bytes)
            offset = int(places.offsets[slot]) + len(places.header) + into
            size = min(most - offset % BLOCK, slot_bytes - into, slices.nbytes - done)
            header = len(places.header) if into == 0 else 0
            padding = -slot_bytes % BLOCK if places.padded and into + size == slot_bytes else 0
            parts = [(zeros + BLOCK, header), (address_of(slices) + done, size), (zeros, padding)]
            yield _FileRange(places.paths[places.files[slot]], offset - header, parts)
            done += size

    def _send_batch(self, pending: PendingWrite, batch: _Batch) -> None:
        """Fill the buffer, in one launch. With no `copies` left, the buffer is the thread's."""
        copy_ranges(self._device, *zip(*batch.copies, strict=True))
        pending.paths.update(batch.paths)
        self.bytes_written += sum(size for _, size, _, _ in batch.transfers)
        batch.copies.clear()
        self._send(pending, batch.buffer, functools.partial(self._transfer, batch))

    def _transfer(self, batch: _Batch) -> None:
        buffer, paths, transfers = (
            batch.buffer,
            list(batch.paths),
            Transfers.of(*np.transpose(batch.transfers)),
        )
        if self._client.pace.is_memory and not self._shared_blocks:
            write_or_evict(self._client, buffer, paths, _in_parts(transfers, _BUFFER))
            return
        blocks, edges = _separate_edges(transfers)
        is_shared = np.isin(edges.offset // BLOCK, self._shared_blocks)
        for file, offset, size, _, start in edges.rows(is_shared).each():
            data = to_numpy(buffer.array[start : start + size]).tobytes()
            self.edges.append(Edge(paths[file], offset, data))
        write_or_evict(self._client, buffer, paths, _in_parts(blocks, self.engine.largest))
        write_or_evict(self._unaligned, buffer, paths, edges.rows(~is_shared))
        # cuFile's batches in compatibility mode ignore O_DIRECT. Left alone, their dirty pages
        # would pile up until the flush.
        for offset, size, _, file in batch.transfers if self.engine.name != "posix" else ():
            action = f"write {size} bytes at offset {offset} of {paths[file]}"
            with reported_as(StorageError, action):
                try:
                    write_back(paths[file], offset, size)
                except OSError:
                    # Any write to the file may be the lost one, and fsync will not report it again.
                    self._can_sync = False
                    raise


def _separate_edges(transfers: Transfers) -> tuple[Transfers, Transfers]:
    """The transfers' whole blocks, and their unaligned ends."""
    start, end = transfers.offset, transfers.offset + transfers.size
    low = np.minimum(round_up(start), end)
    high = np.maximum(round_down(end), low)

    def between(starts: list[np.ndarray], ends: list[np.ndarray]) -> Transfers:
        offset, size = np.concatenate(starts), np.concatenate(ends) - np.concatenate(starts)
        file, shift = (np.tile(a, len(starts)) for a in (transfers.file, transfers.staged - start))
        return Transfers(file, offset, size, size, offset + shift).rows(size > 0)

    return between([low], [high]), between([start, high], [low, end])


def _in_parts(transfers: Transfers, largest: int) -> Transfers:
    """Cut each transfer into the fewest parts of equal whole blocks that are at most `largest`."""
    counts = -(-transfers.size // largest)
    owner, rank = repeat_counted(counts)
    step = round_up(-(-transfers.size // counts))[owner]
    file, offset, size, _, staged = transfers.rows(owner)
    size = np.minimum(size - rank * step, step)
    return Transfers(file, offset + rank * step, size, size, staged + rank * step).rows(size > 0)
