"""How the sample moved during a scan, from the options that describe its path."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gdsbatch import InputError, to_numpy
from gdsbatch.toolkit import reported_as
from recon.geometry.fitting import Fit, NoOrbitError, fit_orbit, loose_fit
from recon.geometry.orbit import Orbit
from recon.geometry.paths import ScanPath
from recon.scans.selection import ScanSelection
from recon.scans.tables import Column, read_table
from recon.settings.parsing import Automatic, LengthWithUnit, millimetres_in

_COLUMNS: dict[str, list[Column]] = {
    "heights": [Column("height", "heights?|z|h")],
    "shifts": [Column("column shift", "columns?|x|u"), Column("row shift", "rows?|y|v")],
    "vectors": [Column("number")] * 12,
}
# Vectors say all that these would.
_REPLACED = ("axis_tilt", "pitch", "heights", "detector_roll", "reverse_angles", "angle_offset")
_LARGEST_NUMBER = 1e12


@dataclass(frozen=True)
class Trajectory:
    """For the selected views, in the file's pixels, once the detector's roll has been undone."""

    # Its centre is not yet known, unless it comes from vectors.
    orbit: Orbit
    # Degrees.
    roll: float
    # A pixel as seen at the axis, in the volume's unit of length, and whether that is the mm.
    pixel: float
    is_in_millimetres: bool
    # The values of the options that give numbers for each view, and doubts about their files.
    tables: dict[str, np.ndarray]
    warnings: tuple[str, ...]
    # With vectors: the (column, row) that the roll is undone about, and any path that is not
    # exactly the orbit's.
    pivot: tuple[float, float] | None = None
    path: ScanPath | None = None

    @property
    def center(self) -> float | None:
        """The axis's column, if vectors give it."""
        return self.orbit.center if self.pivot else None

    def upright(self, selection: ScanSelection) -> ScanSelection:
        """The selection with options that undo this roll."""
        if not self.pivot:
            return selection
        options = replace(selection.options, detector_roll=self.roll, center_row=self.pivot[1])
        return replace(selection, options=options)


def trajectory_of(selection: ScanSelection) -> Trajectory:
    options, tables = selection.options, _Tables(selection)
    if options.vectors is not None:
        return _from_vectors(selection, tables)
    heights, shifts = _heights(selection, tables), _shifts(selection, tables)
    if shifts is not None:
        cos, sin = (f(math.radians(options.detector_roll)) for f in (math.cos, math.sin))
        shifts = shifts @ [[cos, -sin], [sin, cos]]
    tilt, pixel = math.radians(options.axis_tilt), selection.pixel
    orbit = Orbit(
        selection.angles, 0, selection.center_row, selection.source, tilt, heights, shifts
    )
    return Trajectory(
        orbit,
        options.detector_roll,
        pixel or _binning(selection),
        bool(pixel),
        tables.values,
        (*tables.warnings,),
    )


def _binning(selection: ScanSelection) -> float:
    """With no pixel size, an exported scan's unit of length stays the pixel of the original."""
    exported = selection.scan._source.exported
    return float(exported.binning) if exported else 1.0


class _Tables:
    """Reads the options that give numbers for each view, and keeps what it has read."""

    def __init__(self, selection: ScanSelection) -> None:
        self._selection = selection
        self.values: dict[str, np.ndarray] = {}
        self.warnings: list[str] = []

    def read(self, name: str) -> tuple[np.ndarray, str | None]:
        """The selected views' rows, and the unit if the file states one."""
        scan, given = self._selection.scan, getattr(self._selection.options, name)
        width, unit = len(_COLUMNS[name]), None
        if isinstance(given, slice):
            values = np.linspace(
                given.start, given.stop, scan.views, self._selection.options.endpoint
            )
        elif isinstance(given, str | os.PathLike):
            table = read_table(given, _COLUMNS[name])
            values, unit = table.values, next(filter(None, table.units), None)
            self.warnings += table.warnings
        else:
            values = _numbers(given, name)
        values = values.reshape(-1, 1) if width == 1 and np.squeeze(values).ndim < 2 else values
        is_view = scan._source.is_view
        if is_view is not None and len(values) == len(is_view):
            values = values[is_view]
        if self._selection.options.allow_incomplete:
            values = values[: scan.views]
        if values.shape != (scan.views, width):
            count = "a number" if width == 1 else f"{width} numbers"
            raise InputError(
                f"`{name}=` must have {count} for each of the scan's {scan.views} views, "
                f"whichever `views=` selects, but its shape is {values.shape}"
            )
        if len(bad := np.argwhere(~(np.abs(values) < _LARGEST_NUMBER))):
            raise InputError(f"`{name}=` holds {values[tuple(bad[0])]} for view {bad[0, 0]}")
        self.values[name] = values = values[self._selection.views]
        return values, unit


def _numbers(given: Any, name: str) -> np.ndarray:
    try:
        return np.atleast_1d(to_numpy(given).astype(np.float64))
    except (TypeError, ValueError):
        raise InputError(f"`{name}=` must be a file or an array of numbers") from None


def _pixels_in(unit: str | None, pixel: float | None, name: str) -> float:
    """The pixels in a unit of length, which by default is the mm if the pixel's size is known."""
    if unit is None:
        return 1 / (pixel or 1)
    if unit.lower().startswith(("px", "pixel")):
        return 1.0
    if not (millimetres := millimetres_in(unit)):
        raise InputError(f"`{name}=` is in {unit!r}, which is not a unit of length")
    if not pixel:
        raise InputError(f"`{name}=` has a unit of length, so it needs `pixel_size=`")
    return millimetres / pixel


def _heights(selection: ScanSelection, tables: _Tables) -> np.ndarray | None:
    options = selection.options
    if options.heights is not None:
        if options.pitch is not None:
            raise InputError("give `pitch=` or `heights=`, not both")
        values, unit = tables.read("heights")
        heights = values[:, 0] * _pixels_in(unit, selection.pixel, "heights")
    elif options.pitch:
        assert selection.scan.angles is not None
        turned = np.unwrap(selection.scan.angles, period=360) * (
            -1 if options.reverse_angles else 1
        )
        unit = "mm" if isinstance(options.pitch, LengthWithUnit) else None
        pitch = options.pitch * _pixels_in(unit, selection.pixel, "pitch")
        heights = pitch * (turned[selection.views] - turned[0]) / 360
    else:
        return None
    return heights if heights.any() else None


def _shifts(selection: ScanSelection, tables: _Tables) -> np.ndarray | None:
    if isinstance(selection.options.shifts, Automatic | None):
        return None
    scan, (values, unit) = selection.scan, tables.read("shifts")
    shifts = values * _pixels_in(unit or "pixel", scan.pixel_size, "shifts") * (1, scan.rows > 1)
    if len(bad := np.argwhere(np.abs(shifts) > (scan.columns, scan.rows))):
        raise InputError(
            f"`shifts=` moves view {selection.views[bad[0, 0]]} by {shifts[tuple(bad[0])]:g} "
            f"{('columns', 'rows')[bad[0, 1]]}, which is off the detector of {scan.rows} rows and "
            f"{scan.columns} columns; it gives a column and then a row, in pixels"
        )
    return shifts if shifts.any() else None


def given_path(selection: ScanSelection) -> ScanPath:
    """The path of `vectors=`, in their own unit, whether or not it is near to an orbit."""
    return _given_path(selection, _Tables(selection))[0]


def given_path_in_millimetres(selection: ScanSelection) -> ScanPath:
    """The same, converted if the file states its unit."""
    path, millimetres = _given_path(selection, _Tables(selection))
    return path.in_units_of(1 / (millimetres or 1))


def _given_path(selection: ScanSelection, tables: _Tables) -> tuple[ScanPath, float | None]:
    """The path, and the millimetres in its unit if the file states one."""
    scan, (values, unit) = selection.scan, tables.read("vectors")
    beam, middle, across, down = np.split(values, 4, axis=1)
    corner = middle - (scan.columns - 1) / 2 * across - (scan.rows - 1) / 2 * down
    path = ScanPath(beam, corner, across, down, is_parallel=selection.options.beam == "parallel")
    _check_basis(path, selection.views)
    shifts = _shifts(selection, tables)
    return path if shifts is None else path.shifted(shifts), millimetres_in(unit or "")


def _from_vectors(selection: ScanSelection, tables: _Tables) -> Trajectory:
    options, scan = selection.options, selection.scan
    for name in _REPLACED:
        if getattr(options, name) is not None and np.any(getattr(options, name)):
            raise InputError(f"`vectors=` gives the whole geometry, so leave out `{name}=`")
    path, millimetres = _given_path(selection, tables)
    fit = _fitted(path, selection)
    pitch = float(np.median(np.linalg.norm(path.across, axis=1))) * (millimetres or 1)
    is_in_pixels = not (scan.pixel_size or millimetres) and abs(pitch - 1) < 1e-3
    if scan.pixel_size and abs(pitch / scan.pixel_size - 1) > 0.02:
        tables.warnings.append(
            f"a pixel is {pitch:g} mm wide in `vectors=`, but `pixel_size=` or the scan says "
            f"{scan.pixel_size:g} mm; the values and the voxel follow the vectors"
        )
    if options.phase != "none" and not (path.is_parallel or scan.source_to_axis):
        raise InputError(
            "phase retrieval takes its magnification from `source_to_axis=` and "
            "`source_to_detector=`, so give them as well as `vectors=`"
        )
    return Trajectory(
        fit.orbit,
        math.degrees(fit.roll),
        fit.pixel * (_binning(selection) if is_in_pixels else millimetres or 1),
        not is_in_pixels,
        tables.values,
        (*tables.warnings,),
        fit.pivot,
        fit.path,
    )


def _fitted(path: ScanPath, selection: ScanSelection) -> Fit:
    options, shape = selection.options, (selection.scan.rows, selection.scan.columns)
    try:
        fit = fit_orbit(path, shape, options.center_row)
        if np.ptp(fit.orbit.angles) >= 1e-9:
            return fit
        reason = "the beam does not turn"
    except NoOrbitError as error:
        reason = str(error)
    if not options.iterates:
        raise InputError(
            f"filtered back-projection does not apply to these `vectors=`: {reason}. Such a path "
            'needs an iterative method, such as `algorithm="tv"`'
        )
    with reported_as(InputError, "use these `vectors=`", NoOrbitError):
        return loose_fit(path, shape)


def _check_basis(path: ScanPath, views: np.ndarray) -> None:
    if not path.is_parallel and np.allclose(np.linalg.norm(path.beam, axis=1), 1, 1e-3):
        raise InputError(
            '`vectors=` begin with a unit vector, as a ray does; if so, give `beam="parallel"`'
        )
    ray = path.beam if path.is_parallel else path.corner - path.beam
    basis = np.stack([ray, path.across, path.down], axis=1)
    is_flat = np.abs(np.linalg.det(basis)) <= 1e-6 * np.linalg.norm(basis, axis=2).prod(axis=1)
    if is_flat.any():
        raise InputError(
            f"in view {views[is_flat][0]} of `vectors=`, the detector has no area or is edge on to "
            "the beam. The order is: source or ray, detector's middle, next column, next row"
        )
