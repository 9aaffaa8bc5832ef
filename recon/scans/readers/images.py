"""Series of image files, with the flats and darks that lie beside them."""

import re
from collections.abc import Sequence
from pathlib import Path

from gdsbatch.toolkit import choose_series, list_files, series_layout, some
from recon.scans.contents import ScanContents, ScanLocation
from recon.scans.stacks import Stack

# The words in a file's name that mark it as a flat or a dark.
_WORDS = {
    "flat": r"flat(s|field)?|white(s|field)?|ref(hst)?|ff|ob|open.?beam",
    "dark": r"dark(s|field|end|hst)?|df",
}


def sniff(location: ScanLocation) -> bool:
    return location.container == "series" and not location.dataset


def read(location: ScanLocation) -> ScanContents:
    path, raw = location.path, location.raw
    images, others = list_files(path, any_suffix=bool(raw))
    kinds = _by_kind(images)
    # If nearly every name suggests a flat or a dark, it is the sample's name, as in "white_oak".
    if len(kinds["view"]) < max(len(images) // 10, 2):
        kinds = {"view": images, "flat": [], "dark": []}
    series = choose_series(kinds["view"], path)
    stack = Stack(series_layout(series.files, str(path), raw), gap=series.first_missing())
    contents = ScanContents(stack, path)
    for kind in _WORDS:
        if files := kinds[kind]:
            name = f"the {kind}s beside the views ({some(files, 2)})"
            setattr(contents, f"{kind}s", (Stack(series_layout(files, name, raw)),))
            contents.notes.append(f"taken as {kind} frames: {some(files)}")
    if left_out := sorted(set(kinds["view"]) - set(series.files)) + others:
        contents.notes.append(f"the views are {series.pattern}; left out: {some(left_out, 8)}")
    return contents


def read_flats_or_darks(location: ScanLocation, kind: str) -> Stack:
    """The frames whose names say that they are `kind`, "flat" or "dark", or else all of them."""
    images, _ = list_files(location.path, any_suffix=bool(location.raw))
    kinds = _by_kind(images)
    is_mixed = location.path.is_dir() or (kinds["flat"] and kinds["dark"])
    files = (is_mixed and kinds[kind]) or images
    return Stack(series_layout(files, str(location.path), location.raw))


def _by_kind(images: Sequence[Path]) -> dict[str, list[Path]]:
    """Sort files into "view", "flat" and "dark" by the words in their names."""
    kinds: dict[str, list[Path]] = {"view": [], "flat": [], "dark": []}
    for image in images:
        name = image.stem.lower()
        found = (k for k in _WORDS if re.search(rf"(?<![a-z])({_WORDS[k]})(?![a-z])", name))
        kinds[next(found, "view")].append(image)
    return kinds
