"""Writing slices to their places in an output, through staging, in large aligned transfers."""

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
    Handed,
    Share,
    Writer,
    write_making_room,
)

_BUFFER = 16 * MIB


class _Piece(NamedTuple):
    """Bytes to write at `offset`: a header, data and zeros, any of which may be absent."""

    path: Path
    offset: int
    header: Array | None
    data: Array
    zeros: int


@dataclass
class _Load:
    """A staging buffer being filled, and the stretches of files that it holds."""

    buffer: Buffer
    transfers: list[Transfer] = field(default_factory=list)
    used: int = 0

    def add(self, path: Path, offset: int, size: int) -> int | None:
        """Claim room for `size` bytes and return where it starts, or None if they do not fit."""
        last = self.transfers[-1] if self.transfers else None
        follows = last is not None and (last.path, last.offset + last.size) == (path, offset)
        # Memory and file must be aligned alike, so that the whole blocks can go directly.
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
    """Slices go as they are, from the device's memory."""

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
        # Bytes that share a block with a neighbour are written exactly, through the page cache.
        self._exact = Client("posix", write=True, aligned=False)
        self._shared_blocks = set()
        if share and places.slices_per_slot > 1:
            ends = share.slices.start, share.slices.stop
            self._shared_blocks = {
                (int(places.offsets[0]) + end * places.slice_bytes) // BLOCK for end in ends
            }
        header = np.frombuffer(places.header, np.uint8)
        with device.current():
            self._header = device.put(header) if places.header else None

    def _stage(self, handed: Handed, slices: Array) -> None:
        load = None
        try:
            for piece in self._pieces(handed.slices.start, slices):
                header = 0 if piece.header is None else len(piece.header)
                size = header + len(piece.data) + piece.zeros
                while not load or (start := load.add(piece.path, piece.offset, size)) is None:
                    if load:
                        full, load = load, None
                        self._send_load(handed, full)
                    load = _Load(self._staging.acquire())
                memory = load.buffer.array[start : start + size]
                if header:
                    memory[:header] = piece.header
                memory[header : size - piece.zeros] = piece.data
                if piece.zeros:
                    memory[size - piece.zeros :].fill(0)
            if load:
                full, load = load, None
                self._send_load(handed, full)
        finally:
            if load:
                self._staging.release(load.buffer)

    def close(self) -> None:
        super().close()
        self._exact.close()

    def _pieces(self, first: int, slices: Array) -> Iterator[_Piece]:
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
                yield _Piece(
                    places.paths[places.files[slot]],
                    offset - (0 if header is None else len(header)),
                    header,
                    data[done : done + size],
                    -slot_bytes % BLOCK if places.padded and into + size == slot_bytes else 0,
                )
                done += size

    def _send_load(self, handed: Handed, load: _Load) -> None:
        handed.paths.update(transfer.path for transfer in load.transfers)
        self.bytes_written += sum(transfer.size for transfer in load.transfers)
        self._send(handed, load.buffer, functools.partial(self._transfer, load))

    def _transfer(self, load: _Load) -> None:
        blocks, edges = _separate_edges(load.transfers, self.engine.largest)
        for edge in [edge for edge in edges if edge.offset // BLOCK in self._shared_blocks]:
            data = to_numpy(load.buffer.array[edge.start : edge.start + edge.size])
            self.edges.append(Edge(edge.path, edge.offset, data.tobytes()))
            edges.remove(edge)
        for client, transfers in ((self._client, blocks), (self._exact, edges)):
            if transfers:
                write_making_room(client, load.buffer, transfers)
        # cuFile's batches in compatibility mode ignore O_DIRECT. Left alone, their dirty pages
        # would pile up until the flush.
        for path, offset, size, *_ in load.transfers if self.engine.name != "posix" else ():
            with reported_as(StorageError, f"write {size} bytes at offset {offset} of {path}"):
                try:
                    write_back(path, offset, size)
                except OSError:
                    # The lost write may be any in the file, and no fsync will report it again.
                    self._can_sync = False
                    raise


def _separate_edges(
    transfers: list[Transfer], largest: int
) -> tuple[list[Transfer], list[Transfer]]:
    """Cut transfers into whole blocks, in even parts that an engine takes, and the rest."""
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
