"""Copying from a staging buffer into a window's arrays, decoding whole chunks first if needed."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from gdsbatch.formats.codecs import DecodeError, decode
from gdsbatch.formats.layout import Layout
from gdsbatch.read.coalesce import Parts, ReadPlan, Requests
from gdsbatch.read.counts import Counts
from gdsbatch.read.decoder import decoder_of
from gdsbatch.read.fetcher import Fetcher
from gdsbatch.read.slab import Slab, column_of
from gdsbatch.runtime.device import Array, address_of, to_numpy
from gdsbatch.runtime.errors import StorageError
from gdsbatch.transport import scatter
from gdsbatch.transport.engines.base import Buffer
from gdsbatch.transport.queue import Flow
from gdsbatch.transport.transfers import repeat_counted


def whole_chunks(layout: Layout, extent: np.ndarray) -> Requests:
    """One request for each distinct extent, in ascending order."""
    extents, extent = layout.extents, np.unique(extent)
    return Requests(extents.file[extent], extents.offset[extent], extents.size[extent])


def by_extent(extent: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group boxes by extent. Returns the sorted boxes, the group boundaries, and the extents."""
    boxes = boxes[np.argsort(extent[boxes])]
    extents, firsts = np.unique(extent[boxes], return_index=True)
    return boxes, np.append(firsts, len(boxes)), extents


@dataclass(eq=False)
class Delivery:
    """Fills one window's arrays, and keeps them alive until that is done.

    `allocated` waits until earlier GPU work has finished with the arrays' memory.
    """

    layout: Layout
    fetcher: Fetcher
    flow: Flow
    slabs: Sequence[Slab]
    arrays: Sequence[Array]
    allocated: Callable[[], None]

    def __post_init__(self) -> None:
        owner = np.repeat(np.arange(len(self.slabs)), [slab.box_count for slab in self.slabs])
        addresses = np.array([address_of(array) for array in self.arrays])
        self._strides = np.stack([slab.boxes.strides for slab in self.slabs if slab.boxes])
        self._table = np.empty((len(owner), scatter.COLUMNS), np.int64)
        self._table[:, scatter.TARGET] = addresses[owner] + column_of(self.slabs, "place")
        self._table[:, scatter.COUNTS] = column_of(self.slabs, "counts")
        self._table[:, scatter.STRIDES] = owner

    def copy(self, boxes: np.ndarray, sources: np.ndarray) -> None:
        """Fill these boxes, whose first elements are at those addresses."""
        table = self._table[boxes]
        table[:, scatter.SOURCE] = sources
        self.allocated()
        stored, flips_sign = self.layout.stored, self.layout.flips_sign
        scatter.scatter(self.fetcher.device, table, self._strides, stored, flips_sign)
        self.fetcher.device.synchronize()

    def start_plain(self, plan: ReadPlan) -> list[Future[None]]:
        """Start reading uncompressed data. `plan` has one request for each box."""

        def deliver(buffer: Buffer, parts: Parts) -> None:
            self.copy(parts.request, buffer.address + parts.staged)

        return self.fetcher.start(plan, deliver, self.flow)

    def start_decoding(self, plan: ReadPlan, boxes: np.ndarray | None = None) -> list[Future[None]]:
        """Start reading and decoding. `plan` covers the `whole_chunks` of `boxes`, or of all."""
        return self.fetcher.start(plan, _ChunkDelivery(self, boxes).deliver, self.flow)


class _ChunkDelivery:
    """Decodes staged chunks on the GPU if it can. The host decodes the rest, or reports damage."""

    def __init__(self, delivery: Delivery, boxes: np.ndarray | None) -> None:
        self._delivery, self._layout = delivery, delivery.layout
        self._kernel = decoder_of(delivery.layout).kernel_on(delivery.fetcher.device)
        extent, self._start = (column_of(delivery.slabs, name) for name in ("extent", "start"))
        boxes = np.arange(len(extent)) if boxes is None else boxes
        self._boxes, self._edges, self._extents = by_extent(extent, boxes)
        self._size = delivery.layout.chunk_bytes

    def deliver(self, buffer: Buffer, parts: Parts) -> None:
        is_left = np.ones(len(parts.request), bool)
        if self._kernel:
            is_filtered = self._layout.extents.skipped[self._extents[parts.request]] == 0
            for group in self._groups(buffer, is_filtered):
                is_valid = self._kernel.decode(buffer, parts.staged[group], parts.size[group])
                sources = address_of(buffer.scratch) + self._size * np.flatnonzero(is_valid)
                self._copy(parts.request[group[is_valid]], sources)
                is_left[group[is_valid]] = False
        if is_left.any():
            self._on_host(buffer, parts, is_left)
        on_host, on_gpu = (self._size * int(each.sum()) for each in (is_left, ~is_left))
        self._delivery.fetcher.tally.add(Counts(decoded_on_host=on_host, decoded_on_gpu=on_gpu))

    def _groups(self, buffer: Buffer, is_taken: np.ndarray) -> list[np.ndarray]:
        """The parts where `is_taken`, in groups that fit one buffer once decoded."""
        taken, together = np.flatnonzero(is_taken), buffer.size // self._size
        return [taken[first : first + together] for first in range(0, len(taken), together)]

    def _on_host(self, buffer: Buffer, parts: Parts, is_taken: np.ndarray) -> None:
        """Copy the compressed chunks out of the buffer, and the decoded ones back in."""
        size, is_gpu = self._size, buffer.device.is_gpu
        stored = to_numpy(buffer.array[: int((parts.staged + parts.size).max())])
        stored = stored if is_gpu else stored.copy()
        for group in self._groups(buffer, is_taken):
            room = buffer.array[: len(group) * size]
            decoded = np.empty(len(room), np.uint8) if is_gpu else room
            for part, chunk in zip(group, decoded.reshape(-1, size), strict=True):
                data = stored[parts.staged[part] :][: parts.size[part]]
                chunk[:] = _decode(self._layout, self._extents[parts.request[part]], data)
            if is_gpu:
                room.set(decoded)
            self._copy(parts.request[group], buffer.address + size * np.arange(len(group)))

    def _copy(self, requests: np.ndarray, sources: np.ndarray) -> None:
        """Fill the boxes of these chunks, which lie decoded at those addresses."""
        owner, rank = repeat_counted(self._edges[requests + 1] - self._edges[requests])
        boxes = self._boxes[self._edges[requests][owner] + rank]
        self._delivery.copy(boxes, sources[owner] + self._start[boxes])


def _decode(layout: Layout, extent: int, data: np.ndarray) -> np.ndarray:
    chunk, file, offset, _, skipped = (int(column[extent]) for column in layout.extents)
    try:
        return decode(data, layout.filters, skipped, layout.chunk_bytes)
    except DecodeError as error:
        corner = np.multiply(np.unravel_index(chunk, layout.grid), layout.chunks).tolist()
        place = f"of frame {corner[0]}" if len(corner) == 3 else f"from index {tuple(corner)}"
        raise StorageError(
            f"{layout.files[file].path}: the chunk {place} at offset {offset} is damaged: {error}"
        ) from error
