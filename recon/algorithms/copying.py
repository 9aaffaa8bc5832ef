"""The last stage of an export, which takes the place of filtering and back-projection."""

from gdsbatch import InputError
from gdsbatch.toolkit import Array, Device
from recon.algorithms.base import Algorithm, Sizes

# Beyond this attenuation, of either sign, a transmission would be read back as a bad pixel.
_MOST_ATTENUATION = 69.0


class Copy(Algorithm):
    """Each block becomes one slab, whose slices are views or, with `by_rows`, sinograms."""

    name, largest_block, tile_depth = "export", 256, 1

    def __init__(self, device: Device, by_rows: bool, as_transmission: bool) -> None:
        self.device, self._by_rows, self._as_transmission = device, by_rows, as_transmission
        self._block: Array = None

    def memory(self, sizes: Sizes) -> int:
        return 0

    def allocate(self, sizes: Sizes) -> None:
        """It holds only the block that it was given."""

    def add(self, block: Array, views: slice, rows: range) -> None:
        self._block = block

    def begin(self, out: Array) -> None:
        """`project` fills all of it."""

    def project(self, slices: range, views: slice, out: Array) -> None:
        xp, block, self._block = self.device.xp, self._block, None
        planes = block.swapaxes(0, 1) if self._by_rows else block
        if not self._as_transmission:
            out[...] = planes
            return
        xp.negative(planes, out=out)
        if (most := float(xp.abs(block, out=block).max())) > _MOST_ATTENUATION:
            raise InputError(
                f"an attenuation of {most:.4g} has no transmission that float32 can hold; "
                'give `stage="attenuation"`'
            )
        xp.exp(out, out=out)
