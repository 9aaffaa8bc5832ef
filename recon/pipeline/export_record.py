"""From an export's job to its record: the same geometry, in the exported pixels and views."""

import math
from typing import Any

import numpy as np

from recon.pipeline.exporting import ExportJob
from recon.scans.exported import PARAMETERS, Exported
from recon.scans.trajectory import given_path_in_millimetres
from recon.settings.options import CORRECTIONS, Options, specs

# These keep their values, whatever is binned or left out.
_KEPT = (
    "beam",
    "offset_scan",
    "source_to_axis",
    "source_to_detector",
    "energy",
    "propagation_distance",
)
_APPLIED = ("air_columns", "angle_unit", "reverse_angles", "angle_offset", CORRECTIONS)


def record_of(job: ExportJob) -> Exported:
    request, selection = job.request, job.request.selection
    has_vectors, earlier = request.options.vectors is not None, selection.scan._source.exported
    geometry = _changed(request.options, _KEPT) | _selected(job)
    if selection.scan.pixel_size:
        geometry["pixel_size"] = selection.scan.pixel_size * request.options.bin
    geometry |= _vectors(job) if has_vectors else _orbit(job)
    return Exported(
        stage=job.stage,
        order=job.order,
        angles=None if has_vectors else np.degrees(selection.angles).round(12).tolist(),
        geometry=geometry,
        binning=request.options.bin * (earlier.binning if earlier else 1),
        applied=(earlier.applied if earlier else {}) | _applied(request.options),
        steps=(earlier.steps if earlier else []) + [step.name for step in request.steps],
        renumbered=_renumbered(job) | (earlier.renumbered if earlier else {}),
    )


def _changed(options: Options, wanted: tuple[str, ...]) -> dict[str, Any]:
    """Those of these options and groups that are not at their default."""
    record, defaults = options.record(), Options().record()
    return {name: record[name] for name in specs(wanted) if record[name] != defaults[name]}


def _applied(options: Options) -> dict[str, Any]:
    applied, record = _changed(options, _APPLIED), options.record()
    for correction, parameters in PARAMETERS.items():
        for name in parameters:
            applied.pop(name, None)
            if correction in applied and record[name] is not None:
                applied[name] = record[name]
    return applied


def _selected(job: ExportJob) -> dict[str, str]:
    """The slices that were asked for, if the exported rows give more."""
    slices, rows = job.request.slices, job.rows
    if job.geometry.helix:
        is_all = len(slices) == job.request.all_slices
        return {} if is_all else {"slices": f"{slices.start}:{slices.stop}"}
    # Unlike slices, rows keep their meaning if the voxel's size is changed.
    level = f"{slices.start - rows.start}:{slices.stop - rows.start}"
    return {} if slices == rows else {"rows": level}


def _center_row(job: ExportJob) -> float:
    return float(job.geometry.orbit.center_row - job.rows.start)


def _orbit(job: ExportJob) -> dict[str, Any]:
    orbit, options = job.geometry.orbit, job.request.options
    geometry: dict[str, Any] = {"center": float(orbit.center)}
    if _center_row(job) != (len(job.rows) - 1) / 2:
        geometry["center_row"] = _center_row(job)
    geometry |= _changed(options, ("detector_roll", "axis_tilt"))
    if orbit.heights is not None:
        pixel = job.geometry.pixel if job.request.selection.pixel else 1
        geometry["heights"] = (orbit.heights * pixel).tolist()
    if orbit.shifts is not None:
        # The orbit has them on the upright detector, and the option on the rolled one.
        cos, sin = (f(math.radians(options.detector_roll)) for f in (math.cos, math.sin))
        geometry["shifts"] = (orbit.shifts @ [[cos, sin], [-sin, cos]]).tolist()
    return geometry


def _vectors(job: ExportJob) -> dict[str, Any]:
    selection, factor = job.request.selection, job.request.options.bin
    path = given_path_in_millimetres(selection)
    path = path.binned(selection.columns.start, factor, selection.row_bin)
    geometry: dict[str, Any] = {"center_row": _center_row(job)}
    if job.request.trajectory.is_in_millimetres:
        path = path.in_units_of(1 / factor)
    if job.request.trajectory.is_in_millimetres and not selection.scan.pixel_size:
        # Without it, pixels of 1 mm would be taken for pixels of no known size.
        geometry["pixel_size"] = float(np.median(np.linalg.norm(path.across, axis=1)))
    rows, columns = selection.binned_shape
    middle = path.corner + (columns - 1) / 2 * path.across + (rows - 1) / 2 * path.down
    return geometry | {"vectors": np.hstack([path.beam, middle, path.across, path.down]).tolist()}


def _renumbered(job: ExportJob) -> dict[str, Any]:
    selection, names = job.request.selection, []
    is_binned = selection.options.bin > 1
    if is_binned:
        names += ["bin", "pixel_size", "shifts"]
    if is_binned or len(selection.columns) < selection.scan.columns:
        names += ["columns", "center", "vectors", "air_columns"]
    if is_binned or len(job.rows) < job.geometry.rows:
        names += ["rows", "center_row"] + ["slices"] * (job.rows.start > 0)
    if len(selection.views) < selection.scan.views:
        names += ["views", "angles", "heights", "shifts"]
    values = selection.options.record() | {"center": job.center}
    values["center_row"] = selection.center_row
    return {name: values[name] for name in names}
