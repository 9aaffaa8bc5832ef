"""An export as a job and a plan: the pipeline's corrected blocks, with a copy as its last stage.

The output's slices are called planes here. They are views, or the sinograms of rows. Views keep
their roll and shifts, which are recorded as geometry, so that they are resampled only once.
"""

import logging
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gdsbatch.toolkit import MIB, MOST_STAGING, Array, Device, format_size
from recon.algorithms.base import Algorithm, Sizes
from recon.algorithms.copying import Copy
from recon.geometry.geometry import Needed
from recon.pipeline.context import Context
from recon.pipeline.footprint import AMPLE, USABLE, Footprint
from recon.pipeline.job import Job
from recon.pipeline.planner import Plan
from recon.pipeline.progress import no_progress
from recon.pipeline.spill import Spill
from recon.pipeline.streaming import run_in_place
from recon.pipeline.sweeps import Sweep
from recon.prepare.preparation import Preparation
from recon.prepare.read_limits import too_little_memory
from recon.prepare.row_stream import cut, total_margin, widen

_log = logging.getLogger(__name__)

_LARGEST_BLOCK = 256 * MIB
# The share of the limit that computing should keep within, since an export mostly reads and writes.
_ROOMY = 0.4


@dataclass(frozen=True, kw_only=True)
class ExportJob(Job):
    """Its `slices` are planes. Those of the volume that it is for remain in `request`."""

    stage: str
    order: str
    # The binned rows that are kept, and the planes to make: some of those rows, or of the views.
    rows: range
    planes: range

    @classmethod
    def of(cls, job: Job, device: Device, stage: str, order: str) -> "ExportJob":
        rows = _rows_to_keep(job, device)
        planes = rows if order == "rows" else range(len(job.request.selection.views))
        return cls(
            **vars(replace(job, problem=None)), stage=stage, order=order, rows=rows, planes=planes
        )

    @property
    def slices(self) -> range:
        return self.planes

    @property
    def shape(self) -> tuple[int, int, int]:
        lines = self.request.selection.views if self.order == "rows" else self.rows
        return len(self.planes), len(lines), self.geometry.columns

    @property
    def circle_mask(self) -> np.ndarray | None:
        return None

    def for_slices(self, slices: range) -> "ExportJob":
        return replace(self, planes=slices)

    def needs(self, slices: range, among: range | None = None) -> Needed:
        if self.order == "rows":
            return Needed(range(len(self.request.selection.views)), slices)
        return Needed(slices, self.rows)

    def algorithm(self, device: Device) -> Algorithm:
        return Copy(device, self.order == "rows", self.stage == "transmission")

    def preparation(self, device: Device) -> Preparation:
        preparation = super().preparation(device)
        preparation.omit_straightening()
        return preparation


def _rows_to_keep(job: Job, device: Device) -> range:
    """Those that the selected slices are made from, and those that are level with them."""
    geometry, request = job.geometry, job.request
    # A helix's weights, and the orbit that is fitted to vectors, depend on the detector's height.
    if geometry.helix or request.options.vectors is not None:
        return range(geometry.rows)
    needed, preparation = job.needs(job.slices).rows, job.preparation(device)
    margin = total_margin(preparation.stages)
    preparation.omit_straightening()
    margin -= total_margin(preparation.stages)
    # A shift must stay smaller than the detector.
    if (shifts := geometry.orbit.shifts) is not None:
        margin = max(margin, math.ceil(np.abs(shifts[:, 1]).max()))
    rows = range(min(needed.start, job.slices.start), max(needed.stop, job.slices.stop))
    return widen(rows, margin, geometry.rows)


def planes_on_device(job: ExportJob, context: Context) -> Array:
    """A few planes as one array, ready in the order of the current stream."""
    planes = context.device.xp.empty(job.shape, np.float32)
    plan = plan_export(job, context, [job.planes], buffered=False)
    run_in_place(planes, job, plan, context, no_progress)
    return planes


def plan_export(
    job: ExportJob,
    context: Context,
    spans: list[range],
    buffered: bool = True,
    has_pyramid: bool = False,
    limit: int | None = None,
) -> Plan:
    """As `plan_job`: the thickest slabs that leave room to read ahead and to write behind."""
    limit = context.loader.limit if limit is None else min(limit, context.loader.limit)
    planner = _Planner(job, context.device, spans, buffered, has_pyramid, limit)
    if not (plan := planner.plan()):
        needed = planner.least_limit()
        raise too_little_memory(job.request.selection, context.loader, needed, "exporting", limit)
    _log.info(
        "plan: slabs of %d %s; of %s, %s to read ahead and %s to write behind",
        *(plan.slab, job.order, *map(format_size, (limit, plan.read_limit, plan.write_staging))),
    )
    if plan.spill and buffered:
        context.messages.note(
            "ring removal and steps take all views of a row at once, so an earlier pass by rows "
            f"leaves the corrected views in a temporary file in {tempfile.gettempdir()} (TMPDIR); "
            '`order="rows"` needs none'
        )
    return plan


@dataclass(frozen=True)
class _Choice:
    # The planes in a slab, the slab buffers, and the rows in a block of any earlier pass.
    slab: int
    buffers: int
    spilled: int = 0


class _Planner:
    def __init__(
        self,
        job: ExportJob,
        device: Device,
        spans: list[range],
        buffered: bool,
        has_pyramid: bool,
        limit: int,
    ) -> None:
        self._job, self._spans, self._buffered, self._limit = job, spans, buffered, limit
        self._memory = memory = Footprint(job, device, spans, buffered, has_pyramid, limit)
        # Checking a slab's values takes two masks on the CPU, and a pyramid is made beside it.
        self._spare_slabs = buffered * max(has_pyramid, 0.5 * (not device.is_gpu))
        self._staging = max(memory.least_staging, min(memory.slice_bytes, 4 * MIB)) * buffered

    def plan(self) -> Plan | None:
        fitting = [each for each in self._choices() if self._least(each) <= self._limit]
        roomy = [each for each in fitting if self._computing(each) <= _ROOMY * self._limit]
        return self._build(roomy[0] if roomy else fitting[-1]) if fitting else None

    def least_limit(self) -> int:
        return min(map(self._least, self._choices()))

    def _choices(self) -> Iterator[_Choice]:
        """From the fastest to the smallest."""
        job, memory, buffers = self._job, self._memory, 2 * self._buffered
        thickest = max(_LARGEST_BLOCK // memory.slice_bytes, 1)
        slabs = sorted({min(2**n, thickest, memory.longest) for n in range(9)}, reverse=True)
        if job.order == "rows" or not memory.mixes_views:
            yield from (_Choice(slab, buffers) for slab in slabs)
            return
        views = len(job.request.selection.views)
        if len(self._spans) == 1 and views <= thickest:
            yield _Choice(memory.longest, min(buffers, 1))
        blocks = [n for n in (16, 8, 4, 2) if 4 * n * views * job.shape[2] <= _LARGEST_BLOCK]
        yield from (_Choice(slab, buffers, block) for block in (*blocks, 1) for slab in slabs)

    def _block(self, choice: _Choice) -> tuple[int, int]:
        """The views and rows that pass through the corrections together."""
        if self._job.order == "rows":
            return self._job.shape[1], choice.slab
        # Phase retrieval takes views in pairs.
        return choice.slab + choice.slab % 2, choice.spilled or len(self._job.rows)

    def _computing(self, choice: _Choice) -> int:
        memory = self._memory
        slabs = choice.buffers + self._spare_slabs + 2 * bool(choice.spilled)
        slab_bytes = int(slabs * choice.slab * memory.slice_bytes)
        return memory.preparing(*self._block(choice)) + slab_bytes

    def _least(self, choice: _Choice) -> int:
        running = self._computing(choice) + self._memory.reading(*self._block(choice))
        return math.ceil(max((running + self._staging) / USABLE, self._memory.least_to_average))

    def _build(self, choice: _Choice) -> Plan:
        job, memory, block = self._job, self._memory, self._block(choice)
        free = int(USABLE * self._limit) - self._computing(choice)
        most = MOST_STAGING if self._limit >= AMPLE else min(MOST_STAGING, 256 * MIB)
        staging = max(min((free - memory.reading(*block)) // 3, most), self._staging)
        staging *= self._buffered
        if job.order == "rows":
            parts = [(span, cut(span, choice.slab)) for span in self._spans]
        else:
            parts = [(slab, [slab]) for span in self._spans for slab in cut(span, choice.slab)]
        sweeps = []
        for planes, slabs in parts:
            views, rows = job.needs(planes)
            sweeps.append(Sweep(slice(views.start, views.stop), rows, slabs, len(slabs)))
        length, views = choice.slab if job.order == "rows" else len(job.rows), memory.needed.views
        spill = Spill(slice(views.start, views.stop), job.rows, choice.spilled)
        return Plan(
            sweeps=sweeps,
            sizes=Sizes(block[0], length, length, choice.slab),
            slab=choice.slab,
            buffers=choice.buffers,
            delivered_together=choice.slab,
            read_limit=free - staging,
            write_staging=staging,
            reads_per_row=1.0,
            limit_to_read_once=None,
            spill=spill if choice.spilled else None,
        )
