"""Zeiss's `.txrm`, which holds the views, their flats and the geometry."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

import numpy as np

from gdsbatch import InputError, toolkit
from recon.scans.contents import ScanContents, ScanLocation, StoredAngles
from recon.scans.lighting import TIME
from recon.scans.stacks import Stack

if TYPE_CHECKING:
    from gdsbatch.toolkit import Txrm

_CONE = 1


def sniff(location: ScanLocation) -> bool:
    return location.container == "txrm" and not location.dataset


def read(location: ScanLocation) -> ScanContents:
    with toolkit.open_txrm(location.path) as file:
        views = Stack(file.views())
        views.check_size()
        contents = ScanContents(views, location.path, is_sense_assumed=True, is_sense_open=True)
        if not (taken := np.flatnonzero(views.written())).size:
            contents.refusal = f"the frames of {file.name} are missing: it holds none"
            contents.notes.append(contents.refusal)
        elif len(taken) < len(views):
            is_aborted = taken[-1] + 1 == len(taken)
            views.gap = "the rest of an aborted scan" if is_aborted else "a stream of the file"
            contents.notes.append(f"the file has only {len(taken)} of its {len(views)} views")
        if len(times := _per_view(file, "ImageInfo/ExpTimes", views)) and (times > 0).all():
            views.lighting[TIME] = times
        _read_flats(file, contents)
        if location.wanted == "view":
            if len(angles := _per_view(file, "ImageInfo/Angles", views, is_needed=True)):
                contents.angles = StoredAngles(angles, "deg", "ImageInfo/Angles")
            _read_geometry(file, contents)
            _read_shifts(file, contents)
            _check_kind(file, contents)
    return contents


def _per_view(file: Txrm, name: str, views: Stack, is_needed: bool = False) -> np.ndarray:
    """A number for each view, or none. Views that were never taken repeat the last one's."""
    taken = int(np.flatnonzero(views.written()).max(initial=-1)) + 1 or len(views)
    values = file.floats(name, taken)
    if len(values) == taken and np.isfinite(values).all():
        return np.pad(values, (0, len(views) - taken), "edge")
    if len(values) and is_needed:
        raise InputError(
            f"{file.name} is damaged: {name} has {np.isfinite(values).sum()} numbers "
            f"for {taken} views"
        )
    return values[:0]


def _read_geometry(file: Txrm, contents: ScanContents) -> None:
    views = contents.projections
    to_axis, behind = (
        _distance(file, f"ImageInfo/{end}toRADistance", contents) for end in ("S", "D")
    )
    kind = file.integer("ImageInfo/XrayGeometry")
    is_cone = kind == _CONE if kind is not None else to_axis not in (0, 1)
    contents.set("beam", "cone" if is_cone else "parallel", "ImageInfo/XrayGeometry")
    magnification = 1.0
    if is_cone and to_axis:
        magnification = (to_axis + behind) / to_axis
        contents.set("source_to_axis", to_axis, "ImageInfo/StoRADistance")
        contents.set("source_to_detector", to_axis + behind, "StoRADistance + DtoRADistance")
    if 0 < (microns := file.floats("ImageInfo/PixelSize").sum()) < np.inf:
        # The file's pixel is the one seen at the axis.
        origin = "ImageInfo/PixelSize" + " times the magnification" * (magnification > 1)
        contents.set("pixel_size", float(microns) / 1000 * magnification, origin)
    for folder in ("ReconSettings", "AutoRecon"):
        if 0 < abs(offset := file.floats(f"{folder}/CenterShift").sum()) < views.shape[2]:
            contents.state_center_offset(-float(offset))
            break


def _distance(file: Txrm, name: str, contents: ScanContents) -> float:
    """A distance that is stored for each view, with either sign. It is 0 if absent."""
    lengths = np.abs(file.floats(name, len(contents.projections)))
    if not len(lengths := lengths[(lengths > 0) & (lengths < np.inf)]):
        return 0.0
    typical = float(np.median(lengths))
    if np.ptp(lengths) > typical / contents.projections.shape[2]:
        contents.warnings.append(
            f"{name} changes from {lengths.min():g} to {lengths.max():g} mm, but {typical:g} is "
            "used for all views; `vectors=` can give each its own"
        )
    return typical


def _read_shifts(file: Txrm, contents: ScanContents) -> None:
    shifts = np.zeros((len(contents.projections), 2))
    for column, axis in enumerate("XY"):
        name = f"Alignment/{axis}-Shifts"
        if len(moves := _per_view(file, name, contents.projections, is_needed=True)):
            # The file says how to move each frame back, and we say where it lies.
            shifts[:, column] = -moves
    if shifts.any():
        contents.set("shifts", shifts, "Alignment/X-Shifts and Y-Shifts")


def _read_flats(file: Txrm, contents: ScanContents) -> None:
    folder = "MultiReferenceData"
    numbered = (f"{folder}/Image{number}" for number in itertools.count(1))
    if not (names := list(itertools.takewhile(file.size, numbered))):
        folder, names = "ReferenceData", ["ReferenceData/Image"]
    if not (size := file.size(names[0])):
        return
    _, rows, columns = contents.projections.shape
    code = file.integer(f"{folder}/DataType", f"{folder}/ImageInfo/DataType")
    # Older files do not state the type.
    stored = file.type_of(code or (5 if size == 2 * rows * columns else 10))
    if size != rows * columns * stored.itemsize:
        contents.warnings.append(
            f"the flats in {folder} are not {rows} x {columns}, so they have another binning than "
            "the views, and are not used; give others with `flats=`"
        )
        return
    flats = Stack(file.layout(names, (len(names), rows, columns), stored, f"{file.name}::{folder}"))
    for name in (f"{folder}/ImageInfo/ExpTimes", f"{folder}/ExpTime"):
        times = file.floats(name, len(names))
        if len(times) in (1, len(names)) and ((times > 0) & (times < np.inf)).all():
            flats.lighting[TIME] = np.broadcast_to(times, len(names))
    contents.flats = (flats,)


def _check_kind(file: Txrm, contents: ScanContents) -> None:
    if mode := file.integer("ImageInfo/AcquisitionMode"):
        contents.refusal = f"{file.name} does not hold projections: its AcquisitionMode is {mode}"
    if file.integer("ImageInfo/OriginalDataRefCorrected") and contents.flats:
        contents.warnings.append(
            "the file says that its frames were already divided by their flat; "
            'if so, give `values="transmission"`'
        )
