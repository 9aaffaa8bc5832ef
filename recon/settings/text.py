"""Reading the small text files that go with a scan."""

from pathlib import Path

from gdsbatch import InputError
from gdsbatch.toolkit import MIB, format_size, reported_as

LARGEST_SETTINGS = 4 * MIB


def read_text(path: Path, kind: str, largest: int = LARGEST_SETTINGS) -> str:
    with reported_as(InputError, f"read {path} as {kind}"):
        if path.stat().st_size > largest:
            raise InputError(f"{path} is over {format_size(largest)}, the limit for {kind}")
        text = path.read_text("utf-8-sig", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; save it as plain UTF-8")
    return text
