"""The coalescer: many small requests in, few large aligned transfers out. It does no I/O.

Requests are sorted, merged across gaps that are cheaper to read than to skip, widened to whole
blocks, and packed into batches that each fit one staging buffer. Bytes that are neighbours in the
file stay neighbours in the buffer, so a request may span several transfers of its batch.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gdsbatch.runtime.sizes import BLOCK, round_down, round_up
from gdsbatch.transport.transfers import Transfers, repeat_counted


@dataclass(frozen=True)
class Limits:
    """Sizes in bytes: the largest `gap` to read through, the largest `transfer`, and a buffer."""

    gap: int
    transfer: int
    staging: int
    alignment: int = BLOCK

    def __post_init__(self) -> None:
        if self.transfer < self.alignment or self.staging < 2 * self.alignment or self.gap < 0:
            raise ValueError(f"no plan can meet {self}")

    @property
    def request(self) -> int:
        """The largest request that fits a batch whole, however it is aligned."""
        return round_down(self.staging, self.alignment) - self.alignment


class Requests(NamedTuple):
    """Byte ranges of numbered files, in any order. They may overlap."""

    file: np.ndarray
    offset: np.ndarray
    size: np.ndarray


class Parts(NamedTuple):
    """Where requests lie in a buffer: `size` bytes at `staged` are from byte `skip` of `request`.

    A request is in several parts only when it is larger than `Limits.request`.
    """

    request: np.ndarray
    skip: np.ndarray
    size: np.ndarray
    staged: np.ndarray


@dataclass(frozen=True)
class ReadPlan:
    transfers: Transfers
    parts: Parts
    # Batch b has the transfers and the parts from edges[b] to edges[b + 1].
    transfer_edges: np.ndarray
    part_edges: np.ndarray

    @property
    def batches(self) -> int:
        return len(self.part_edges) - 1

    def batch(self, index: int) -> tuple[Transfers, Parts]:
        transfers = slice(*self.transfer_edges[index : index + 2])
        parts = slice(*self.part_edges[index : index + 2])
        return self.transfers.rows(transfers), Parts(*(column[parts] for column in self.parts))


def split(sizes: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut lengths into parts of 1 to `most`. Returns each part's owner, start and length."""
    if sizes.size and sizes.min() > 0 and sizes.max() <= most:
        return np.arange(len(sizes)), np.zeros_like(sizes), sizes
    owner, rank = repeat_counted(-(-sizes // most))
    return owner, rank * most, np.minimum(sizes[owner] - rank * most, most)


def coalesce(requests: Requests, limits: Limits, excluded: Requests | None = None) -> ReadPlan:
    """Plan the transfers that deliver `requests`.

    Transfers are never merged across a gap in which an `excluded` range begins. Another plan will
    read those bytes, so merging would read them twice.
    """
    owner, skip, size = split(requests.size, limits.request)
    if not len(owner):
        edges = np.zeros(1, np.int64)
        return ReadPlan(Transfers(*[owner] * 5), Parts(*[owner] * 4), edges, edges)

    # Give each file its own range of one address space, too far apart to merge, so one sort orders
    # all.
    reach = int((requests.offset + requests.size).max())
    pitch = round_up(reach + limits.gap + 2 * limits.alignment, limits.alignment)
    start = (requests.file * pitch + requests.offset)[owner] + skip
    order = np.argsort(start)
    start, size = start[order], size[order]
    end = np.maximum.accumulate(start + size)
    low, high = round_down(start, limits.alignment), round_up(end, limits.alignment)

    skipped = np.concatenate([low[:1], low[1:] - high[:-1]])
    begins_run = skipped > limits.gap
    if excluded is not None:
        barriers = np.sort((excluded.file * pitch + excluded.offset)[excluded.offset < reach])
        gaps = np.flatnonzero((skipped[1:] > 0) & ~begins_run[1:]) + 1
        begins_run[gaps] = barriers.searchsorted(start[gaps]) > barriers.searchsorted(end[gaps - 1])
    begins_run[0] = True

    # With the skipped gaps removed, a batch is a contiguous range of at most `staging` bytes.
    closed = np.cumsum(skipped * begins_run)
    packed_low = low - closed
    part_edges = fill_batches(packed_low, high - closed, limits.staging)
    base = np.repeat(packed_low[part_edges[:-1]], np.diff(part_edges))
    parts = Parts(owner[order], skip[order], size, start - closed - base)

    begins_run[part_edges[:-1]] = True
    first = np.flatnonzero(begins_run)
    last = np.append(first[1:], len(start)) - 1
    largest = round_down(limits.transfer, limits.alignment)
    run, into, length = split(high[last] - low[first], largest)
    first, last = first[run], last[run]
    position = low[first] + into
    transfers = Transfers(
        file=position // pitch,
        offset=position % pitch,
        size=length,
        needed=np.minimum(end[last] - position, length),
        staged=packed_low[first] - base[first] + into,
    )
    return ReadPlan(transfers, parts, np.searchsorted(first, part_edges), part_edges)


def fill_batches(low: np.ndarray, high: np.ndarray, staging: int) -> np.ndarray:
    """Group sorted ranges so that each group spans at most `staging`. Returns the boundaries."""
    edges = [0]
    while edges[-1] < len(low):
        edges.append(int(high.searchsorted(low[edges[-1]] + staging, side="right")))
    return np.array(edges)
