"""Scans: frames, flats, darks, angles and geometry, from files or from arrays."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import html_table
from recon.scans.angles import resolve_angles
from recon.scans.contents import ScanContents
from recon.scans.readers import OPENING, open_frames, read_source
from recon.scans.stacks import Stack
from recon.settings.messages import Messages
from recon.settings.options import (
    SCAN_GROUPS,
    Options,
    flag,
    overridden,
    parse_options,
    takes_options,
)

_LENGTHS = ("pixel_size", "source_to_axis", "source_to_detector")
# Shown only where they are known.
_OTHERS = ("center_row", "detector_roll", "flat_value", "energy", "propagation_distance")
_UNITS = {
    **dict.fromkeys((*_LENGTHS, "propagation_distance"), "mm"),
    **dict.fromkeys(("first_angle", "last_angle", "detector_roll"), "degrees"),
    "energy": "keV",
}


class Scan:
    """A scan from arrays of (views, rows, columns), NumPy or CuPy; `open_scan` opens one on disk.

    The options are kept, and those given later to `reconstruct` or `find_center` override them.
    The attributes describe the whole scan, before any selection.
    """

    @takes_options(*SCAN_GROUPS)
    def __init__(self, projections: Any, angles: Any = None, **options: Any) -> None:
        if isinstance(projections, str | os.PathLike):
            raise InputError(f"Scan takes arrays; open a file with open_scan({projections!r})")
        if not isinstance(projections, ScanContents):
            projections = ScanContents(Stack(projections, "the projections"))
        self._source = source = projections
        self._given = parse_options({**options, "angles": angles}, SCAN_GROUPS)
        self._settings = overridden(source.settings, self._given)
        if self._given.get("values", "counts") != "counts" and "flat_value" not in self._given:
            self._settings.pop("flat_value", None)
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
        self._messages = Messages.unheard()
        self._messages.warnings += source.warnings
        self._messages.notes += source.notes
        is_view = np.ones(self.views, bool) if source.is_view is None else source.is_view
        self.angles: np.ndarray | None = resolve_angles(
            source.angles, chosen, is_view, self._messages
        )
        self.pixel_size = chosen.pixel_size
        self.source_to_axis = chosen.source_to_axis
        self.source_to_detector = chosen.source_to_detector

    def _arranged_projections(self, chosen: Options) -> Stack:
        stored = self._source.projections
        stack = stored.arranged(chosen.axes) if chosen.axes else stored
        if stack is None or "views" not in stack.axes or not all(stack.shape):
            raise InputError(
                f"{stored.name} must be ({', '.join(chosen.axes or ('views', 'rows', 'columns'))}),"
                f" not {stored.stored_shape}"
                + ("; for one sinogram, give --axes views,columns" * (len(stored.axes) == 2))
            )
        if self._source.is_view is not None and stack.axes[0] != "views":
            raise InputError(f"--axes must begin with views, as the image_key of {stack.name} does")
        stack.check_size()
        return stack

    def _frames(
        self, kind: str, given: tuple[Any, ...] | None, chosen: Options
    ) -> tuple[Stack, ...]:
        if getattr(chosen, f"{kind}_value") is not None:
            if given:
                raise InputError(f"give --{kind}s or --{kind}-value, not both")
            return ()
        stacks = getattr(self._source, f"{kind}s")
        if given is not None:
            axes = self._projections.axes
            frame = [
                n for n, a in zip(self._projections.stored_shape, axes, strict=True) if a != "views"
            ]
            stacks = [open_frames(each, kind, chosen, tuple(frame)) for each in given]
        return tuple(self._arranged_frames(stack, kind) for stack in stacks)

    def _arranged_frames(self, stack: Stack, kind: str) -> Stack:
        """Flats and darks may be stored as the views are, or as plain frames."""
        axes = self._projections.axes
        plane = tuple(axis for axis in axes if axis != "views")
        for each in (stack.arranged(axes), stack.arranged(plane), stack):
            if each is not None and each.shape[1:] == (self.rows, self.columns):
                each.check_size()
                return each
        raise InputError(
            f"{stack.name} has frames of {stack.shape[1]} x {stack.shape[2]}, but the "
            f"views are {self.rows} x {self.columns}; give others with --{kind}s"
        )

    @property
    def flats(self) -> int:
        """The number of flat frames."""
        return sum(map(len, self._flats))

    @property
    def darks(self) -> int:
        """The number of dark frames."""
        return sum(map(len, self._darks))

    def _facts(self) -> dict[str, tuple[Any, str]]:
        """Each value that describes the scan, and where it came from."""
        source, name = self._source, self._projections.name
        facts: dict[str, tuple[Any, str]] = {
            **{key: (getattr(self, key), name) for key in ("views", "rows", "columns")},
            "dtype": (str(self.dtype), name),
        }
        for key, stacks in (("flats", self._flats), ("darks", self._darks)):
            facts[key] = getattr(self, key), ", ".join(dict.fromkeys(each.name for each in stacks))
        origin = "--angles" if "angles" in self._given else source.angles and source.angles.origin
        for key, place in (("first_angle", 0), ("last_angle", -1)):
            facts[key] = (
                None if self.angles is None else float(self.angles[place]) + 0.0,
                origin or "",
            )
        for key in (*_LENGTHS, *(key for key in _OTHERS if key in self._settings)):
            origin = flag(key) if key in self._given else source.origins.get(key, "")
            facts[key] = self._settings.get(key), origin
        if source.stated_center is not None and source.path:
            facts["stated_center"] = source.stated_center, source.path.name
        return facts

    def _table(self) -> list[tuple[str, str, str]]:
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
        said = [*self._messages.warnings, *self._messages.notes]
        return html_table(f"Scan of {self._projections.name}", self._table(), said)


@takes_options(*SCAN_GROUPS)
def open_scan(path: str | os.PathLike[str], **options: Any) -> Scan:
    """Open a scan's file, folder or pattern of files. Only its metadata is read."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected a path or a Scan, not {type(path).__name__}; try Scan(array)")
    parsed = parse_options(options, SCAN_GROUPS)
    source = read_source(Path(path), Options(**parsed))
    source.path = source.path and source.path.absolute()
    return Scan(source, **parsed)


def with_options(scan: Scan | str | os.PathLike[str], options: dict[str, Any]) -> Scan:
    """The scan, opened if it is a path, with these parsed options over its own."""
    if not isinstance(scan, Scan):
        return open_scan(scan, **options)
    if not options:
        return scan
    merged = overridden(scan._given, options)
    if scan._source.path and any(merged.get(name) != scan._given.get(name) for name in OPENING):
        return open_scan(scan._source.path, **merged)
    return Scan(scan._source, **merged)
