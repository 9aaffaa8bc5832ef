"""What the pipeline and the planner ask of an algorithm."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from gdsbatch.toolkit import Array, Device
from recon.algorithms.filter import FilterSettings, RowFilter
from recon.geometry.geometry import Geometry


class Sizes(NamedTuple):
    """The most views and rows in one block, the most rows that a slab needs, and its slices."""

    views: int
    block: int
    band: int
    slab: int


class Algorithm(ABC):
    """Turns blocks of detector rows into slabs of the volume.

    Creating one allocates nothing, so the planner can ask it for `memory`. After `allocate`, blocks
    are added in the order of their rows, and a slab can be projected once its last row is in.
    """

    name: str
    # The most rows in a block that it can use.
    largest_block: int
    # Slabs are fastest when they begin and end at multiples of this many slices.
    tile_depth: int

    def __init__(self, geometry: Geometry, device: Device, settings: FilterSettings) -> None:
        self.geometry, self.device = geometry, device
        self.filter = RowFilter(geometry, device, settings)

    @abstractmethod
    def memory(self, sizes: Sizes) -> int:
        """The most bytes held on the device, temporaries included."""

    def allocate(self, sizes: Sizes) -> None:
        self.filter.allocate(sizes.views, sizes.block)

    def restart(self) -> None:  # noqa: B027
        """Forget the blocks so far, to serve another scan of the same geometry."""

    @abstractmethod
    def add(self, block: Array, views: slice, rows: range) -> None:
        """Filter a block of attenuation, which may be overwritten."""

    def begin(self, out: Array) -> None:
        """Make `out` ready for a slab's first group of views."""
        if not self.geometry.slices_are_rows:
            out.fill(0)

    @abstractmethod
    def project(self, slices: range, views: slice, out: Array) -> None:
        """Back-project into `out`. A later group of views adds to what earlier ones left there."""
