"""Running a batch: each scan is read and computed while the last one is flushed and published."""

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from gdsbatch import Error, InputError, StorageError
from gdsbatch.toolkit import CPU, as_flags, cause, format_size, free_space, reported_as, write_whole
from recon.jobs.batch.lists import BatchItem
from recon.jobs.cluster import Workers, connected
from recon.jobs.resumable import Computed, ResumableRun
from recon.jobs.thumbnails import save_thumbnail
from recon.pipeline.request import open_request
from recon.scans.loading import FrameLoader
from recon.settings.messages import Messages, with_flags
from recon.settings.options import overridden

REPORT = "report.json"
FORMAT_VERSION = 1
# A scan may start while the previous one is being flushed, if that holds at most this of the limit.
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
        self._finishing: Future[None] | None = None
        self._finishing_bytes = 0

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
                    run, computed = self._compute(entry, row, workers)
                except Exception as error:
                    self._fail(row, error)
                    continue
                self._wait()
                self._finishing = finisher.submit(self._finish, run, computed, stem, row)
                plan = computed and computed.plan
                self._finishing_bytes = plan.write_staging if plan else 0
            self._wait()
        self._save_report()

    def _wait(self) -> None:
        if self._finishing:
            self._finishing.result()

    def _compute(
        self, entry: BatchItem, row: Row, workers: Workers | None
    ) -> tuple[ResumableRun, Computed | None]:
        """Nothing is computed for a scan whose volume is already there."""
        options = overridden(self._options, entry.options)
        messages = Messages(lambda text: self._say(f"warning: {entry.scan}: {as_flags(text)}"))
        request, context = open_request(entry.scan, options, messages, (), CPU if workers else None)
        loader, held = context.loader, self._finishing_bytes
        may_overlap = held <= _OVERLAP_SHARE * loader.limit
        if may_overlap and self._finishing and not self._finishing.done():
            smaller = FrameLoader(loader.device, loader.engine, loader.limit - held)
            context = replace(context, loader=smaller)
        run = ResumableRun(request, context, row.output + "/" * (not self._suffix), workers)
        changes = None if request.options.restart else run.differences_from_output()
        if changes == []:
            return run, None
        if changes and not request.options.overwrite:
            raise InputError(
                f"{row.output} was made as another job: {'; '.join(changes)}. "
                "--overwrite replaces it"
            )
        if not may_overlap:
            self._wait()
        return run, run.compute()

    def _finish(self, run: ResumableRun, computed: Computed | None, stem: str, row: Row) -> None:
        thumbnail = self._folder / f"{stem}.png"
        try:
            if computed:
                row.result = with_flags(run.finish(computed).as_json())
            else:
                record = run.output.record() or {}
                row.result = {key: record[key] for key in ("center", "shape", "units")}
            if not self._is_dry:
                if computed or not thumbnail.exists():
                    save_thumbnail(
                        run.output.path, run.request.slices, run.context.device, thumbnail
                    )
                row.thumbnail = str(thumbnail)
            row.status = "skipped" if not computed else "planned" if self._is_dry else "done"
        except Exception as error:
            self._fail(row, error)
        if not run.request.options.quiet:
            self._say(f"{row.status}: {row.scan}")
        self._save_report()

    def _fail(self, row: Row, error: Exception) -> None:
        """Any failure is recorded, even a bug of ours, so that the other scans still run."""
        kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
        row.status, row.error = "failed", kind + as_flags(str(error) or cause(error))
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
        lines = [["scan", "status", "output", "shape", "center", "written", "seconds", "warnings"]]
        for row in self.rows:
            result, is_run = row.result, "seconds" in row.result
            cells = (
                row.scan,
                row.status,
                os.path.basename(row.output),
                "x".join(map(str, result.get("shape", ()))),
                str(result.get("center", "")),
                format_size(result["bytes_written"]) if is_run else "",
                f"{result['seconds']:.2f}" if is_run else "",
                str(len(result["warnings"])) if is_run else "",
            )
            # A name may hold anything, the terminal's control codes too.
            lines.append(["".join(c if c.isprintable() else "?" for c in cell) for cell in cells])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        if self._is_dry:
            free = format_size(free_space(self._folder))
            text.append(f"space needed: {format_size(self.space_needed)}, of {free} free")
        return "\n".join(text)
