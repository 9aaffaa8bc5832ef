"""The record that says how a volume was made: finding it, and the settings that it holds."""

from datetime import datetime
from pathlib import Path
from typing import Any

from gdsbatch import InputError
from gdsbatch.toolkit import lazy_module, reported_as
from recon.settings.options import ANGLES, FLATS, INPUT, Options, specs

# The formats bring in NumPy, which `--help` should not wait for.
toolkit = lazy_module("gdsbatch.toolkit")

Record = dict[str, Any]

# The latest version of the record that can be read. Keys are added without a new version.
_NEWEST = 1
# For each container, a name in its format. The file itself may have been renamed.
_NAMES = {"hdf5": "a.h5", "tiff": "a.tif", "npy": "a.npy", "zarr": "a.zarr", "series": "a/"}
# The keys that describe one file, and not how its values came about. With `id` and `job`, a batch
# would take a changed copy for the finished result of that job.
_OF_THE_FILE = (
    "format_version",
    "program",
    "version",
    "shape",
    "first_slice",
    "id",
    "job",
    "time_points",
)
# These describe one scan's files or one output's format, so another job has no use for them.
_NOT_PASSED_ON = (INPUT, FLATS, ANGLES, "compress")


def read_record(path: Path, like: Path | None = None) -> Record | None:
    """The record at `path`, or None if it is not this program's. `like` names its format."""
    with reported_as(InputError, f"read {path}"):
        name = _NAMES.get(toolkit.format_of(path)) if path.exists() else None
        record = toolkit.format_for(like or name).read_record(path) if name else None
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
    kept = {key: value for key, value in record.items() if key not in _OF_THE_FILE}
    return kept | ({"options": record["options"] | steps} if (steps := _steps(record)) else {})


def changed(options: Record) -> Record:
    """Those of some recorded options that differ from their defaults."""
    defaults = Options().record()
    return {name: value for name, value in options.items() if value != defaults.get(name)}


def passed_on(options: Record) -> Record:
    """Those of some recorded options that are settings for another scan too."""
    left_out = specs(_NOT_PASSED_ON).keys()
    return {name: value for name, value in changed(options).items() if name not in left_out}


def settings_of(record: Record) -> Record:
    """The settings that a volume was made with, as JSON values."""
    if "settings" in record:
        return record["settings"]
    # Release 0.1.0 did not record which of the options it had taken from the scan's files.
    return passed_on(record.get("options", {})) | _steps(record)


def _steps(record: Record) -> Record:
    """Release 0.1.0 names a volume's steps only in its `job`."""
    steps = [text for name, text in record.get("job", {}).items() if name.startswith("step ")]
    return {"steps": steps} if steps and "settings" not in record else {}
