"""Bruker's connected scans: each height is reconstructed, and the volumes are stitched."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gdsbatch import InputError
from gdsbatch.toolkit import PendingOutput
from recon.pipeline.result import Result
from recon.settings.messages import Messages
from recon.settings.options import WRITING_OPTIONS
from recon.volumes.stitching import UnmatchedError, stitch_volumes
from recon.volumes.volume import StoredVolume

# Each height is kept as float32 until all are joined.
_OF_THE_WHOLE = ("dtype", "output_range", "compress")


def reconstruct_connected(
    parts: Sequence[Path],
    output: str | os.PathLike[str],
    options: dict[str, Any],
    messages: Messages,
    reconstruct: Callable[[Path, Path, dict[str, Any]], Result],
) -> Result:
    """`reconstruct` takes one scan, its output and its options."""
    if refused := options.keys() & {"slices", "rows", "series", "follow", "dry_run"}:
        raise InputError(
            f"these are {len(parts)} connected scans, and `{refused.pop()}=` is for one; name its "
            f"log, such as {parts[0]}"
        )
    whole = PendingOutput(
        output, overwrite=options.get("overwrite", False), compress=options.get("compress", False)
    )
    whole.check_replaceable()
    folder = whole.path.with_name(whole.path.name + ".parts")
    own = {name: options[name] for name in options if name not in _OF_THE_WHOLE} | {
        "overwrite": True
    }
    results = [reconstruct(part, folder / f"{n}.npy", own) for n, part in enumerate(parts)]
    volumes = [StoredVolume.at(folder / f"{n}.npy") for n in range(len(parts))]
    writing = {name: options[name] for name in options.keys() & WRITING_OPTIONS}
    overlaps = [None] * (len(parts) - 1)
    joined = None
    try:
        # The stage may have moved either way.
        with suppress(UnmatchedError):
            joined = stitch_volumes(volumes, output, overlaps, writing, messages)
        joined = joined or stitch_volumes(volumes[::-1], output, overlaps, writing, messages)
    except UnmatchedError as error:
        raise InputError(f"{error}. The heights are kept in {folder}, for `recon stitch`") from None
    for volume in volumes:
        volume.path.unlink()
    with suppress(OSError):
        folder.rmdir()
    messages.note(
        f"{len(parts)} connected scans are joined, with overlaps of {joined.overlaps} slices"
    )
    totals: dict[str, Any] = {
        key: sum(getattr(each, key) for each in (*results, joined))
        for key in ("bytes_read", "bytes_written", "seconds")
    }
    facts = {
        key: getattr(joined, key)
        for key in (
            "output",
            "shape",
            "dtype",
            "output_range",
            "clipped_fraction",
            "warnings",
            "notes",
        )
    }
    return replace(results[0], **totals, **facts)
