"""An output is checked, written as `OUT.partial`, and renamed to `OUT` only when it is complete."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gdsbatch.formats.volumes import format_for
from gdsbatch.formats.volumes.base import Description, SliceMap, slices_of, unless_damaged
from gdsbatch.runtime.cache_folder import evict_for_output, evictable_bytes
from gdsbatch.runtime.durable import DRAFT, TEMPORARY, sync
from gdsbatch.runtime.errors import InputError, StorageError, reported_as
from gdsbatch.runtime.locks import Lock, Permit, revoke
from gdsbatch.runtime.mounts import free_space, nearest_existing
from gdsbatch.runtime.paths import user_path
from gdsbatch.runtime.sizes import format_size
from gdsbatch.write.journal import Journal

# A worker whose write takes longer than this is assumed to be frozen.
FROZEN_SECONDS = 5.0


class PendingOutput:
    """An output that is being written, with its lock, journal and lease files.

    The usual order is `take`, `create` or `reopen`, writing, and then `publish`, `release` or
    `discard`. The constructor only checks the path: it must not replace any of `inputs`. A
    `suffix` chooses the format in place of the path's own.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool,
        compress: bool = False,
        inputs: Iterable[Path] = (),
        suffix: str | None = None,
    ) -> None:
        self.path = user_path(path, "the output").resolve()
        self._format = format_for(Path(path).with_suffix(suffix) if suffix else path, compress)
        if os.path.ismount(self.path) or Path.cwd().is_relative_to(self.path):
            raise InputError(
                f"{self.path} is a mount point or holds the working folder, so it cannot be "
                "replaced; name a new folder inside it"
            )
        self.partial, self.journal_path = (
            self._with_suffix(".partial"),
            self._with_suffix(".journal"),
        )
        self._replaced, self._permit_path = (
            self._with_suffix(".replaced"),
            self._with_suffix(".workers"),
        )
        # It has the longest name of them all.
        user_path(self._with_suffix(".journal" + TEMPORARY), "the output's journal")
        self._lock = Lock(self._with_suffix(".lock"))
        self._overwrite = overwrite
        with reported_as(InputError, f"write {self.path}"):
            for place in filter(Path.exists, (self.path, self.partial)):
                for source in inputs:
                    if place.samefile(source) or source.is_relative_to(place):
                        raise InputError(
                            f"{path} would replace the input {source}; choose another `output=`"
                        )

    def _with_suffix(self, suffix: str) -> Path:
        return self.path.with_name(self.path.name + suffix)

    def notes(self) -> list[str]:
        """What the user should know of this output, once it is taken."""
        no_lock = f"{self.path.parent} refuses locks, so a second job could write this output too"
        return [*self._format.notes, *([] if self._lock.is_enforced else [no_lock])]

    def record(self) -> dict[str, Any] | None:
        """The metadata of the finished output, if it exists and this program wrote it."""
        with reported_as(InputError, f"read {self.path}"):
            return self._format.read_record(self.path)

    def check_replaceable(self, part: range | None = None) -> None:
        """Raise `InputError` if something is at the path that must not be replaced.

        `part` is the slices to be written, if they are a selection from a larger volume.
        """
        if not self.path.exists():
            return
        if self.path.is_dir() != self._format.is_folder:
            kind = "a folder" if self.path.is_dir() else "a file"
            raise InputError(f"{self.path} exists and is {kind}; choose another `output=`")
        with reported_as(InputError, f"write {self.path}"):
            if self.path.is_dir() and not self._own_contents(self.path):
                return
        if not self._overwrite:
            raise InputError(
                f"{self.path} exists; replace it with `overwrite=True`, or choose another `output=`"
            )
        if part and (record := self.record()):
            old = slices_of(record)
            if len(part) < len(old) and part[0] in old and part[-1] in old:
                raise InputError(
                    f"{self.path} holds slices {old.start}:{old.stop}, and replacing it with "
                    f"slices {part.start}:{part.stop} would lose the rest; choose another `output=`"
                )

    def space(self, volume: Description) -> int:
        return self._format.space(volume)

    def check_space(self, volume: Description) -> None:
        needed, folder = self.space(volume), nearest_existing(self.path.parent)
        if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
            raise InputError(f"cannot write {self.path}: no permission to create files in {folder}")
        held = (file.stat().st_blocks * 512 for file in _with_contents(self.partial))
        with reported_as(InputError, f"write {self.path}"):
            free = free_space(folder) + sum(held)
        if needed > free and needed > (free := free + evictable_bytes(self.partial)):
            raise InputError(
                f"{self.path} needs {format_size(needed)}, but its disk has only "
                f"{format_size(free)} free"
            )

    def take(self) -> None:
        """Lock the output for this process, and repair what a killed process left half done."""
        with reported_as(InputError, f"write {self.path}"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not self._lock.take():
                raise InputError(f"another job is writing {self.path}")
            try:
                self._finish_interrupted_swap()
                self._revoke_workers()
            except BaseException:
                self.release()
                raise

    def release(self) -> None:
        """Unlock the output, keeping any partial output and journal so that a job can resume."""
        if self._lock.is_held:
            with suppress(OSError):
                if self._permit_path.exists() and revoke(self._permit_path, 0.3):
                    self._permit_path.unlink()
            self._lock.release()

    def create(self, volume: Description) -> SliceMap:
        """Create an empty `OUT.partial`, replacing any old one, and return where its slices go."""
        self.check_space(volume)
        with reported_as(InputError, f"write {self.path}"):
            self._remove_partial()
            evict_for_output(self.partial, self.space(volume))
            self._format.lay_out(self.partial, volume)
            sync(self.partial)
            return self._format.places(self.partial, volume)

    def is_partial_of(self, journal: Journal) -> bool:
        with reported_as(InputError, f"read {self.partial}"):
            return (self._format.read_record(self.partial) or {}).get("id") == journal.id

    def reopen(self, volume: Description, journal: Journal) -> SliceMap | None:
        """Where the slices of an existing `OUT.partial` go, or None if finished ones are gone."""
        self.check_space(volume)
        with reported_as(StorageError, f"read {self.partial}"), unless_damaged():
            places = self._format.places(self.partial, volume)
            done = [index for span in journal.done for index in span]
            if all(self._format.holds(level, done) for level in places.levels()):
                return places
        return None

    def permit(self) -> Permit:
        """Issue a lease for workers to write. `publish` and `release` revoke it."""
        with reported_as(StorageError, f"write {self._permit_path}"):
            return Permit.issue(self._permit_path)

    def publish(self, amended: Description | None = None) -> None:
        """Rename the flushed `OUT.partial` to `OUT` and unlock. On failure the partial is kept.

        `amended` replaces the metadata first, with values that were known only at the end.
        """
        try:
            with reported_as(StorageError, f"rename the finished {self.partial} to {self.path}"):
                try:
                    self.check_replaceable()
                except InputError as error:
                    raise StorageError(f"{error}. The new volume is in {self.partial}") from error
                self._revoke_workers()
                # Remove the temporary files that a killed writer of compressed slices left.
                for path in self.partial.glob(f"*/*{TEMPORARY}"):
                    if DRAFT.search(path.name):
                        path.unlink(missing_ok=True)
                if amended:
                    self._format.amend(self.partial, amended)
                sync(self.partial)
                if self._format.is_folder and self.path.exists():
                    self.path.rename(self._replaced)
                self.partial.replace(self.path)
                self.tidy()
        finally:
            self.release()

    def tidy(self) -> None:
        """Clean up after the rename. The journal is removed only once the new name is durable."""
        sync(self.path.parent)
        self._finish_interrupted_swap()
        self._remove_partial()

    def discard(self) -> None:
        if self._lock.is_held:
            with suppress(OSError, InputError):
                self._remove_partial()
            self.release()

    def _remove_partial(self) -> None:
        if self.partial.is_dir():
            self._own_contents(self.partial)
        # Remove the journal first, so that it never lists slices that no longer exist.
        for path in (self.journal_path, self._with_suffix(".journal" + TEMPORARY), self.partial):
            self._remove(path)

    def _own_contents(self, folder: Path) -> list[Path]:
        """Everything in a folder. Raises `InputError` if this program did not write all of it."""
        ours, contents = self._format.own_names(self._format.read_record(folder)), []
        for path in folder.rglob("*"):
            if DRAFT.sub("", str(path.relative_to(folder))) not in ours:
                raise InputError(
                    f"{folder} holds files that this program did not write, such as "
                    f"{path.relative_to(folder)}, so it will not be cleared; "
                    "choose another `output=`"
                )
            contents.append(path)
        return contents

    def _remove(self, path: Path) -> None:
        if not path.is_dir() or path.is_symlink():
            path.unlink(missing_ok=True)
            return
        # Remove the record last: after an interruption, it still identifies the rest as ours.
        contents = self._own_contents(path)
        for each in sorted(contents, key=lambda each: (-len(each.parts), each.suffix == ".json")):
            each.rmdir() if each.is_dir() else each.unlink()
        path.rmdir()

    def _finish_interrupted_swap(self) -> None:
        """Replacing a folder takes two renames. Undo the first, or clean up after the second."""
        if self._format.is_folder and self._replaced.is_dir():
            self._own_contents(self._replaced)
            if self.path.exists():
                self._remove(self._replaced)
            else:
                self._replaced.rename(self.path)

    def _revoke_workers(self) -> None:
        """Revoke the workers' lease.

        A worker that is frozen in a write may continue at any time. So if one is, replace each file
        with a copy, and its late write goes to the old, unlinked file.
        """
        if not self._permit_path.exists():
            return
        if not revoke(self._permit_path, FROZEN_SECONDS):
            copy = self._with_suffix(".partial" + TEMPORARY)
            for file in filter(Path.is_file, _with_contents(self.partial)):
                shutil.copyfile(file, copy)
                sync(copy)
                copy.replace(file)
                sync(file.parent)
        self._permit_path.unlink()


def _with_contents(path: Path) -> list[Path]:
    return [path, *path.rglob("*")] if path.exists() else []
