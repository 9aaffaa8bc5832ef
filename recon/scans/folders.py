"""Finding the one scan in a folder, or one level down, and the flats and darks that lie near it."""

import itertools
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gdsbatch import InputError
from gdsbatch.toolkit import format_for, format_of, names, reported_as, series_layout
from recon.scans.contents import ScanContents, ScanLocation
from recon.scans.readers import SCANNERS, images, imat, read_scan
from recon.scans.stacks import Stack
from recon.settings.messages import Messages

_SCAN_SUFFIXES = (".h5", ".hdf", ".hdf5", ".nx", ".nxs", ".txrm")
# Beside a scan, Zeiss keeps short ones that measure its drift.
_NOT_SCANS = ("_drift.txrm", "_warmup.txrm")
# With fewer files, a folder's images may be only previews.
_LEAST_SERIES = 3
# Folders with more members of one kind than this are not searched.
_MOST_TRIED = 64


def find_scan(location: ScanLocation) -> ScanContents:
    """Read the scan at a location, or the one that it holds if it is a folder."""
    folder = location.path
    with reported_as(InputError, f"read {folder}"):
        if not location.listing or _is_scan(location):
            return read_scan(location)
        files, inner = _scan_files(folder), _inner_folders(folder)
        below = (scan for each in inner for scan in _scans_in(location._replace(path=each)))
        found = _choose(location, [files, below]) or _choose(location, [_plain_arrays(folder)])
        # One image may be a preview beside a whole scan, but otherwise it is a sinogram.
        if not found or (not found.angles and _own_views(location)):
            return read_scan(location)
        assert found.path
        found.notes.insert(0, f"the scan in {folder} is {found.path.relative_to(folder)}")
        if found.path.is_dir() and found.path.parent == folder:
            _add_neighbours(found, folder, [each for each in inner if each != found.path])
            found.path = folder
    return found


def members_of(folder: Path) -> list[Path] | None:
    """What may be scans in a folder, or None if it is itself one."""
    location = ScanLocation(folder)
    if location.container != "series" or _own_views(location) or _is_scan(location):
        return None
    inner = [each for each in _inner_folders(folder) if not images.is_only_a_mark(each)]
    return [*_scan_files(folder), *inner]


def _is_scan(location: ScanLocation) -> bool:
    """Whether a folder is itself a scan: a scanner's, a series of views, or a stack of TIFFs."""
    if any(reader.sniff(location) for reader in SCANNERS):
        return True
    if len(few := _own_views(location)) == _LEAST_SERIES:
        return True
    # A preview may be in colour, which is refused.
    with suppress(InputError):
        return any(series_layout([file], str(file)).shape[0] > 1 for file in few)
    return False


def _own_views(location: ScanLocation) -> list[Path]:
    """The first few images in a folder that are not named as flats or darks."""
    listing = [] if location.dataset else location.listing
    kind = names.main_format(listing)
    own = (name for name in listing if kind and name[0] != "." and names.image_format(name) == kind)
    views = (file for name in own if not images.is_only_a_mark(file := location.path / name))
    return list(itertools.islice(views, _LEAST_SERIES))


def is_own_output(path: Path) -> bool:
    """Whether this program wrote it. Volumes are often kept beside their scans."""
    is_plain_folder = path.is_dir() and path.suffix != ".zarr"
    with suppress(InputError, OSError):
        return format_for(f"{path}/" if is_plain_folder else path).read_record(path) is not None
    return False


def _visible(folder: Path) -> list[Path]:
    listed = (folder / name for name in os.listdir(folder) if not name.startswith("."))
    return sorted(listed, key=names.natural_order)


def _scan_files(folder: Path) -> list[Path]:
    return [
        each
        for each in _visible(folder)
        if each.suffix.lower() in (*_SCAN_SUFFIXES, ".zarr")
        and not each.name.lower().endswith(_NOT_SCANS)
        and not images.is_only_a_mark(each)
    ]


def _inner_folders(folder: Path) -> list[Path]:
    found = (each for each in _visible(folder) if each.suffix.lower() not in (".zarr", ".partial"))
    return [each for each in found if each.is_dir() and os.access(each, os.R_OK | os.X_OK)]


def _scans_in(location: ScanLocation) -> list[Path]:
    if images.is_only_a_mark(location.path):
        return []
    # A folder that is at fault in its own way is still a scan, and is refused when it is read.
    with suppress(InputError):
        if location.container == "series" and not _is_scan(location):
            return _scan_files(location.path)
    return [location.path]


def _plain_arrays(folder: Path) -> list[Path]:
    files = (each for each in _visible(folder) if not images.is_only_a_mark(each))
    return [each for each in files if format_of(each) in ("npy", "mrc")]


def _choose(location: ScanLocation, levels: list[Iterable[Path]]) -> ScanContents | None:
    """The only scan with angles on the highest level that has any, or else the only scan.

    Flats and the files that a scan links to have no angles.
    """
    without_angles: dict[Path, ScanContents] = {}
    errors: dict[Path, InputError] = {}
    for level in levels:
        paths = list(itertools.islice(level, _MOST_TRIED + 1))
        complete: dict[Path, ScanContents] = {}
        for path in paths:
            if len(paths) > _MOST_TRIED or len(complete) > 1:
                raise _several(location.path, paths)
            try:
                contents = read_scan(location._replace(path=path))
            except InputError as error:
                errors |= {} if is_own_output(path) else {path: error}
                continue
            if contents.angles or not is_own_output(path):
                (complete if contents.angles else without_angles)[path] = contents
        if len(complete) > 1:
            raise _several(location.path, list(complete))
        for contents in complete.values():
            if others := [*without_angles, *errors]:
                contents.notes.append(f"not taken for the scan: {names.some(others)}")
            return contents
    # Of "sample" and "sample_flats", the first is the scan.
    paths = [*without_angles, *errors]
    paths = [path for path in paths if not images.kinds_named(path)] or paths
    if len(paths) > 1:
        raise _several(location.path, paths)
    if paths and paths[0] in errors:
        raise errors[paths[0]]
    return without_angles[paths[0]] if paths else None


def _several(folder: Path, paths: list[Path]) -> InputError:
    listed = ", ".join(str(path.relative_to(folder)) for path in paths[:5])
    return InputError(
        f"{folder} holds several scans; name one, such as {listed}, or give them to `recon batch`"
    )


def _add_neighbours(contents: ScanContents, folder: Path, inner: list[Path]) -> None:
    """Give a series the flats, darks and angles that lie beside its folder, if it has none."""
    assert contents.path
    loose = [each for each in _visible(folder) if names.image_format(each)]
    named = {each: images.kinds_named(each, contents.path) for each in (*loose, *inner)}
    for kind in ("flat", "dark"):
        if getattr(contents, f"{kind}s") or f"{kind}_value" in contents.settings:
            continue
        stacks = []
        if files := [each for each in loose if named[each] == {kind}]:
            stacks.append(Stack(series_layout(files, names.some(files, 2))))
        for each in (each for each in inner if named[each] == {kind}):
            if names.main_format(os.listdir(each)):
                stacks.append(_frames_in(each, kind, len(contents.projections)))
        if stacks:
            setattr(contents, f"{kind}s", tuple(stacks))
            contents.notes.append(f"taken as {kind}s: {', '.join(s.name for s in stacks)}")
    if not contents.angles:
        imat.apply_logs(imat.logs_in(folder), contents)
    if not contents.angles:
        images.use_angle_file(_visible(folder), contents)


def _frames_in(folder: Path, kind: str, views: int) -> Stack:
    stack = images.read_flats_or_darks(ScanLocation(folder, wanted=kind), Messages(show=None))
    if kind == "flat":
        imat.light_flats(stack, folder)
    places = {"before": -0.5, "after": views - 0.5}
    return stack.part(None, next((places[w] for w in places if w in folder.name.lower()), None))
