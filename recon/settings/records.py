"""The record that says how a volume was made: finding it, and the settings that it holds."""

from datetime import datetime
from pathlib import Path
from typing import Any

from gdsbatch import InputError
from gdsbatch.toolkit import format_for, format_of, reported_as

Record = dict[str, Any]

# The latest version of the record that can be read. Keys are added without a new version.
_NEWEST = 1
# For each container, a name in its format. The file itself may have been renamed.
_NAMES = {"hdf5": "a.h5", "tiff": "a.tif", "npy": "a.npy", "zarr": "a.zarr", "series": "a/"}
# The keys that describe one file, and not how its values came about. With `id` and `job`, a batch
# would take a changed copy for the finished result of that job.
_OF_THE_FILE = ("format_version", "program", "version", "shape", "first_slice", "id", "job")


def read_record(path: Path) -> Record | None:
    """The record at `path`, or None if this program wrote nothing there."""
    with reported_as(InputError, f"read {path}"):
        name = _NAMES.get(format_of(path)) if path.exists() else None
        record = format_for(name).read_record(path) if name else None
    if record and (version := record.get("format_version")) not in range(1, _NEWEST + 1):
        raise InputError(f"{path} has format version {version}, which needs a newer gdsbatch")
    return record


def is_of_volume(record: Record | None) -> bool:
    """Exported views, and arrays from `gdsbatch.create`, have records too, but no origin."""
    return record is not None and "origin" in record


def now() -> str:
    """The date as a record holds it: ISO 8601, in local time with its offset."""
    return datetime.now().astimezone().isoformat(timespec="seconds")


def lasting(record: Record) -> Record:
    """What a volume that is made from this one keeps of its record."""
    return {key: value for key, value in record.items() if key not in _OF_THE_FILE}
