"""A scan's rotation axis, from a sinogram of a few rows."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gdsbatch import InputError
from recon.geometry.weights import coverage, is_full_turn
from recon.prepare.center_samples import Sinogram, samples_of
from recon.prepare.center_search import CenterEstimate, best_match, find_axis
from recon.prepare.corrections.rings import remove_all
from recon.prepare.read_limits import least_to_read, limit_to_calibrate, too_little_memory
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection
from recon.scans.trajectory import trajectory_of
from recon.settings.messages import Messages
from recon.settings.options import CORRECTIONS, Options, specs

_SURE = 0.5
_GOOD = 0.9
# A column's mean stands out as a stripe by this fraction of the range of the means.
_STRIPE = 0.02
# With this arc, enough rays are measured twice to test a sense of rotation that is only assumed.
_ARC_FOR_SENSE = np.radians(270)


def locate_center(
    selection: ScanSelection, loader: FrameLoader, messages: Messages
) -> CenterEstimate:
    """The axis as a column of the file, whatever the slices, binning or corrections.

    Only a distortion is corrected first, since it moves the axis.
    """
    try:
        return _locate(_uncorrected(selection), loader, messages)
    except InputError:
        if loader.limit < (needed := limit_to_search(selection, loader)):
            raise too_little_memory(selection, loader, needed, "finding the centre of") from None
        raise


def limit_to_search(selection: ScanSelection, loader: FrameLoader) -> int:
    """A memory limit under which `locate_center` can read."""
    selection, device = _uncorrected(selection), loader.device
    samples = samples_of(selection, trajectory_of(selection).orbit)
    rows = max(len(each.preparation(selection, loader).rows_read(each.rows)) for each in samples)
    row = least_to_read(selection.projections, device, len(selection.views), selection)
    return max(2 * row, limit_to_calibrate(selection, device, rows))


def check_assumed_sense(
    selection: ScanSelection, center: float, loader: FrameLoader, messages: Messages
) -> None:
    """With a given centre, test the sense of rotation only if the scan's files do not state it."""
    if not selection.scan._source.is_sense_assumed or not _shows_sense(selection):
        return
    trajectory = trajectory_of(selection)
    if trajectory.center is None and trajectory.orbit.is_circle:
        sinogram = sample_for_sense(selection, loader)
        _check_sense(sinogram, selection, center - selection.columns.start, messages)


def sample_for_sense(selection: ScanSelection, loader: FrameLoader) -> Sinogram:
    """The sinogram of a circle's central rows, without its stripes."""
    selection = _uncorrected(selection)
    sinogram = next(samples_of(selection, trajectory_of(selection).orbit)).read(selection, loader)
    return sinogram._replace(values=_without_stripes(sinogram.values))


def _uncorrected(selection: ScanSelection) -> ScanSelection:
    names = specs(("bin", CORRECTIONS)).keys() - {"distortion"}
    plain: dict[str, Any] = {name: getattr(Options, name) for name in names}
    return replace(selection, options=replace(selection.options, **plain))


def _locate(selection: ScanSelection, loader: FrameLoader, messages: Messages) -> CenterEstimate:
    trajectory, middle = trajectory_of(selection), (len(selection.columns) - 1) / 2
    if trajectory.center is not None:
        return CenterEstimate(trajectory.center, 1.0)
    best = CenterEstimate(middle, -1.0)
    for sample in samples_of(selection, trajectory.orbit):
        sinogram = sample.read(selection, loader)
        found = _axis_of(sinogram)
        best = max(best, found, key=lambda axis: axis.confidence)
        if best.confidence >= (_GOOD if sinogram.is_measured else _SURE):
            break
    if trajectory.orbit.is_circle and _shows_sense(selection):
        _check_sense(sinogram, selection, found.center, messages)
    # The roll was undone about the detector's middle, since the axis was not yet known.
    center = middle + (best.center - middle) / math.cos(math.radians(trajectory.roll))
    # Rounded here, so that the printed centre gives the same image when it is passed back.
    found = CenterEstimate(round(selection.columns.start + center, 2), round(best.confidence, 3))
    return _against_stated(found, selection.scan._source.stated_center_near(found.center), messages)


def _axis_of(sinogram: Sinogram) -> CenterEstimate:
    measured, angles, source, is_measured = sinogram
    values = _without_stripes(measured) if is_measured else measured
    found = find_axis(values, angles, source)
    if values is not measured:
        # Faint stripes move the axis less than their removal does.
        striped = find_axis(measured, angles, source)
        if abs(striped.center - found.center) < 1 and striped.confidence > found.confidence:
            return striped
    return found


def _against_stated(
    found: CenterEstimate, stated: float | None, messages: Messages
) -> CenterEstimate:
    """The views decide, unless they are unsure and the scan's file states a centre."""
    center, confidence = found
    if confidence < _SURE:
        instead = "" if stated is None else f", so the {stated:g} in the scan's file is used"
        messages.warn(
            f"the automatic centre, {center}, is unsure (confidence {confidence:.2f}){instead}; "
            "look at the image, and set `center=` if edges are doubled"
        )
        return found if stated is None else found._replace(center=stated)
    if stated is not None and abs(stated - center) > 1:
        say = messages.warn if confidence < _GOOD or abs(stated - center) > 2 else messages.note
        say(
            f"the scan's file puts the centre at {stated}, but the views at {center}, which is used"
        )
    return found


def _without_stripes(sinogram: np.ndarray) -> np.ndarray:
    """Remove stripes if there are any. Each is its own mirror image, so it attracts the search."""
    means = sinogram.mean(axis=0)
    if len(means) < 5:
        return sinogram
    spikes = np.abs(means[2:-2] - np.median(sliding_window_view(means, 5), axis=1))
    noise = np.median(np.abs(np.diff(sinogram, axis=0))) / math.sqrt(len(sinogram))
    if spikes.max() <= max(_STRIPE * np.ptp(means), 8 * noise):
        return sinogram
    return remove_all(sinogram[:, None].copy(), Options.ring_size, Options.ring_snr)[:, 0]


def _shows_sense(selection: ScanSelection) -> bool:
    """In a cone beam, which rays are opposite depends on the way that the sample turned."""
    if selection.source and selection.scan._source.is_sense_assumed:
        return coverage(selection.angles, 2 * np.pi).length >= _ARC_FOR_SENSE
    return bool(selection.source) and is_full_turn(selection.angles)


def _check_sense(
    sinogram: Sinogram, selection: ScanSelection, near: float, messages: Messages
) -> None:
    values = _without_stripes(sinogram.values)
    ours, reverse = (
        1 - best_match(values, sense * sinogram.angles, sinogram.source, near).confidence
        for sense in (1, -1)
    )
    if reverse < ours / 2:
        change = "drop" if selection.options.reverse_angles else "give"
        messages.warn(
            "opposite rays agree much better if the sample turned the other way, and the wrong "
            f"sense blurs the image: {change} `reverse_angles=True`"
        )
