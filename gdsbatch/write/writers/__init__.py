"""Writers, which attach to an output that has been laid out and put slices in their places."""

from gdsbatch.formats.volumes.base import SliceMap
from gdsbatch.runtime.device import Device
from gdsbatch.write.writers.base import Share, Writer
from gdsbatch.write.writers.compressing import CompressingWriter
from gdsbatch.write.writers.plain import PlainWriter


def attach(
    places: SliceMap, device: Device, engine: str, staging: int, share: Share | None = None
) -> Writer:
    """A writer that holds at most `staging` bytes, if that is `least_staging` or more."""
    if places.is_compressed:
        return CompressingWriter(places, staging, share)
    return PlainWriter(places, device, engine, staging, share)
