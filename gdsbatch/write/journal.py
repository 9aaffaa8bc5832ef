"""`OUT.journal`: records which slices of `OUT.partial` are safely on disk, for resuming."""

import json
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gdsbatch.runtime.durable import write_whole
from gdsbatch.runtime.errors import InputError, StorageError, cause, reported_as

FORMAT_VERSION = 1


@dataclass
class Journal:
    """The progress of one job.

    `id` is also stored in the partial output's record, which ties the two together. `state` is any
    other JSON that the job needs in order to resume.
    """

    path: Path
    state: dict[str, Any]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    # The finished slices, as sorted ranges that neither touch nor overlap.
    done: list[range] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> "Journal | None":
        try:
            stored = json.loads(path.read_bytes())
            if stored["format_version"] != FORMAT_VERSION:
                raise ValueError(f"it has format version {stored['format_version']}")
            journal = cls(path, dict(stored["state"]), str(stored["id"]))
            journal.add(range(start, stop) for start, stop in stored["done"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"cannot resume from {path}: {cause(error)}. `restart=True` discards that job"
            ) from error
        return journal

    @property
    def slices_done(self) -> int:
        return sum(map(len, self.done))

    def add(self, spans: Iterable[range]) -> None:
        merged: list[range] = []
        for span in sorted([*self.done, *spans], key=lambda span: span.start):
            if merged and span.start <= merged[-1].stop:
                span = range(merged[-1].start, max(merged.pop().stop, span.stop))
            merged.append(span)
        self.done = merged

    def missing(self, count: int) -> list[range]:
        """The ranges of the first `count` slices that are not done."""
        starts = [0, *(span.stop for span in self.done)]
        stops = [*(span.start for span in self.done), count]
        return [range(a, b) for a, b in zip(starts, stops, strict=True) if a < b]

    def save(self) -> None:
        stored = {
            "format_version": FORMAT_VERSION,
            "id": self.id,
            "done": [[span.start, span.stop] for span in self.done],
            "state": self.state,
        }
        with reported_as(StorageError, f"write {self.path}"):
            write_whole(self.path, json.dumps(stored).encode())
