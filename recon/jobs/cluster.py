"""Sharing a job's slices among the workers of a Dask cluster.

Workers read their own rows and write their own slices. Dask carries only the job's description,
and each task's counts and warnings on the way back.
"""

import logging
import math
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from gdsbatch import Error, InputError, StorageError
from gdsbatch.toolkit import (
    MIB,
    Array,
    Counts,
    Journal,
    Permit,
    Share,
    SliceMap,
    attach,
    cause,
    choose_device,
    driver,
    lazy_module,
    reported_as,
    round_up,
    write_at,
)
from recon.jobs.checkpoints import save_progress
from recon.pipeline.checks import check_route
from recon.pipeline.context import Context
from recon.pipeline.dispatch import job_of, plan_of, run_to
from recon.pipeline.job import Job
from recon.pipeline.progress import Advance, no_progress
from recon.pipeline.request import JobRequest
from recon.pipeline.result import result_of
from recon.prepare.calibration import UsableFrames
from recon.prepare.damage import Tallies
from recon.scans.loading import FrameLoader
from recon.settings.messages import Messages

dask, distributed = lazy_module("dask"), lazy_module("distributed")
resource_tracker = lazy_module("multiprocessing.resource_tracker")

_CONNECT_SECONDS = 20
# How often a job counts its workers, and how long it has none before it says so.
_POLL_SECONDS, _SILENT_SECONDS = 0.5, 5.0
# How long it waits for one: a batch system may queue them, but local ones start at once.
_WAIT_SECONDS, _LOCAL_WAIT_SECONDS = 1800.0, 120.0
# A task takes most of its device's memory, so a worker with several threads runs one at a time.
_one_at_a_time = threading.Lock()


class _Placement(NamedTuple):
    """The device and the cores that a local worker uses."""

    device: str
    cores: list[int]
    # The workers that share its device's memory.
    sharers: int


@dataclass(frozen=True)
class _SharedJob:
    """What every task of a job needs to know."""

    request: JobRequest
    center: float
    span: tuple[float, float] | None
    usable: UsableFrames | None
    places: SliceMap
    permit: Permit
    placements: dict[int, _Placement]


class _TaskResult(NamedTuple):
    slices: range
    # Bytes that share a disk block with a neighbouring task, with their file and offset.
    edges: Sequence[tuple[Path, int, bytes]]
    tallies: Tallies
    messages: Messages
    counts: Counts
    bytes_written: int
    rows_read: float
    # The `algorithm`, `device`, `engine` and `gds` of the result.
    route: dict[str, str]


def is_from_storage(error: BaseException) -> bool:
    """Whether a system call failed. That may not happen again, so it says nothing of the input."""
    return bool(getattr(error.__cause__, "errno", None))


def _run_task(shared: _SharedJob, slices: range) -> _TaskResult | Error:
    """The task. Our own errors are returned, so that Dask does not log them as crashes."""
    with _one_at_a_time:
        try:
            # A task of a job that has ended should fail before it reads anything.
            with shared.permit.in_use():
                pass
            return _reconstruct(shared, slices)
        except Error as error:
            return (StorageError if is_from_storage(error) else type(error))(str(error))


def _reconstruct(shared: _SharedJob, slices: range) -> _TaskResult:
    request, messages = shared.request, Messages(show=None)
    options, path = request.options, shared.places.paths[0]
    placement = shared.placements.get(distributed.get_worker().name)
    if placement:
        os.sched_setaffinity(0, placement.cores)
    device = choose_device(placement.device if placement else options.device, messages.warn)
    limit = device.memory_limit(options.memory_limit)
    if placement and options.memory_limit is None:
        limit //= placement.sharers
    context = Context(FrameLoader(device, options.engine, limit), messages)
    with device.computing():
        check_route(request, context, path)
        whole = job_of(request, context, shared.center, shared.span)
        job = replace(whole, usable=shared.usable).for_slices(slices)
        plan = plan_of(
            job,
            context,
            [slices],
            True,
            bool(shared.places.coarser),
            scratch=shared.permit.path.parent,
        )
        first = whole.slices.start
        share = Share(range(slices.start - first, slices.stop - first), shared.permit)
        writer = attach(shared.places, device, options.engine, plan.write_staging, share)

        def write(first: int, values: Array) -> None:
            writer.write(share.slices.start + first, values)

        with closing(writer):
            run_to(write, job, plan, context, no_progress)
            writer.flush()
    result = result_of(job, plan, context, path).as_json()
    return _TaskResult(
        share.slices,
        writer.edges,
        context.damage.tallies(),
        messages,
        context.loader.counts,
        writer.bytes_written,
        plan.reads_per_row * job.lines_read(device, slices),
        {key: result[key] for key in ("algorithm", "device", "engine", "gds")},
    )


@dataclass(frozen=True)
class Workers:
    client: Any
    placements: dict[int, _Placement]

    def run(
        self,
        job: Job,
        context: Context,
        missing: list[range],
        places: SliceMap,
        permit: Permit,
        journal: Journal,
        advance: Advance,
    ) -> dict[str, Any]:
        """Have the workers write these slices, and return attributes for the result."""
        if not job.request.selection.projections.layout:
            raise InputError(
                "workers read their own rows, so the scan must be in files, not arrays"
            )
        calibration = job.calibrated(context).calibration
        choices = job.center, job.encoding.span, calibration.usable if calibration else None
        shared = _SharedJob(job.request, *choices, places, permit, self.placements)
        outcomes = []
        with (
            context.phase("computing"),
            closing(self._outcomes(shared, job, context, missing)) as ended,
        ):
            for outcome in ended:
                outcomes.append(outcome)
                _accept(outcome, context, journal)
                advance(len(outcome.slices))
        rows = sum(job.lines_read(context.device, span) for span in missing)
        return {
            "bytes_written": sum(each.bytes_written for each in outcomes),
            "reads_per_row": sum(each.rows_read for each in outcomes) / rows,
            **{key: ", ".join(sorted({e.route[key] for e in outcomes})) for key in outcome.route},
        }

    def _outcomes(
        self, shared: _SharedJob, job: Job, context: Context, missing: list[range]
    ) -> Generator[_TaskResult, None, None]:
        """Run the tasks. Each is cut only when it is nearly due, since workers come and go."""
        waiting, total, running = deque(missing), sum(map(len, missing)), set[Any]()
        ended, patience = queue.SimpleQueue[Any](), _Patience(context, bool(self.placements))
        try:
            while waiting or running:
                present, expected = self._count()
                patience.check(present)
                size = self._task_size(job, context, total, expected)
                while waiting and len(running) < 2 * expected:
                    span = waiting.popleft()
                    if span[size:]:
                        waiting.appendleft(span[size:])
                    running.add(future := self._submit(shared, span[:size]))
                    future.add_done_callback(ended.put)
                with suppress(queue.Empty):
                    running.remove(future := ended.get(timeout=_POLL_SECONDS))
                    yield _outcome_of(future)
        finally:
            if running and self.client.status == "running":
                self.client.cancel(list(running))

    def _submit(self, shared: _SharedJob, slices: range) -> Any:
        key = f"slices-{shared.permit.token.hex()}", slices.start
        # The lambda hides the dataclass, which Dask would take apart to look for its own objects.
        return self.client.submit(lambda: _run_task(shared, slices), key=key)

    def _count(self) -> tuple[int, int]:
        """The workers that are there, and those to plan for, which may still be in a queue."""
        with reported_as(Error, "reach the cluster's scheduler", Exception):
            present = len(self.client.nthreads())
        return present, max(present, len(getattr(self.client.cluster, "plan", ())), 2)

    def _task_size(self, job: Job, context: Context, total: int, workers: int) -> int:
        if job.time_points >= workers:
            # Whole time points, and enough of them that few views are read by two tasks.
            return math.ceil(job.time_points / (3 * workers)) * len(job.request.slices)
        # Where neighbouring tasks read some of the same rows, they are fewer and larger.
        each, largest = (8, 2048 * MIB) if job.geometry.slices_are_rows else (3, 8192 * MIB)
        size = min(total / (workers * each), largest / 4 / math.prod(job.shape[1:]))
        # Whole slabs are the most efficient, if there are enough of them for every worker.
        slab = job.algorithm(context.device).tile_depth
        return round_up(math.ceil(size), slab if total >= 4 * workers * slab else 2)


class _Patience:
    """Says when a job has no worker, and ends it if none comes."""

    def __init__(self, context: Context, is_local: bool) -> None:
        self._show = None if is_local else context.messages.show
        self._since, self._has_said = time.monotonic(), False
        text = os.environ.get("GDSBATCH_WORKER_WAIT", "").strip()
        with reported_as(InputError, "read GDSBATCH_WORKER_WAIT as seconds", ValueError):
            self._most = float(text or (_LOCAL_WAIT_SECONDS if is_local else _WAIT_SECONDS))

    def check(self, workers: int) -> None:
        if workers:
            self._since, self._has_said = time.monotonic(), False
        elif (waited := time.monotonic() - self._since) > self._most:
            raise Error(
                f"the cluster has had no worker for {self._most:g} s (GDSBATCH_WORKER_WAIT). They "
                "may have failed to start, be in a queue, or have used up their walltime, which "
                "dask-jobqueue sets to 30 minutes. Run the job again to continue"
            )
        elif waited > _SILENT_SECONDS and self._show and not self._has_said:
            # It is shown but not kept, since it casts no doubt on the image.
            self._show(f"the cluster has no worker; waiting up to {self._most:g} s for one")
            self._has_said = True


def _outcome_of(future: Any) -> _TaskResult:
    try:
        outcome = future.result()
    except (distributed.KilledWorker, distributed.CancelledError) as error:
        raise Error(f"the cluster gave up: {error}. Run the job again to continue") from error
    if isinstance(outcome, Error):
        raise outcome
    return outcome


def _accept(outcome: _TaskResult, context: Context, journal: Journal) -> None:
    """Write the bytes that a task shares a disk block with its neighbour, and record it."""
    for path, offset, data in outcome.edges:
        with reported_as(StorageError, f"write {len(data)} bytes at offset {offset} of {path}"):
            write_at(path, offset, data)
    context.loader.counts += outcome.counts
    context.damage.merge(outcome.tallies)
    for warning in outcome.messages.warnings:
        context.messages.warn(warning)
    for note in outcome.messages.notes:
        context.messages.note(note)
    save_progress(journal, context.damage, [outcome.slices])


@contextmanager
def connected(options: dict[str, Any], client: Any = None) -> Iterator[Workers | None]:
    """The workers that parsed options or a Dask client ask for, if any."""
    count, address = options.get("workers"), options.get("scheduler")
    if not (count or address or client):
        yield None
        return
    if sum(map(bool, (count, address, client))) > 1:
        raise InputError("give only one of `workers=`, `scheduler=` and a client")
    if not find_spec("distributed"):
        raise InputError('workers need Dask. In a clone, run: pip install ".[dask]"')
    if client and not isinstance(client, distributed.Client):
        raise InputError(f"client must be a distributed.Client, not {type(client).__name__}")
    with ExitStack() as stack:
        placements = _placements(count, options.get("device", "auto")) if count else {}
        if count:
            address = _local_cluster(count, stack)
        try:
            client = client or distributed.Client(
                address, set_as_default=False, timeout=_CONNECT_SECONDS
            )
        except (OSError, ValueError) as error:
            raise InputError(f'cannot reach `scheduler="{address}"`: {cause(error)}') from error
        if address:
            stack.enter_context(closing(client))
        yield Workers(client, placements)


def _local_cluster(count: int, stack: ExitStack) -> Any:
    """It listens on loopback only. Its workers start while the job is being set up."""
    settings = {
        "distributed.worker.multiprocessing-method": "spawn",
        "distributed.worker.profile.enabled": False,
    }
    stack.enter_context(dask.config.set(settings))
    _start_quiet_tracker()
    cluster = distributed.LocalCluster(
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


def _start_quiet_tracker() -> None:
    """A command that is stopped exits at once, and leaves Dask's semaphores to Python's tracker.

    That process removes them, as it should, but would also warn of a leak.
    """
    options = sys.warnoptions.copy()
    sys.warnoptions.append("ignore:resource_tracker")
    try:
        resource_tracker.ensure_running()
    finally:
        sys.warnoptions[:] = options


def _placements(count: int, device: str) -> dict[int, _Placement]:
    devices = [device]
    if device in ("auto", "cuda") and driver.gpu_count():
        devices = [f"cuda:{index}" for index in range(driver.gpu_count())]
    cores = sorted(os.sched_getaffinity(0))
    return {
        number: _Placement(
            devices[number % len(devices)],
            cores[number % len(cores) :: count],
            math.ceil(count / len(devices)),
        )
        for number in range(count)
    }
