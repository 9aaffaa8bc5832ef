"""One reconstruction, from its checked options to its result."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch.device import CPU, Array, choose_device
from gdsbatch.engines import choose_engine
from gdsbatch.errors import InputError, StorageError
from gdsbatch.layouts.base import File
from gdsbatch.output import Output
from gdsbatch.outputs.base import Description
from gdsbatch.sizes import format_size
from gdsbatch.support import gds_mode
from gdsbatch.volume import Volume
from recon.algorithms import Algorithm, Method, choose_algorithm
from recon.center import locate_center
from recon.grid import build_geometry, choose_slices
from recon.pipeline import Clock, keys_of, run_plan
from recon.planner import Plan, Planner
from recon.preparation import Preparation
from recon.report import Messages, Result
from recon.scans.stacks import Reader
from recon.selection import Selection, select
from recon.sinks import HandOff, InPlace, Sink
from recon.stages import Step


class Job:
    """Making one reads only metadata. `options` are parsed, and `steps` are the user's own."""

    def __init__(
        self, scan: Any, options: Mapping[str, Any], messages: Messages, steps: Sequence[Step] = ()
    ) -> None:
        self._clock = Clock()
        if not isinstance(steps, list | tuple) or not all(isinstance(s, Step) for s in steps):
            raise InputError("steps must be a list of Step(function, stage=..., margin=...)")
        messages.strict = options.get("strict", False)
        self._messages, self._steps = messages, steps
        self.selection: Selection = select(scan, options, messages)
        self._options = self.selection.options
        self._slices, self._all_slices = choose_slices(self.selection)
        self.device = choose_device(self._options.device, messages.warn)
        limit = self.device.memory_limit(self._options.memory_limit)
        self.reader = Reader(self.device, self._options.engine, limit)

    def _settle_geometry(self) -> None:
        self._center = self._options.center
        if self._center is None:
            self._center = locate_center(self.selection, self.reader, self._messages).center
            self.device.trim()
        self._geometry = geometry = build_geometry(self.selection, self._center, self._messages)
        self._shape = (len(self._slices), *geometry.slice_shape)
        self._units = "1/mm" if self.selection.pixel else "1/pixel"
        self._voxel_size = self.selection.pixel and geometry.voxel * geometry.pixel

    # These two come to hold the job's memory, so each is made for the call that uses it.

    def _algorithm(self) -> Algorithm:
        method = Method(self._options.filter, self._options.pad)
        return choose_algorithm(self._options.algorithm, self._geometry, self.device, method)

    def _preparation(self) -> Preparation:
        center, taps = self._geometry.center, self._geometry.averaging_taps()
        return Preparation(self.selection, self.device, center, self._steps, taps)

    def _plan(self, buffered: bool) -> Plan:
        planner = Planner(self._preparation(), self._algorithm(), self._slices, buffered)
        plan = planner.plan(self.reader.limit)
        if plan.limit_to_read_once:
            self._messages.notes.append(
                f"a slab's rows do not fit the memory limit, so each row is read "
                f"{plan.reads_per_row:.1f} times; --memory-limit "
                f"{format_size(plan.limit_to_read_once)} would read it once"
            )
        return plan

    def _run(self, plan: Plan, make_sink: Callable[[], Sink], is_quiet: bool) -> None:
        geometry, preparation, algorithm = self._geometry, self._preparation(), self._algorithm()
        preparation.start(geometry.rows_for(self._slices), self.reader, self._messages)
        if self.selection.options.values == "counts":
            self.device.trim()
        algorithm.allocate(plan.sizes)
        with closing(make_sink()) as sink, _progress(len(self._slices), is_quiet) as advance:
            run_plan(plan, preparation, algorithm, self.reader, sink, self._clock, advance)
        open_side = (
            int(geometry.center > (geometry.columns - 1) / 2) if geometry.is_offset else None
        )
        preparation.warn_of_damage(self._messages, open_side)
        for file in self.selection.files:
            if not file.path.exists() or File.at(file.path) != file:
                raise StorageError(f"{file.path} changed after it was opened; open it again")

    def to_device_array(self) -> Array:
        """The volume on the device, computed in the order of the current stream."""
        with self.device.current():
            self._settle_geometry()
            self._check_room(self.device.memory_limit(None))
            volume = self.device.xp.empty(self._shape, np.float32)
            self.reader.limit = self.device.memory_limit(self._options.memory_limit)
            self._run(self._plan(False), lambda: InPlace(volume, self._slices), is_quiet=True)
        return volume

    def to_numpy(self) -> Result:
        with self.device.computing():
            self._settle_geometry()
            self._check_room(CPU.memory_limit(None))
            if not self.device.is_gpu:
                free = CPU.memory_limit(None) - 4 * math.prod(self._shape)
                self.reader.limit = min(self.reader.limit, free)
            plan = self._plan(self.device.is_gpu)
            self._check_gds(None)
            if self._options.dry_run:
                return self._result(plan)
            volume = np.empty(self._shape, np.float32)
            self._run(plan, lambda: self._sink(volume, plan), self._options.quiet)
            return self._result(plan, volume=volume)

    def to_disk(self, path: str | os.PathLike[str]) -> Result:
        # What is wrong with the path should be said before the search for the centre.
        self._output(
            path,
            Description(
                (len(self._slices), 1, 1), np.dtype(np.float32), first_slice=self._slices.start
            ),
        )
        with self.device.computing():
            self._settle_geometry()
            plan, output = self._plan(True), self._output(path, self._description())
            self._check_gds(output.path)
            if self._options.dry_run:
                output.check_space()
                return self._result(plan, output.path, 4 * math.prod(self._shape))
            with Volume(output, self.device, self._options.engine, plan.write_staging) as volume:
                self._run(plan, lambda: self._sink(volume, plan), self._options.quiet)
                with self._clock.charging("writing"):
                    volume.close()
            return self._result(plan, output.path, volume.bytes_written)

    def _sink(self, volume: Any, plan: Plan) -> Sink:
        if not plan.buffers:
            return InPlace(volume, self._slices)
        return HandOff(volume, self._slices, self.device, plan.slab, plan.buffers)

    def _check_room(self, free: int) -> None:
        if (size := 4 * math.prod(self._shape)) > free:
            raise InputError(
                f"a volume of {self._shape} takes {format_size(size)}, too much for the "
                f"{format_size(free)} of memory at hand: give an output path, or select slices"
            )

    def _output(self, path: str | os.PathLike[str], description: Description) -> Output:
        return Output(
            path,
            description,
            overwrite=self._options.overwrite,
            inputs=[file.path for file in self.selection.files],
            is_part=len(self._slices) < self._all_slices,
        )

    def _description(self) -> Description:
        geometry = self._geometry
        middle, voxel = (geometry.size - 1) / 2, geometry.voxel * geometry.pixel
        z = (self._slices.start + 0.5) * voxel - (geometry.center_row + 0.5) * geometry.pixel
        y, x = (
            (middle - geometry.region[0].start) * voxel,
            (geometry.region[1].start - middle) * voxel,
        )
        details = {
            "source": self.selection.name,
            "options": self._options.record(),
            "steps": {str(number): step.name for number, step in enumerate(self._steps)},
            "center": self._center,
            "algorithm": self._algorithm().name,
            "origin": [z if geometry.rows > 1 else 0.0, y, x],
            "voxel_size": self._voxel_size,
            "units": self._units,
        }
        return Description(
            self._shape, np.dtype(np.float32), first_slice=self._slices.start, details=details
        )

    def _route(self, path: Path | None) -> tuple[str, str]:
        """The engine that serves a path, and its GDS mode."""
        if path is None:
            return "none", "off"
        engine = choose_engine(self._options.engine, self.device, path)
        return engine, gds_mode(engine, self.device, path)

    def _check_gds(self, output: Path | None) -> None:
        if not self._options.require_gds:
            return
        inputs = [file.path for file in self.selection.projections.files[:1]]
        for path in filter(None, [*inputs, output]):
            engine, mode = self._route(path)
            if mode != "direct":
                raise InputError(
                    f"--require-gds: GDS is {mode} for {path} with the {engine} engine on "
                    f"{self.device}; `gdsbatch doctor {path.parent}` says why"
                )

    def _result(
        self, plan: Plan, path: Path | None = None, written: int = 0, volume: Any = None
    ) -> Result:
        projections, counts = self.selection.projections, self.reader.counts
        if self._options.dry_run:
            counts = self.reader.plan(
                projections, keys_of(plan, self._preparation()), plan.read_limit
            )
        engine, gds = self._route(projections.files[0].path if projections.layout else path)
        assert self._center is not None
        return Result(
            output=str(path) if path else None,
            center=self._center,
            shape=self._shape,
            units=self._units,
            voxel_size=self._voxel_size,
            algorithm=self._algorithm().name,
            device=str(self.device),
            engine=engine,
            gds=gds,
            requests=counts.requests,
            transfers=counts.transfers,
            bytes_read=counts.bytes_read,
            bytes_written=written,
            reads_per_row=plan.reads_per_row,
            slices_resumed=0,
            seconds=self._clock.total(),
            time_spent=self._clock.spent,
            warnings=self._messages.warnings,
            notes=self._messages.notes,
            dry_run=self._options.dry_run,
            volume=volume,
        )


@contextmanager
def _progress(total: int, is_quiet: bool) -> Iterator[Callable[[float], None]]:
    if is_quiet or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("slices", total=total)
        yield lambda slices: progress.advance(task, slices)
