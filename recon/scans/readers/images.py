"""Series of image files, with the flats and darks that lie beside them."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import Frame, names, series_frames, series_layout, stack_frames
from recon.scans.angles import read_angle_file, resolve_angles
from recon.scans.contents import ScanContents, ScanLocation, StoredAngles
from recon.scans.named_angles import angles_in_names
from recon.scans.stacks import Stack
from recon.settings.messages import Messages
from recon.settings.options import Options

# The words in a file's name that mark it as a flat or a dark. Files that only `_MORE_WORDS`
# find were once left out, so they need a revision.
_WORDS = {
    "flat": r"flat(?:s|field)?|white(?:s|field)?|ref(?:hst)?|ff|ob|open.?beam",
    "dark": r"dark(?:s|field|end|hst)?|df",
}
_MORE_WORDS = {
    "flat": r"[a-z]*flat(?:s|fields?|frames?|before|after)?|[a-z]*bak|io|bright(?:s|field)?",
    "dark": r"[a-z]*dark(?:s|fields?|frames?|current|before|after)?|[a-z]*drk|di|dc|dk",
}
# Looser signs of a file or folder of such frames, which earn only a warning.
_HINTS = {
    "flat": r"flat|white|open.?beam|(?<![a-z])(refs?|ff|ob)(?![a-z])",
    "dark": r"dark|drk|dunkel|black|bias|offset|background|(?<![a-z])(d[cfik]|bg|bkg)(?![a-z])",
}
_NO_FRAMES = (".txt", ".log", ".csv", ".xml", ".json", ".ini", ".toml", ".png", ".jpg")
_ANGLE_FILE = re.compile(r"(?:angles?|thetas?)\.(?:txt|csv)", re.IGNORECASE)
# The words that may stand beside a mark in a name that says nothing else.
_FILLERS = r"before|after|start|end|pre|post|fields?|frames?|images?|current|[\W\d_]"
# ESRF's averages of the flats or darks that lie beside them.
_AVERAGE = re.compile(r"(?:refhst.*|darkhst.*|dark)\.edf(?:\.gz)?", re.IGNORECASE)
# The most files that a detector is taken to be writing at once.
_IN_WRITING = 16
_MOTORS = ("srot", "somega")
_BY_INDEX = {"a series is ordered by the index in its names, not by their first number": 1}
_SPLIT = {"the first file of a split stack is used though it has no number": 1}

# A kind, and the word in a name that marks it; and all those of one name.
Mark = tuple[str, str]
Marks = tuple[Mark, ...]


def sniff(location: ScanLocation) -> bool:
    return location.container == "series" and not location.dataset


def read(location: ScanLocation) -> ScanContents:
    path, raw = location.path, location.raw
    images, others = names.list_files(path, any_suffix=bool(raw))
    if location.is_growing:
        images = _whole_files(images, location)
    marks = _marks(images)
    ignored = _words_of_sample(marks)
    kinds = _by_kind(images, marks, ignored)
    # ESRF's programs leave their trial slices among the views.
    slices = [file for file in kinds["view"] if re.search(r"_slice(_.*)?\.edf", file.name)]
    series = names.choose_series([f for f in kinds["view"] if f not in slices] or slices, path)
    views = series_frames(series.files, str(path), raw)
    stack = Stack(stack_frames(views, str(path)), gap=series.first_gap)
    contents = ScanContents(stack, path, warnings=[*series.doubts])
    contents.revisions |= (_BY_INDEX if series.is_reordered else {}) | (
        _SPLIT if series.is_split else {}
    )
    if len(stack) == len(series.files):
        contents.series, contents.angles = series, angles_in_names(series)
    elif series.rivals:
        contents.warnings.append(series.order_warning)
    contents.angles = motor_angles(views) or contents.angles
    if not contents.angles and path.is_dir():
        use_angle_file(others, contents, location.is_growing)

    for kind in _WORDS:
        if files := [f for f in kinds[kind] if _AVERAGE.fullmatch(f.name)] or kinds[kind]:
            name = f"the {kind}s beside the views ({names.some(files, 2)})"
            frames = Stack(series_layout(files, name, raw))
            frames.revisions |= _revisions(files, kind, ignored)
            setattr(contents, f"{kind}s", (frames,))
            contents.notes.append(f"taken as {kind} frames: {names.some(files)}")
    if left_out := sorted(file for each in series.others for file in each) + slices + others:
        contents.notes.append(
            f"the views are {series.pattern}; left out: {names.some(left_out, 8)}"
        )
    contents.left_out = {kind: _hinted(left_out, kind, series.pattern) for kind in _HINTS}
    # Darks are optional, so nothing else would tell of darks under a name that we do not know.
    if not contents.left_out["dark"] and series.others and len(second := series.others[0]) > 1:
        with suppress(InputError):
            if series_layout(second[:1], str(path), raw).shape[1:] == stack.shape[1:]:
                contents.left_out["dark"] = second
    return contents


def _whole_files(images: list[Path], location: ScanLocation) -> list[Path]:
    """Without any of the newest files that is cut short. The views then end at its gap."""
    newest, short = sorted(images, key=lambda file: file.stat().st_mtime_ns)[-_IN_WRITING:], set()
    for file in newest:
        try:
            series_layout([file], str(file), location.raw)
        except InputError:
            short.add(file)
    if len(short) == len(images):
        raise InputError(f"{location.path} has no whole frame yet")
    return [file for file in images if file not in short]


def motor_angles(frames: Sequence[Frame | None]) -> StoredAngles | None:
    """The rotation motor's positions in EDF headers. None unless each frame has a new one."""
    headers = {number: frame.fields or {} for number, frame in enumerate(frames) if frame}
    if not all(headers.values()) or len(headers) < 2:
        return None
    motors = [
        dict(zip(*(each.get(f"motor_{key}", "").split() for key in ("mne", "pos")), strict=False))
        for each in headers.values()
    ]
    for name in _MOTORS:
        with suppress(KeyError, ValueError):
            degrees = np.array([float(each[name]) for each in motors])
            # In a continuous scan, the headers keep the position at its start.
            if np.isfinite(degrees).all() and np.mean(np.diff(degrees) != 0) > 0.9:
                filled = np.interp(np.arange(len(frames)), list(headers), degrees)
                return StoredAngles(filled, "deg", f"{name} in the frames' headers")
    return None


def use_angle_file(files: Sequence[Path], contents: ScanContents, is_growing: bool = False) -> None:
    """Take the angles from a file such as `angles.txt`, if there is one and it fits the views."""
    if len(found := [file for file in files if _ANGLE_FILE.fullmatch(file.name)]) != 1:
        return
    try:
        contents.angles = read_angle_file(found[0])
        resolve_angles(
            contents,
            contents.projections,
            Options(allow_incomplete=is_growing),
            Messages(show=None),
        )
    except InputError as error:
        contents.angles = None
        contents.notes.append(f"the angles in {found[0].name} are not used: {error}")


def kinds_named(path: Path, views: Path = Path()) -> set[str]:
    """Whether a name has marks of a "flat" or a "dark" that the name of the `views` has not."""
    own, shared = map(Counter, _marks([path, views]))
    return {kind for kind, _ in own - shared}


def is_only_a_mark(path: Path) -> bool:
    """Whether a name says no more than "flat_0001" or "Dark_Before", so that it is no sample's."""
    words = "|".join([*_WORDS.values(), *_MORE_WORDS.values()])
    rest, count = _whole(words).subn("", path.name.lower().partition(".")[0])
    return bool(count) and not re.sub(_FILLERS, "", rest)


def _hinted(files: list[Path], kind: str, views: str) -> list[Path]:
    """The files and folders whose names suggest frames of this kind, as the views' does not."""
    hint = re.compile(_HINTS[kind], re.IGNORECASE)
    usual = len(hint.findall(views))
    frames = (f for f in files if not f.name.startswith(".") and f.suffix.lower() not in _NO_FRAMES)
    return [file for file in frames if len(hint.findall(file.stem)) > usual]


def read_flats_or_darks(location: ScanLocation, messages: Messages) -> Stack:
    """The frames whose names say that they are of the wanted kind, or else all that may be."""
    path, kind = location.path, location.wanted
    images, _ = names.list_files(path, any_suffix=bool(location.raw))
    marks = _marks(images)
    # The commonest marks are a sample's name only if other names add to them.
    sample = _words_of_sample(marks)
    shared = sample if any(Counter(each) > sample for each in set(marks)) else Counter()
    kinds = _by_kind(images, marks, shared)
    files = images
    if path.is_dir() or (kinds["flat"] and kinds["dark"]):
        files = kinds[kind] or kinds["view"] or images
    stack = Stack(series_layout(files, str(path), location.raw))
    if left_out := sorted(set(images) - set(files)):
        messages.note(f"not taken as {kind} frames: {names.some(left_out)}")
        stack.revisions |= _revisions(files, kind, shared)
    return stack


def _marks(images: Sequence[Path]) -> list[Marks]:
    patterns = {kind: _whole(f"{_WORDS[kind]}|{_MORE_WORDS[kind]}") for kind in _WORDS}
    return [
        tuple((kind, word) for kind in patterns for word in patterns[kind].findall(stem))
        for stem in (image.stem.lower() for image in images)
    ]


def _whole(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{words})(?![a-z])")


def _words_of_sample(marks: list[Marks]) -> Counter[Mark]:
    """If nearly every name has a mark, the commonest is the sample's name, as in "white_oak"."""
    if marks.count(()) >= max(len(marks) // 10, 2):
        return Counter()
    return Counter(Counter(marks).most_common(1)[0][0])


def _by_kind(
    images: Sequence[Path], marks: list[Marks], ignored: Counter[Mark]
) -> dict[str, list[Path]]:
    """Sort files into "view", "flat" and "dark" by their first mark that is not `ignored`."""
    kind_of = {each: next(iter(Counter(each) - ignored), ("view",))[0] for each in set(marks)}
    kinds: dict[str, list[Path]] = {"view": [], "flat": [], "dark": []}
    for image, each in zip(images, marks, strict=True):
        kinds[kind_of[each]].append(image)
    return kinds


def _revisions(files: list[Path], kind: str, ignored: Counter[Mark]) -> dict[str, int]:
    """A revision, unless `_WORDS` alone pick these files."""
    if not ignored and all(_whole(_WORDS[kind]).search(file.stem.lower()) for file in files):
        return {}
    return {f"more names of files are recognised as {kind}s": 1}
