"""Telling a changed file from storage that does not answer."""

import errno
import os

import pytest

from gdsbatch import StorageError
from gdsbatch.runtime import files
from gdsbatch.runtime.files import File


@pytest.fixture
def file(tmp_path):
    (tmp_path / "scan").write_bytes(b"counts")
    return File.at(tmp_path / "scan")


def fail_stat(monkeypatch, file, number, times):
    failures, stat = [number] * times, os.stat

    def failing(path, **options):
        if failures and path == file.path:
            raise OSError(failures.pop(), os.strerror(number))
        return stat(path, **options)

    monkeypatch.setattr(os, "stat", failing)
    monkeypatch.setattr(files, "_PAUSES", (0, 0, 0))


def test_a_file_that_was_rewritten_or_removed_has_changed(file):
    assert file.is_unchanged()
    file.path.write_bytes(b"other counts")
    assert not file.is_unchanged()
    file.path.unlink()
    assert not file.is_unchanged()


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO, errno.EACCES])
def test_a_failed_stat_is_not_a_change(file, monkeypatch, number):
    fail_stat(monkeypatch, file, number, times=2)
    assert file.is_unchanged()
    fail_stat(monkeypatch, file, number, times=99)
    with pytest.raises(StorageError, match=f"whether .*scan has changed: {os.strerror(number)}"):
        file.is_unchanged()
