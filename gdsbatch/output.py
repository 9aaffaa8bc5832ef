"""An output's life: checked, built under `OUT.partial`, and renamed only when it is whole."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gdsbatch.errors import InputError, StorageError, reported_as
from gdsbatch.mounts import nearest_existing
from gdsbatch.outputs import format_for
from gdsbatch.outputs.base import Description, SliceMap, sync
from gdsbatch.sizes import format_size


class Output:
    """Making one checks that the output can be written, and changes nothing.

    `inputs` are files that must survive. `is_part` says that the volume is a selection of slices.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        volume: Description,
        *,
        overwrite: bool,
        inputs: Iterable[Path] = (),
        is_part: bool = False,
    ) -> None:
        self._format = format_for(path)
        self.path = Path(path).resolve()
        if os.path.ismount(self.path) or Path.cwd().is_relative_to(self.path):
            raise InputError(
                f"{self.path} is a mount point or holds the working folder, so it cannot be "
                "replaced; name a new folder inside it"
            )
        self.partial, self._replaced, self._lock_path = (
            self.path.with_name(self.path.name + suffix)
            for suffix in (".partial", ".replaced", ".lock")
        )
        self.space = self._format.space(volume)
        self._volume, self._overwrite, self._is_part = volume, overwrite, is_part
        self._lock: int | None = None
        with reported_as(InputError, f"write {self.path}"):
            for source in inputs:
                if any(
                    place.exists() and place.samefile(source) for place in (self.path, self.partial)
                ):
                    raise InputError(f"{path} would replace the input {source}; choose another -o")
            self._check_existing()

    def check_space(self) -> None:
        folder = nearest_existing(self.path.parent)
        if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
            raise InputError(f"cannot write {self.path}: no permission to create files in {folder}")
        free = shutil.disk_usage(folder).free
        if free < self.space:
            raise InputError(
                f"{self.path} needs {format_size(self.space)}, but its disk has only "
                f"{format_size(free)} free"
            )

    def create(self) -> SliceMap:
        """Take the output for this process, and lay out `OUT.partial`."""
        with reported_as(InputError, f"write {self.path}"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._take_lock()
            try:
                self._finish_interrupted_swap()
                self._check_existing()
                self._remove(self.partial)
                self.check_space()
            except BaseException:
                self._release_lock()
                raise
            try:
                return self._format.lay_out(self.partial, self._volume)
            except BaseException:
                self.discard()
                raise

    def publish(self) -> None:
        """Give the flushed partial its name. If that fails, the partial is kept."""
        try:
            with reported_as(StorageError, f"rename the finished {self.partial} to {self.path}"):
                try:
                    self._check_existing()
                except InputError as error:
                    raise StorageError(f"{error}. The new volume is in {self.partial}") from error
                sync(self.partial)
                if self._format.is_folder and self.path.exists():
                    self.path.rename(self._replaced)
                self.partial.replace(self.path)
                sync(self.path.parent)
                self._finish_interrupted_swap()
        finally:
            self._release_lock()

    def discard(self) -> None:
        if self._lock is not None:
            with suppress(OSError, InputError):
                self._remove(self.partial)
            self._release_lock()

    def _check_existing(self) -> None:
        if not self.path.exists():
            return
        if self.path.is_dir() != self._format.is_folder:
            kind = "a folder" if self.path.is_dir() else "a file"
            raise InputError(f"{self.path} exists and is {kind}; choose another -o")
        if self.path.is_dir() and not any(self.path.iterdir()):
            return
        self._check_all_ours(self.path)
        if not self._overwrite:
            raise InputError(
                f"{self.path} exists; replace it with --overwrite, or choose another -o"
            )
        if self._is_part and (record := self._format.read_record(self.path)):
            old = range(record["first_slice"], record["first_slice"] + record["shape"][0])
            first, count = self._volume.first_slice, self._volume.shape[0]
            if count < len(old) and first in old and first + count - 1 in old:
                raise InputError(
                    f"{self.path} holds slices {old.start}:{old.stop}, and replacing it with "
                    f"slices {first}:{first + count} would lose the rest; choose another -o"
                )

    def _check_all_ours(self, path: Path) -> None:
        if not path.is_dir():
            return
        record = self._format.read_record(path)
        ours = self._format.own_names(record) if record else set()
        if foreign := sorted(set(os.listdir(path)) - ours):
            raise InputError(
                f"{path} holds files that this program did not write, such as {foreign[0]}, "
                "so it will not be cleared; choose another -o"
            )

    def _remove(self, path: Path) -> None:
        if not path.is_dir() or path.is_symlink():
            path.unlink(missing_ok=True)
            return
        self._check_all_ours(path)
        # The record goes last, so that what an interruption leaves is still known to be ours.
        for file in sorted(path.iterdir(), key=lambda file: file.suffix == ".json"):
            file.unlink()
        path.rmdir()

    def _finish_interrupted_swap(self) -> None:
        """Replacing a folder takes two renames. Undo the first, or clean up after the second."""
        if self._format.is_folder and self._replaced.is_dir():
            self._check_all_ours(self._replaced)
            if self.path.exists():
                self._remove(self._replaced)
            else:
                self._replaced.rename(self.path)

    def _take_lock(self) -> None:
        """The kernel drops the lock when its holder dies, so none is ever stale."""
        while self._lock is None:
            descriptor = os.open(self._lock_path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # Some cluster file systems are mounted without locks.
                if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK):
                    os.close(descriptor)
                    raise InputError(f"another job is writing {self.path}") from error
            # The last holder may have unlinked the file between our open and our lock.
            if os.fstat(descriptor).st_nlink:
                self._lock = descriptor
            else:
                os.close(descriptor)

    def _release_lock(self) -> None:
        if self._lock is not None:
            if not os.fstat(self._lock).st_size:
                self._lock_path.unlink(missing_ok=True)
            os.close(self._lock)
            self._lock = None
