"""One reconstruction: its geometry and plan, and running any of its slices."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch import InputError, StorageError, to_numpy
from gdsbatch.toolkit import CPU, Array, Device, choose_device, choose_engine, format_size, gds_mode
from recon.algorithms import Algorithm, Method, choose_algorithm
from recon.pipeline.encoding import Encoding, span_of
from recon.pipeline.output_grid import build_geometry, choose_slices
from recon.pipeline.planner import Plan, Planner
from recon.pipeline.progress import Advance, progress
from recon.pipeline.result import Result
from recon.pipeline.slab_buffers import HandOff, InPlace, Sink
from recon.pipeline.streaming import Clock, keys_of, run_plan
from recon.prepare.calibration import UsableFrames
from recon.prepare.center import locate_center
from recon.prepare.damage import DamageLog, warn_of_damage
from recon.prepare.preparation import Preparation
from recon.prepare.steps import Step
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection, select
from recon.settings.messages import Messages

# The slices that an automatic range is taken from. In a cone beam each needs many rows.
_SAMPLES, _CONE_SAMPLES = 7, 3
_MUCH_CLIPPED = 0.01


class InputChangedError(StorageError):
    """What has been computed may mix the old input with the new."""


class Job:
    """Making one reads only metadata. `settle` comes next, and then any number of runs."""

    def __init__(
        self,
        selection: ScanSelection,
        loader: FrameLoader,
        messages: Messages,
        steps: Sequence[Step] = (),
    ) -> None:
        self.selection, self.options = selection, selection.options
        self.loader, self.device = loader, loader.device
        self.messages, self.steps = messages, steps
        self.slices, self.all_slices = choose_slices(selection)
        self.clock, self.findings = Clock(), DamageLog()
        self.encoding = Encoding(np.dtype(self.options.dtype), self.options.output_range)
        self.units = "1/mm" if selection.pixel else "1/pixel"
        # Which flats and darks are good, if that has been judged elsewhere.
        self.usable: UsableFrames | None = None

    @classmethod
    def open(
        cls,
        scan: Any,
        options: Mapping[str, Any],
        messages: Messages,
        steps: Sequence[Step] = (),
        device: Device | None = None,
        loader: type[FrameLoader] = FrameLoader,
    ) -> "Job":
        """`options` are parsed. A `device` is used in place of theirs, with the plain engine."""
        clock = Clock()
        if not isinstance(steps, list | tuple) or not all(isinstance(s, Step) for s in steps):
            raise InputError("steps must be a list of Step(function, stage=..., margin=...)")
        messages.strict = options.get("strict", False)
        selection = select(scan, options, messages)
        engine = "posix" if device else selection.options.engine
        device = device or choose_device(selection.options.device, messages.warn)
        limit = device.memory_limit(selection.options.memory_limit)
        job = cls(selection, loader(device, engine, limit), messages, steps)
        # What is wrong with the corrections should be said before the search for the centre.
        Preparation(selection, device, 0, steps)
        job.clock = clock
        return job

    def settle(self, center: float | None = None, span: Sequence[float] | None = None) -> None:
        """Make the automatic choices, unless they were made before."""
        center = self.options.center if center is None else center
        if center is None:
            center = locate_center(self.selection, self.loader, self.messages).center
            self.device.trim()
        self.center = center
        self.geometry = build_geometry(self.selection, center, self.messages)
        self.voxel_size = self.selection.pixel and self.geometry.voxel * self.geometry.pixel
        if self.encoding.dtype.kind == "u" and not self.encoding.span:
            low, high = span or self._sampled_span()
            self.encoding = Encoding(self.encoding.dtype, (low, high))

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.slices), *self.geometry.slice_shape

    def part(self, slices: range) -> "Job":
        """The same settled job, for other slices."""
        part = copy.copy(self)
        part.slices = slices
        return part

    def _sampled_span(self) -> tuple[float, float]:
        count, samples = _CONE_SAMPLES if self.geometry.source else _SAMPLES, []
        for place in sorted({len(self.slices) * (n + 1) // (count + 1) for n in range(count)}):
            sample = self.part(self.slices[place : place + 1])
            sample.messages, sample.findings = Messages.unheard(), DamageLog()
            # A slice may lie outside the beam. Any other fault, the run itself will report.
            with suppress(InputError):
                samples.append(to_numpy(sample.to_device_array()))
            self.device.trim()
        if not samples:
            self.part(self.slices[:1]).to_device_array()
            raise InputError("no sample slice could be reconstructed; give --output-range")
        return span_of(samples)

    # These two come to hold the job's memory, so each is made for the call that uses it.

    def algorithm(self) -> Algorithm:
        method = Method(self.options.filter, self.options.pad)
        return choose_algorithm(self.options.algorithm, self.geometry, self.device, method)

    def preparation(self) -> Preparation:
        center, taps = self.geometry.center, self.geometry.averaging_taps()
        return Preparation(self.selection, self.device, center, self.steps, taps)

    def plan(self, slices: list[range], buffered: bool, has_pyramid: bool = False) -> Plan:
        converts = buffered and (has_pyramid or self.encoding.dtype != np.float32)
        planner = Planner(self.preparation(), self.algorithm(), slices, buffered, converts)
        plan = planner.plan(self.loader.limit)
        if plan.limit_to_read_once:
            self.messages.note(
                f"a slab's rows do not fit the memory limit, so each row is read "
                f"{plan.reads_per_row:.1f} times; --memory-limit "
                f"{format_size(plan.limit_to_read_once)} would read it once"
            )
        return plan

    def calibrated(self) -> Preparation:
        preparation = self.preparation()
        rows = self.geometry.rows_for(self.slices)
        preparation.start(rows, self.loader, self.messages, self.usable)
        return preparation

    def _run(self, plan: Plan, make_sink: Callable[[], Sink], advance: Advance) -> None:
        preparation, algorithm = self.calibrated(), self.algorithm()
        if preparation.calibration and plan.buffers:
            self.device.trim()
        algorithm.allocate(plan.sizes)
        with closing(make_sink()) as sink:
            parts = preparation, algorithm, self.loader, sink
            run_plan(plan, *parts, self.findings, self.clock, advance)

    def run(self, plan: Plan, deliver: Callable[[int, Array], None], advance: Advance) -> None:
        """Hand slices of the output's type to `deliver`, with the first one's number."""

        def encode(first: int, slices: Array) -> None:
            encoded, clipped = self.encoding.encode(slices)
            self.findings.note("clipped", range(first, first + len(slices)), clipped)
            deliver(first, encoded)

        shape = plan.slab, *self.geometry.slice_shape
        self._run(plan, lambda: HandOff(encode, self.device, shape, plan), advance)

    def check_inputs(self) -> None:
        for file in self.selection.files:
            if not file.is_unchanged():
                raise InputChangedError(f"{file.path} changed after it was opened; open it again")

    def conclude(self) -> None:
        """Say what the runs found."""
        self.check_inputs()
        warn_of_damage(self.findings, self.selection, self.messages)
        clipped, span = self.findings.total("clipped"), self.encoding.span
        if clipped and not span:
            self.messages.warn(f"{clipped} values are too large for float16, and are clipped")
        elif self.clipped_fraction > _MUCH_CLIPPED and not self.options.output_range:
            self.messages.warn(
                f"{clipped} values lie outside the automatic range {span}, and are clipped; "
                "--output-range sets it"
            )

    @property
    def clipped_fraction(self) -> float:
        return self.findings.total("clipped") / math.prod(self.shape)

    def to_device_array(self) -> Array:
        """The settled job's float32 volume on the device, in the order of the current stream."""
        self._check_room(self.device.memory_limit(None), 4)
        volume = self.device.xp.empty(self.shape, np.float32)
        self.loader.limit = min(
            self.loader.limit, self.device.memory_limit(self.options.memory_limit)
        )
        self._run(self.plan([self.slices], False), lambda: InPlace(volume, self.slices), _unseen)
        return volume

    def to_numpy(self) -> Result:
        with self.device.computing():
            self.check_gds(None)
            self.settle()
            dtype, first = self.encoding.dtype, self.slices.start
            self._check_room(CPU.memory_limit(None), dtype.itemsize)
            if not self.device.is_gpu:
                free = CPU.memory_limit(None) - dtype.itemsize * math.prod(self.shape)
                self.loader.limit = min(self.loader.limit, free)
            plan = self.plan([self.slices], self.device.is_gpu or dtype != np.float32)
            if self.options.dry_run:
                return self.result(plan)
            volume = np.empty(self.shape, dtype)

            def deliver(start: int, slices: Array) -> None:
                volume[start - first : start - first + len(slices)] = to_numpy(slices)

            with progress(len(self.slices), self.options.quiet) as advance:
                if plan.buffers:
                    self.run(plan, deliver, advance)
                else:
                    self._run(plan, lambda: InPlace(volume, self.slices), advance)
            self.conclude()
            return self.result(plan, volume=volume)

    def _check_room(self, free: int, itemsize: int) -> None:
        if (size := itemsize * math.prod(self.shape)) > free:
            raise InputError(
                f"a volume of {self.shape} takes {format_size(size)}, too much for the "
                f"{format_size(free)} of memory at hand: give an output path, or select slices"
            )

    def route(self, output: Path | None) -> tuple[str, str]:
        """The engine that reads the scan, or else that writes the output, and its GDS mode."""
        files = self.selection.projections.files
        return self._route_to(files[0].path if files else output)

    def _route_to(self, path: Path | None) -> tuple[str, str]:
        if path is None:
            return "none", "off"
        engine = choose_engine(self.loader.engine, self.device, path)
        return engine, gds_mode(engine, self.device, path)

    def check_gds(self, output: Path | None) -> None:
        if not self.options.require_gds:
            return
        if self.options.compress:
            raise InputError("--require-gds: --compress writes from host memory; leave one out")
        inputs = [file.path for file in self.selection.projections.files[:1]]
        for path in filter(None, [*inputs, output]):
            engine, mode = self._route_to(path)
            if mode != "direct":
                raise InputError(
                    f"--require-gds: GDS is {mode} for {path} with the {engine} engine on "
                    f"{self.device}; `gdsbatch doctor {path.parent}` says why"
                )

    def result(self, plan: Plan | None, output: Path | None = None, **others: Any) -> Result:
        counts = self.loader.counts
        if plan and self.options.dry_run:
            keys = keys_of(plan, self.preparation())
            counts = self.loader.plan(self.selection.projections, keys, plan.read_limit)
        engine, gds = self.route(output)
        facts: dict[str, Any] = {
            "output": str(output) if output else None,
            "center": self.center,
            "shape": self.shape,
            "dtype": self.options.dtype,
            "units": self.units,
            "voxel_size": self.voxel_size,
            "output_range": self.encoding.span,
            "clipped_fraction": self.clipped_fraction,
            "algorithm": self.algorithm().name,
            "device": str(self.device),
            "engine": engine,
            "gds": gds,
            "requests": counts.requests,
            "transfers": counts.transfers,
            "bytes_read": counts.bytes_read,
            "bytes_written": 0,
            "decoded_on_host": counts.decoded_on_host,
            "decoded_on_gpu": counts.decoded_on_gpu,
            "bytes_cached": counts.bytes_cached,
            "reads_per_row": plan.reads_per_row if plan else 0.0,
            "slices_resumed": 0,
            "seconds": self.clock.total(),
            "time_spent": self.clock.spent,
            "warnings": self.messages.warnings,
            "notes": [*self.messages.notes, *self.loader.notes.values()],
            "dry_run": self.options.dry_run,
        }
        return Result(**facts | others)


def _unseen(_: float) -> None:
    """No bar shows this run."""
