"""From a staging buffer to a window's arrays: as the bytes are, or chunk by decoded chunk."""

from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from gdsbatch import scatter
from gdsbatch.coalesce import Parts, Plan, Requests
from gdsbatch.codecs import DecodeError, decode
from gdsbatch.counts import Counts
from gdsbatch.device import Array, address_of, to_numpy
from gdsbatch.engines.base import Buffer
from gdsbatch.errors import StorageError
from gdsbatch.fetcher import Fetcher
from gdsbatch.layouts.base import Layout
from gdsbatch.queue import Flow
from gdsbatch.slab import Slab, column_of


def whole_chunks(layout: Layout, extent: np.ndarray) -> Requests:
    """A request for each of these extents, once, in their rising order."""
    extents, extent = layout.extents, np.unique(extent)
    return Requests(extents.file[extent], extents.offset[extent], extents.size[extent])


def by_extent(extent: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Some boxes sorted by `extent`, the edges between their groups, and each group's extent."""
    boxes = boxes[np.argsort(extent[boxes])]
    extents, firsts = np.unique(extent[boxes], return_index=True)
    return boxes, np.append(firsts, len(boxes)), extents


class Delivery:
    """A window's boxes, and the arrays that they fill, which it keeps alive meanwhile."""

    def __init__(
        self,
        layout: Layout,
        fetcher: Fetcher,
        flow: Flow,
        filled: list[tuple[Slab, Array]],
        allocated: Callable[[], None],
    ) -> None:
        self.layout, self.fetcher, self.flow = layout, fetcher, flow
        self._filled, self._allocated = filled, allocated
        self.slabs = [slab for slab, _ in filled]
        owner = np.repeat(np.arange(len(filled)), [slab.box_count for slab in self.slabs])
        addresses = np.array([address_of(array) for _, array in filled])
        self._strides = np.stack([slab.boxes.strides for slab in self.slabs if slab.boxes])
        self._table = np.empty((len(owner), scatter.COLUMNS), np.int64)
        self._table[:, scatter.TARGET] = addresses[owner] + column_of(self.slabs, "place")
        self._table[:, scatter.COUNTS] = column_of(self.slabs, "counts")
        self._table[:, scatter.STRIDES] = owner

    def copy(self, boxes: np.ndarray, sources: np.ndarray) -> None:
        """Fill these boxes, whose first elements are at those addresses."""
        table = self._table[boxes]
        table[:, scatter.SOURCE] = sources
        self._allocated()
        scatter.scatter(self.fetcher.device, table, self._strides, self.layout.stored)

    def start_plain(self, plan: Plan) -> list[Future[None]]:
        """`plan` has a request for each box."""

        def deliver(buffer: Buffer, parts: Parts) -> None:
            self.copy(parts.request, buffer.address + parts.staged)

        return self.fetcher.start(plan, deliver, self.flow)

    def start_decoding(self, plan: Plan, boxes: np.ndarray | None = None) -> list[Future[None]]:
        """`plan` is for the `whole_chunks` of these boxes, or of all. Host threads decode them."""
        layout, is_gpu = self.layout, self.fetcher.device.is_gpu
        extent, start = column_of(self.slabs, "extent"), column_of(self.slabs, "start")
        boxes, edges, extents = by_extent(
            extent, np.arange(len(extent)) if boxes is None else boxes
        )
        size = layout.chunk_bytes

        def deliver(buffer: Buffer, parts: Parts) -> None:
            """Take the stored chunks out of the buffer, and pass the decoded ones back in."""
            stored = to_numpy(buffer.array[: int((parts.staged + parts.size).max())])
            stored = stored if is_gpu else stored.copy()
            together = min(buffer.size // size, len(parts.request))
            decoded = np.empty(together * size, np.uint8) if is_gpu else buffer.array
            for first in range(0, len(parts.request), together):
                filled, sources = [], []
                for place, part in enumerate(range(len(parts.request))[first : first + together]):
                    request, at = parts.request[part], parts.staged[part]
                    chunk = _decode(layout, extents[request], stored[at : at + parts.size[part]])
                    decoded[place * size : (place + 1) * size] = chunk
                    filled.append(boxes[edges[request] : edges[request + 1]])
                    sources.append(buffer.address + place * size + start[filled[-1]])
                if is_gpu:
                    buffer.array[: len(decoded)].set(decoded)
                self.copy(np.concatenate(filled), np.concatenate(sources))
            self.fetcher.tally.add(Counts(decoded_on_host=size * len(parts.request)))

        return self.fetcher.start(plan, deliver, self.flow)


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
