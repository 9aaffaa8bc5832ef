"""A power cut keeps only what was flushed, which a kill does not show."""

import os
import threading
import time

import pytest

import recon
from recon import Step
from recon.jobs import checkpoints as recording
from tests.truth import OUTPUTS, counts_scan, read_volume, relative_error, write_scan


class Disk:
    """Stands in for `os.fsync`, and keeps what a power cut just after each call could leave.

    A file holds what it held when last flushed. A folder holds the names that it held when last
    flushed, or else its present ones, since a file system may write those at any time.
    """

    def __init__(self, root):
        self.cuts = []
        self._root, self._flushed, self._lock = root, {}, threading.Lock()
        self._held = []

    def _content(self, path):
        if not os.path.isdir(path):
            with open(path, "rb") as file:
                return file.read()
        return {each.name: (each.inode(), each.is_dir()) for each in os.scandir(path)}

    def fsync(self, descriptor):
        with self._lock:
            # While it is open, its inode's number cannot pass to another file.
            self._held.append(os.dup(descriptor))
            self._flushed[os.fstat(descriptor).st_ino] = self._content(f"/dev/fd/{descriptor}")
            for is_eager in (False, True):
                if (cut := self.left(is_eager)) not in self.cuts:
                    self.cuts.append(cut)

    def left(self, is_eager, path=None, inode=None):
        path, inode = path or self._root, inode or self._root.stat().st_ino
        names = self._content(path) if is_eager else self._flushed.get(inode, {})
        return {
            name: self.left(is_eager, path / name, n) if is_dir else self._flushed.get(n, b"")
            for name, (n, is_dir) in names.items()
        }

    def close(self):
        for descriptor in self._held:
            os.close(descriptor)


def restore(tree, folder):
    folder.mkdir()
    for name, held in tree.items():
        restore(held, folder / name) if isinstance(held, dict) else (folder / name).write_bytes(
            held
        )


@pytest.mark.filterwarnings("ignore:.*'pause' has changed")
@pytest.mark.parametrize("name", [*OUTPUTS, "compressed.zarr"])
def test_any_power_cut_leaves_a_whole_volume_or_a_job_that_resumes(tmp_path, monkeypatch, name):
    scan = write_scan(tmp_path / "scan.h5", **counts_scan(400, 6, 33, 16.25))
    pause = [0.04]
    step = Step(lambda block, rows: time.sleep(pause[0]) or block)
    options = {"center": 16.25, "device": "cpu", "memory_limit": "1.6MiB", "steps": [step]}
    expected = recon.reconstruct(scan, **options).volume
    options["compress"] = name == "compressed.zarr"
    (root := tmp_path / "disk").mkdir()
    disk = Disk(root)
    monkeypatch.setattr(recording, "INTERVAL", 0.005)
    monkeypatch.setattr(os, "fsync", disk.fsync)
    recon.reconstruct(scan, root / name, **options)
    disk.close()
    assert name in disk.left(False)

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    pause[0], resumed, options["memory_limit"] = 0, set(), None
    for number, cut in enumerate(disk.cuts):
        restore(cut, folder := tmp_path / str(number))
        if name not in cut:
            resumed.add(recon.reconstruct(scan, folder / name, **options).slices_resumed)
        assert relative_error(read_volume(folder / name), expected) < 1e-5
    assert resumed > {0, 6}
