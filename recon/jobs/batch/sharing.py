"""One centre, or one grey scale, for all the scans of a batch."""

import math
import statistics
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gdsbatch import Error, InputError
from recon.jobs.batch.lists import BatchItem
from recon.pipeline.dispatch import job_of
from recon.pipeline.job import Job
from recon.pipeline.request import open_request
from recon.settings.config import option_name
from recon.settings.messages import Messages
from recon.settings.options import overridden
from recon.settings.records import read_record

SHAREABLE = ("center", "output_range")
# The centre is the median of those of up to this many scans.
_CENTERS = 5


def shared_names(given: str | None, options: dict[str, Any]) -> list[str]:
    """Those of the options in `given` that are still open."""
    names = [option_name(name) for name in given.split(",")] if given is not None else []
    if not set(names) <= set(SHAREABLE):
        raise InputError(f"--share takes center, output-range or both, not {given!r}")
    if "output_range" in names and not options.get("dtype", "").startswith("uint"):
        raise InputError('--share output-range is for `dtype="uint16"` or uint8')
    return [name for name in names if options.get(name) is None]


def shared_values(
    names: Collection[str],
    entries: Sequence[BatchItem],
    outputs: Sequence[Path],
    options: dict[str, Any],
    say: Callable[[str], None],
) -> dict[str, Any]:
    """A batch that is run again keeps the values of the volumes that it has made."""
    values: dict[str, Any] = {}
    for name in (name for name in SHAREABLE if name in names):
        chosen = [n for n, entry in enumerate(entries) if entry.options.get(name) is None]
        is_fresh = options.get("overwrite") or options.get("restart")
        earlier = None if is_fresh else next(_recorded(name, [outputs[n] for n in chosen]), None)
        scans = [entries[n] for n in chosen]
        if earlier is not None:
            values[name] = tuple(earlier) if name == "output_range" else earlier
        elif name == "center":
            some, plain = scans[:: math.ceil(len(scans) / _CENTERS) or 1], {"dtype": "float32"}
            if found := [
                job.center for job in _jobs(some, options | plain | {"output_range": None})
            ]:
                values[name] = statistics.median_low(found)
        elif spans := [
            job.encoding.span for job in _jobs(scans, options | values) if job.encoding.span
        ]:
            values[name] = min(low for low, _ in spans), max(high for _, high in spans)
        if name in values:
            text = ":".join(map(str, values[name])) if name == "output_range" else values[name]
            say(f"shared: --{name.replace('_', '-')} {text}")
    return values


def _recorded(name: str, outputs: Sequence[Path]) -> Iterator[Any]:
    for path in (each for output in outputs for each in (output, Path(f"{output}.partial"))):
        with suppress(InputError):
            record = read_record(
                path, like=path.with_suffix("") if path.suffix == ".partial" else None
            )
            if (value := (record or {}).get("options", {}).get(name)) is not None:
                yield value


def _jobs(entries: Sequence[BatchItem], options: dict[str, Any]) -> Iterator[Job]:
    """A scan that fails is left out here. Its own run reports why."""
    for entry in entries:
        with suppress(Error):
            given = overridden(options, entry.options) | {"strict": False}
            request, context = open_request(entry.scan, given, Messages(show=None))
            with context.device.computing():
                yield job_of(request, context)
