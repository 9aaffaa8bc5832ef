"""An output's life: checked, built under `OUT.partial`, and renamed only when it is whole."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gdsbatch.formats.volumes import format_for
from gdsbatch.formats.volumes.base import Description, SliceMap
from gdsbatch.runtime.cache_folder import give_way, held_beside
from gdsbatch.runtime.durable import DRAFT, TEMPORARY, sync
from gdsbatch.runtime.errors import InputError, StorageError, reported_as
from gdsbatch.runtime.locks import Lock, Permit, revoke
from gdsbatch.runtime.mounts import free_space, nearest_existing
from gdsbatch.runtime.sizes import format_size
from gdsbatch.write.journal import Journal

# How long a write by another process may take before that process is taken to be frozen.
FROZEN_SECONDS = 5.0


class PendingOutput:
    """Making one checks the path, and changes nothing. `inputs` are files that must survive."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool,
        compress: bool = False,
        inputs: Iterable[Path] = (),
    ) -> None:
        self._format = format_for(path, compress)
        self.path = Path(path).resolve()
        if os.path.ismount(self.path) or Path.cwd().is_relative_to(self.path):
            raise InputError(
                f"{self.path} is a mount point or holds the working folder, so it cannot be "
                "replaced; name a new folder inside it"
            )
        self.partial, self.journal_path = self._beside(".partial"), self._beside(".journal")
        self._replaced, self._permit_path = self._beside(".replaced"), self._beside(".workers")
        self._lock = Lock(self._beside(".lock"))
        self._overwrite = overwrite
        with reported_as(InputError, f"write {self.path}"):
            for place in filter(Path.exists, (self.path, self.partial)):
                for source in inputs:
                    if place.samefile(source) or source.is_relative_to(place):
                        raise InputError(
                            f"{path} would replace the input {source}; choose another `output=`"
                        )

    def _beside(self, suffix: str) -> Path:
        return self.path.with_name(self.path.name + suffix)

    def record(self) -> dict[str, Any] | None:
        """The record of the published output, if there is one that this program wrote."""
        with reported_as(InputError, f"read {self.path}"):
            return self._format.read_record(self.path)

    def check_replaceable(self, part: range | None = None) -> None:
        """`part` is the slices to be written, if they are a selection from a larger volume."""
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
            old = range(record["first_slice"], record["first_slice"] + record["shape"][0])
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
        if needed > (free := free_space(folder) + sum(held) + held_beside(self.partial)):
            raise InputError(
                f"{self.path} needs {format_size(needed)}, but its disk has only "
                f"{format_size(free)} free"
            )

    def take(self) -> None:
        """Hold the output for this process, and mend what a killed one left half done."""
        with reported_as(InputError, f"write {self.path}"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if not self._lock.take():
                raise InputError(f"another job is writing {self.path}")
            try:
                self._finish_interrupted_swap()
                self._shut_out_workers()
            except BaseException:
                self.release()
                raise

    def release(self) -> None:
        """Let go, leaving any partial and journal for the next job."""
        if self._lock.is_held:
            with suppress(OSError):
                if self._permit_path.exists() and revoke(self._permit_path, 0.3):
                    self._permit_path.unlink()
            self._lock.release()

    def create(self, volume: Description) -> SliceMap:
        """Lay out `OUT.partial`, in place of any that is there."""
        self.check_space(volume)
        with reported_as(InputError, f"write {self.path}"):
            self._remove_partial()
            give_way(self.partial, self.space(volume))
            self._format.lay_out(self.partial, volume)
            sync(self.partial)
            return self._format.places(self.partial, volume)

    def is_partial_of(self, journal: Journal) -> bool:
        with reported_as(InputError, f"read {self.partial}"):
            return (self._format.read_record(self.partial) or {}).get("id") == journal.id

    def reopen(self, volume: Description, journal: Journal) -> SliceMap | None:
        """The map of the journal's partial, or None if a part of it has gone since."""
        self.check_space(volume)
        with suppress(OSError, LookupError):
            places = self._format.places(self.partial, volume)
            done = [index for span in journal.done for index in span]
            if all(self._format.holds(level, done) for level in places.levels()):
                return places
        return None

    def permit(self) -> Permit:
        """Leave for other processes to write to the partial, until it is published or released."""
        with reported_as(StorageError, f"write {self._permit_path}"):
            return Permit.issue(self._permit_path)

    def publish(self, amended: Description | None = None) -> None:
        """Give the flushed partial its name, and let go. If that fails, the partial is kept."""
        try:
            with reported_as(StorageError, f"rename the finished {self.partial} to {self.path}"):
                try:
                    self.check_replaceable()
                except InputError as error:
                    raise StorageError(f"{error}. The new volume is in {self.partial}") from error
                self._shut_out_workers()
                # What a killed writer of compressed slices had begun.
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
        """What follows the rename. The journal goes only once the new name is durable."""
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
        # The journal goes first, since it vouches for the partial.
        for path in (self.journal_path, self._beside(".journal" + TEMPORARY), self.partial):
            self._remove(path)

    def _own_contents(self, folder: Path) -> list[Path]:
        """All that a folder holds, which must be this program's."""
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
        # The record goes last, so that what an interruption leaves is still known to be ours.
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

    def _shut_out_workers(self) -> None:
        """One that is frozen in a write may wake at any time, so leave it the files it has open."""
        if not self._permit_path.exists():
            return
        if not revoke(self._permit_path, FROZEN_SECONDS):
            copy = self._beside(".partial" + TEMPORARY)
            for file in filter(Path.is_file, _with_contents(self.partial)):
                shutil.copyfile(file, copy)
                sync(copy)
                copy.replace(file)
                sync(file.parent)
        self._permit_path.unlink()


def _with_contents(path: Path) -> list[Path]:
    return [path, *path.rglob("*")] if path.exists() else []
