"""What the pipeline and the planner ask of an algorithm."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from gdsbatch.toolkit import Array, Device
from recon.algorithms.filter import Method, RowFilter
from recon.geometry.geometry import Geometry

__all__ = ["Algorithm", "Method", "Sizes"]


class Sizes(NamedTuple):
    """The most views and rows in one block, and the most rows that any one slab needs."""

    views: int
    block: int
    band: int


class Algorithm(ABC):
    """Making one allocates nothing. After `allocate`, blocks are added in the order of their rows,
    and a slab can be projected as soon as its last row is in.
    """

    name: str
    # The most rows in a block that it can use.
    largest_block: int

    def __init__(self, geometry: Geometry, device: Device, method: Method) -> None:
        self.geometry, self.device = geometry, device
        self.filter = RowFilter(geometry, device, method)

    @abstractmethod
    def memory(self, sizes: Sizes) -> int:
        """The most bytes held on the device, temporaries included."""

    def allocate(self, sizes: Sizes) -> None:
        self.filter.allocate(sizes.views, sizes.block)

    @abstractmethod
    def add(self, block: Array, views: slice, rows: range) -> None:
        """Filter a block of attenuation, which may be overwritten."""

    @abstractmethod
    def project(self, slices: range, views: slice, out: Array) -> None:
        """Back-project into `out`. Views that do not start at 0 add to what is there."""
