"""Opening the flats and darks that a user names, in place of the scan's own."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import Raw, format_of, list_files, open_layout
from recon.scans.contents import ScanLocation
from recon.scans.readers import images, read_scan
from recon.scans.stacks import Stack
from recon.settings.options import Options


def open_frames(given: Any, kind: str, options: Options, frame_shape: tuple[int, ...]) -> Stack:
    """Frames from an array, a file, `FILE::/dataset`, a folder or a pattern.

    `kind` is "flat" or "dark". From a whole scan, its frames of that kind are taken if it has any.
    Headerless files are taken to have the views' type, offset and `frame_shape`.
    """
    if not isinstance(given, str | os.PathLike):
        return Stack(given, f"the array given as {kind}s")
    name, _, dataset = os.fspath(given).partition("::")
    path, raw = Path(name), None
    if options.raw_dtype and _is_headerless(path):
        raw = Raw((-1, *frame_shape), np.dtype(options.raw_dtype), options.raw_offset or 0)
    location = ScanLocation(path, raw=raw)
    if images.sniff(location):
        return images.read_flats_or_darks(location, kind)
    if dataset:
        return Stack(open_layout(path, dataset, raw))
    contents = read_scan(location)
    if stacks := getattr(contents, f"{kind}s"):
        return stacks[0].part(np.concatenate([stack.frames for stack in stacks]))
    return contents.projections


def _is_headerless(path: Path) -> bool:
    """True for a raw file, and for a folder or a pattern without TIFF files."""
    try:
        return (found := format_of(path)) == "raw" or (found == "series" and not list_files(path))
    except InputError:
        return True
