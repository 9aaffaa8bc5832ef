"""The corrections that a job's options ask for, as stages, in their order."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import Array, Device
from recon.prepare.corrections.beam_hardening import linearise
from recon.prepare.corrections.flat_field import to_attenuation, to_transmission
from recon.prepare.corrections.paganin import Paganin, filter_length
from recon.prepare.corrections.resample import average_rows, roll_margin, unroll
from recon.prepare.corrections.undistort import Undistorter
from recon.prepare.corrections.zingers import remove_zingers
from recon.prepare.ring_stage import Report, ring_stage
from recon.prepare.row_stream import Stage
from recon.scans.lens import distortion_of
from recon.scans.selection import ScanSelection


def _by_row(function: Callable[..., Array], *arguments: Any, scratch: int = 0) -> Stage:
    return Stage(lambda block, *_: function(block, *arguments), 0, scratch)


def before_binning(selection: ScanSelection) -> list[Stage]:
    """The stages that run on unbinned rows. They return the kind of value that the scan holds.

    They take the selection's `source_columns`, and return its `columns`.
    """
    return [*_zinger_removal(selection), *_undistortion(selection)]


def _zinger_removal(selection: ScanSelection) -> list[Stage]:
    if not (fraction := selection.options.zingers):
        return []
    stage = Stage(functools.partial(remove_zingers, fraction=fraction), 1, 1)
    if selection.options.values != "attenuation":
        return [stage]
    return [_by_row(to_transmission), stage, _by_row(to_attenuation)]


def _undistortion(selection: ScanSelection) -> list[Stage]:
    if not (distortion := distortion_of(selection.projections, selection.options)):
        return []
    undistort = Undistorter(distortion, selection.source_columns, selection.columns)
    return [Stage(undistort, distortion.row_margin(selection.columns), 1)]


def needs_transmission(selection: ScanSelection) -> bool:
    """Whether the options ask for anything between the flats and the logarithm."""
    options = selection.options
    mixes_pixels = options.zingers or options.distortion or options.bin > 1
    return bool(selection.air or mixes_pixels or options.phase == "paganin")


def up_to_attenuation(
    selection: ScanSelection, device: Device, steps: list[Stage], is_attenuation: bool
) -> list[Stage]:
    """`steps` are the user's own, for transmission. `is_attenuation` says what the blocks hold."""
    options = selection.options
    stages = [*(_phase_retrieval(selection, device) if options.phase == "paganin" else ()), *steps]
    if not is_attenuation:
        stages.append(_by_row(to_attenuation))
    elif stages:
        stages = [_by_row(to_transmission), *stages, _by_row(to_attenuation)]
    return stages


def on_attenuation(selection: ScanSelection, center: float, report: Report) -> list[Stage]:
    """`center` is a binned column, and `report` is told of rows where the sample may be harmed."""
    options = selection.options
    stages = [] if options.rings == "none" else [ring_stage(selection, center, report)]
    if options.beam_hardening:
        stages.append(_by_row(linearise, options.beam_hardening, scratch=1))
    return stages


def _phase_retrieval(selection: ScanSelection, device: Device) -> list[Stage]:
    options, scan = selection.options, selection.scan
    distance, magnification = options.propagation_distance, 1.0
    if scan.source_to_axis and scan.source_to_detector:
        distance = distance or scan.source_to_detector - scan.source_to_axis
        magnification = scan.source_to_detector / scan.source_to_axis
    if not (options.energy and distance and options.delta_beta and selection.pixel):
        needed = {
            "`energy=`": options.energy,
            "`propagation_distance=`": distance,
            "`delta_beta=`": options.delta_beta,
            "`pixel_size=`": selection.pixel,
        }
        missing = " and ".join(flag for flag, value in needed.items() if not value)
        raise InputError(f'`phase="paganin"` needs {missing}')
    # A cone beam's fringes are those of a parallel beam over a shorter distance, magnified.
    length = filter_length(options.energy, distance / magnification, options.delta_beta)
    pixels, columns = length / (selection.pixel * options.bin), selection.binned_shape[1]
    if pixels > columns:
        raise InputError(
            f"Paganin's filter would be {pixels:.0f} pixels long, on a detector of {columns}; "
            "check the units of `pixel_size=`, `propagation_distance=` and `energy=`"
        )
    paganin = Paganin(device, columns, pixels)
    # An odd view is paired with zeros.
    width = paganin.width / columns * (1 + 1 / len(selection.views))
    return [
        Stage(paganin.transform, 0, 4, width),
        Stage(paganin.retrieve, paganin.margin, 0, width, paganin.table_bytes),
    ]


def straightening(selection: ScanSelection, center: float, taps: np.ndarray | None) -> list[Stage]:
    """`center` is a binned column, and `taps` averages rows for coarse voxels."""
    stages, rows = [], selection.binned_shape[0]
    if roll := math.radians(selection.options.detector_roll):
        if rows == 1:
            raise InputError("`detector_roll=` needs more than one row")
        pivot = (selection.center_row + 0.5) / selection.row_bin - 0.5, center
        margin = roll_margin(selection.binned_shape, pivot, roll)
        stages.append(Stage(functools.partial(unroll, pivot=pivot, roll=roll), margin, 2))
    if taps is not None and len(taps) > 1 and rows > 1:
        stages.append(Stage(functools.partial(average_rows, taps=taps), len(taps) // 2, 2))
    return stages
