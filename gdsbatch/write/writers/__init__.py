"""Writers, which put slices into an output whose files have already been created."""

from gdsbatch.formats.volumes.base import SliceMap
from gdsbatch.runtime.device import Device
from gdsbatch.write.writers.base import Share, Writer
from gdsbatch.write.writers.compressing import CompressingWriter
from gdsbatch.write.writers.plain import PlainWriter


def attach(
    places: SliceMap, device: Device, engine: str, staging: int, share: Share | None = None
) -> Writer:
    """A writer that uses at most `staging` bytes, provided that is `least_staging` or more."""
    if places.is_compressed:
        return CompressingWriter(places, device, staging, share)
    return PlainWriter(places, device, engine, staging, share)
