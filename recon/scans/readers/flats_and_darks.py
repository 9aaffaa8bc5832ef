"""Opening the flats and darks that a user names, in place of the scan's own."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import Raw, format_of, names, open_layout, reported_as, user_path
from recon.scans.contents import ScanLocation
from recon.scans.readers import images, nexus, read_scan
from recon.scans.stacks import Stack
from recon.settings.messages import Messages
from recon.settings.options import Options

_BY_KEY = {"flats and darks in a named dataset are chosen by its image_key": 1}


def open_frames(
    given: Any, kind: str, options: Options, frame_shape: tuple[int, ...], messages: Messages
) -> Stack:
    """Frames from an array, a file, `FILE::/dataset`, a folder or a pattern.

    `kind` is "flat" or "dark". From a whole scan, its frames of that kind are taken if it has any.
    Headerless files are taken to have the views' type, offset and `frame_shape`.
    """
    if not isinstance(given, str | os.PathLike):
        return Stack(given, f"the array given as {kind}s")
    name, _, dataset = os.fspath(given).partition("::")
    path, raw = user_path(name, f"`{kind}s=`"), None
    try:
        with reported_as(InputError, f"read {path}"):
            if options.raw_dtype and _is_headerless(path):
                raw = Raw((-1, *frame_shape), np.dtype(options.raw_dtype), options.raw_offset or 0)
            return _read(ScanLocation(path, dataset or None, raw, kind), messages)
    except InputError as error:
        # `dataset=` applies only to the scan.
        if "`dataset=`" not in str(error):
            raise
        advice = str(error).replace("`dataset=`", f'`{kind}s="{name}::/dataset"`')
        raise InputError(advice) from None


def _read(location: ScanLocation, messages: Messages) -> Stack:
    if images.sniff(location):
        return images.read_flats_or_darks(location, messages)
    if location.dataset and not nexus.sniff(location):
        return Stack(open_layout(location.path, location.dataset, location.raw))
    contents = read_scan(location)
    stacks = getattr(contents, f"{location.wanted}s") or [contents.projections]
    stack = stacks[0].part(np.concatenate([each.frames for each in stacks]))
    if location.dataset and len(stack) < stack.stored_shape[0]:
        stack.revisions = stack.revisions | _BY_KEY
    return stack


def _is_headerless(path: Path) -> bool:
    """True for a raw file, and for a folder or a pattern without TIFF files."""
    try:
        found = format_of(path)
        return found == "raw" or (found == "series" and not names.list_files(path))
    except InputError:
        return True
