"""The condition that a view lies between its neighbours. It fixes jitter, but hardly drift.

It uses the finest detail, where the sinograms use only the coarse.
"""

import math
from typing import NamedTuple

import numpy as np

from gdsbatch import to_numpy
from gdsbatch.toolkit import Array, device_of
from recon.prepare.alignment.equations import PARTS, Equations
from recon.prepare.alignment.views import Straight

# Views further apart than this say nothing of each other's position.
WIDEST_STEP = math.radians(10)


class Match(NamedTuple):
    """For each of some views, how it differs from what was expected of it."""

    # The displacement, across and down, that explains most of the difference, if it is small.
    offsets: np.ndarray
    # The offsets' inverse covariance, as (views, 2, 2).
    precision: np.ndarray
    # The share of the difference that the offsets leave.
    left: np.ndarray
    # How alike the slopes are, from -1 to 1.
    likeness: np.ndarray


def match(seen: Array, expected: Array, grid: Straight) -> Match:
    """Compare views that have the rows and columns of `grid`, where all of its views overlap."""
    xp, views = device_of(seen).xp, grid.views
    rows = _within(views.rows, grid.along, 1.5 * grid.blur[0])
    columns = _within(views.columns, grid.across, 1.5 * grid.blur[1])
    images = []
    for each in (seen, expected):
        down = xp.gradient(each, axis=1) if grid.has_height else xp.zeros_like(each)
        images += [xp.gradient(each, axis=2) / views.column_step, down / views.row_step]
    terms = xp.stack([each[:, rows, columns] for each in (*images, seen - expected)], axis=1)
    terms = terms.reshape(len(seen), 5, -1)
    # The beam's brightness may flicker.
    terms -= terms.mean(axis=2, keepdims=True)
    sums = to_numpy(terms @ terms.transpose(0, 2, 1)).astype(float)
    own, crossed, total = sums[:, :2, :2] + sums[:, 2:4, 2:4], sums[:, :2, 2:4], sums[:, 4, 4]
    size = np.trace(own, axis1=1, axis2=2) + 1e-30
    normal = (own + crossed + crossed.transpose(0, 2, 1)) / 4
    pull = (sums[:, :2, 4] + sums[:, 2:4, 4]) / 2
    # The added term holds still a direction in which the views have no detail.
    damped = normal + 1e-3 * size[:, None, None] * np.eye(2)
    offsets = -np.linalg.solve(damped, pull[..., None])[..., 0]
    left = np.maximum(total + (offsets * pull).sum(axis=1), 1e-6 * size) + 1e-30
    # A blurred view has fewer independent samples than pixels.
    down, across = 3 * np.array(grid.blur) / (views.row_step, views.column_step)
    independent = terms.shape[2] / across / min(down, rows.stop - rows.start)
    precision = normal * (max(independent - 3, 0) / left)[:, None, None]
    likeness = 2 * np.trace(crossed, axis1=1, axis2=2) / size
    return Match(offsets, precision, left / (total + 1e-30), likeness)


def _within(places: np.ndarray, ends: np.ndarray, margin: float) -> slice:
    margin = min(margin, np.ptp(ends) / 4)
    start, stop = places.searchsorted([ends[0] + margin, ends[1] - margin]).tolist()
    start = min(start, len(places) - 1)
    return slice(start, max(stop, start + 1))


def match_triples(straight: Straight, triples: np.ndarray) -> tuple[Match, np.ndarray]:
    """Compare the middle view of each triple with the other two. Also returns their two gaps."""
    views, put = straight.views, device_of(straight.views.values).put
    before, middle, after = (views.values[put(np.ascontiguousarray(each))] for each in triples.T)
    gaps = np.abs(np.diff(np.unwrap(views.angles[triples]))) + 1e-9
    share = put((gaps[:, 0] / gaps.sum(axis=1)).astype(np.float32))[:, None, None]
    return match(middle, before + (after - before) * share, straight), gaps


def neighbour_equations(straight: Straight) -> Equations:
    count = len(straight.views)
    order, result = np.argsort(straight.views.angles % (2 * np.pi)), Equations.empty(count)
    triples = np.stack([np.roll(order, n) for n in (1, 0, -1)], axis=1)
    found, gaps = match_triples(straight, triples)
    shares = np.c_[-gaps[:, 1], gaps.sum(axis=1), -gaps[:, 0]] / gaps.sum(axis=1, keepdims=True)
    bend = np.zeros((count, count))
    bend[np.arange(count)[:, None], triples] = shares
    result.strengths[:] = 1
    # Views that share little would only match their noise.
    weights = (gaps.max(axis=1) < WIDEST_STEP) * np.clip(2 * found.likeness - 0.6, 0, 1) / 2
    for axis in (0, 1):
        own = slice(axis * count, (axis + 1) * count)
        weighted = bend.T * weights * found.precision[:, axis, axis]
        result.curvature[own, own] = weighted @ bend
        result.gradients[:, own] = -weighted @ found.offsets[:, axis] / PARTS
    return result
