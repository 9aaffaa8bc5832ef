"""A job on its way to disk: begun or resumed, written, and published."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from gdsbatch import Error, InputError, StorageError
from gdsbatch.toolkit import Description, Journal, PendingOutput, SliceMap, attach, reported_as
from recon.jobs.checkpoints import Recorder, record
from recon.jobs.identity import differences, identity
from recon.pipeline.job import InputChangedError, Job
from recon.pipeline.planner import Plan
from recon.pipeline.progress import progress
from recon.pipeline.result import Result


class Storing:
    """`compute` returns once the last slices are on their way. Any thread may then `finish`.

    With `workers`, a `cluster.Workers`, they compute and write the slices.
    """

    def __init__(self, job: Job, path: str | os.PathLike[str], workers: Any = None) -> None:
        self.job, self._workers = job, workers
        inputs = [file.path for file in job.selection.files]
        self.output = PendingOutput(
            path, overwrite=job.options.overwrite, compress=job.options.compress, inputs=inputs
        )
        self.plan: Plan | None = None
        self._identity = identity(job)
        self._journal = Journal(self.output.journal_path, {"job": self._identity})
        self._recorder: Recorder | None = None
        self._facts: dict[str, Any] = {}
        self._is_created = self._is_open = self._is_published = False

    def differences_from_output(self) -> list[str] | None:
        """How the published output's job differs from this one; None if there is no such output."""
        if not (old := self.output.record()) or "job" not in old:
            return None
        return differences(old["job"], self._identity, old["center"])

    def compute(self) -> None:
        job = self.job
        if not job.options.dry_run:
            self.output.take()
        with job.device.computing(), self._stopping_cleanly():
            is_resumed = not job.options.restart and self._take_up_journal()
            if not self._is_published:
                self.output.check_replaceable(
                    job.slices if len(job.slices) < job.all_slices else None
                )
            if not self._workers:
                job.check_gds(self.output.path)
            self._settle()
            if self._is_published:
                return
            places = self.output.reopen(self._description(), self._journal) if is_resumed else None
            if is_resumed and not places:
                job.messages.note(f"{self.output.partial} has lost files, so it is begun again")
                self._journal.done = []
            self._facts["slices_resumed"] = self._journal.slices_done
            missing = [job.slices[s.start : s.stop] for s in self._journal.missing(len(job.slices))]
            if missing and (job.options.dry_run or not self._workers):
                self.plan = job.plan(missing, True, self.output.path.suffix == ".zarr")
            if job.options.dry_run:
                self.output.check_space(self._description())
                self._facts["bytes_written"] = (
                    sum(map(len, missing)) * self._description().slice_bytes
                )
                return
            self._write(places or self._create(), missing)

    def _take_up_journal(self) -> bool:
        if not (journal := Journal.load(self.output.journal_path)):
            return False
        is_published = (self.output.record() or {}).get("id") == journal.id
        if not is_published and not self.output.is_partial_of(journal):
            self.job.messages.note(
                f"{journal.path} belongs to a partial that has gone, so the job is begun again"
            )
            return False
        state = journal.state
        changes = differences(state.get("job", {}), self._identity, state.get("center", 0))
        if changes and is_published:
            return False
        if changes:
            raise InputError(
                f"{self.output.partial} was begun as another job: {'; '.join(changes)}. "
                "Run it as before to finish it, or discard it with --restart"
            )
        self._journal, self._is_published = journal, is_published
        self._facts["slices_resumed"] = journal.slices_done
        self.job.findings.merge(state.get("findings", {}))
        for warning in state.get("warnings", ()):
            self.job.messages.warn(warning)
        return True

    def _settle(self) -> None:
        job, state = self.job, self._journal.state
        before = len(job.messages.warnings)
        job.settle(state.get("center"), state.get("output_range"))
        state |= {"center": job.center, "output_range": job.encoding.span}
        # A doubt about a choice must outlive the run that made it.
        state.setdefault("warnings", job.messages.warnings[before:])

    def _create(self) -> SliceMap:
        self.output.check_space(self._description())
        self._is_created = True
        places = self.output.create(self._description())
        with self.job.clock.charging("journal"):
            self._journal.save()
        return places

    def _write(self, places: SliceMap, missing: list[range]) -> None:
        job, self._is_open = self.job, True
        with progress(len(job.slices), job.options.quiet, self._journal.slices_done) as advance:
            if not missing:
                # For its warnings.
                job.calibrated()
            elif self._workers:
                permit, journal = self.output.permit(), self._journal
                self._facts |= self._workers.run(job, missing, places, permit, journal, advance)
            else:
                assert self.plan
                writer = attach(places, job.device, job.loader.engine, self.plan.write_staging)
                self._recorder = Recorder(writer, self._journal, job.findings, job.slices.start)
                job.run(self.plan, self._recorder.write, advance)

    def finish(self) -> Result:
        job = self.job
        with self._stopping_cleanly():
            if self._is_open:
                self._record_what_is_durable()
                if lost := self._journal.missing(len(job.slices)):
                    raise StorageError(
                        f"slice {lost[0].start} of {self.output.path} is not durable"
                    )
            if not job.options.dry_run:
                job.conclude()
        if self._is_open:
            with job.clock.charging("writing"):
                self.output.publish(self._description() if job.clipped_fraction else None)
        elif not job.options.dry_run:
            with self._stopping_cleanly(), reported_as(StorageError, f"tidy {self.output.path}"):
                self.output.tidy()
            self.output.release()
        return job.result(self.plan, self.output.path, **self._facts)

    def _record_what_is_durable(self) -> None:
        recorder, self._recorder = self._recorder, None
        try:
            if recorder:
                with self.job.clock.charging("writing"):
                    recorder.end()
                self._facts["bytes_written"] = recorder.writer.bytes_written
        finally:
            with self.job.clock.charging("journal"):
                record(self._journal, self.job.findings, ())

    @contextmanager
    def _stopping_cleanly(self) -> Iterator[None]:
        """Whatever stops the job, finished slices are kept, unless the input was at fault."""
        try:
            yield
        except BaseException as error:
            if self._recorder:
                with suppress(Error):
                    self._record_what_is_durable()
            is_worthless = isinstance(error, InputError) or not self._journal.done
            if (self._is_created and is_worthless) or isinstance(error, InputChangedError):
                self.output.discard()
            self.output.release()
            raise

    def _description(self) -> Description:
        job, geometry = self.job, self.job.geometry
        middle, voxel = (geometry.size - 1) / 2, geometry.voxel * geometry.pixel
        z = (job.slices.start + 0.5) * voxel - (geometry.center_row + 0.5) * geometry.pixel
        y, x = (
            (middle - geometry.region[0].start) * voxel,
            (geometry.region[1].start - middle) * voxel,
        )
        details = {
            "id": self._journal.id,
            "source": job.selection.name,
            "options": job.options.record(),
            "job": self._identity,
            "center": job.center,
            "algorithm": job.algorithm().name.removesuffix("-half"),
            "origin": [z if geometry.rows > 1 else 0.0, y, x],
            "voxel_size": job.voxel_size,
            "units": job.units,
            "output_range": job.encoding.span and list(job.encoding.span),
            "clipped_fraction": job.clipped_fraction,
        }
        return Description(
            job.shape, job.encoding.dtype, first_slice=job.slices.start, details=details
        )
