"""`Scan` and `open_scan`: what a reader found, with the user's options applied to it."""

import os
from typing import Any, Unpack

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import File, Raw, html_table, user_path
from recon.scans.angles import is_range, resolve_angles
from recon.scans.contents import ScanContents, ScanLocation
from recon.scans.doubts import metadata_warnings
from recon.scans.folders import find_scan
from recon.scans.growing import Samples, frames_so_far
from recon.scans.lighting import on_one_scale
from recon.scans.readers.flats_and_darks import open_frames
from recon.scans.stacks import Stack
from recon.settings.config import parse_options
from recon.settings.keywords import ArrayScanKeywords, ScanKeywords
from recon.settings.messages import Messages
from recon.settings.options import SCAN_GROUPS, Options, overridden
from recon.settings.parsing import AXES
from recon.settings.signatures import takes_options

# The options that make up a `ScanLocation`. When one of them changes, the scan is opened again.
_LOCATING = ("dataset", "raw_shape", "raw_dtype", "raw_offset", "allow_incomplete")
_LENGTHS = ("pixel_size", "source_to_axis", "source_to_detector")
# Unlike the lengths, these are listed in a scan's description only when they are known.
_OTHERS = (
    "center_row",
    "detector_roll",
    "flat_value",
    "dark_value",
    "energy",
    "propagation_distance",
)
_UNITS = {
    **dict.fromkeys((*_LENGTHS, "propagation_distance"), "mm"),
    **dict.fromkeys(("first_angle", "last_angle", "detector_roll"), "degrees"),
    "energy": "keV",
    "largest_shift": "pixels",
}


class Scan:
    """A scan: its projections, flats, darks, angles and geometry.

    Make one from arrays in memory, or open one on disk with `open_scan`. It keeps its options.
    Those given later, as to `reconstruct` or `find_center`, override them.

    Parameters
    ----------
    projections : array
        The frames, as (views, rows, columns): NumPy, CuPy, or any array that offers DLPack, such as
        a PyTorch tensor. They are not copied.
    angles : array, str, slice or path, optional
        One angle for each view, a range such as "0:180", or a file. Degrees by default.
    **options
        Flats, darks, geometry and so on. `help(Scan.__init__)` lists them.

    Attributes
    ----------
    views, rows, columns : int
        The size of the whole scan, before any selection or binning.
    dtype : numpy.dtype
        The type of the projections.
    flats, darks : int
        The numbers of flat and dark frames.
    angles : numpy.ndarray or None
        Degrees, one for each view, or None if they are unknown.
    pixel_size, source_to_axis, source_to_detector : float or None
        Millimetres, or None if unknown.

    Examples
    --------
    >>> scan = Scan(projections, "0:180", flats=flats, darks=darks, pixel_size="1.3um")
    >>> volume = reconstruct(scan).volume
    """

    @takes_options()
    def __init__(
        self, projections: Any, angles: Any = None, **options: Unpack[ArrayScanKeywords]
    ) -> None:
        """Check that the arrays and the options agree with each other."""
        if isinstance(projections, str | os.PathLike):
            raise InputError(f"Scan takes arrays; open a file with open_scan({projections!r})")
        if not isinstance(projections, ScanContents):
            projections = ScanContents(Stack(projections, "the projections"))
        self._source = contents = projections
        self._given = parse_options({**options, "angles": angles}, SCAN_GROUPS)
        self._messages = Messages(None, warnings=[*contents.warnings], notes=[*contents.notes])
        if contents.exported:
            self._given = contents.exported.remaining(self._given, self._messages)
        self._settings = overridden(contents.settings, self._given)
        if self._given.get("values", "counts") != "counts":
            for name in {"flat_value", "dark_value"} - self._given.keys():
                self._settings.pop(name, None)
        chosen = Options(**self._settings)
        self._projections = self._arranged_projections(chosen)
        self.views, self.rows, self.columns = self._projections.shape
        self.dtype = self._projections.dtype
        self._flats = self._frames("flat", chosen.flats, chosen)
        self._darks = self._frames("dark", chosen.darks, chosen)
        if chosen.flats_after:
            after = self._frames("flat", chosen.flats_after, chosen)
            self._flats = (
                *(s.part(None, -0.5 if s.position is None else s.position) for s in self._flats),
                *(stack.part(None, self.views - 0.5) for stack in after),
            )
        self._projections, self._flats = on_one_scale(self._projections, self._flats)
        angles = resolve_angles(contents, self._projections, chosen, self._messages)
        self.angles: np.ndarray | None = angles.degrees
        self._deleted_views = angles.deleted
        self._expected_views = contents.listed_views or angles.expected
        if chosen.allow_incomplete:
            self._keep_views_so_far()
        self._remark_on_growth(chosen)
        self._revisions = self._reader_revisions(chosen) | angles.revisions
        self._messages.warnings += metadata_warnings(contents, chosen, self._flats, self._darks)
        self.pixel_size = chosen.pixel_size
        self.source_to_axis = chosen.source_to_axis
        self.source_to_detector = chosen.source_to_detector

    def _keep_views_so_far(self) -> None:
        stack, listed = self._projections, self.views if self.angles is None else len(self.angles)
        if (written := frames_so_far(stack)) < self.views and not stack.gap:
            self._expected_views = self._expected_views or self.views
        if not (count := min(written, listed)):
            raise InputError(f"{stack.name} has no view yet")
        self._projections, self.views = stack.part(stack.frames[:count]), count
        self.angles = None if self.angles is None else self.angles[:count]
        self._deleted_views = self._deleted_views[:0]

    def _remark_on_growth(self, chosen: Options) -> None:
        name, say = self._projections.name, self._messages
        if chosen.allow_incomplete and self.views < (self._expected_views or 0):
            say.note(f"{self.views} of the {self._expected_views} views are written so far")
        elif (self._source.is_being_written or chosen.allow_incomplete) and is_range(chosen.angles):
            say.warn(
                f"{name} may be unfinished, so its {self.views} views may not span all of "
                "`angles=`; a list of angles would count them"
            )
        elif self._source.is_being_written:
            say.note(f"{name} is still open for writing; `follow=True` waits for its last view")

    def _arranged_projections(self, chosen: Options) -> Stack:
        """The projections with their axes named as the options say, and their size checked."""
        stored = self._source.projections
        stack = stored.arranged(chosen.axes) if chosen.axes else stored
        if stack is None or "views" not in stack.axes or not all(stack.shape):
            axes = ", ".join(chosen.axes or AXES)
            hint = (
                '; for one sinogram, give `axes="views,columns"`' if len(stored.axes) == 2 else ""
            )
            raise InputError(f"{stored.name} must be ({axes}), not {stored.stored_shape}{hint}")
        if self._source.is_view is not None and stack.axes[0] != "views":
            raise InputError(
                f"`axes=` must begin with views, as the image_key of {stack.name} does"
            )
        stack.check_size()
        return stack

    def _frames(
        self, kind: str, given: tuple[Any, ...] | None, chosen: Options
    ) -> tuple[Stack, ...]:
        """The flats or darks (`kind` is "flat" or "dark"): those given, or else the scan's own."""
        if getattr(chosen, f"{kind}_value") is not None:
            if given:
                raise InputError(f"give `{kind}s=` or `{kind}_value=`, not both")
            return ()
        stacks = getattr(self._source, f"{kind}s")
        if given is not None:
            sizes = zip(self._projections.axes, self._projections.stored_shape, strict=True)
            frame_shape = tuple(size for axis, size in sizes if axis != "views")
            stacks = [
                open_frames(each, kind, chosen, frame_shape, self._messages) for each in given
            ]
        return tuple(self._arranged_frames(stack, kind) for stack in stacks)

    def _arranged_frames(self, stack: Stack, kind: str) -> Stack:
        """Flats and darks may be stored as the views are, or as plain frames."""
        axes = self._projections.axes
        plane = tuple(axis for axis in axes if axis != "views")
        for each in (stack.arranged(axes), stack.arranged(plane), stack):
            if each is not None and each.shape[1:] == (self.rows, self.columns):
                each.check_size()
                # They come from the same detector, so they are mirrored alike unless they say.
                is_stated = each.mirrored is not None
                return each if is_stated else each.changed(mirrored=self._projections.mirrored)
        raise InputError(
            f"{stack.name} has frames of {stack.shape[1]} x {stack.shape[2]}, but the "
            f"views are {self.rows} x {self.columns}; give others with `{kind}s=`"
        )

    @property
    def flats(self) -> int:
        """The number of flat frames."""
        return sum(map(len, self._flats))

    @property
    def darks(self) -> int:
        """The number of dark frames."""
        return sum(map(len, self._darks))

    def _reader_revisions(self, chosen: Options) -> dict[str, int]:
        """The corrections to the reading of files that change this scan's result."""
        revisions = dict(self._source.revisions)
        calibration = (*self._flats, *self._darks) if chosen.values == "counts" else ()
        for stack in (self._projections, *calibration):
            revisions |= stack.revisions
        for name in self._settings.keys() - self._given.keys():
            revisions |= self._source.setting_revisions.get(name, {})
        return revisions

    def _facts(self) -> dict[str, tuple[Any, str]]:
        """Each value that describes the scan, and where it came from."""
        contents, name = self._source, self._projections.name
        facts: dict[str, tuple[Any, str]] = {axis: (getattr(self, axis), name) for axis in AXES}
        facts["dtype"] = str(self.dtype), name
        for key, stacks in (("flats", self._flats), ("darks", self._darks)):
            facts[key] = getattr(self, key), ", ".join(dict.fromkeys(each.name for each in stacks))
        stored = contents.angles.origin if contents.angles else ""
        for key, place in (("first_angle", 0), ("last_angle", -1)):
            # Adding zero turns -0.0 into 0.0.
            angle = None if self.angles is None else float(self.angles[place]) + 0.0
            facts[key] = angle, "`angles=`" if "angles" in self._given else stored
        for key in (*_LENGTHS, *(key for key in _OTHERS if key in self._settings)):
            origin = f"`{key}=`" if key in self._given else contents.origins.get(key, "")
            facts[key] = self._settings.get(key), origin
        if contents.stated_center is not None and contents.path:
            side = ", on either side of the middle" * contents.is_center_side_assumed
            facts["stated_center"] = contents.stated_center, contents.path.name + side
        if "shifts" in contents.settings and "shifts" not in self._given:
            largest = float(np.abs(contents.settings["shifts"]).max())
            facts["largest_shift"] = largest, contents.origins["shifts"]
        return facts

    def _table(self) -> list[tuple[str, str, str]]:
        """The facts as rows of text: name, value with its unit, and origin."""
        rows = []
        for name, (value, origin) in self._facts().items():
            text = f"{value:.7g} {_UNITS.get(name, '')}" if isinstance(value, float) else str(value)
            rows.append((name.replace("_", " "), "unknown" if value is None else text, origin))
        return rows

    def __repr__(self) -> str:
        return (
            f"<Scan of {self._projections.name}: {self.views} views of {self.rows} x "
            f"{self.columns} {self.dtype}, {self.flats} flats, {self.darks} darks>"
        )

    def _repr_html_(self) -> str:
        title, said = f"Scan of {self._projections.name}", self._messages
        return html_table(title, self._table(), said.notes, said.warnings)


@takes_options()
def open_scan(path: str | os.PathLike[str], **options: Unpack[ScanKeywords]) -> Scan:
    """Open a scan on disk. Only its metadata is read.

    Parameters
    ----------
    path : str or path
        A file, a pattern of files such as "frames/p_*.tif", or a folder that holds one scan.
    **options
        Values that the scan's files lack, or that should override theirs.

    Returns
    -------
    Scan
        In a notebook it shows a table of its values, and where each came from.

    Raises
    ------
    InputError
        If the files cannot be read, or do not agree with the options.

    Examples
    --------
    >>> scan = open_scan("frames/", angles="0:180", flats="flats/")
    >>> scan.views, scan.rows, scan.columns
    (1800, 2160, 2560)
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected a path or a Scan, not {type(path).__name__}; try Scan(array)")
    parsed = parse_options(options, SCAN_GROUPS)
    dataset, *raw, is_growing = map(parsed.get, _LOCATING)
    path = user_path(path, "the scan")
    location = ScanLocation(path, dataset, Raw.of(*raw), is_growing=bool(is_growing))
    files = [File.at(path)] if os.path.isfile(path) else []
    scan = _open(location, parsed, samples := Samples())
    files += scan._projections.files if samples else ()
    # After a change, the angles, the layout and the samples may each be of another state of the
    # file. A second reading comes after the change, and after those samples.
    return scan if all(file.is_unchanged() for file in files) else _open(location, parsed, samples)


def _open(location: ScanLocation, options: dict[str, Any], samples: Samples) -> Scan:
    contents = find_scan(location)
    contents.path, contents.samples = contents.path and contents.path.absolute(), samples
    scan = Scan(contents, **options)
    if location.is_growing or contents.is_being_written:
        samples.add(scan._projections, scan.views)
    return scan


def with_options(scan: Scan | str | os.PathLike[str], options: dict[str, Any]) -> Scan:
    """The scan, opened if it is a path, with these parsed options overriding its own."""
    if not isinstance(scan, Scan):
        return open_scan(scan, **options)
    if not options:
        return scan
    merged = overridden(scan._given, options)
    if scan._source.path and any(merged.get(name) != scan._given.get(name) for name in _LOCATING):
        return open_scan(scan._source.path, **merged)
    return Scan(scan._source, **merged)
