"""What `recon.Projector` and the solvers ask of a forward projector and its transpose."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from gdsbatch.toolkit import Array, Device
from recon.geometry.geometry import Geometry


class Part(NamedTuple):
    """A slab of the volume and a block of the data. Together they pick a block of the matrix."""

    slices: range
    views: range
    rows: range


class Pair(ABC):
    """A matrix from attenuation coefficients to line integrals, applied one `Part` at a time.

    A slab is (slices, y, x) over the grid's region, and a block is (views, rows, columns). Both are
    contiguous float32 arrays on the pair's device, which must be the current one.

    An entry of the matrix does not depend on the part. So the projections of slabs add up to that
    of the volume, and the transposes of blocks add up to that of the data.
    """

    # Slabs are fastest when their thickness is a multiple of this many slices.
    tile_depth: int
    # A smaller sum of a row or a column, in pixels, cannot be told from the method's own error.
    least_sum: float
    # Whether it holds on to its scratch memory between calls.
    keeps_scratch = False

    def __init__(self, geometry: Geometry, device: Device) -> None:
        self.geometry, self.device = geometry, device

    @abstractmethod
    def part(self, slices: range, among: range) -> Part:
        """The slab with those of these views, and the rows, that its shadow may fall on.

        The methods below also take a part with more rows than this.
        """

    @abstractmethod
    def scratch_bytes(self, part: Part) -> int:
        """The most bytes held on the device for this part, beside the slab and the block."""

    @abstractmethod
    def forward(self, slab: Array, part: Part, out: Array) -> None:
        """Overwrite the block `out` with the slab's projections."""

    @abstractmethod
    def adjoint(self, block: Array, part: Part, out: Array) -> None:
        """Overwrite the slab `out` with the transpose of `forward`, applied to the block."""
