"""The orders in which a job can pass through its views, rows and slabs.

By rows, one sweep holds all views of a moving band of rows. By views, each group of views is added
to all the slabs that it sees, which stay in memory as long as a helix needs them. Both read each
pixel once. Slab by slab takes the least memory, and reads again what slabs share.
"""

from typing import NamedTuple

import numpy as np

from recon.geometry.geometry import Geometry
from recon.prepare.row_stream import cut


class Sweep(NamedTuple):
    """One pass of some views' rows through the stages, and the slabs that it adds to."""

    views: slice
    rows: range
    slabs: list[range]
    # How many of those slabs, from the first on, are then complete.
    finished: int


def _sweep(geometry: Geometry, slabs: list[range], finished: int, among: range | None) -> Sweep:
    views, rows = geometry.needs(range(slabs[0].start, slabs[-1].stop), among)
    return Sweep(slice(views.start, views.stop), rows, slabs, finished)


def by_rows(geometry: Geometry, spans: list[list[range]]) -> list[Sweep]:
    """`spans` has the slabs of each run of consecutive slices."""
    return [_sweep(geometry, slabs, len(slabs), None) for slabs in spans]


def slab_by_slab(geometry: Geometry, slabs: list[range], group: int) -> list[Sweep]:
    sweeps = []
    for slab in slabs:
        parts = (
            _sweep(geometry, [slab], 0, views) for views in cut(geometry.needs(slab).views, group)
        )
        *earlier, last = (part for part in parts if part.rows)
        sweeps += [*earlier, last._replace(finished=1)]
    return sweeps


def by_views(geometry: Geometry, slabs: list[range], group: int) -> list[Sweep]:
    starts, lowest, beyond = _open_slabs(geometry, slabs, group)
    views, next_lowest = range(len(geometry.path)), [*lowest[1:], len(slabs)]
    return [
        _sweep(geometry, slabs[low:stop], done - low, views[start : start + group])
        for start, low, stop, done in zip(starts, lowest, beyond, next_lowest, strict=True)
    ]


def most_open(geometry: Geometry, slabs: list[range], group: int) -> int:
    """The most slabs that `by_views` holds at once."""
    _, lowest, beyond = _open_slabs(geometry, slabs, group)
    return int(np.subtract(beyond, lowest).max())


def _open_slabs(geometry: Geometry, slabs: list[range], group: int) -> list[list[int]]:
    """The groups' first views, and the lowest open slab and the one past the highest at each.

    The groups are in the order of their lowest slab, so slabs begin and end in their own order,
    whichever way the sample travels.
    """
    first, stop = geometry.slices_seen
    slab_starts, slab_stops = np.array([(slab.start, slab.stop) for slab in slabs]).T
    lowest, beyond = slab_stops.searchsorted(first, "right"), slab_starts.searchsorted(stop)
    sees = lowest < beyond
    starts = np.arange(0, len(first), group)
    lowest = np.minimum.reduceat(np.where(sees, lowest, len(slabs)), starts)
    beyond = np.maximum.reduceat(beyond * sees, starts)
    order = np.lexsort((beyond, lowest))[: np.count_nonzero(beyond)]
    return [
        each.tolist()
        for each in (starts[order], lowest[order], np.maximum.accumulate(beyond[order]))
    ]
