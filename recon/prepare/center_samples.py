"""For each kind of path, a sinogram in which opposite rays are equal, to find the axis in."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gdsbatch import to_numpy
from gdsbatch.toolkit import Array, device_of
from recon.geometry.orbit import Orbit
from recon.geometry.passes import typical_step
from recon.geometry.weights import coverage, is_full_turn
from recon.prepare.preparation import Preparation
from recon.prepare.unshifted import Unshifted
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection
from recon.settings.messages import Messages

# A profile's slopes are taken over twice this many columns.
_SLOPE_REACH = 2


class Sinogram(NamedTuple):
    values: np.ndarray
    angles: np.ndarray
    source: float | None
    # False if it is made up, so that it has no stripes and says nothing of the sense of rotation.
    is_measured: bool = True


class Sample(NamedTuple):
    """Some views and rows, and what makes a sinogram of those rows, each (views, columns)."""

    views: slice
    rows: range
    # For those views, the columns and rows to undo first.
    shifts: np.ndarray | None
    combine: Callable[[Iterator[Array]], Sinogram]

    def preparation(self, selection: ScanSelection, loader: FrameLoader) -> Preparation:
        return Unshifted(self.shifts, selection, loader.device, (len(selection.columns) - 1) / 2)

    def read(self, selection: ScanSelection, loader: FrameLoader) -> Sinogram:
        preparation = self.preparation(selection, loader)
        # The run that follows reports bad frames and pixels, for the rows that it uses.
        preparation.calibrate(self.rows, loader, Messages(show=None))
        keys = preparation.keys(self.views, self.rows, 1)
        with closing(loader.stream(selection.projections, keys, loader.limit // 2)) as stream:
            blocks = preparation.blocks(functools.partial(next, stream), self.views, self.rows, 1)
            return self.combine(block[:, 0] for block in blocks)


def samples_of(selection: ScanSelection, orbit: Orbit) -> Iterator[Sample]:
    """A few rows to try first, and then more in case the sample misses those."""
    if orbit.heights is not None:
        yield from _of_helix(selection, orbit)
        return
    rows, every = selection.scan.rows, slice(0, len(orbit.angles))
    # Undoing a roll, a distortion or a shift takes the neighbouring rows too.
    has_row_shifts = orbit.shifts is not None and orbit.shifts[:, 1].any()
    is_resampled = selection.options.detector_roll or selection.options.distortion or has_row_shifts

    def spread(count: int) -> range:
        step = 1 if is_resampled else max(rows // count, 1)
        return range(step // 2, rows, step)

    if orbit.tilt and is_full_turn(orbit.angles):
        mirrored = functools.partial(_symmetric_profiles, orbit.angles)
        yield Sample(every, spread(64), orbit.shifts, mirrored)
    # Only in the plane of the source's path are a cone's opposite rays exactly one line.
    nearest = min(max(math.floor(orbit.center_row), 0), rows - 1)
    central = range(max(nearest - 1, 0), min(nearest + 3, rows))
    # With a tilt, opposite views are equal only when summed over all their rows.
    tried = (
        [range(rows)]
        if orbit.tilt
        else [central if orbit.source or is_resampled else spread(8), spread(64)]
    )
    for part in dict.fromkeys(tried):
        yield Sample(every, part, orbit.shifts, functools.partial(_mean, orbit, len(part)))


def _mean(orbit: Orbit, count: int, rows: Iterator[Array]) -> Sinogram:
    total = functools.reduce(lambda a, b: a.__iadd__(b), rows)
    return Sinogram(to_numpy(total) / count, orbit.angles, orbit.source)


def _symmetric_profiles(angles: np.ndarray, rows: Iterator[Array]) -> Sinogram:
    """Over a full turn, each point passes a column and its mirror image in the same row.

    So at any tilt the mean of the views is symmetric about the axis, and their spread nearly is.
    The profiles' slopes pose as the first half of a turn, and their negatives as the second.
    """
    shares, profiles = coverage(angles, 2 * np.pi).arcs[:, None], []
    shares = (shares / shares.sum()).astype(np.float32)
    for row in rows:
        device = device_of(row)
        weights = device.put(shares)
        mean = (weights * row).sum(axis=0)
        spread = device.xp.sqrt((weights * (row - mean) ** 2).sum(axis=0))
        profiles += [to_numpy(mean), to_numpy(spread)]
    padded = np.pad(profiles, ((0, 0), (2 + _SLOPE_REACH, 2 + _SLOPE_REACH)), mode="edge")
    # The median takes out stripes, each of which is its own mirror image.
    smooth = np.median(sliding_window_view(padded, 5, axis=1), axis=2)
    slopes = smooth[:, 2 * _SLOPE_REACH :] - smooth[:, : -2 * _SLOPE_REACH]
    slopes = np.tile(slopes, (math.ceil(16 / len(slopes)), 1))
    turn = np.linspace(0, 2 * np.pi, 2 * len(slopes), endpoint=False)
    return Sinogram(np.vstack([slopes, -slopes]), turn, None, is_measured=False)


def _of_helix(selection: ScanSelection, orbit: Orbit) -> Iterator[Sample]:
    """One turn at a time, from the middle of the scan outwards."""
    assert orbit.heights is not None
    rows, columns = selection.scan.rows, len(selection.columns)
    turned = np.r_[0, np.cumsum(np.abs(np.diff(np.unwrap(orbit.angles))))]
    turn = 2 * np.pi - typical_step(orbit.angles) / 2
    starts = max(turned[-1] - turn, 0) * np.array([4, 2, 6, 3, 5, 1, 7, 0, 8]) / 8
    for start in dict.fromkeys(turned.searchsorted(starts).tolist()):
        views = slice(start, int(turned.searchsorted(turned[start] + turn)))
        angles, heights = orbit.angles[views], orbit.heights[views]
        shifts = np.zeros((len(angles), 2)) if orbit.shifts is None else orbit.shifts[views]
        if orbit.tilt:
            rise = (heights - heights.mean()) * math.cos(orbit.tilt)
            spare = min(math.ceil(np.abs(rise).max()), (rows - 1) // 2)
            combine = functools.partial(_symmetric_profiles, angles)
            yield Sample(
                views, range(spare, rows - spare), shifts + np.outer(rise, (0, 1)), combine
            )
            continue
        # The line between two places of the source is measured from both, each in the row that
        # points to the other. Parallel rays pair up in any row.
        fan = np.arctan((np.arange(columns) - (columns - 1) / 2) / (orbit.source or math.inf))
        opposite = np.interp(angles[:, None] + np.pi - 2 * fan, angles, heights, period=2 * np.pi)
        places = (heights[:, None] - opposite) / (2 * np.cos(fan) ** 2) + shifts[:, 1:]
        places = np.clip(
            places + (orbit.center_row if orbit.source else (rows - 1) / 2), 0, rows - 1
        )
        spare = min(places.min(), rows - 1 - places.max())
        for reach in dict.fromkeys([min(spare, 1.5), spare]):
            read = range(math.floor(places.min() - reach), math.ceil(places.max() + reach) + 1)
            combine = functools.partial(_along, places - read.start, reach, angles, orbit.source)
            yield Sample(views, read, shifts * (1, 0) if shifts[:, 0].any() else None, combine)


def _along(
    places: np.ndarray,
    reach: float,
    angles: np.ndarray,
    source: float | None,
    rows: Iterator[Array],
) -> Sinogram:
    """The mean of the rows within `reach` of each view's and column's own place."""
    total: Array = 0
    for number, row in enumerate(rows):
        if not number:
            places = device_of(row).put(places.astype(np.float32))
        total += row * (np.float32(reach + 1) - abs(places - number)).clip(0, 1)
    return Sinogram(to_numpy(total) / np.float32(2 * reach + 1), angles, source)
