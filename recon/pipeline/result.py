"""The last phase of a reconstruction: what was done."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch.toolkit import format_size, html_table
from recon.pipeline.checks import routes
from recon.pipeline.context import Context
from recon.pipeline.dispatch import JobPlan
from recon.pipeline.iterative.residuals import residuals_of
from recon.pipeline.job import Job
from recon.pipeline.progress import duration


@dataclass(frozen=True, repr=False)
class Result:
    """What `reconstruct` did. Every attribute but `volume` is a key of `recon run --json`."""

    output: str | None
    center: float
    shape: tuple[int, ...]
    dtype: str
    units: str
    voxel_size: float | None
    # The first voxel's centre as (z, y, x), in the volume's unit of length.
    origin: tuple[float, float, float]
    # What an integer volume's 0 and largest value stand for.
    output_range: tuple[float, float] | None
    clipped_fraction: float
    algorithm: str
    device: str
    engine: str
    gds: str
    requests: int
    transfers: int
    bytes_read: int
    bytes_written: int
    # Bytes of compressed input decoded in each place, and bytes written to the cache.
    decoded_on_host: int
    decoded_on_gpu: int
    bytes_cached: int
    # How many times, on average, each needed row of the projections is read.
    reads_per_row: float
    slices_resumed: int
    seconds: float
    # Seconds of `setup` and `computing`, and of waiting for `reading`, `writing` and `journal`.
    time_spent: dict[str, float]
    warnings: list[str]
    notes: list[str]
    dry_run: bool
    volume: np.ndarray | None = field(default=None, repr=False)
    # For an iterative method: its count, the weight of `tv`, and after each iteration the norm of
    # the residual over that of the data.
    iterations: int | None = None
    regularization: float | None = None
    residuals: list[float] | None = None

    def as_json(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.repr}

    def _decoding(self) -> str:
        sizes = {
            "decoded {} on the GPU": self.decoded_on_gpu,
            "decoded {} on the host": self.decoded_on_host,
            "kept {} in the cache (see `gdsbatch cache`)": self.bytes_cached,
        }
        return ", ".join(text.format(format_size(size)) for text, size in sizes.items() if size)

    def _iterating(self) -> str:
        parts = [f"{self.iterations} iterations"] if self.iterations else []
        parts += [f"regularization {self.regularization}"] * (self.regularization is not None)
        return ", ".join(parts + [f"residual {each:.4g}" for each in (self.residuals or [])[-1:]])

    def summary(self) -> str:
        spent, shape = self.time_spent, " x ".join(map(str, self.shape))
        read, wrote = ("would read", "would write") if self.dry_run else ("read", "wrote")
        lines = [
            f"{self.output or 'volume'}: {shape} in {self.units}, center {self.center:.10g}",
            f"  {self.algorithm} on {self.device}; engine {self.engine}, GDS {self.gds}",
            f"  {read} {format_size(self.bytes_read)} ({self.requests} requests in "
            f"{self.transfers} transfers), {wrote} {format_size(self.bytes_written)}",
        ]
        lines += [f"  {text}" for text in (self._iterating(), self._decoding()) if text]
        if self.output_range:
            low, high = self.output_range
            clipped = "" if self.dry_run else f"; {self.clipped_fraction:.3%} clipped"
            lines.append(f"  {self.dtype} for {low}:{high}{clipped}")
        if self.slices_resumed:
            lines.append(f"  {self.slices_resumed} slices were finished before")
        if not self.dry_run:
            lines.append(
                f"  {self.seconds:.2f} s: setup {spent['setup']:.2f}, computing "
                f"{spent['computing']:.2f}, waiting for reads {spent['reading']:.2f}, "
                f"for writes {spent['writing']:.2f}; bound by {max(spent, key=spent.__getitem__)}"
            )
        return "\n".join(lines + [f"  note: {note}" for note in self.notes])

    def __repr__(self) -> str:
        return "\n".join([*(f"warning: {each}" for each in self.warnings), self.summary()])

    def _repr_html_(self) -> str:
        rows = {**self._volume_rows(), **self._work_rows()}
        title = "Plan" if self.dry_run else "Reconstruction"
        shown = [(name, text) for name, text in rows.items() if text]
        return html_table(title, shown, self.notes, self.warnings)

    def _volume_rows(self) -> dict[str, str | None]:
        values = f"{self.dtype}, in {self.units}"
        if self.output_range:
            low, high = self.output_range
            values = f"{self.dtype}, for {low:.4g} to {high:.4g} ({self.units})"
        return {
            "output": self.output or "in memory, as result.volume",
            "shape": "{} time points of ".format(*self.shape) * (len(self.shape) > 3)
            + "{} slices of {} x {} voxels".format(*self.shape[-3:]),
            "voxel size": _length(self.voxel_size) if self.voxel_size else None,
            "values": values,
            "clipped": f"{100 * self.clipped_fraction:.2g}%" if self.clipped_fraction else None,
            "center": f"column {round(self.center, 3):.10g}",
        }

    def _work_rows(self) -> dict[str, str | None]:
        spent = ", ".join(
            f"{phase} {duration(each)}" for phase, each in self.time_spent.items() if each >= 0.005
        )
        read = f"{format_size(self.bytes_read)} in {self.transfers:,} transfers"
        read += f", for {self.requests:,} requests"
        if self.reads_per_row > 1:
            read += f"; each row {self.reads_per_row:.3g} times"
        written = format_size(self.bytes_written) if self.bytes_written else None
        return {
            "algorithm": f"{self.algorithm} on {self.device}",
            "solved with": self._iterating(),
            "engine": f"{self.engine}, GDS {self.gds}" if self.engine != "none" else None,
            "to read" if self.dry_run else "read": read if self.bytes_read else None,
            "decoding": self._decoding(),
            "to write" if self.dry_run else "written": written,
            "finished before": f"{self.slices_resumed} slices" if self.slices_resumed else None,
            "time": None if self.dry_run else f"{duration(self.seconds)} ({spent})",
        }


def _length(millimetres: float) -> str:
    unit, size = (
        ("mm", 1) if millimetres >= 0.5 else ("µm", 1e-3) if millimetres >= 1e-4 else ("nm", 1e-6)
    )
    return f"{millimetres / size:.4g} {unit}"


def solver_facts(job: Job, context: Context) -> dict[str, Any]:
    """The values of `iterations=` and `regularization=` that give the same volume again."""
    # Each time point of a series has its own.
    if not job.problem or job.time_points:
        return {}
    iterations = len(residuals_of(context.damage)) or job.request.options.iterations
    return {"iterations": iterations, "regularization": job.problem.regularization}


def result_of(
    job: Job, plan: JobPlan | None, context: Context, output: Path | None = None, **others: Any
) -> Result:
    """`others` replace attributes, with what only the caller knows."""
    request, loader, counts = job.request, context.loader, context.loader.counts
    if plan and request.options.dry_run:
        keys = plan.keys(job.preparation(context.device))
        counts = loader.plan(request.selection.projections, keys, plan.read_limit)
    is_file = request.selection.projections.files
    found = routes(request, context, None if is_file else output)
    engine, gds = next(iter(found.values()), ("none", "off"))
    facts: dict[str, Any] = {
        "output": str(output) if output else None,
        "center": job.center,
        "shape": job.stored_shape,
        "dtype": request.options.dtype,
        "units": request.units,
        "voxel_size": job.voxel_size,
        "origin": job.origin,
        "output_range": job.encoding.span,
        "clipped_fraction": job.clipped_fraction(context.damage),
        "algorithm": job.algorithm_name(context.device),
        "device": str(context.device),
        "engine": engine,
        "gds": gds,
        "bytes_written": 0,
        "reads_per_row": plan.reads_per_row if plan else 0.0,
        "slices_resumed": 0,
        "seconds": context.clock.total(),
        "time_spent": context.clock.spent,
        "warnings": context.messages.warnings,
        "notes": [*context.messages.notes, *loader.notes.values()],
        "dry_run": request.options.dry_run,
    }
    if solved := solver_facts(job, context):
        facts |= solved | {"residuals": residuals_of(context.damage)}
    return Result(**facts | asdict(counts) | others)
