"""Watching for scans, and handing each to a batch once it is whole."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gdsbatch import Error, InputError
from recon.jobs.batch.lists import BatchItem, entries_named
from recon.jobs.wholeness import Signature, signature_of, why_partial
from recon.scans.folders import is_own_output, members_of
from recon.scans.growing import frames_so_far
from recon.scans.selection import select
from recon.settings.messages import Messages
from recon.settings.options import overridden

POLL_SECONDS = 0.5
# A scan is looked at once its files have rested this long.
REST_SECONDS = 2.0


@dataclass
class _Waiting:
    entry: BatchItem
    signature: Signature
    since: float
    # Why it was not whole when it had last rested; None if it has changed since.
    reason: str | None = None


def watch(
    patterns: Sequence[str],
    listed: Sequence[BatchItem],
    output: Path,
    options: dict[str, Any],
    idle: float | None,
) -> Iterator[tuple[BatchItem, str | None]]:
    """Each scan once it is whole. After `idle` seconds of no change, the rest, with reasons."""
    idle, changed = idle or float("inf"), time.monotonic()
    waiting: dict[Path, _Waiting] = {}
    taken: set[Path] = set()
    while True:
        now = time.monotonic()
        present = {each.scan: each for each in (*_found(patterns, output), *listed)}
        waiting = {path: each for path, each in waiting.items() if path in present}
        for path in (path for path in present if path not in taken):
            signature = signature_of(path, None)
            if path not in waiting or waiting[path].signature != signature:
                waiting[path], changed = _Waiting(present[path], signature, now), now
            elif not (own := waiting[path]).reason and now - own.since >= min(
                REST_SECONDS, idle / 2
            ):
                own.reason = _why_not_whole(own.entry, options)
                if not own.reason:
                    taken.add(path)
                    yield waiting.pop(path).entry, None
                    changed = time.monotonic()
        if now - changed > idle:
            yield from ((each.entry, each.reason) for each in waiting.values())
            return
        time.sleep(min(POLL_SECONDS, idle / 4))


def _found(patterns: Sequence[str], output: Path) -> Iterator[BatchItem]:
    """A folder that holds no frames of its own is where scans appear."""
    for pattern in patterns:
        with suppress(InputError, OSError):
            folder = Path(os.path.expanduser(pattern))
            members = members_of(folder) if folder.is_dir() else None
            for entry in entries_named([pattern] if members is None else list(map(str, members))):
                is_ours = entry.scan.resolve() == output.resolve() or is_own_output(entry.scan)
                if entry.scan.exists() != any(c in str(entry.scan) for c in "*?") and not is_ours:
                    yield entry


def _why_not_whole(entry: BatchItem, options: dict[str, Any]) -> str | None:
    given = overridden(options, entry.options) | {"allow_incomplete": False}
    try:
        selection = select(entry.scan, given, Messages(show=None))
        scan = selection.scan
        if scan._source.is_being_written:
            return "its writer has not closed it"
        if (count := frames_so_far(scan._projections)) < scan.views:
            return f"only {count} of its {scan.views} frames are written"
        # A list of angles that the user gave has counted the views.
        return None if scan._expected_views else why_partial(selection)
    except Error as error:
        return str(error)
