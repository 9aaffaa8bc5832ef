"""Writing uncompressed slices through staging buffers, in large aligned transfers."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gdsbatch.formats.volumes.base import SliceMap
from gdsbatch.runtime.device import Array, Device, to_numpy
from gdsbatch.runtime.durable import write_back
from gdsbatch.runtime.errors import StorageError, reported_as
from gdsbatch.runtime.sizes import BLOCK, MIB, round_down, round_up
from gdsbatch.transport.engines import choose_engine
from gdsbatch.transport.engines.base import Buffer
from gdsbatch.transport.queue import Client, Transfer
from gdsbatch.write.pyramid import halve
from gdsbatch.write.writers.base import (
    LEAST_STAGING,
    MOST_STAGING,
    Edge,
    PendingWrite,
    Share,
    Writer,
    write_or_evict,
)

_BUFFER = 16 * MIB


class _FileRange(NamedTuple):
    """Bytes to write at `offset`: a header, data and zeros, any of which may be absent."""

    path: Path
    offset: int
    header: Array | None
    data: Array
    zeros: int


@dataclass
class _Batch:
    """A staging buffer being filled, and the transfers that will write it out."""

    buffer: Buffer
    transfers: list[Transfer] = field(default_factory=list)
    used: int = 0

    def add(self, path: Path, offset: int, size: int) -> int | None:
        """Reserve `size` bytes and return their start in the buffer, or None if they do not fit."""
        last = self.transfers[-1] if self.transfers else None
        follows = last is not None and (last.path, last.offset + last.size) == (path, offset)
        # Give the buffer position the file offset's alignment, so that whole blocks can use direct
        # I/O.
        start = self.used if follows else round_up(self.used) + offset % BLOCK
        if start + size > self.buffer.size:
            return None
        if last and follows:
            self.transfers[-1] = last._replace(size=last.size + size, needed=last.size + size)
        else:
            self.transfers.append(Transfer(path, offset, size, size, start))
        self.used = start + size
        return start


class PlainWriter(Writer):
    """Writes slices unchanged, from the device's memory."""

    def __init__(
        self, places: SliceMap, device: Device, engine: str, staging: int, share: Share | None
    ) -> None:
        staging = min(staging, MOST_STAGING)
        whole = places.shape[0] * (round_up(places.slice_bytes) + 2 * BLOCK)
        size = min(_BUFFER + 2 * BLOCK, max(round_down(staging // 4), LEAST_STAGING), whole + BLOCK)
        client = Client(choose_engine(engine, device, places.paths[0]), write=True)
        super().__init__(client, device, size, max(staging // size, 1), share)
        self._places = places
        with self._permitted():
            client.check(places.paths[0])
        # Partial blocks are written through the page cache, so that neighbouring bytes are kept.
        self._unaligned = Client("posix", write=True, aligned=False)
        self._shared_blocks = set()
        if share and places.slices_per_slot > 1:
            ends = share.slices.start, share.slices.stop
            first = int(places.offsets[0])
            self._shared_blocks = {(first + end * places.slice_bytes) // BLOCK for end in ends}
        header = np.frombuffer(places.header, np.uint8)
        with device.current():
            self._header = device.put(header) if places.header else None

    def _stage(self, pending: PendingWrite, slices: Array) -> None:
        batch = None
        try:
            for piece in self._file_ranges(pending.slices.start, slices):
                header = 0 if piece.header is None else len(piece.header)
                size = header + len(piece.data) + piece.zeros
                while not batch or (start := batch.add(piece.path, piece.offset, size)) is None:
                    if batch:
                        full, batch = batch, None
                        self._send_batch(pending, full)
                    batch = _Batch(self._staging.acquire())
                memory = batch.buffer.array[start : start + size]
                if header:
                    memory[:header] = piece.header
                memory[header : size - piece.zeros] = piece.data
                if piece.zeros:
                    memory[size - piece.zeros :].fill(0)
            if batch:
                full, batch = batch, None
                self._send_batch(pending, full)
        finally:
            if batch:
                self._staging.release(batch.buffer)

    def close(self) -> None:
        super().close()
        self._unaligned.close()

    def _file_ranges(self, first: int, slices: Array) -> Iterator[_FileRange]:
        most = self._staging.size - 2 * BLOCK
        for places in self._places.levels():
            slices = slices if places is self._places else halve(slices)
            data = slices.reshape(-1).view(np.uint8)
            slot_bytes, done = places.slices_per_slot * places.slice_bytes, 0
            while done < len(data):
                slot, into = divmod(first * places.slice_bytes + done, slot_bytes)
                offset = int(places.offsets[slot]) + len(places.header) + into
                size = min(most - offset % BLOCK, slot_bytes - into, len(data) - done)
                header = self._header if into == 0 else None
                path = places.paths[places.files[slot]]
                start = offset if header is None else offset - len(header)
                zeros = -slot_bytes % BLOCK if places.padded and into + size == slot_bytes else 0
                yield _FileRange(path, start, header, data[done : done + size], zeros)
                done += size

    def _send_batch(self, pending: PendingWrite, batch: _Batch) -> None:
        pending.paths.update(transfer.path for transfer in batch.transfers)
        self.bytes_written += sum(transfer.size for transfer in batch.transfers)
        self._send(pending, batch.buffer, functools.partial(self._transfer, batch))

    def _transfer(self, batch: _Batch) -> None:
        blocks, edges = _separate_edges(batch.transfers, self.engine.largest)
        for edge in [edge for edge in edges if edge.offset // BLOCK in self._shared_blocks]:
            data = to_numpy(batch.buffer.array[edge.start : edge.start + edge.size])
            self.edges.append(Edge(edge.path, edge.offset, data.tobytes()))
            edges.remove(edge)
        for client, transfers in ((self._client, blocks), (self._unaligned, edges)):
            if transfers:
                write_or_evict(client, batch.buffer, transfers)
        # cuFile's batches in compatibility mode ignore O_DIRECT. Left alone, their dirty pages
        # would pile up until the flush.
        for path, offset, size, *_ in batch.transfers if self.engine.name != "posix" else ():
            with reported_as(StorageError, f"write {size} bytes at offset {offset} of {path}"):
                try:
                    write_back(path, offset, size)
                except OSError:
                    # Any write to the file may be the lost one, and fsync will not report it again.
                    self._can_sync = False
                    raise


def _separate_edges(
    transfers: list[Transfer], largest: int
) -> tuple[list[Transfer], list[Transfer]]:
    """Split transfers into aligned ones of at most `largest` bytes, and their unaligned ends."""
    blocks, edges = [], []
    for path, offset, size, _, start in transfers:
        end = offset + size
        low = min(round_up(offset), end)
        high = max(round_down(end), low)
        parts = max(math.ceil((high - low) / largest), 1)
        step = max(round_up(math.ceil((high - low) / parts)), BLOCK)
        cuts = [(a, min(a + step, high)) for a in range(low, high, step)]
        blocks += [Transfer(path, a, b - a, b - a, start + a - offset) for a, b in cuts]
        cuts = [(a, b) for a, b in ((offset, low), (high, end)) if a < b]
        edges += [Transfer(path, a, b - a, b - a, start + a - offset) for a, b in cuts]
    return blocks, edges
