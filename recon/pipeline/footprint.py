"""The memory that a job holds, for each choice of slabs, blocks and groups of views."""

import functools
import math
from typing import Literal, NamedTuple

import numpy as np

from gdsbatch.toolkit import MIB, Device, least_staging, limit_to_read, round_down
from recon.algorithms.base import Sizes
from recon.pipeline.job import Job
from recon.prepare.calibration import PLANES_KEPT, PLANES_TO_BUILD
from recon.prepare.read_limits import limit_to_calibrate
from recon.prepare.row_stream import cut, rows_held

# The share of the limit that is planned. The rest is for the allocator's rounding and small tables.
USABLE = 0.92
# A slab is delivered in parts of up to this size. Converting a part takes twice its memory.
_DELIVERED = 64 * MIB
# From this limit on, deliveries and the staging for writes are larger, which spares Python's time.
AMPLE, _AMPLY_DELIVERED = 8192 * MIB, 256 * MIB


class Choice(NamedTuple):
    """An order of sweeps.py; the slices in a slab, rows in a block, and views in a sweep."""

    order: Literal["by rows", "by views", "slab by slab"]
    slab: int
    block: int
    views: int
    # Slab buffers: with one to spare, a slab is written while the next is computed.
    buffers: int


class Footprint:
    """`converts` says that slices change type, or are shrunk for a pyramid, before writing."""

    def __init__(
        self,
        job: Job,
        device: Device,
        spans: list[range],
        buffered: bool,
        converts: bool,
        limit: int,
    ) -> None:
        self.preparation, self.algorithm = job.preparation(device), job.algorithm(device)
        self._geometry, self._spans, self._selection = job.geometry, spans, job.request.selection
        self._buffered, self._converts, self._is_ample = buffered, converts, limit >= AMPLE
        self.longest = max(map(len, spans))
        self.needed = job.needs(range(spans[0].start, spans[-1].stop))
        self.slice_bytes = 4 * math.prod(job.shape[1:])
        self.least_staging = least_staging(self.slice_bytes * job.request.options.compress)
        self._rows_read = len(self.preparation.rows_read(self.needed.rows))
        self._least_for_flats = limit_to_calibrate(self._selection, device, self._rows_read)
        self._band = functools.cache(self._widest_band)

    @property
    def mixes_views(self) -> bool:
        """Whether a correction must be given all views of its rows."""
        return self.preparation.views_read(slice(0, 0)).stop > 0

    def spills(self, choice: Choice) -> bool:
        """Whether an earlier pass by rows corrects the views, and leaves them in a file."""
        is_grouped = choice.order != "by rows"
        return is_grouped and self.mixes_views and not self._geometry.orbit.is_circle

    def slabs(self, thickness: int) -> list[range]:
        return [slab for span in self._spans for slab in self.slabs_of(span, thickness)]

    def slabs_of(self, span: range, thickness: int) -> list[range]:
        tile = self.algorithm.tile_depth
        if self._geometry.slices_are_rows or thickness % tile:
            return cut(span, thickness)
        # The fast kernel's tiles are aligned to the whole volume.
        aligned = cut(range(round_down(span.start, tile), span.stop), thickness)
        return [range(max(slab.start, span.start), slab.stop) for slab in aligned]

    def delivered_together(self, choice: Choice) -> int:
        if self._is_ample:
            return max(min(_AMPLY_DELIVERED // self.slice_bytes, choice.slab), 1)
        return max(min(_DELIVERED // self.slice_bytes, choice.slab // (1 + 3 * self._converts)), 1)

    def _widest_band(self, thickness: int, is_rolling: bool) -> int:
        if self._geometry.helix:
            return len(self.needed.rows)
        needs = (self._geometry.needs(slab).rows for slab in self.slabs(thickness))
        starts, stops = np.array([(rows.start, rows.stop) for rows in needs]).T
        # Rows come in rising order, so with a detector that is upside down all of them must wait.
        return int(((np.maximum.accumulate(stops) if is_rolling else stops) - starts).max())

    def sizes(self, choice: Choice) -> Sizes:
        band = self._band(choice.slab, choice.order == "by rows")
        return Sizes(choice.views, choice.block, band, min(choice.slab, self.longest))

    def least_by_rows(self) -> int:
        """A quick lower bound on what a sweep of all views holds."""
        span = self._spans[0]
        band = len(self._geometry.needs(span[len(span) // 2 :][:1]).rows)
        return self.algorithm.memory(Sizes(len(self.needed.views), 1, band, 1))

    def _block_pixels(self, views: int, block: int) -> int:
        """The pixels of one block as it is read."""
        views = self.preparation.views_read(slice(0, views)).stop
        return views * block * self._selection.row_bin * len(self._selection.read_columns)

    def _flat_bytes(self) -> int:
        """The bytes of one float32 flat."""
        has_flats = self._selection.options.values == "counts"
        return 4 * self._rows_read * len(self._selection.read_columns) * has_flats

    def _kept(self) -> int:
        """The flats, the stages' tables, and the tally of damage."""
        planes = (PLANES_KEPT - 1 + len(self._selection.flat_groups)) * self._flat_bytes()
        tables = sum(stage.tables for stage in self.preparation.stages)
        return planes + tables + 4 * len(self.needed.views) * self._rows_read

    def preparing(self, views: int, block: int) -> int:
        """The bytes held for correcting blocks of this many views and rows."""
        preparation, selection = self.preparation, self._selection
        # A block as stored, as float32, and under interpolated flats its gains.
        per_pixel = selection.projections.dtype.itemsize + 4 + 4 * (len(selection.flat_groups) > 1)
        fine = block * selection.row_bin
        # It is cropped into a copy, and binned into another.
        fine_rows = rows_held(preparation.fine_stages, fine, selection.scan.rows)
        fine_rows += fine * (
            selection.options.bin > 1 and selection.read_columns != selection.columns
        )
        rows = block + rows_held(preparation.stages, block, self._geometry.rows)
        pixels = fine_rows * len(selection.source_columns) + rows * self._geometry.columns
        held = int(4 * preparation.views_read(slice(0, views)).stop * pixels)
        return self._block_pixels(views, block) * per_pixel + held + self._kept()

    def computing(self, choice: Choice) -> int:
        """The bytes held while sweeping: blocks in the stages, flats, the algorithm, and slabs."""
        slices = choice.buffers * min(choice.slab, self.longest)
        slices += self._selection.options.circle_mask
        # On the CPU, looking for values that are not finite takes two masks.
        checks = self._buffered and not self.algorithm.device.is_gpu
        slices += math.ceil(max(2 * self._converts, checks / 2) * self.delivered_together(choice))
        if self.spills(choice):
            blocks = self._kept() + 8 * choice.views * choice.block * self._geometry.columns
        else:
            blocks = self.preparing(choice.views, choice.block)
        return blocks + slices * self.slice_bytes + self.algorithm.memory(self.sizes(choice))

    def reading(self, views: int, block: int) -> int:
        """The least that reading blocks of this many views and rows takes."""
        stack = self._selection.projections
        nbytes = 2 * self._block_pixels(views, block) * stack.dtype.itemsize
        return limit_to_read(stack.layout, self.algorithm.device, nbytes) if stack.layout else 0

    def least_limit(self, choice: Choice) -> int:
        staging = max(self.least_staging, min(self.slice_bytes, 4 * MIB)) * self._buffered
        if self.spills(choice):
            running = max(self.computing(choice), self.preparing(1, 1) + self.reading(1, 1))
        else:
            running = self.computing(choice) + self.reading(choice.views, choice.block)
        # Flats are averaged before anything else is allocated.
        return math.ceil(max((running + staging) / USABLE, self.least_to_average))

    @property
    def least_to_average(self) -> int:
        """The limit for averaging the flats, with a quarter of it left for reading."""
        return max(math.ceil(PLANES_TO_BUILD * self._flat_bytes() / 0.75), self._least_for_flats)
