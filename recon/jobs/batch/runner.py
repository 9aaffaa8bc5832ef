"""Running a batch: each scan is read and computed while the last one is flushed and published."""

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gdsbatch import Error, InputError, StorageError
from gdsbatch.toolkit import CPU, cause, format_size, free_space, reported_as, write_whole
from recon.app.pictures import save_thumbnail
from recon.jobs.batch.lists import BatchItem
from recon.jobs.cluster import Workers, connected
from recon.jobs.resumable import Storing
from recon.pipeline.job import Job
from recon.settings.messages import Messages
from recon.settings.options import overridden

REPORT = "report.json"
FORMAT_VERSION = 1
# The last scan's staging may be held during the next if it is this small a part of the limit.
_OVERLAP_SHARE = 1 / 8


@dataclass
class Row:
    """One scan in the report. `status` is waiting, done, skipped, planned or failed."""

    scan: str
    output: str
    thumbnail: str | None = None
    status: str = "waiting"
    error: str | None = None
    # What `recon run --json` would print.
    result: dict[str, Any] = field(default_factory=dict)


class Batch:
    """Making one checks the names. `suffix` is empty for folders of TIFFs."""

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
        self._tail: Future[None] | None = None
        self._tail_bytes = 0

    def _check_names(self, outputs: list[Path]) -> None:
        # Some file systems ignore case.
        owners = {REPORT: "the report"}
        scans = {entry.scan.resolve() for entry in self._entries}
        for entry, stem, output in zip(self._entries, self._stems, outputs, strict=True):
            for name in (output.name, f"{stem}.png"):
                if name.casefold() in owners:
                    raise InputError(
                        f"{owners[name.casefold()]} and {entry.scan} would both be written to "
                        f"{self._folder / name}; give them names in an `output` column of a --list"
                    )
                owners[name.casefold()] = str(entry.scan)
            if output.resolve() in scans:
                raise InputError(f"{output} would replace a scan of the batch; choose another -o")

    def run(self) -> None:
        with connected(self._options) as workers, ThreadPoolExecutor(1, "recon-finish") as finisher:
            for entry, stem, row in zip(self._entries, self._stems, self.rows, strict=True):
                try:
                    storing = self._compute(entry, row, workers)
                except Exception as error:
                    self._fail(row, error)
                    continue
                self._wait()
                self._tail = finisher.submit(self._finish, storing, stem, row)
                self._tail_bytes = storing.plan.write_staging if storing.plan else 0
            self._wait()
        self._save_report()

    def _wait(self) -> None:
        if self._tail:
            self._tail.result()

    def _compute(self, entry: BatchItem, row: Row, workers: Workers | None) -> Storing:
        options = overridden(self._options, entry.options)
        messages = Messages(lambda message: self._say(f"warning: {entry.scan}: {message}"))
        job = Job.open(entry.scan, options, messages, device=CPU if workers else None)
        storing = Storing(job, row.output + "/" * (not self._suffix), workers)
        changes = None if job.options.restart else storing.differences_from_output()
        if changes == []:
            row.status = "skipped"
            return storing
        if changes and not job.options.overwrite:
            raise InputError(
                f"{row.output} was made as another job: {'; '.join(changes)}. "
                "--overwrite replaces it"
            )
        if self._tail_bytes > _OVERLAP_SHARE * job.loader.limit:
            self._wait()
        elif self._tail and not self._tail.done():
            job.loader.limit -= self._tail_bytes
        storing.compute()
        return storing

    def _finish(self, storing: Storing, stem: str, row: Row) -> None:
        job, thumbnail = storing.job, self._folder / f"{stem}.png"
        try:
            if row.status == "skipped":
                record = storing.output.record() or {}
                row.result = {key: record[key] for key in ("center", "shape", "units")}
            else:
                row.result = storing.finish().as_json()
            if not self._is_dry:
                if row.status != "skipped" or not thumbnail.exists():
                    save_thumbnail(storing.output.path, job.slices, job.device, thumbnail)
                row.thumbnail = str(thumbnail)
        except Exception as error:
            self._fail(row, error)
        if row.status == "waiting":
            row.status = "planned" if self._is_dry else "done"
        if not job.options.quiet:
            self._say(f"{row.status}: {row.scan}")
        self._save_report()

    def _fail(self, row: Row, error: Exception) -> None:
        """Even a fault of our own in one scan should not cost the others their night."""
        kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
        row.status, row.error = "failed", kind + (str(error) or cause(error))
        self._say(f"error: {row.scan}: {row.error}")

    @property
    def space_needed(self) -> int:
        return sum(row.result["bytes_written"] for row in self.rows if row.status == "planned")

    def raise_if_failed(self) -> None:
        if failed := sum(row.status == "failed" for row in self.rows):
            raise Error(f"{failed} of {len(self.rows)} scans failed")
        if self.space_needed > (free := free_space(self._folder)):
            raise InputError(
                f"the volumes need {format_size(self.space_needed)}, but {self._folder} has only "
                f"{format_size(free)} free"
            )

    def report(self) -> dict[str, Any]:
        report = {"format_version": FORMAT_VERSION, "scans": list(map(asdict, self.rows))}
        if self._is_dry:
            report |= {"space_needed": self.space_needed, "space_free": free_space(self._folder)}
        return report

    def _save_report(self) -> None:
        if not self._is_dry:
            with reported_as(StorageError, f"write {self._folder / REPORT}"):
                self._folder.mkdir(parents=True, exist_ok=True)
                write_whole(self._folder / REPORT, json.dumps(self.report(), indent=2).encode())

    def table(self) -> str:
        lines = [("scan", "status", "output", "shape", "center", "written", "seconds", "warnings")]
        for row in self.rows:
            result, is_run = row.result, "seconds" in row.result
            lines.append(
                (
                    # A name may hold anything, the terminal's control codes too.
                    "".join(c if c.isprintable() else "?" for c in row.scan),
                    row.status,
                    "".join(c if c.isprintable() else "?" for c in os.path.basename(row.output)),
                    "x".join(map(str, result.get("shape", ()))),
                    str(result.get("center", "")),
                    format_size(result["bytes_written"]) if is_run else "",
                    f"{result['seconds']:.2f}" if is_run else "",
                    str(len(result["warnings"])) if is_run else "",
                )
            )
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        if self._is_dry:
            free = format_size(free_space(self._folder))
            text.append(f"space needed: {format_size(self.space_needed)}, of {free} free")
        return "\n".join(text)
