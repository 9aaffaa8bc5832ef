"""A window: consecutive keys whose reads are planned together."""

import math
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from gdsbatch import scatter
from gdsbatch.coalesce import Limits, Parts, Requests, coalesce
from gdsbatch.codecs import DecodeError, decode
from gdsbatch.device import Array, Device, address_of, to_numpy
from gdsbatch.engines.base import Buffer
from gdsbatch.errors import StorageError
from gdsbatch.fetcher import Counts, Fetcher
from gdsbatch.layouts.base import Layout
from gdsbatch.slab import Slab


def chunk_bytes(layout: Layout) -> int:
    return math.prod(layout.chunks) * layout.stored.itemsize


def _joined(slabs: list[Slab], column: str) -> np.ndarray:
    columns = [getattr(slab.boxes, column) for slab in slabs if slab.boxes]
    return np.concatenate(columns) if columns else np.zeros(0, np.int64)


def _requests(layout: Layout, slabs: list[Slab]) -> tuple[Requests, np.ndarray]:
    """The byte ranges that slabs need, and the extent of each. Filtered chunks are needed whole."""
    extents, extent = layout.extents, _joined(slabs, "extent")
    if layout.filters:
        extent = np.unique(extent)
        offset, size = extents.offset[extent], extents.size[extent]
    else:
        offset, size = extents.offset[extent] + _joined(slabs, "start"), _joined(slabs, "span")
    return Requests(extents.file[extent], offset, size), extent


class Window:
    """`neighbours` are the slabs just before and after, whose bytes other windows will read."""

    def __init__(
        self, layout: Layout, slabs: list[Slab], neighbours: list[Slab], limits: Limits
    ) -> None:
        self._layout = layout
        self.slabs = slabs
        self.nbytes = sum(slab.nbytes for slab in slabs)
        requests, self._extents = _requests(layout, slabs)
        self._plan = coalesce(requests, limits, _requests(layout, neighbours)[0])
        if layout.fallback:
            self.counts = Counts(len(slabs), len(slabs), self.nbytes)
            return
        sizes = self._plan.transfers.size
        self.counts = Counts(sum(slab.requests for slab in slabs), len(sizes), int(sizes.sum()))

    def start(self, fetcher: Fetcher) -> tuple[list[Array], list[Future[None]]]:
        """Allocate the results on the caller's stream, and queue the reads that fill them."""
        device, layout = fetcher.device, self._layout
        with device.current():
            arrays = [self._allocate(device, slab) for slab in self.slabs]
            # The pool hands out memory that kernels queued on this stream may still be using.
            allocated = device.mark()
        fetcher.count(self.counts if layout.fallback else Counts(self.counts.requests))
        if not self._plan.batches:
            return arrays, []
        filled = [pair for pair in zip(self.slabs, arrays, strict=True) if pair[0].boxes]
        delivery = _Delivery(layout, device, filled, self._extents, allocated)
        deliver = delivery.decode_and_scatter if layout.filters else delivery.scatter
        return arrays, fetcher.start(self._plan, deliver)

    def _allocate(self, device: Device, slab: Slab) -> Array:
        layout, shape = self._layout, slab.selection.shape
        if layout.fallback and slab.nbytes:
            return device.put(layout.fallback.read(slab.selection).astype(layout.dtype, order="C"))
        if slab.boxes and slab.boxes.has_holes:
            return device.xp.full(shape, layout.fill, layout.dtype)
        return device.xp.empty(shape, layout.dtype)


class _Delivery:
    """Takes a window's batches from staging to its arrays, which it keeps alive meanwhile."""

    def __init__(
        self,
        layout: Layout,
        device: Device,
        filled: list[tuple[Slab, Array]],
        extents: np.ndarray,
        allocated: Callable[[], None],
    ) -> None:
        self._layout, self._device, self._filled = layout, device, filled
        self._extents, self._allocated = extents, allocated
        slabs = [slab for slab, _ in filled]
        boxes = [slab.boxes for slab in slabs if slab.boxes]
        owner = np.repeat(np.arange(len(boxes)), [len(each.place) for each in boxes])
        addresses = np.array([address_of(array) for _, array in filled])
        self._strides = np.stack([each.strides for each in boxes])
        self._table = np.empty((len(owner), scatter.COLUMNS), np.int64)
        self._table[:, scatter.TARGET] = addresses[owner] + _joined(slabs, "place")
        self._table[:, scatter.COUNTS] = _joined(slabs, "counts")
        self._table[:, scatter.STRIDES] = owner
        if layout.filters:
            extent = _joined(slabs, "extent")
            order = np.argsort(extent)
            self._table[:, scatter.SOURCE] = _joined(slabs, "start")
            self._table = self._table[order]
            # The boxes of request r are the rows from edges[r] to edges[r + 1].
            self._edges = np.append(extent[order].searchsorted(extents), len(order))

    def scatter(self, buffer: Buffer, parts: Parts) -> None:
        table = self._table[parts.request]
        table[:, scatter.SOURCE] = buffer.address + parts.staged
        self._copy(table)

    def decode_and_scatter(self, buffer: Buffer, parts: Parts) -> None:
        """Take the stored chunks out of the buffer, then pass the decoded ones back through it."""
        stored = to_numpy(buffer.array[: int((parts.staged + parts.size).max())])
        stored = stored if self._device.is_gpu else stored.copy()
        size = chunk_bytes(self._layout)
        together = min(buffer.size // size, len(parts.request))
        decoded = np.empty(together * size, np.uint8) if self._device.is_gpu else buffer.array
        for first in range(0, len(parts.request), together):
            tables = []
            for place, part in enumerate(range(len(parts.request))[first : first + together]):
                request, start = parts.request[part], parts.staged[part]
                chunk = self._decode(stored[start : start + parts.size[part]], request)
                decoded[place * size : (place + 1) * size] = chunk
                tables.append(self._table[self._edges[request] : self._edges[request + 1]].copy())
                tables[-1][:, scatter.SOURCE] += buffer.address + place * size
            if self._device.is_gpu:
                buffer.array[: len(decoded)].set(decoded)
            self._copy(np.concatenate(tables))

    def _decode(self, data: np.ndarray, request: int) -> np.ndarray:
        layout, extent = self._layout, self._extents[request]
        skipped, file = int(layout.extents.skipped[extent]), layout.extents.file[extent]
        try:
            return decode(data, layout.filters, skipped, chunk_bytes(layout))
        except DecodeError as error:
            raise StorageError(
                f"{layout.files[file].path}: the chunk at offset {layout.extents.offset[extent]} "
                f"is damaged: {error}"
            ) from error

    def _copy(self, table: np.ndarray) -> None:
        self._allocated()
        scatter.scatter(self._device, table, self._strides, self._layout.stored)
