"""What became of each scan of a batch: `report.json`, and the table that the command prints."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gdsbatch import StorageError
from gdsbatch.toolkit import format_size, free_space, reported_as, write_whole

REPORT = "report.json"
FORMAT_VERSION = 1
# The rest between two saves. A save writes every row, so a longer report is saved less often.
_LEAST_REST, _REST_PER_ROW = 1.0, 0.005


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


class Report:
    """The rows of a batch whose volumes go to `folder`. That of a dry run is never saved."""

    def __init__(self, rows: list[Row], folder: Path, is_dry: bool) -> None:
        self.rows, self._folder, self._is_dry = rows, folder, is_dry
        self._has_news, self._is_ending = threading.Event(), threading.Event()

    @contextmanager
    def kept_up_to_date(self) -> Iterator[None]:
        """Save the report soon after each call of `changed`, and when the `with` block ends."""
        thread = threading.Thread(target=self._save_regularly, name="recon-report", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._is_ending.set()
            self._has_news.set()
            thread.join()
            if any(row.status != "waiting" for row in self.rows):
                self._save()

    def changed(self) -> None:
        self._has_news.set()

    def _save_regularly(self) -> None:
        while not self._is_ending.is_set():
            self._has_news.wait()
            self._has_news.clear()
            if not self._is_ending.is_set():
                # If the fault lasts, the final save reports it.
                with suppress(StorageError):
                    self._save()
            self._is_ending.wait(max(_LEAST_REST, _REST_PER_ROW * len(self.rows)))

    def _save(self) -> None:
        if not self._is_dry:
            with reported_as(StorageError, f"write {self._folder / REPORT}"):
                self._folder.mkdir(parents=True, exist_ok=True)
                write_whole(self._folder / REPORT, json.dumps(self.as_json(), indent=2).encode())

    @property
    def space_needed(self) -> int:
        return sum(row.result["bytes_written"] for row in self.rows if row.status == "planned")

    def as_json(self) -> dict[str, Any]:
        report = {"format_version": FORMAT_VERSION, "scans": [{**vars(row)} for row in self.rows]}
        if self._is_dry:
            report |= {"space_needed": self.space_needed, "space_free": free_space(self._folder)}
        return report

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
                str(len(result["warnings"])) if "warnings" in result else "",
            )
            # A name may hold anything, the terminal's control codes too.
            lines.append(["".join(c if c.isprintable() else "?" for c in cell) for cell in cells])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        if self._is_dry:
            free = format_size(free_space(self._folder))
            text.append(f"space needed: {format_size(self.space_needed)}, of {free} free")
        return "\n".join(text)
