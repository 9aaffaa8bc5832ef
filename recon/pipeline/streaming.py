"""Running a plan: reading ahead, computing and writing behind, all at once."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np

from gdsbatch.toolkit import Array
from recon.algorithms.base import Algorithm
from recon.pipeline.planner import Plan
from recon.pipeline.progress import Advance
from recon.pipeline.slab_buffers import Sink
from recon.prepare.damage import DamageLog
from recon.prepare.preparation import Preparation
from recon.prepare.row_stream import cut
from recon.scans.loading import FrameLoader
from recon.scans.stacks import Key


class Clock:
    """Divides the time since it was made among activities. The innermost one is charged."""

    def __init__(self) -> None:
        self.spent = dict.fromkeys(("setup", "reading", "computing", "writing", "journal"), 0.0)
        self._activity, self._since = "setup", time.perf_counter()

    def _switch(self, activity: str) -> str:
        now, previous = time.perf_counter(), self._activity
        self.spent[previous] += now - self._since
        self._activity, self._since = activity, now
        return previous

    @contextmanager
    def charging(self, activity: str) -> Iterator[None]:
        outer = self._switch(activity)
        try:
            yield
        finally:
            self._switch(outer)

    def total(self) -> float:
        self._switch(self._activity)
        return sum(self.spent.values())


def keys_of(plan: Plan, preparation: Preparation) -> Iterator[Key]:
    for sweep in plan.sweeps:
        yield from preparation.keys(sweep.views, sweep.rows, plan.sizes.block)


def run_plan(
    plan: Plan,
    preparation: Preparation,
    algorithm: Algorithm,
    loader: FrameLoader,
    sink: Sink,
    findings: DamageLog,
    clock: Clock,
    advance: Advance,
) -> None:
    geometry, selection = algorithm.geometry, preparation.selection
    mask = _circle_mask(algorithm) if selection.options.circle_mask else None
    open_side = int(geometry.center > (geometry.columns - 1) / 2) if geometry.is_offset else None
    stream = loader.stream(selection.projections, keys_of(plan, preparation), plan.read_limit)

    def read() -> Array:
        with clock.charging("reading"):
            return next(stream)

    with closing(stream), clock.charging("computing"):
        for views, rows, slabs in plan.sweeps:
            blocks = preparation.blocks(read, views, rows, plan.sizes.block)
            waiting = iter(cut(rows, plan.sizes.block))
            added = rows.start
            for slab in slabs:
                while added < geometry.rows_for(slab).stop:
                    part = next(waiting)
                    algorithm.add(next(blocks), views, part)
                    added = part.stop
                if views.start == 0:
                    with clock.charging("writing"):
                        out = sink.room_for(slab)
                algorithm.project(slab, views, out)
                if views.stop == len(geometry.angles):
                    if mask is not None:
                        out *= mask
                    if plan.buffers:
                        # A slab must not be recorded as done before what was found in it.
                        preparation.harvest(findings, open_side)
                    sink.accept(slab, out)
                if plan.buffers:
                    # Otherwise the GPU's time would show up as the next wait for a buffer.
                    algorithm.device.synchronize()
                advance(len(slab) * (views.stop - views.start) / len(geometry.angles))
        preparation.harvest(findings, open_side)
    with clock.charging("writing"):
        sink.drain()


def _circle_mask(algorithm: Algorithm) -> Array:
    size = algorithm.geometry.size
    y, x = (np.array(part) - (size - 1) / 2 for part in algorithm.geometry.region)
    return algorithm.device.put(np.abs(x) <= np.sqrt((size / 2) ** 2 - y**2)[:, None])
