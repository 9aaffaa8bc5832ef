"""From the options and a centre to the slices that are wanted, and to a checked geometry."""

import math

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import round_up
from recon.geometry.geometry import Geometry
from recon.geometry.grid import Grid
from recon.geometry.paths import Circle
from recon.geometry.weights import coverage, is_full_turn
from recon.scans.selection import ScanSelection
from recon.settings.messages import Messages
from recon.settings.options import LARGEST_SIZE
from recon.settings.parsing import within

_VOXEL_RANGE = 1 / 64, 64
# A voxel size typed with fewer digits than the default should not cost a slice.
_ROUNDING = 1e-3
# A scan that runs this far beyond the arc that it needs was meant to go all the way round.
_OVER_SCAN = np.radians(15)


def voxel_in_pixels(selection: ScanSelection) -> float:
    """The voxel's edge in the file's pixels, as seen at the axis."""
    options = selection.options
    if options.voxel_size is None:
        return options.bin
    if selection.source is None or selection.pixel is None:
        raise InputError("`voxel_size=` is for cone beam; for parallel beam, use `bin=`")
    voxel = options.voxel_size / selection.pixel
    if not _VOXEL_RANGE[0] <= voxel / options.bin <= _VOXEL_RANGE[1]:
        raise InputError(
            f"`voxel_size=` is {options.voxel_size:g} mm, but must be within a factor of "
            f"{_VOXEL_RANGE[1]} of the {selection.pixel * options.bin:g} mm that a pixel sees"
        )
    return voxel


def choose_slices(selection: ScanSelection) -> tuple[range, int]:
    """The slices wanted, and the number in the whole volume."""
    options, rows, voxel = selection.options, selection.scan.rows, voxel_in_pixels(selection)
    total = math.floor(rows / voxel + _ROUNDING) if rows > 1 else 1
    if not total:
        raise InputError(f"`voxel_size=` is {voxel:.3g} rows high, but the scan has only {rows}")
    if options.rows is None:
        return within(options.slices, total, "`slices=`", "slices"), total
    if options.slices is not None:
        raise InputError("give `slices=` or `rows=`, not both")
    level = within(options.rows, rows, "`rows=`", "rows")
    first, stop = level.start / voxel + _ROUNDING, level.stop / voxel - _ROUNDING
    slices = range(math.floor(first), min(math.ceil(stop), total))
    if not slices:
        raise InputError(
            f'`rows="{level.start}:{level.stop}"` lie beyond the last of {total} slices'
        )
    return slices, total


def build_geometry(selection: ScanSelection, center: float, messages: Messages) -> Geometry:
    options, used = selection.options, selection.columns
    if not used.start - 0.5 <= center <= used.stop - 0.5:
        raise InputError(
            f"`center={center:g}` is outside columns {used.start}:{used.stop}; "
            "it is a column of the file, whatever `columns=` and `bin=` are"
        )
    rows, columns = selection.binned_shape
    axis = (center - used.start + 0.5) / options.bin - 0.5
    is_aside = abs(axis - (columns - 1) / 2) > columns / 10
    is_offset = _is_offset(selection, is_aside, messages)
    size = options.size or columns
    if is_offset and not options.size:
        size = round_up(math.ceil(2 * max(axis + 0.5, columns - 0.5 - axis)), 64)
    if size > LARGEST_SIZE:
        raise InputError(f"slices of {size} voxels pass the limit of {LARGEST_SIZE}; use `bin=`")
    across, along = options.region or (None, None)
    region = (
        within(across, size, "`region=`", "rows of a slice"),
        within(along, size, "`region=`", "columns of a slice"),
    )
    center_row = (selection.center_row + 0.5) / selection.row_bin - 0.5
    source = selection.source and selection.source / options.bin
    path = Circle(selection.angles, axis, center_row, source).path()
    grid = Grid(size, voxel_in_pixels(selection) / options.bin, -(center_row + 0.5), region)
    geometry = Geometry(
        path, grid, rows, columns, is_offset, (selection.pixel or 1.0) * options.bin
    )
    _check_source(geometry)
    _warn_of_missing_arc(geometry, messages)
    return geometry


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


def _check_source(geometry: Geometry) -> None:
    source, grid, pixel = geometry.circle.source, geometry.grid, geometry.pixel
    corner = grid.size * grid.voxel / math.sqrt(2)
    if source and source <= corner:
        raise InputError(
            f"the source would lie inside the volume: `source_to_axis=` is {source * pixel:g} mm, "
            f"and {grid.size} voxels of {grid.voxel * pixel:g} mm reach {corner * pixel:g} mm from "
            "the axis. Check the units of the lengths, or lower `size=`"
        )


def _warn_of_missing_arc(geometry: Geometry, messages: Messages) -> None:
    weights = geometry.weights
    covered, missing = weights.coverage, weights.coverage.missing
    needed = 2 * np.pi if geometry.is_offset else np.pi + 2 * np.abs(weights.fan_angles).max()
    if weights.is_short_scan:
        messages.note(f"a short scan of {np.degrees(covered.length):.1f} degrees")
        missing += max(needed, covered.length) - 2 * np.pi
    if missing > np.radians(0.1):
        messages.warn(
            f"{np.degrees(missing):.1f} degrees of arc are missing from the "
            f"{np.degrees(needed):.1f} that this scan needs, which streaks the image; "
            "check `angles=`, `angle_unit=` and `views=`"
        )
