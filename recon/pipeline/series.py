"""A time series: one ordinary job for each window of views, all with one centre and one range."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import Array, Device, limit_to_read
from recon.geometry.geometry import Needed
from recon.pipeline.aligning import aligned
from recon.pipeline.context import Context
from recon.pipeline.encoding import Encoding
from recon.pipeline.job import Job
from recon.pipeline.planner import AnyPlan, plan_job
from recon.pipeline.progress import Advance
from recon.pipeline.request import JobRequest
from recon.pipeline.resolving import resolve
from recon.pipeline.slab_buffers import Deliver
from recon.pipeline.streaming import run_to
from recon.prepare.damage import DamageLog
from recon.prepare.preparation import Preparation
from recon.prepare.row_stream import cut, widen
from recon.scans.holding import FRAMES_AT_ONCE, HoldingLoader
from recon.scans.stacks import Key
from recon.settings.messages import Messages

# The shares of the limit for a window's views as they are stored, and for reading further ahead.
_HELD, _READING = 0.3, 0.15
# What a time point's own run notes under these names is about its slices, not about the views.
_OF_SLICES = ("clipped", "not finite", "misfits")


@dataclass(frozen=True, kw_only=True)
class SeriesJob(Job):
    """Its `slices` count through all time points. Its geometry is that of the first."""

    # The first of each time point's views, among those selected.
    starts: range
    planes: range

    @property
    def slices(self) -> range:
        return self.planes

    @property
    def time_points(self) -> int:
        return len(self.starts)

    def for_slices(self, slices: range) -> "SeriesJob":
        return replace(self, planes=slices)

    def needs(self, slices: range, among: range | None = None) -> Needed:
        """The rows are those of any time point, give or take how its angles fall."""
        times = [time for time, _ in self.pieces([slices])]
        stop = self.starts[times[-1]] + len(self.geometry.path)
        return Needed(range(self.starts[times[0]], stop), self.rows_for(self.request.slices))

    def rows_for(self, slices: range) -> range:
        slack = 0 if self.geometry.slices_are_rows else 1
        return widen(super().needs(slices).rows, slack, self.geometry.rows)

    def pieces(self, spans: Sequence[range]) -> Iterator[tuple[int, range]]:
        """Each time point in these spans, with its slices under their numbers in a volume."""
        own = self.request.slices
        for span in spans:
            for time in range(span.start // len(own), span[-1] // len(own) + 1):
                first = time * len(own)
                yield time, own[max(span.start - first, 0) : span.stop - first]

    def at(self, time: int, context: Context) -> Job:
        """The job that `views=` would give for this time point, but in float32."""
        request = _window(self.request, self.starts[time], "float32")
        job = resolve(request, context, request.trajectory.center or self.center)
        if job.shape[1:] != self.shape[1:] or request.extent[:3] != self.request.extent[:3]:
            raise InputError(
                f"time point {time} has other voxels than the first, so they make no series; "
                "give `size=` and `offset_scan=`"
            )
        return replace(job, usable=self.usable)


def _window(request: JobRequest, start: int, dtype: str | None = None) -> JobRequest:
    selection, options = request.selection, request.options
    assert options.series
    some = slice(start, start + options.series[0])
    options = replace(options, series=None, dtype=dtype or options.dtype)
    options = replace(options, output_range=None) if dtype else options
    views, angles = selection.views[some], selection.angles[some]
    selection = replace(selection, options=options, views=views, angles=angles)
    return replace(JobRequest.of(selection, request.steps), found=request.found)


def resolve_series(
    request: JobRequest,
    context: Context,
    center: float | None = None,
    span: Sequence[float] | None = None,
    found: Mapping[str, Any] | None = None,
) -> SeriesJob:
    """As `resolve`. The centre is the first time point's, and the range is that of three."""
    assert request.options.series
    (length, step), views = request.options.series, len(request.selection.views)
    if length > views:
        raise InputError(f"`series=` asks for windows of {length} views, but there are {views}")
    request, starts = aligned(request, context, found), range(0, views - length + 1, step)
    if request.trajectory.orbit.heights is not None:
        raise InputError("in a helix the sample moves on, so its windows make no `series=`")
    if left := views - starts[-1] - length:
        context.messages.note(f"the last {left} views fill no window, and are left out")
    first = resolve(_window(request, 0), context, center, span, is_first=center is None)
    request = replace(
        request.with_found(first.request), extent=first.request.extent, slices=first.slices
    )
    encoding, quiet = first.encoding, replace(context, messages=Messages(show=None))
    if encoding.span and not (span or request.options.output_range):
        later = {starts[len(starts) // 2], starts[-1]} - {0}
        jobs = [first, *(resolve(_window(request, n), quiet, first.center) for n in later)]
        lows, highs = zip(*(job.encoding.span or () for job in jobs), strict=True)
        encoding = Encoding(encoding.dtype, (min(lows), max(highs)))
    parts: dict[str, Any] = vars(first) | {"request": request, "encoding": encoding}
    return SeriesJob(**parts, starts=starts, planes=range(len(starts) * len(first.slices)))


class _Band(NamedTuple):
    """Slices that are made for one time point after another: (time, slices) for each."""

    slices: range
    pieces: list[tuple[int, range]]


@dataclass(frozen=True)
class SeriesPlan:
    job: SeriesJob
    bands: list[_Band]
    # Whether a window's views stay in memory, so that the next needs only its new ones.
    holds: bool
    # The limit for a time point's own plan, and the first of those.
    limit: int
    first: AnyPlan
    has_pyramid: bool
    scratch: Path | None
    read_limit: int
    reads_per_row: float
    buffers: int = 1

    @property
    def write_staging(self) -> int:
        return self.first.write_staging

    def keys(self, preparation: Preparation, bands: Sequence[_Band] = ()) -> Iterator[Key]:
        """For each piece, the views that the one before it did not leave in memory."""
        job, selection = self.job, self.job.request.selection
        for band in bands or self.bands:
            rows, stop = preparation.rows_read(job.rows_for(band.slices)), 0
            for time in dict.fromkeys(time for time, _ in band.pieces):
                start, end = job.starts[time], job.starts[time] + len(job.geometry.path)
                yield selection.views[max(start, stop) : end], rows, selection.read_columns
                stop = end * self.holds


def plan_series(
    job: SeriesJob,
    context: Context,
    spans: list[range],
    has_pyramid: bool,
    limit: int,
    scratch: Path | None,
) -> SeriesPlan:
    """Windows that overlap and do not fit in memory are taken a band of slices at a time."""
    own, length, device = job.request.slices, len(job.geometry.path), context.device
    overlaps, thickness = job.starts.step < length, len(own)

    def held(count: int) -> int:
        return max(_window_bytes(job, device, band) for band in cut(own, count))

    while overlaps and thickness > 1 and held(thickness) > _HELD * limit:
        thickness = (thickness + 1) // 2
    stack = job.request.selection.projections
    holds = bool(stack.layout) and held(thickness) <= _HELD * limit
    has_pyramid = has_pyramid or job.encoding.dtype != np.float32
    time, slices = next(job.pieces(spans))
    one = job.at(time, replace(context, messages=Messages(show=None)))

    def plan_with(holds: bool) -> SeriesPlan:
        count = thickness if holds else len(own)
        reading = int(max(_READING * limit, _least_to_read(job, device, count))) * holds
        inner = limit - reading - held(count) * holds
        first = plan_job(one, context, [slices[:count]], True, has_pyramid, inner, scratch)
        bands = _bands(job, spans, count)
        rows = sum(len(job.rows_for(band.slices)) for band in bands) / len(job.rows_for(own))
        again = 1 if holds or not overlaps or len(job.starts) == 1 else length / job.starts.step
        reads = max(rows, 1) * again * (1 if holds else first.reads_per_row)
        return SeriesPlan(
            job,
            bands,
            holds,
            inner,
            first,
            has_pyramid,
            scratch,
            reading or first.read_limit,
            reads,
        )

    try:
        plan = plan_with(holds)
    except InputError:
        plan = plan_with(False)
    if plan.reads_per_row > 1.05 and overlaps:
        context.messages.note(
            f"a window's views do not fit the memory limit, so each is read "
            f"{plan.reads_per_row:.1f} times"
        )
    return plan


def _window_bytes(job: SeriesJob, device: Device, slices: range) -> int:
    selection, rows = job.request.selection, job.preparation(device).rows_read(job.rows_for(slices))
    pixels = len(job.geometry.path) * len(rows) * len(selection.read_columns)
    return pixels * selection.projections.dtype.itemsize


def _least_to_read(job: SeriesJob, device: Device, thickness: int) -> int:
    layout, slices = job.request.selection.projections.layout, job.request.slices
    nbytes = max(_window_bytes(job, device, band) for band in cut(slices, thickness))
    part = min(FRAMES_AT_ONCE / len(job.geometry.path), 1)
    return limit_to_read(layout, device, int(2 * part * nbytes)) if layout else 0


def _bands(job: SeriesJob, spans: list[range], thickness: int) -> list[_Band]:
    own, pieces = job.request.slices, defaultdict(list)
    for time, slices in job.pieces(spans):
        for band in cut(own, thickness):
            if part := range(max(band.start, slices.start), min(band.stop, slices.stop)):
                pieces[band].append((time, part))
    return [_Band(band, pieces[band]) for band in sorted(pieces, key=lambda band: band.start)]


def run_series(deliver: Deliver, plan: SeriesPlan, context: Context, advance: Advance) -> None:
    """As `run_to`, with slices that are numbered from the job's first."""
    job, loader, stack = plan.job, context.loader, plan.job.request.selection.projections
    holder = HoldingLoader(loader.device, loader.engine, plan.limit)
    preparation = job.preparation(context.device)
    try:
        for band in plan.bands:
            keys = plan.keys(preparation, [band]) if plan.holds else iter(())
            with closing(
                holder.sliding(stack, [*keys], len(job.geometry.path), plan.read_limit)
            ) as slide:
                last = None
                for time, slices in band.pieces:
                    if time != last:
                        with context.phase("reading"):
                            next(slide, None)
                    _run_piece(
                        deliver, plan, time, slices, replace(context, loader=holder), advance
                    )
                    last = time
    finally:
        loader.counts += holder.counts
        loader.notes |= holder.notes


def _run_piece(
    deliver: Deliver, plan: SeriesPlan, time: int, slices: range, context: Context, advance: Advance
) -> None:
    series, own = plan.job, replace(context, damage=DamageLog())
    start = time * len(series.request.slices) + slices.start - series.request.slices.start

    def encode(first: int, values: Array) -> None:
        encoded = series.encoding.encode_and_note(start + first, values, context.damage)
        deliver(start + first - series.slices.start, encoded)

    job = series.at(time, own).for_slices(slices)
    run_to(
        encode,
        job,
        plan_job(job, own, [slices], True, plan.has_pyramid, scratch=plan.scratch),
        own,
        advance,
    )
    # A profile stands for one set of views, so those of several time points cannot be merged.
    skipped = _OF_SLICES + ("profile",) * (time > 0)
    tallies = own.damage.tallies().items()
    context.damage.merge({kind: each for kind, each in tallies if not kind.startswith(skipped)})
