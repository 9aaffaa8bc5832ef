"""From the options and a centre to the slices that are wanted, and to a checked geometry."""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import round_up
from recon.geometry.geometry import Geometry
from recon.geometry.grid import Grid
from recon.geometry.helix import Helix
from recon.geometry.orbit import Orbit
from recon.geometry.weights import coverage, is_full_turn
from recon.pipeline.helix_extent import check_coverage, seen_slices, unit_of
from recon.scans.selection import ScanSelection
from recon.scans.trajectory import Trajectory
from recon.settings.messages import Messages
from recon.settings.options import LARGEST_SIZE
from recon.settings.parsing import within

_VOXEL_RANGE = 1 / 64, 64
# A voxel size typed with fewer digits than the default should not cost a slice.
_ROUNDING = 1e-3
# A scan that runs this far beyond the arc that it needs was meant to go all the way round.
_OVER_SCAN = np.radians(15)
# Below this tilt, opposite views are nearly one view.
_SMALL_TILT = np.radians(2)


class Extent(NamedTuple):
    """The whole volume along the axis, in binned pixels. It does not depend on the centre."""

    voxel: float
    # The z at which slice 0 begins, and the number of slices.
    top: float
    slices: int
    helix: Helix | None


def extent_of(selection: ScanSelection, trajectory: Trajectory) -> Extent:
    options, rows, orbit = (
        selection.options,
        selection.scan.rows,
        _binned(selection, trajectory.orbit),
    )
    voxel, top = _voxel_in_pixels(selection, trajectory), -(orbit.center_row + 0.5)
    if not orbit.is_circle and selection.binned_shape[0] < 2:
        raise InputError("a tilted axis or a helix needs a detector of more than one row")
    if orbit.heights is not None:
        helix, voxel = Helix.of(orbit, *selection.binned_shape), voxel / options.bin
        helix, seen = seen_slices(helix, top, voxel, unit_of(trajectory, options.bin))
        return Extent(voxel, top + seen.start * voxel, len(seen), helix)
    total = math.floor(rows / voxel + _ROUNDING) if rows > 1 else 1
    if not total:
        raise InputError(f"`voxel_size=` is {voxel:.3g} rows high, but the scan has only {rows}")
    return Extent(voxel / options.bin, top, total, None)


def _binned(selection: ScanSelection, orbit: Orbit) -> Orbit:
    return orbit.binned(selection.columns.start, selection.options.bin, selection.row_bin)


def _voxel_in_pixels(selection: ScanSelection, trajectory: Trajectory) -> float:
    """The voxel's edge in the file's pixels, as seen at the axis."""
    options = selection.options
    if options.voxel_size is None:
        return options.bin
    if selection.source is None:
        raise InputError("`voxel_size=` is for cone beam; for parallel beam, use `bin=`")
    voxel = options.voxel_size / trajectory.pixel
    if not _VOXEL_RANGE[0] <= voxel / options.bin <= _VOXEL_RANGE[1]:
        raise InputError(
            f"`voxel_size=` is {options.voxel_size:g} mm, but must be within a factor of "
            f"{_VOXEL_RANGE[1]} of the {trajectory.pixel * options.bin:g} mm that a pixel sees"
        )
    return voxel


def choose_slices(selection: ScanSelection, extent: Extent) -> range:
    options, total = selection.options, extent.slices
    if options.rows is None:
        return within(options.slices, total, "`slices=`", "slices")
    if options.slices is not None:
        raise InputError("give `slices=` or `rows=`, not both")
    if extent.helix:
        raise InputError("in a helix no slice is level with a row, so give `slices=`, not `rows=`")
    level = within(options.rows, selection.scan.rows, "`rows=`", "rows")
    voxel = extent.voxel * options.bin
    first, stop = level.start / voxel + _ROUNDING, level.stop / voxel - _ROUNDING
    slices = range(math.floor(first), min(math.ceil(stop), total))
    if not slices:
        raise InputError(
            f'`rows="{level.start}:{level.stop}"` lie beyond the last of {total} slices'
        )
    return slices


def build_geometry(
    selection: ScanSelection,
    trajectory: Trajectory,
    extent: Extent,
    center: float,
    messages: Messages,
) -> Geometry:
    options, used, (rows, columns) = selection.options, selection.columns, selection.binned_shape
    _check_center(center, trajectory, used)
    orbit = _binned(selection, replace(trajectory.orbit, center=center))
    binning = used.start, options.bin, selection.row_bin
    path = trajectory.path.binned(*binning) if trajectory.path else orbit.path()
    is_aside = abs(orbit.center - (columns - 1) / 2) > columns / 10
    is_offset = _is_offset(selection, is_aside, messages)
    reach = max(orbit.center + 0.5, columns - 0.5 - orbit.center)
    size = options.size or (round_up(math.ceil(2 * reach), 64) if is_offset else columns)
    if size > LARGEST_SIZE:
        raise InputError(f"slices of {size} voxels pass the limit of {LARGEST_SIZE}; use `bin=`")
    across, along = options.region or (None, None)
    region = (
        within(across, size, "`region=`", "rows of a slice"),
        within(along, size, "`region=`", "columns of a slice"),
    )
    grid = Grid(size, extent.voxel, extent.top, region)
    helix = extent.helix.offset(reach) if extent.helix and is_offset else extent.helix
    pixel = trajectory.pixel * options.bin
    geometry = Geometry(path, grid, rows, columns, orbit, helix, is_offset, pixel)
    _check_source(geometry, extent.slices)
    if helix:
        unit = unit_of(trajectory, options.bin)
        check_coverage(geometry, choose_slices(selection, extent), unit, messages)
    # Missing views are what iterative methods are for.
    if not (helix or options.iterates):
        _warn_of_missing_arc(geometry, messages)
    if orbit.tilt and not options.iterates:
        _remark_on_tilt(orbit, messages)
    return geometry


def _check_center(center: float, trajectory: Trajectory, used: range) -> None:
    if trajectory.center is not None and abs(center - trajectory.center) > 1e-3:
        raise InputError(
            f"`vectors=` put the axis at column {trajectory.center:g}, so leave out `center=`"
        )
    if used.start - 0.5 <= center <= used.stop - 0.5:
        return
    if trajectory.center is not None:
        raise InputError(
            f"`vectors=` put the axis at column {center:g}, "
            f"outside columns {used.start}:{used.stop}"
        )
    raise InputError(
        f"`center={center:g}` is outside columns {used.start}:{used.stop}; "
        "it is a column of the file, whatever `columns=` and `bin=` are"
    )


def _is_offset(selection: ScanSelection, is_aside: bool, messages: Messages) -> bool:
    wanted = selection.options.offset_scan
    if wanted == "off" or (wanted == "auto" and not is_aside):
        return False
    if is_full_turn(selection.angles):
        messages.note('reconstructed as an offset scan (`offset_scan="off"` prevents that)')
        return True
    if wanted == "on":
        raise InputError(
            '`offset_scan="on"` needs views all the way round, but these span '
            f"{np.degrees(np.ptp(selection.angles)):.1f} degrees"
        )
    fan = 2 * math.atan(len(selection.columns) / 2 / (selection.source or math.inf))
    if (arc := coverage(selection.angles, 2 * np.pi).length) > np.pi + fan + _OVER_SCAN:
        messages.warn(
            f"the axis is off to one side, as in an offset scan, but the views cover only "
            f"{np.degrees(arc):.0f} of the 360 degrees that such a scan needs, so the image is "
            'wrong unless the sample stays in view. If it does, give `offset_scan="off"`'
        )
    return False


def _check_source(geometry: Geometry, slices: int) -> None:
    source, grid, pixel = geometry.orbit.source, geometry.grid, geometry.pixel
    corner, sides = grid.size * grid.voxel / math.sqrt(2), (0, grid.size - 1)
    corners = np.transpose([*itertools.product(sides, sides, (0, slices - 1), [1])])
    # A view of a helix is used only for the slices that it sees.
    is_behind = not geometry.helix and (geometry.matrices[:, 2] @ corners).min() <= 0
    if source and (source <= corner or is_behind):
        raise InputError(
            f"the source would lie inside the volume: `source_to_axis=` is {source * pixel:g} mm, "
            f"and {grid.size} voxels of {grid.voxel * pixel:g} mm reach {corner * pixel:g} mm from "
            "the axis. Check the units of the lengths, or lower `size=`"
        )


def _warn_of_missing_arc(geometry: Geometry, messages: Messages) -> None:
    weights = geometry.weights
    covered, missing = weights.coverage, weights.coverage.missing
    needed = np.pi + 2 * np.abs(weights.fan_angles).max()
    if geometry.is_offset or (geometry.orbit.tilt and is_full_turn(geometry.orbit.angles)):
        needed = 2 * np.pi
    if weights.is_short_scan:
        messages.note(f"a short scan of {np.degrees(covered.length):.1f} degrees")
        missing += max(needed, covered.length) - 2 * np.pi
    if missing > np.radians(0.1):
        messages.warn(
            f"{np.degrees(missing):.1f} degrees of arc are missing from the "
            f"{np.degrees(needed):.1f} that this scan needs, which streaks the image; "
            "check `angles=`, `angle_unit=` and `views=`"
        )


def _remark_on_tilt(orbit: Orbit, messages: Messages) -> None:
    if abs(orbit.tilt) <= _SMALL_TILT * 1.0001:
        return
    messages.note(
        f"with the axis tilted by {np.degrees(orbit.tilt):.4g} degrees a cone of frequencies is "
        f"not measured, so a ball reads {math.cos(orbit.tilt):.3f} of its value, and a plate less"
    )
    if not is_full_turn(orbit.angles):
        messages.warn(
            "opposite views differ when the axis is tilted, so the scan needs a full turn of 360 "
            f"degrees, but it covers {np.degrees(coverage(orbit.angles, 2 * np.pi).length):.0f}; "
            "this distorts the image"
        )
