"""A scan's rotation axis, from the mean sinogram of a few rows."""

import functools
import math
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gdsbatch import InputError, to_numpy
from gdsbatch.toolkit import Device
from recon.geometry.weights import is_full_turn
from recon.prepare.center_search import CenterEstimate, best_match, find_axis
from recon.prepare.corrections.rings import remove_all
from recon.prepare.preparation import Preparation
from recon.prepare.read_limits import least_to_read, limit_to_calibrate, too_little_memory
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection
from recon.settings.messages import Messages
from recon.settings.options import CORRECTIONS, Options, specs

_SURE = 0.5
_GOOD = 0.9
# A column's mean stands out as a stripe by this fraction of the range of the means.
_STRIPE = 0.02


def locate_center(
    selection: ScanSelection, loader: FrameLoader, messages: Messages
) -> CenterEstimate:
    """The axis as a column of the file, whatever the slices, binning or corrections."""
    try:
        return _locate(_uncorrected(selection), loader, messages)
    except InputError:
        if loader.limit < (needed := limit_to_search(selection, loader.device)):
            raise too_little_memory(selection, loader, needed, "finding the centre of") from None
        raise


def limit_to_search(selection: ScanSelection, device: Device) -> int:
    """A memory limit under which `locate_center` can read."""
    preparation = Preparation(_uncorrected(selection), device, 0)
    rows = max(len(preparation.rows_read(rows)) for rows in _samples(selection))
    row = least_to_read(selection.projections, device, len(selection.views), selection)
    return max(2 * row, limit_to_calibrate(selection, device, rows))


def _uncorrected(selection: ScanSelection) -> ScanSelection:
    plain: dict[str, Any] = {name: getattr(Options, name) for name in specs(("bin", CORRECTIONS))}
    return replace(selection, options=replace(selection.options, **plain))


def _locate(selection: ScanSelection, loader: FrameLoader, messages: Messages) -> CenterEstimate:
    middle = (len(selection.columns) - 1) / 2
    best = CenterEstimate(middle, -1.0)
    for rows in dict.fromkeys(_samples(selection)):
        measured = _mean_sinogram(selection, rows, middle, loader)
        sinogram = _without_stripes(measured)
        found = find_axis(sinogram, selection.angles, selection.source)
        if sinogram is not measured:
            # Faint stripes move the axis less than their removal does.
            striped = find_axis(measured, selection.angles, selection.source)
            if abs(striped.center - found.center) < 1 and striped.confidence > found.confidence:
                found = striped
        best = max(best, found, key=lambda axis: axis.confidence)
        if best.confidence >= _GOOD:
            break
    if selection.source and is_full_turn(selection.angles):
        _check_sense(sinogram, selection, found.center, messages)
    # The roll was undone about the detector's middle, since the axis was not yet known.
    center = middle + (best.center - middle) / math.cos(
        math.radians(selection.options.detector_roll)
    )
    # Rounded here, so that the printed centre gives the same image when it is passed back.
    center = round(selection.columns.start + center, 2)
    stated = selection.scan._source.stated_center
    if stated is not None and abs(stated - center) > 1:
        say = messages.warn if best.confidence < _GOOD else messages.note
        say(f"the scanner's settings put the centre at {stated}, but the views at {center}")
    if best.confidence < _SURE:
        messages.warn(
            f"the automatic centre, {center}, is unsure (confidence {best.confidence:.2f}); "
            "look at the image, and set `center=` if edges are doubled"
        )
    return CenterEstimate(center, round(best.confidence, 3))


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


def _check_sense(
    sinogram: np.ndarray, selection: ScanSelection, near: float, messages: Messages
) -> None:
    """In a cone beam, which rays are opposite depends on the way that the sample turned."""
    ours, reverse = (
        1 - best_match(sinogram, sense * selection.angles, selection.source, near).confidence
        for sense in (1, -1)
    )
    if reverse < ours / 2:
        change = "drop" if selection.options.reverse_angles else "give"
        messages.warn(
            "opposite rays agree much better if the sample turned the other way, and the wrong "
            f"sense blurs the image: {change} `reverse_angles=True`"
        )


def _samples(selection: ScanSelection) -> list[range]:
    """A few rows to try first, and many in case the sample misses those."""
    rows = selection.scan.rows

    def spread(count: int) -> range:
        step = max(rows // count, 1)
        return range(step // 2, rows, step)

    # Only in the plane of the source's path are a cone's opposite rays exactly one line.
    nearest = min(max(math.floor(selection.center_row), 0), rows - 1)
    central = range(max(nearest - 1, 0), min(nearest + 3, rows))
    if selection.options.detector_roll:
        return [central, range(rows)]
    return [central if selection.source else spread(8), spread(64)]


def _mean_sinogram(
    selection: ScanSelection, rows: range, middle: float, loader: FrameLoader
) -> np.ndarray:
    preparation = Preparation(selection, loader.device, middle)
    # The run that follows reports bad frames and pixels, for the rows that it uses.
    preparation.calibrate(rows, loader, Messages(show=None))
    views = slice(0, len(selection.views))
    keys = preparation.keys(views, rows, 1)
    with closing(loader.stream(selection.projections, keys, loader.limit // 2)) as stream:
        blocks = preparation.blocks(functools.partial(next, stream), views, rows, 1)
        total = functools.reduce(lambda a, b: a.__iadd__(b), blocks)
    return to_numpy(total[:, 0]) / len(rows)
