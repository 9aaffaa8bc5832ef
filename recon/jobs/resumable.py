"""A reconstruction to disk: begun or resumed, written, and published."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from gdsbatch import Error, InputError, StorageError
from gdsbatch.toolkit import Array, Description, Journal, PendingOutput, SliceMap, reported_as
from recon.jobs.checkpoints import CheckpointingWriter, save_progress
from recon.jobs.cluster import Workers, is_from_storage
from recon.jobs.identity import Differences, differences, identity
from recon.jobs.recording import description_of
from recon.jobs.step_state import doubt_about, state_of
from recon.pipeline.checks import InputChangedError, check_finished, check_route
from recon.pipeline.context import Context
from recon.pipeline.dispatch import JobPlan, job_of, plan_of, run_to
from recon.pipeline.iterative.state import Checkpoint
from recon.pipeline.job import Job
from recon.pipeline.progress import progress
from recon.pipeline.request import JobRequest
from recon.pipeline.result import Result, result_of
from recon.settings.records import now


class Computed(NamedTuple):
    """A job whose last slices may still be on their way to the disk."""

    job: Job
    plan: JobPlan | None
    # Attributes for the result.
    facts: dict[str, Any]
    # False for a dry run, and if an earlier run was stopped just after publishing.
    must_publish: bool


class ResumableRun:
    """Call `compute`, and pass what it returns to `finish`, in any thread.

    With `workers`, they compute and write the slices. Otherwise `watch(first, slices)` is shown
    them on their way to the disk. `suffix` is as for `PendingOutput`.
    """

    def __init__(
        self,
        request: JobRequest,
        context: Context,
        path: str | os.PathLike[str],
        workers: Workers | None = None,
        watch: Callable[[int, Array], None] | None = None,
        suffix: str | None = None,
    ) -> None:
        self.request, self.context, self._workers = request, context, workers
        options, inputs = request.options, [file.path for file in request.selection.files]
        self.output = PendingOutput(
            path,
            overwrite=options.overwrite,
            compress=options.compress,
            inputs=inputs,
            suffix=suffix,
        )
        self._identity = identity(request)
        self._step_states = [state_of(step) for step in request.steps]
        state = {"job": self._identity, "steps": self._step_states}
        self._journal = Journal(self.output.journal_path, state)
        self._watch = watch
        self._writer: CheckpointingWriter | None = None
        self._checkpoint: Checkpoint | None = None
        self._slices, self._has_created_partial = len(request.slices), False

    def differences_from_output(self) -> Differences | None:
        """How the published output's job differs from this one; None if there is no such output."""
        if not (old := self.output.record()) or "job" not in old:
            return None
        return differences(old["job"], self._identity, old["center"], self.request)

    def compute(self) -> Computed:
        request, context, output = self.request, self.context, self.output
        if not request.options.dry_run:
            output.take()
        for note in output.notes():
            context.messages.note(note)
        with context.device.computing(), self._keeping_finished_slices():
            is_resumed = not request.options.restart and self._adopt_journal()
            self._place_checkpoint(is_resumed)
            is_published = is_resumed and self._is_published(self._journal)
            if not is_published:
                is_part = len(request.slices) < request.all_slices and not request.export
                output.check_replaceable(request.slices if is_part else None)
            if not self._workers:
                check_route(request, context, output.path)
            job = self._resolve()
            if is_published:
                return Computed(job, None, {"slices_resumed": self._journal.slices_done}, False)
            return self._compute_missing(job, is_resumed)

    def _is_published(self, journal: Journal) -> bool:
        return (self.output.record() or {}).get("id") == journal.id

    def _adopt_journal(self) -> bool:
        """Continue from the journal on disk, if there is one and it is this job's."""
        if not (journal := Journal.load(self.output.journal_path)):
            return False
        is_published, state = self._is_published(journal), journal.state
        if not is_published and not self.output.is_partial_of(journal):
            self.context.messages.note(
                f"{journal.path} belongs to a partial that has gone, so the job is begun again"
            )
            return False
        old = state.get("job", {})
        found = differences(old, self._identity, state.get("center", 0), self.request)
        if any(found) and is_published:
            return False
        if found.corrections and not found.changes:
            raise InputError(
                f"{self.output.partial} was begun {found.corrected}, so its slices would not "
                "match the rest. Discard them with `restart=True`"
            )
        if found.changes:
            way_out = (
                f"It was also begun {found.corrected}, so"
                if found.corrections
                else "Run it as before to finish it, or"
            )
            raise InputError(
                f"{self.output.partial} was begun as another job: {'; '.join(found.changes)}. "
                f"{way_out} discard it with `restart=True`"
            )
        self._journal = journal
        self.context.damage.merge(state.get("findings", {}))
        for warning in state.get("warnings", ()):
            self.context.messages.warn(warning)
        return True

    def _place_checkpoint(self, is_resumed: bool) -> None:
        """Name an iterative method's scratch file, and remove one that this run will not use."""
        options, journal, old = self.request.options, self._journal, None
        with suppress(InputError):
            old = journal if is_resumed else Journal.load(journal.path)
        if options.iterates:
            self._checkpoint = Checkpoint.of(self.output.path, options.scratch, journal.id)
        if old and old.state.get("scratch") and not options.dry_run:
            earlier = Checkpoint(Path(old.state["scratch"]), old.id)
            if is_resumed and earlier.iterations:
                self._checkpoint = earlier
            else:
                earlier.remove()
        if self._checkpoint:
            journal.state["scratch"] = str(self._checkpoint.path)

    def _remove_checkpoint(self) -> None:
        if self._checkpoint and not self.request.options.dry_run:
            self._checkpoint.remove()

    @property
    def _saved_iterations(self) -> int:
        return self._checkpoint.iterations if self._checkpoint else 0

    def _warn_of_changed_steps(self) -> None:
        state, steps = self._journal.state, self.request.steps
        # Release 0.1.0 stored none.
        states = state.get("steps") or [{}] * len(steps)
        for step, old, new in zip(steps, states, self._step_states, strict=True):
            if (doubt := doubt_about(step, old, new)) and doubt not in state["warnings"]:
                self.context.messages.warn(doubt)
                # The volume stays in doubt even if the step is changed back for a later run.
                state["warnings"].append(doubt)

    def _resolve(self) -> Job:
        state, warnings = self._journal.state, self.context.messages.warnings
        before = len(warnings)
        chosen = map(state.get, ("center", "output_range", "alignment"))
        job = job_of(self.request, self.context, *chosen)
        self._slices = len(job.slices)
        state["alignment"] = job.request.found
        state |= {"center": job.center, "output_range": job.encoding.span}
        # A resumed run does not make these choices again, but must repeat their warnings.
        state.setdefault("warnings", warnings[before:])
        return job

    def _compute_missing(self, job: Job, is_resumed: bool) -> Computed:
        output, journal, volume = self.output, self._journal, self._description(job)
        is_dry, plan = self.request.options.dry_run, None
        places = output.reopen(volume, journal) if is_resumed else None
        if is_resumed and not places:
            self.context.messages.note(f"{output.partial} has lost files, so it is begun again")
            journal.done = []
        if self._has_work:
            self._warn_of_changed_steps()
        else:
            journal.state["steps"] = self._step_states
        facts = {"slices_resumed": journal.slices_done}
        missing = [job.slices[span.start : span.stop] for span in journal.missing(len(job.slices))]
        if missing and (is_dry or not self._workers):
            plan = plan_of(
                job,
                self.context,
                missing,
                True,
                output.path.suffix == ".zarr",
                scratch=self._checkpoint,
            )
        output.check_space(volume)
        if is_dry:
            facts["bytes_written"] = sum(map(len, missing)) * volume.slice_bytes
        else:
            facts |= self._write(job, plan, places or self._create(volume), missing)
        return Computed(job, plan, facts, not is_dry)

    def _create(self, volume: Description) -> SliceMap:
        self._has_created_partial = True
        return self.output.create(volume)

    def _write(
        self, job: Job, plan: JobPlan | None, places: SliceMap, missing: list[range]
    ) -> dict[str, Any]:
        context, journal = self.context, self._journal
        with progress(len(job.slices), job.request.options.quiet, journal.slices_done) as advance:
            if plan:
                self._writer = CheckpointingWriter(places, journal, context, plan.write_staging)
                run_to(self._deliver, job, plan, context, advance)
            elif missing and self._workers:
                with context.phase("journal"):
                    journal.save()
                permit = self.output.permit()
                return self._workers.run(job, context, missing, places, permit, journal, advance)
            else:
                # Nothing is left to compute, but the warnings about the flats are still due.
                job.calibrated(context)
        return {}

    def _deliver(self, first: int, slices: Array) -> None:
        assert self._writer
        if self._watch:
            self._watch(first, slices)
        self._writer.write(first, slices)

    def finish(self, computed: Computed) -> Result:
        (job, plan, facts, must_publish), context, output = computed, self.context, self.output
        is_dry = self.request.options.dry_run
        with self._keeping_finished_slices():
            if must_publish:
                facts = self._save_durable_slices() | facts
                if lost := self._journal.missing(len(job.slices)):
                    raise StorageError(f"slice {lost[0].start} of {output.path} is not durable")
            if not is_dry:
                check_finished(job, context)
            self._remove_checkpoint()
            if must_publish:
                has_news = (
                    context.messages.warnings or context.damage.total("clipped") or job.problem
                )
                amended = self._description(job, is_final=True) if has_news else None
                with context.phase("writing"):
                    output.publish(amended)
            elif not is_dry:
                with reported_as(StorageError, f"tidy {output.path}"):
                    output.tidy()
                output.release()
        return result_of(job, plan, context, output.path, **facts)

    def _save_durable_slices(self) -> dict[str, int]:
        writer, self._writer = self._writer, None
        try:
            with self.context.phase("writing"):
                return {"bytes_written": writer.close()} if writer else {}
        finally:
            with self.context.phase("journal"):
                save_progress(self._journal, self.context.damage, ())

    @contextmanager
    def _keeping_finished_slices(self) -> Iterator[None]:
        """Whatever stops the job, finished slices are kept, unless the input was at fault."""
        try:
            yield
        except BaseException as error:
            if self._writer:
                with suppress(Error):
                    self._save_durable_slices()
            is_worthless = self._is_worthless_after(error)
            if is_worthless or not self._saved_iterations:
                self._remove_checkpoint()
            if is_worthless:
                self.output.discard()
            is_kept = self._has_work and not (is_worthless or isinstance(error, InputError))
            if is_kept or not (isinstance(error, Exception) or self.request.options.dry_run):
                error.add_note(self._how_to_continue())
            self.output.release()
            raise

    @property
    def _has_work(self) -> bool:
        return bool(self._journal.done or self._saved_iterations)

    def _is_worthless_after(self, error: BaseException) -> bool:
        if isinstance(error, InputChangedError):
            # A file that is only missing may come back, and the next run will compare it.
            return all(os.path.exists(file.path) for file in self.request.selection.files)
        is_refused = isinstance(error, InputError) and not is_from_storage(error)
        return self._has_created_partial and (is_refused or not self._has_work)

    def _how_to_continue(self) -> str:
        path, done = self.output.path, self._journal.slices_done
        if not self._has_work:
            return (
                f"This run had finished no slice of {path} yet. Finished ones are always kept, "
                "and running a job again continues it"
            )
        again = "again without `restart=True`" if self.request.options.restart else "again"
        kept = [f"{done} of the {self._slices} slices"] * bool(done)
        kept += [f"{self._saved_iterations} iterations"] * bool(self._saved_iterations)
        return (
            f"The finished work is kept: {' and '.join(kept)} of {path}. "
            f"Run the job {again} to continue"
        )

    def _description(self, job: Job, is_final: bool = False) -> Description:
        facts = {
            "id": self._journal.id,
            "job": self._identity,
            "date": self._journal.state.setdefault("date", now()),
            "warnings": [*self.context.messages.warnings] * is_final,
        }
        return description_of(job, self.request, self.context, self.output.path, facts)
