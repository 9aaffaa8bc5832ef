"""A solver's fields, each in memory or in the scratch file, and checkpoints of its state."""

import json
import os
import tempfile
import time
import zlib
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Self

from gdsbatch import InputError, StorageError
from gdsbatch.toolkit import (
    ScratchFile,
    format_size,
    free_space,
    nearest_existing,
    reported_as,
    write_whole,
)
from recon.algorithms.solvers.base import FieldKind, History
from recon.algorithms.solvers.system import Field
from recon.pipeline.context import Context
from recon.pipeline.iterative.scratch import DiskField, FieldLayout

FORMAT_VERSION = 1
SUFFIX = ".scratch"
# State that is in memory is saved after an iteration if this long has passed since the last time,
# and at least this many times as long as saving takes. At first that is guessed from the rate.
_LEAST_SECONDS, _SPACING, _BYTES_PER_SECOND = 0.5, 10, 1e9


class Checkpoint(NamedTuple):
    """The scratch file of a job that can be resumed, and the ID of that job's journal."""

    path: Path
    job: str

    @classmethod
    def of(cls, output: Path, folder: Path | None, job: str) -> Self:
        """Outputs of one name from several folders may share a scratch folder."""
        mark = f".{zlib.crc32(os.fsencode(output)):08x}" if folder else ""
        return cls((folder or output.parent) / f"{output.name}{mark}{SUFFIX}", job)

    @property
    def _index(self) -> Path:
        """It says which copies in the scratch file are the last whole iteration."""
        return self.path.with_name(self.path.name + ".json")

    def load(self) -> dict[str, Any] | None:
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            stored = json.loads(self._index.read_bytes())
            is_own = (stored["format_version"], stored["job"]) == (FORMAT_VERSION, self.job)
            if is_own and self.path.stat().st_size >= stored["size"]:
                return stored
        return None

    def save(self, facts: dict[str, Any]) -> None:
        stored = {"format_version": FORMAT_VERSION, "job": self.job, **facts}
        with reported_as(StorageError, f"write {self._index}"):
            write_whole(self._index, json.dumps(stored).encode())

    @property
    def iterations(self) -> int:
        """How many are saved."""
        with suppress(OSError):
            return History(**stored["history"]).iterations if (stored := self.load()) else 0
        return 0

    def remove(self) -> None:
        if self.path.suffix == SUFFIX:
            for path in (self._index, self._index.with_name(self._index.name + ".tmp"), self.path):
                with suppress(OSError):
                    path.unlink()


def scratch_offsets(
    layouts: Mapping[str, FieldLayout], on_disk: Collection[str], is_saved: bool
) -> tuple[dict[str, int], int]:
    """Where the fields lie in the file, and its size. State comes first, whatever the limit."""
    offsets, size = {}, 0
    for name, layout in sorted(layouts.items(), key=lambda each: not each[1].kind.is_state):
        is_doubled = is_saved and layout.kind.is_state
        if is_doubled or name in on_disk:
            offsets[name], size = size, size + layout.stored_bytes * (1 + is_doubled)
    return offsets, size


def lacking_space(folder: Path, size: int, held: Path | None) -> str | None:
    """Why a scratch file of this size cannot be made, if so. `held` is one that it replaces."""
    existing = nearest_existing(folder)
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        return f"a scratch file cannot be created in {existing}"
    with reported_as(InputError, f"write in {folder}"):
        free = free_space(existing) + (held.stat().st_blocks * 512 if held and held.exists() else 0)
    if size > free:
        return (
            f"a scratch file needs {format_size(size)}, but {folder} has {format_size(free)} free"
        )
    return None


def _state_in(key: Any) -> Any:
    """What in a checkpoint's key must match: its spans, and its state's layouts in their order.

    Other fields are made again and lie after those in the file, so a version may change them.
    """
    layouts, spans = key
    return spans, [each for each in layouts.items() if FieldKind(*each[1][0]).is_state]


class Placement(NamedTuple):
    """The fields that are on disk, the scratch file's folder, and the bytes of each buffer."""

    on_disk: frozenset[str]
    folder: Path
    staging: int
    checkpoint: Checkpoint | None


class State:
    """In a `with` block it has the `fields` and `history`, from the checkpoint if there is one.

    `spans` say which part of the job this is, as JSON. The caller removes a checkpoint's files.
    """

    def __init__(
        self, layouts: Mapping[str, FieldLayout], placement: Placement, spans: Any, context: Context
    ) -> None:
        self._layouts, self._placement, self._context = layouts, placement, context
        self._key, self._checkpoint = json.loads(json.dumps([layouts, spans])), placement.checkpoint
        self._offsets, self._size = scratch_offsets(
            layouts, placement.on_disk, bool(self._checkpoint)
        )
        self._kept = [name for name, layout in layouts.items() if layout.kind.is_state]
        self._file: ScratchFile | None = None
        self._stored: dict[str, DiskField] = {}
        self.fields: dict[str, Field] = {}
        self.history = History()

    def __enter__(self) -> Self:
        saved = self._checkpoint.load() if self._checkpoint else None
        if self._checkpoint and not (saved and _state_in(saved["key"]) == _state_in(self._key)):
            self._checkpoint.remove()
            saved = None
        with ExitStack() as undo:
            undo.callback(self.__exit__)
            if saved or self.is_beyond_memory:
                self._open()
            xp = self._context.device.xp
            for name, (kind, shape) in self._layouts.items():
                is_on_disk = name in self._placement.on_disk
                self.fields[name] = (
                    self._stored[name] if is_on_disk else xp.zeros(shape, kind.dtype)
                )
            if saved:
                self._restore(saved)
            undo.pop_all()
        kept = sum(self._layouts[name].nbytes for name in self._kept)
        self._saving_takes, self._saved_at = kept / _BYTES_PER_SECOND, time.monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        self.fields.clear()
        if self._file:
            self._file.close()

    @property
    def is_beyond_memory(self) -> bool:
        return bool(self._placement.on_disk)

    @property
    def bytes_moved(self) -> int:
        return self._file.bytes_read + self._file.bytes_written if self._file else 0

    def _open(self) -> None:
        (_, folder, staging, checkpoint), loader = self._placement, self._context.loader
        with reported_as(StorageError, f"make a scratch file in {folder}"), ExitStack() as undo:
            folder.mkdir(parents=True, exist_ok=True)
            # With no checkpoint the file loses its name, so that it goes however the process ends.
            path = checkpoint.path if checkpoint else Path(
                undo.enter_context(tempfile.NamedTemporaryFile(suffix=SUFFIX, dir=folder)).name
            )  # fmt: skip
            self._file = ScratchFile(path, self._size, loader.device, loader.engine, staging)
        for name, offset in self._offsets.items():
            self._stored[name] = DiskField(self._file, offset, self._layouts[name], loader.device)

    def _restore(self, saved: dict[str, Any]) -> None:
        self.history = History(**saved["history"])
        for name in self._kept:
            self._stored[name].adopt(saved["copies"][name])
            if name not in self._placement.on_disk:
                self._stored[name].read_into(self.fields[name], slice(None))
        self._context.messages.note(f"continued after iteration {self.history.iterations}")

    def save_if_due(self) -> None:
        """Call it after each iteration."""
        start, in_memory = time.monotonic(), set(self._kept) - self._placement.on_disk
        is_soon = start - self._saved_at < max(_LEAST_SECONDS, _SPACING * self._saving_takes)
        if not self._checkpoint or (is_soon and not self.is_beyond_memory):
            return
        if not self._file:
            self._open()
        assert self._file
        for name in in_memory:
            self._stored[name][:] = self.fields[name]
        self._file.flush()
        copies = {name: self._stored[name].protect() for name in self._kept}
        size = scratch_offsets(self._layouts, (), True)[1]
        facts = {"key": self._key, "size": size, "copies": copies, "history": asdict(self.history)}
        self._checkpoint.save(facts)
        self._saved_at = time.monotonic()
        self._saving_takes = self._saved_at - start
