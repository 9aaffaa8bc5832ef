"""Running a batch: each scan is read and computed while the last one is flushed and published."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gdsbatch import Error, InputError
from gdsbatch.toolkit import as_flags, cause, format_size, free_space
from recon.jobs.batch.lists import BatchItem
from recon.jobs.batch.report import REPORT, Report, Row
from recon.jobs.batch.sharing import shared_names, shared_values
from recon.jobs.cluster import Workers, connected
from recon.jobs.opening import open_for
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
    """Call `run` or `watch`. `suffix` is empty for folders of TIFFs."""

    def __init__(
        self,
        folder: Path,
        suffix: str,
        options: dict[str, Any],
        say: Callable[[str], None],
        share: str | None = None,
    ) -> None:
        if folder.exists() and not folder.is_dir():
            raise InputError(f"-o {folder} must be a folder")
        self._folder, self._options, self._say = folder, dict(options), say
        self._to_share = shared_names(share, options)
        self._is_dry, self._suffix = options.get("dry_run", False), suffix
        self.rows: list[Row] = []
        self._report = Report(self.rows, folder, self._is_dry)
        # Who has each name in the folder. Some file systems ignore case.
        self._owners = {REPORT: "the report"}
        self._finishing: Future[None] | None = None
        self._finishing_bytes = 0

    def run(self, entries: Sequence[BatchItem]) -> None:
        """No scan is begun unless all their names are free."""
        if not entries:
            raise InputError("there are no scans: name some, or give --list")
        rows = [self._row_for(entry) for entry in entries]
        # Unlike `Path.resolve`, this takes a link to itself, which should fail only its own scan.
        scans = {os.path.realpath(entry.scan) for entry in entries}
        for entry, row in zip(entries, rows, strict=True):
            self._claim_names(entry, row, scans)
        self._share(entries, rows)
        self._run(zip(entries, rows, strict=True))

    def watch(self, arrivals: Iterable[tuple[BatchItem, str | None]]) -> None:
        """Take up scans as they come. One that comes with a reason never became whole."""

        def accepted() -> Iterator[tuple[BatchItem, Row]]:
            for entry, reason in arrivals:
                row = self._row_for(entry)
                try:
                    if reason and not self._options.get("allow_incomplete"):
                        raise InputError(f"it is not a whole scan: {reason}")
                    self._claim_names(entry, row, {os.path.realpath(entry.scan)})
                except InputError as error:
                    self._fail(row, error)
                    continue
                self._share([entry], [row])
                yield entry, row

        self._run(accepted())

    def _stem(self, entry: BatchItem) -> str:
        return entry.name.removesuffix(self._suffix)

    def _row_for(self, entry: BatchItem) -> Row:
        self.rows.append(
            Row(str(entry.scan), str(self._folder / (self._stem(entry) + self._suffix)))
        )
        return self.rows[-1]

    def _claim_names(self, entry: BatchItem, row: Row, scans: set[str]) -> None:
        for name in (os.path.basename(row.output), f"{self._stem(entry)}.png"):
            if name.casefold() in self._owners:
                raise InputError(
                    f"{self._owners[name.casefold()]} and {entry.scan} would both be written to "
                    f"{self._folder / name}; give them names in an `output` column of a --list"
                )
            self._owners[name.casefold()] = str(entry.scan)
        if os.path.realpath(row.output) in scans:
            raise InputError(f"{row.output} would replace a scan of the batch; choose another -o")

    def _share(self, entries: Sequence[BatchItem], rows: Sequence[Row]) -> None:
        names = [name for name in self._to_share if self._options.get(name) is None]
        outputs = [Path(row.output) for row in rows]
        self._options |= shared_values(names, entries, outputs, self._options, self._say)

    def _run(self, scans: Iterable[tuple[BatchItem, Row]]) -> None:
        with (
            connected(self._options) as workers,
            self._report.kept_up_to_date(),
            ThreadPoolExecutor(1, "recon-finish") as finisher,
        ):
            for entry, row in scans:
                try:
                    scan = self._compute(entry, row, workers)
                except Exception as error:
                    self._fail(row, error)
                    continue
                self._wait()
                self._finishing = finisher.submit(self._finish, scan, self._stem(entry), row)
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
