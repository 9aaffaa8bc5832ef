"""Running a batch: each scan is read and computed while the last one is flushed and published."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gdsbatch import Error, InputError
from gdsbatch.toolkit import as_flags, cause, format_size, free_space
from recon.jobs.batch.lists import BatchItem
from recon.jobs.batch.report import REPORT, Report, Row
from recon.jobs.cluster import Workers, connected, open_for
from recon.jobs.resumable import Computed, ResumableRun
from recon.jobs.thumbnails import Thumbnail
from recon.pipeline.context import Context
from recon.scans.loading import FrameLoader
from recon.settings.messages import Messages, with_flags
from recon.settings.options import overridden

# A scan may start while the previous one is being flushed, if that holds at most this of the limit.
_OVERLAP_SHARE = 1 / 8


class _Unfinished(NamedTuple):
    """A scan that is ready to be published. `computed` is None if its volume was already there."""

    run: ResumableRun
    computed: Computed | None
    thumbnail: Thumbnail


class Batch:
    """Creating one checks that no names collide. `suffix` is empty for folders of TIFFs."""

    def __init__(
        self,
        entries: Sequence[BatchItem],
        folder: Path,
        suffix: str,
        options: dict[str, Any],
        say: Callable[[str], None],
    ) -> None:
        if not entries:
            raise InputError("there are no scans: name some, or give --list")
        if folder.exists() and not folder.is_dir():
            raise InputError(f"-o {folder} must be a folder")
        self._entries, self._folder, self._options, self._say = entries, folder, options, say
        self._is_dry, self._suffix = options.get("dry_run", False), suffix
        self._stems = [each.name.removesuffix(suffix) for each in entries]
        outputs = [folder / (stem + suffix) for stem in self._stems]
        self.rows = [Row(str(e.scan), str(path)) for e, path in zip(entries, outputs, strict=True)]
        self._check_names(outputs)
        self._report = Report(self.rows, folder, self._is_dry)
        self._finishing: Future[None] | None = None
        self._finishing_bytes = 0

    def _check_names(self, outputs: list[Path]) -> None:
        # Some file systems ignore case.
        owners = {REPORT: "the report"}
        # Unlike `Path.resolve`, this takes a link to itself, which should fail only its own scan.
        scans = {os.path.realpath(entry.scan) for entry in self._entries}
        for entry, stem, output in zip(self._entries, self._stems, outputs, strict=True):
            for name in (output.name, f"{stem}.png"):
                if name.casefold() in owners:
                    raise InputError(
                        f"{owners[name.casefold()]} and {entry.scan} would both be written to "
                        f"{self._folder / name}; give them names in an `output` column of a --list"
                    )
                owners[name.casefold()] = str(entry.scan)
            if os.path.realpath(output) in scans:
                raise InputError(f"{output} would replace a scan of the batch; choose another -o")

    def run(self) -> None:
        with (
            connected(self._options) as workers,
            self._report.kept_up_to_date(),
            ThreadPoolExecutor(1, "recon-finish") as finisher,
        ):
            for entry, stem, row in zip(self._entries, self._stems, self.rows, strict=True):
                try:
                    scan = self._compute(entry, row, workers)
                except Exception as error:
                    self._fail(row, error)
                    continue
                self._wait()
                self._finishing = finisher.submit(self._finish, scan, stem, row)
                plan = scan.computed and scan.computed.plan
                self._finishing_bytes = plan.write_staging if plan else 0
            self._wait()

    def _wait(self) -> None:
        if self._finishing:
            self._finishing.result()

    def _compute(self, entry: BatchItem, row: Row, workers: Workers | None) -> _Unfinished:
        """Compute a scan, in the memory that the previous one leaves free if that is enough."""
        options = overridden(self._options, entry.options)
        messages = Messages(lambda text: self._say(f"warning: {entry.scan}: {as_flags(text)}"))
        request, context, workers = open_for(workers, entry.scan, options, messages)

        def attempt(context: Context) -> _Unfinished:
            thumbnail, path = Thumbnail(request.slices), row.output + "/" * (not self._suffix)
            run = ResumableRun(request, context, path, workers, thumbnail.watch)
            return _Unfinished(run, None if _is_made(run) else run.compute(), thumbnail)

        loader, held = context.loader, self._finishing_bytes
        if not held or not self._finishing or self._finishing.done():
            return attempt(context)
        if held <= _OVERLAP_SHARE * loader.limit:
            smaller = FrameLoader(loader.device, loader.engine, loader.limit - held)
            try:
                return attempt(replace(context, loader=smaller))
            except InputError as error:
                if "`memory_limit=" not in str(error):
                    raise
        self._wait()
        return attempt(context)

    def _finish(self, scan: _Unfinished, stem: str, row: Row) -> None:
        (run, computed, thumbnail), picture = scan, self._folder / f"{stem}.png"
        try:
            if computed:
                row.result = with_flags(run.finish(computed).as_json())
            else:
                record, warnings = run.output.record() or {}, run.context.messages.warnings
                facts = {key: record[key] for key in ("center", "shape", "units")}
                row.result = with_flags(facts | {"warnings": warnings})
            if not self._is_dry:
                if computed or not picture.exists():
                    thumbnail.save(picture, run.output.path, run.context.device)
                row.thumbnail = str(picture)
            row.status = "skipped" if not computed else "planned" if self._is_dry else "done"
        except Exception as error:
            self._fail(row, error)
        if not run.request.options.quiet:
            self._say(f"{row.status}: {row.scan}")
        self._report.changed()

    def _fail(self, row: Row, error: Exception) -> None:
        """Any failure is recorded, even a bug of ours, so that the other scans still run."""
        kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
        row.error, row.status = kind + as_flags(str(error) or cause(error)), "failed"
        self._say(f"error: {row.scan}: {row.error}")
        self._report.changed()

    def raise_if_failed(self) -> None:
        if failed := sum(row.status == "failed" for row in self.rows):
            raise Error(f"{failed} of {len(self.rows)} scans failed")
        if (needed := self._report.space_needed) > (free := free_space(self._folder)):
            raise InputError(
                f"the volumes need {format_size(needed)}, but {self._folder} has only "
                f"{format_size(free)} free"
            )

    def report(self) -> dict[str, Any]:
        return self._report.as_json()

    def table(self) -> str:
        return self._report.table()


def _is_made(run: ResumableRun) -> bool:
    """Whether the run's volume is already there, and is to be kept."""
    options, path = run.request.options, run.output.path
    found = None if options.restart else run.differences_from_output()
    if found is None or (any(found) and options.overwrite):
        return False
    if found.changes:
        raise InputError(
            f"{path} was made as another job: {'; '.join(found.changes)}. "
            "`overwrite=True` replaces it"
        )
    if found.corrections:
        run.context.messages.warn(
            f"{path} was made {found.corrected}, so it may be wrong. "
            "It is kept; `overwrite=True` makes it again"
        )
    return True
