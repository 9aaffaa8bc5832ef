"""Checking a job's options against its scan, and selecting the views and columns to use."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import File
from recon.scans.lens import check_distortion, distortion_of
from recon.scans.scan import Scan, with_options
from recon.scans.stacks import Stack
from recon.settings.messages import Messages, listed
from recon.settings.options import ITERATING, SCAN_GROUPS, Options, idle_with, specs
from recon.settings.parsing import within

# Each group of flats takes the memory of a frame. With more groups, all flats are averaged.
_MOST_FLAT_GROUPS = 64


@dataclass(frozen=True)
class ScanSelection:
    """The part of a scan that a job uses. Views, columns and lengths are those before binning."""

    scan: Scan
    options: Options
    projections: Stack
    flats: tuple[Stack, ...]
    darks: tuple[Stack, ...]
    views: np.ndarray
    # Radians, for the selected views.
    angles: np.ndarray
    columns: range
    # The columns that see only air, if they were given.
    air: range | None
    # The pixel size at the rotation axis, in mm, if it is known.
    pixel: float | None
    # The distance from the X-ray source to the axis in such pixels, or None for a parallel beam.
    source: float | None

    @property
    def name(self) -> str:
        return str(self.scan._source.path or self.projections.name)

    @property
    def files(self) -> set[File]:
        stacks = (self.projections, *self.flats, *self.darks)
        return {file for stack in stacks for file in stack.files}

    @property
    def row_bin(self) -> int:
        return self.options.bin if self.scan.rows > 1 else 1

    @property
    def binned_shape(self) -> tuple[int, int]:
        return self.scan.rows // self.row_bin, len(self.columns) // self.options.bin

    @property
    def center_row(self) -> float:
        given = self.options.center_row
        return (self.scan.rows - 1) / 2 if given is None else given

    @functools.cached_property
    def source_columns(self) -> range:
        """The columns to reconstruct, widened to include those that a distortion moves there."""
        distortion = distortion_of(self.projections, self.options)
        return distortion.source_columns(self.columns) if distortion else self.columns

    @property
    def read_columns(self) -> range:
        """The columns to read: the source columns, widened to include the air columns."""
        used = self.source_columns
        air = self.air or used
        return range(min(air.start, used.start), max(air.stop, used.stop))

    @property
    def flat_groups(self) -> dict[float, tuple[Stack, ...]]:
        """The flats grouped by their position among the views; one group if any is unknown."""
        positions = sorted({stack.position for stack in self.flats if stack.position is not None})
        is_any_unknown = any(stack.position is None for stack in self.flats)
        if is_any_unknown or not 1 < len(positions) <= _MOST_FLAT_GROUPS:
            return {0.0: self.flats}
        return {at: tuple(s for s in self.flats if s.position == at) for at in positions}

    def file_rows(self, rows: range) -> range:
        """The file's rows that make up these binned rows. Only unbinned rows may have a step."""
        return range(rows.start * self.row_bin, rows.stop * self.row_bin, rows.step)


def select(scan: Any, parsed: Mapping[str, Any], messages: Messages) -> ScanSelection:
    """Apply parsed options to a `Scan` or a path, and refuse those that do not fit it."""
    scan = with_options(scan, {key: parsed[key] for key in parsed if key in specs(SCAN_GROUPS)})
    if scan._source.exported:
        parsed = scan._source.exported.remaining(parsed, messages)
    options, stack = Options(**{**scan._settings, **parsed}), scan._projections
    # What concerns a stated movement is said later, by prepare/alignment/stated.py.
    if scan._source.refusal and not scan._source.is_for_views(scan._source.refusal):
        raise InputError(scan._source.refusal)
    # Vectors take the place of the angles and distances, which the pipeline then works out.
    has_vectors = scan._settings.get("vectors") is not None
    if scan.angles is None and not has_vectors:
        reasons = "".join(f" ({note})" for note in scan._messages.notes if "angle" in note)
        raise InputError(
            f'{stack.name} comes with no angles{reasons}; give `angles=FILE` or `angles="0:180"`'
        )
    messages.notes += scan._messages.notes
    for warning in scan._messages.warnings:
        if not scan._source.is_for_views(warning):
            messages.warn(warning)
    if stack.layout and stack.layout.fallback:
        messages.notes.append(
            f"{stack.name} is read by {stack.layout.fallback.library}, not by the engine, "
            f"since it uses {stack.layout.fallback.reason}; that is slower"
        )

    views = _views(scan, options)
    stack = _checked_for_holes(stack, views, options, messages)
    angles = np.zeros(len(views)) if scan.angles is None else np.radians(scan.angles[views])
    if np.ptp(angles) == 0 and not has_vectors:
        raise InputError(
            f"all {len(views)} views of {stack.name} are at one angle; check `angles=` and `views=`"
        )
    columns = within(options.columns, scan.columns, "`columns=`", "columns")
    if len(columns) < 2 * options.bin or 1 < scan.rows < options.bin:
        raise InputError(
            f"{scan.rows} rows and {len(columns)} columns are too few for `bin={options.bin}`"
        )
    air_span = options.air_columns
    air = air_span and within(air_span, scan.columns, "`air_columns=`", "columns")
    flats, darks = _flats_and_darks(scan, options)
    pixel, source = (None, None) if has_vectors else _beam(scan, options)
    _check_dependent_options(parsed, options)
    check_distortion(stack, options, messages)
    return ScanSelection(
        scan, options, stack, flats, darks, views, angles, columns, air, pixel, source
    )


def _views(scan: Scan, options: Options) -> np.ndarray:
    """The numbers of the selected views, without any whose file and angle were both deleted."""
    spans = options.views or (slice(None),)
    views = np.concatenate([within(span, scan.views, "`views=`", "views") for span in spans])
    if not len(views := np.setdiff1d(views, scan._deleted_views)):
        raise InputError("`views=` selects only views whose files are missing")
    return views


def _checked_for_holes(
    stack: Stack, views: np.ndarray, options: Options, messages: Messages
) -> Stack:
    """Refuse views that were never written, unless the selected slices can do without the holes."""
    unwritten, holes = stack.unwritten(), stack.layout and stack.layout.holes
    if holes == "fill" and options.values == "attenuation":
        # Zarr stores no chunk that is all zeros, and zero attenuation is air, so only a view
        # without any stored chunk counts as unwritten.
        unwritten = np.flatnonzero(stack.written() == 0)
    elif holes == "gaps" and 0 < stack.written().max() < 1:
        messages.warn(f"{stack.name} has no source for a part of every frame, which reads as fill")
    if not len(unwritten := np.intersect1d(views, unwritten)):
        return stack

    lost = stack.unwritten_rows(views)
    good_rows, good = np.setdiff1d(np.arange(stack.shape[1]), lost), np.setdiff1d(views, unwritten)
    if len(good_rows) and (wanted := options.rows or options.slices):
        # Margins and a cone's spread are not known yet, so the stack checks each read too.
        scale = 1 if options.rows else options.bin
        if not np.isin(lost // scale, np.arange(stack.shape[1] // scale)[wanted]).any():
            return stack.changed(lost_rows=frozenset(lost.tolist()))
    what, remedies = f"views {listed(unwritten)}", []
    if len(good):
        remedies.append(f'use the other views with `views="{listed(good)}"`')
    if len(good_rows):
        what = f"rows {listed(lost)} of {what}"
        remedies.append(f"choose `rows=` from among {listed(good_rows)}")
    if not remedies:
        is_empty = not stack.written()[views].any()
        remedies.append("there is no data" if is_empty else "no view or row is whole")
        what = what if is_empty else f"parts of {what}"
    gap = f" ({stack.gap} is missing)" if stack.gap else ""
    raise InputError(f"{stack.name}: {what} were never written{gap}; {', or '.join(remedies)}")


def _flats_and_darks(scan: Scan, options: Options) -> tuple[tuple[Stack, ...], tuple[Stack, ...]]:
    if options.values != "counts":
        for name in ("flats", "flats_after", "darks", "flat_value", "dark_value"):
            if getattr(options, name) not in (None, ()):
                raise InputError(f'`{name}=` corrects counts, not `values="{options.values}"`')
        return (), ()
    if not scan.flats and options.flat_value is None and options.air_columns is None:
        raise InputError(
            f"{scan._projections.name} has no flat frames. Give `flats=FILE`, "
            "`flat_value=N` or `air_columns=A:B`; or if it is already corrected, "
            '`values="transmission"` or `values="attenuation"`'
        )
    return scan._flats, scan._darks


def _check_dependent_options(given: Mapping[str, Any], options: Options) -> None:
    """Refuse an option that has no effect without another, since that is probably a mistake."""
    if "phase" not in given and "delta_beta" in given:
        raise InputError('`delta_beta=` needs `phase="paganin"`')
    if "rings" not in given and given.keys() & {"ring_size", "ring_snr"}:
        raise InputError("`ring_size=` and `ring_snr=` need `rings=`")
    for name in idle_with(options.algorithm):
        if getattr(options, name):
            users = " or ".join(f'`algorithm="{each}"`' for each in ITERATING[name])
            raise InputError(f"`{name}=` needs {users}")
    if options.idle and not options.follow:
        raise InputError("`idle=` needs `follow=True`, or a batch's --watch")
    if options.output_range and not options.dtype.startswith("uint"):
        raise InputError(f'`output_range=` is for `dtype="uint16"` or uint8, not {options.dtype}')


def _beam(scan: Scan, options: Options) -> tuple[float | None, float | None]:
    """The `pixel` and `source` of a `ScanSelection`."""
    to_axis, to_detector = scan.source_to_axis, scan.source_to_detector
    if options.beam == "parallel" or (options.beam == "auto" and not (to_axis or to_detector)):
        # A cone-beam scan taken as parallel keeps its magnification.
        shrink = to_axis / to_detector if to_axis and to_detector else 1
        return scan.pixel_size and scan.pixel_size * shrink, None
    if not (to_axis and to_detector and scan.pixel_size):
        names = "source_to_axis", "source_to_detector", "pixel_size"
        lengths = {f"`{name}=`": getattr(scan, name) for name in names}
        known = ", ".join(f"{name} is {value:g} mm" for name, value in lengths.items() if value)
        missing = " and ".join(name for name, value in lengths.items() if not value)
        raise InputError(f"cone beam needs {missing}" + (f" ({known})" if known else ""))
    if to_detector < to_axis and not math.isclose(to_detector, to_axis):
        raise InputError(
            f"the detector would lie before the axis: `source_to_detector=` ({to_detector:g} mm) "
            f"is less than `source_to_axis=` ({to_axis:g} mm). Both are measured from the source"
        )
    return scan.pixel_size * to_axis / to_detector, to_detector / scan.pixel_size
