"""The heights at which a scan passes each direction, as it turns again and again."""

import math
from typing import NamedTuple

import numpy as np

# The circle is cut into this many directions, or at least two for each view of a turn.
_FEWEST_DIRECTIONS, _MOST_DIRECTIONS = 512, 8192
# A stretch of the path ends at a gap of this many steps. Its views fade over this arc at each end.
_LARGEST_GAP, _FADE = 3.5, np.radians(30)
# Views are read, and summed in half precision, in groups that begin at multiples of this.
VIEW_GROUP = 8


class Passes(NamedTuple):
    """A pass is a height, and a strength that falls towards the ends of a stretch of the path."""

    # (directions, most passes, 2), in the order of height. Missing passes are infinitely high.
    table: np.ndarray
    # For each view, its direction's number and its pass, as (views, 3).
    own: np.ndarray
    # For each view: the arc that it stands for; a neighbour in its stretch and its group, or
    # itself; and the signed angle to that neighbour.
    arcs: np.ndarray
    neighbours: np.ndarray
    steps: np.ndarray


def typical_step(angles: np.ndarray) -> float:
    """The angle from one view to the next, leaving out repeats."""
    steps = np.abs(np.diff(np.unwrap(angles)))
    return float(np.median(steps[steps >= 0.05 * steps.mean()]))


def find_passes(angles: np.ndarray, heights: np.ndarray, jump: float) -> Passes:
    """From views in the order in which they were taken. A rise of over `jump` ends a stretch."""
    turned, step = np.unwrap(angles), typical_step(angles)
    jump = max(jump, 8 * float(np.median(np.abs(np.diff(heights)))))
    # Views that are repeated in one place form one stop, and share its arc.
    moves = (np.abs(np.diff(turned)) > 0.02 * step) | (np.abs(np.diff(heights)) > jump)
    stop = np.r_[0, np.cumsum(moves)]
    repeats = np.bincount(stop)
    stop_angles, stop_heights = (np.bincount(stop, each) / repeats for each in (turned, heights))
    ahead = np.diff(stop_angles)
    ends = (np.abs(ahead) > _LARGEST_GAP * step) | (np.abs(np.diff(stop_heights)) > jump)
    ends[1:] |= (ahead[1:] * ahead[:-1] <= 0) & ~ends[:-1]

    count = 2 ** math.ceil(math.log2(4 * np.pi / step))
    count = min(max(count, _FEWEST_DIRECTIONS), _MOST_DIRECTIONS)
    own, arcs, found = np.empty((len(repeats), 3)), np.empty(len(repeats)), []
    for stops in np.split(np.arange(len(repeats)), np.flatnonzero(ends) + 1):
        stops = stops[np.argsort(stop_angles[stops])]
        passes, nearest, arcs[stops] = _stretch(
            stop_angles[stops], stop_heights[stops], step, count
        )
        own[stops] = passes[nearest]
        found.append(passes)
    neighbours = _neighbours(turned, stop, np.r_[0, np.cumsum(ends)][stop])
    return Passes(
        _by_direction(np.concatenate(found), count),
        own[stop].astype(np.float32),
        (arcs / repeats)[stop],
        neighbours,
        turned[neighbours] - turned,
    )


def _stretch(
    angles: np.ndarray, heights: np.ndarray, step: float, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For rising angles: the passes and their directions, and each angle's pass and arc."""
    first, last = np.diff(angles)[[0, -1]] if len(angles) > 1 else (step, step)
    edges = np.r_[angles[0] - first / 2, (angles[1:] + angles[:-1]) / 2, angles[-1] + last / 2]
    width = 2 * np.pi / count
    # The allowance keeps rounding from opening a gap where a stretch closes its turn.
    lowest = math.ceil(edges[0] / width - 1e-3)
    numbers = np.arange(lowest, max(math.floor(edges[-1] / width + 1e-3), lowest) + 1)
    inside = np.minimum(numbers * width - edges[0], edges[-1] - numbers * width)
    strengths = 1e-3 + np.sin(np.pi / 2 * np.clip(inside / _FADE, 0, 1)) ** 2
    passes = np.stack([numbers % count, np.interp(numbers * width, angles, heights), strengths], 1)
    nearest = np.clip(np.rint(angles / width).astype(int) - lowest, 0, len(numbers) - 1)
    return passes, nearest, np.diff(edges)


def _by_direction(passes: np.ndarray, count: int) -> np.ndarray:
    passes = passes[np.lexsort((passes[:, 1], passes[:, 0]))]
    direction = passes[:, 0].astype(int)
    rank = np.arange(len(passes)) - direction.searchsorted(direction)
    table = np.full((count, rank.max() + 1, 2), (np.inf, 0), np.float32)
    table[direction, rank] = passes[:, 1:]
    return table


def _neighbours(turned: np.ndarray, stop: np.ndarray, stretch: np.ndarray) -> np.ndarray:
    """Views are paired within groups, so that how a job is cut into parts changes no pair."""
    views = np.arange(len(turned))
    others = np.minimum(views ^ np.arange(VIEW_GROUP)[:, None], views[-1])
    is_apart = (stretch[others] == stretch) & (stop[others] != stop)
    # The small term settles ties, and with no neighbour at all the first choice is the view itself.
    distance = np.abs(turned[others] - turned) * (1 + 0.1 * np.arange(VIEW_GROUP)[:, None])
    return others[np.where(is_apart, distance, np.inf).argmin(axis=0), views]
