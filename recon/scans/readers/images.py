"""Series of image files, with the flats and darks that lie beside them."""

import re
from collections.abc import Sequence
from pathlib import Path

from gdsbatch.toolkit import Raw, choose_series, list_files, series_layout, some
from recon.scans.contents import ScanContents
from recon.scans.stacks import Stack

_KINDS = {
    "flat": r"flat(s|field)?|white(s|field)?|ref(hst)?|ff|ob|open.?beam",
    "dark": r"dark(s|field|end|hst)?|df",
}


def kind_of(file: Path) -> str | None:
    """`flat` or `dark`, if a word of the name says so."""
    for kind, words in _KINDS.items():
        if re.search(rf"(?<![a-z])({words})(?![a-z])", file.stem.lower()):
            return kind
    return None


def _sorted_out(images: Sequence[Path]) -> dict[str | None, list[Path]]:
    kinds: dict[str | None, list[Path]] = {None: [], "flat": [], "dark": []}
    for image in images:
        kinds[kind_of(image)].append(image)
    return kinds


def calibration_frames(path: Path, kind: str, raw: Raw | None) -> Stack:
    """All of a folder's or a pattern's frames, or those whose names say that they are `kind`."""
    images, _ = list_files(path, any_suffix=bool(raw))
    kinds = _sorted_out(images)
    is_mixed = path.is_dir() or (kinds["flat"] and kinds["dark"])
    return Stack(series_layout((is_mixed and kinds[kind]) or images, str(path), raw))


def read_series(path: Path, raw: Raw | None) -> ScanContents:
    images, others = list_files(path, any_suffix=bool(raw))
    kinds = _sorted_out(images)
    # A sample may be called "white_oak".
    if len(kinds[None]) < max(len(images) // 10, 2):
        kinds = {None: images, "flat": [], "dark": []}
    series = choose_series(kinds[None], path)
    stack = Stack(series_layout(series.files, str(path), raw), gap=series.first_missing())
    source = ScanContents(stack, path)
    for kind in ("flat", "dark"):
        if files := kinds[kind]:
            name = f"the {kind}s beside the views ({some(files, 2)})"
            setattr(source, f"{kind}s", (Stack(series_layout(files, name, raw)),))
            source.notes.append(f"taken as {kind} frames: {some(files)}")
    if left_out := sorted(set(kinds[None]) - set(series.files)) + others:
        source.notes.append(f"the views are {series.pattern}; left out: {some(left_out, 8)}")
    return source
