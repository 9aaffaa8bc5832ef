"""Sharing a job's slices among the workers of a Dask cluster.

Workers read their own rows and write their own slices. Dask carries only the job's description,
and each task's tally on the way back.
"""

import logging
import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

from gdsbatch import Error, InputError, StorageError
from gdsbatch.toolkit import (
    GIB,
    Counts,
    Edge,
    Journal,
    Permit,
    Share,
    SliceMap,
    attach,
    cause,
    choose_device,
    gpu_count,
    reported_as,
    round_up,
    write_at,
)
from recon.algorithms.cone import TILE_DEPTH
from recon.jobs.checkpoints import record
from recon.pipeline.job import Job
from recon.pipeline.progress import Advance
from recon.prepare.calibration import UsableFrames
from recon.prepare.damage import Tallies
from recon.prepare.row_stream import cut
from recon.prepare.steps import Step
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection
from recon.settings.messages import Messages

_CONNECT_SECONDS = 20
# Tasks for each worker, and the most output in one. Neighbouring cone-beam tasks read some of the
# same rows, so they are fewer and larger.
_TASKS, _LARGEST = {False: 8, True: 3}, {False: 2 * GIB, True: 8 * GIB}

# A task takes most of its device's memory, so a worker with several threads runs one at a time.
_one_at_a_time = threading.Lock()


class _Seat(NamedTuple):
    """A local worker's part of the machine."""

    device: str
    cores: list[int]
    # The workers that share its device's memory.
    sharers: int


@dataclass(frozen=True)
class _Order:
    """What every task of a job needs to know."""

    selection: ScanSelection
    steps: Sequence[Step]
    center: float
    span: tuple[float, float] | None
    usable: UsableFrames | None
    places: SliceMap
    permit: Permit
    seats: dict[int, _Seat]


class _Outcome(NamedTuple):
    slices: range
    edges: list[Edge]
    tallies: Tallies
    messages: Messages
    counts: Counts
    bytes_written: int
    rows_read: float
    # The `algorithm`, `device`, `engine` and `gds` of the result.
    route: dict[str, str]


def _carry_out(order: _Order, slices: range) -> _Outcome | Error:
    """The task. Our own errors are returned, so that Dask does not log them as crashes."""
    with _one_at_a_time:
        try:
            with order.permit.in_use():
                pass
            return _reconstruct(order, slices)
        except Error as error:
            return type(error)(str(error))


def _reconstruct(order: _Order, slices: range) -> _Outcome:
    options, messages = order.selection.options, Messages.unheard()
    seat = order.seats.get(import_module("distributed").get_worker().name)
    if seat:
        os.sched_setaffinity(0, seat.cores)
    device = choose_device(seat.device if seat else options.device, messages.warn)
    limit = device.memory_limit(options.memory_limit)
    if seat and options.memory_limit is None:
        limit //= seat.sharers
    whole = Job(order.selection, FrameLoader(device, options.engine, limit), messages, order.steps)
    whole.usable, first, path = order.usable, whole.slices.start, order.places.paths[0]
    with device.computing():
        whole.check_gds(path)
        whole.settle(order.center, order.span)
        job = whole.part(slices)
        plan = job.plan([slices], True, bool(order.places.coarser))
        share = Share(range(slices.start - first, slices.stop - first), order.permit)
        with closing(
            attach(order.places, device, options.engine, plan.write_staging, share)
        ) as out:
            job.run(plan, lambda start, values: out.write(start - first, values), lambda _: None)
            out.flush()
    result = job.result(plan, path).as_json()
    return _Outcome(
        share.slices,
        out.edges,
        job.findings.tallies(),
        messages,
        job.loader.counts,
        out.bytes_written,
        plan.reads_per_row * len(job.preparation().rows_read(job.geometry.rows_for(slices))),
        {key: result[key] for key in ("algorithm", "device", "engine", "gds")},
    )


@dataclass(frozen=True)
class Workers:
    client: Any
    seats: dict[int, _Seat]

    def run(
        self,
        job: Job,
        missing: list[range],
        places: SliceMap,
        permit: Permit,
        journal: Journal,
        advance: Advance,
    ) -> dict[str, Any]:
        """Have these slices written and recorded, and return what the result should say of it."""
        if not job.selection.projections.layout:
            raise InputError(
                "workers read their own rows, so the scan must be in files, not arrays"
            )
        calibration = job.calibrated().calibration
        usable = calibration.usable if calibration else None
        choices = job.center, job.encoding.span, usable
        order = _Order(job.selection, job.steps, *choices, places, permit, self.seats)
        tasks = [task for span in missing for task in cut(span, self._task_size(job, missing))]
        # A function, since Dask would take a dataclass apart to look for its own objects.
        futures = self.client.map(
            lambda task: _carry_out(order, task), tasks, key=f"slices-{permit.token.hex()}"
        )
        outcomes = []
        try:
            with job.clock.charging("computing"):
                for future in import_module("distributed").as_completed(
                    futures, loop=self.client.loop
                ):
                    outcomes.append(outcome := _outcome_of(future))
                    _accept(outcome, job, journal)
                    advance(len(outcome.slices))
        except BaseException:
            if self.client.status == "running":
                self.client.cancel(futures)
            raise
        rows = sum(len(job.preparation().rows_read(job.geometry.rows_for(s))) for s in missing)
        return {
            "bytes_written": sum(each.bytes_written for each in outcomes),
            "reads_per_row": sum(each.rows_read for each in outcomes) / rows,
            **{key: ", ".join(sorted({e.route[key] for e in outcomes})) for key in outcome.route},
        }

    def _task_size(self, job: Job, missing: list[range]) -> int:
        is_cone = job.geometry.source is not None
        workers = max(len(self.seats) or len(self.client.nthreads()), 2)
        total, slab = sum(map(len, missing)), TILE_DEPTH if is_cone else 16
        size = min(
            total / (workers * _TASKS[is_cone]), _LARGEST[is_cone] / 4 / math.prod(job.shape[1:])
        )
        # Whole slabs are the most efficient, where there are enough of them to go round.
        return round_up(math.ceil(size), slab if total >= 4 * workers * slab else 2)


def _outcome_of(future: Any) -> _Outcome:
    distributed = import_module("distributed")
    try:
        outcome = future.result()
    except (distributed.KilledWorker, distributed.CancelledError) as error:
        raise Error(f"the cluster gave up: {error}. Run the job again to continue") from error
    if isinstance(outcome, Error):
        raise outcome
    return outcome


def _accept(outcome: _Outcome, job: Job, journal: Journal) -> None:
    for path, offset, data in outcome.edges:
        with reported_as(StorageError, f"write {len(data)} bytes at offset {offset} of {path}"):
            write_at(path, offset, data)
    job.loader.counts += outcome.counts
    job.findings.merge(outcome.tallies)
    for warning in outcome.messages.warnings:
        job.messages.warn(warning)
    for note in outcome.messages.notes:
        job.messages.note(note)
    record(journal, job.findings, [outcome.slices])


@contextmanager
def connected(options: dict[str, Any], client: Any = None) -> Iterator[Workers | None]:
    """The workers that parsed options or a Dask client ask for, if any."""
    count, address = options.get("workers"), options.get("scheduler")
    if not (count or address or client):
        yield None
        return
    if sum(map(bool, (count, address, client))) > 1:
        raise InputError("give only one of --workers, --scheduler and a client")
    try:
        distributed = import_module("distributed")
    except ImportError as error:
        raise InputError('workers need Dask. In a clone, run: pip install ".[dask]"') from error
    if client and not isinstance(client, distributed.Client):
        raise InputError(f"client must be a distributed.Client, not {type(client).__name__}")
    with ExitStack() as stack:
        seats = _seats(count, options.get("device", "auto")) if count else {}
        if count:
            address = _local_cluster(count, stack)
        try:
            client = client or distributed.Client(
                address, set_as_default=False, timeout=_CONNECT_SECONDS
            )
        except (OSError, ValueError) as error:
            raise InputError(f"cannot reach --scheduler {address}: {cause(error)}") from error
        if address:
            stack.enter_context(closing(client))
        yield Workers(client, seats)


def _local_cluster(count: int, stack: ExitStack) -> Any:
    """It listens on loopback only. Its workers start while the job is being set up."""
    settings = {
        "distributed.worker.multiprocessing-method": "spawn",
        "distributed.worker.profile.enabled": False,
    }
    stack.enter_context(import_module("dask").config.set(settings))
    cluster = import_module("distributed").LocalCluster(
        n_workers=0,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        memory_limit=0,
        silence_logs=logging.CRITICAL,
    )
    stack.enter_context(cluster).scale(count)
    return cluster


def _seats(count: int, device: str) -> dict[int, _Seat]:
    devices = [device]
    if device in ("auto", "cuda") and gpu_count():
        devices = [f"cuda:{index}" for index in range(gpu_count())]
    cores = sorted(os.sched_getaffinity(0))
    return {
        number: _Seat(
            devices[number % len(devices)],
            cores[number % len(cores) :: count],
            math.ceil(count / len(devices)),
        )
        for number in range(count)
    }
