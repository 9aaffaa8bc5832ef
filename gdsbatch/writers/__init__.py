"""Writers, which attach to an output that has been laid out and put slices in their places."""

from gdsbatch.device import Device
from gdsbatch.outputs.base import SliceMap
from gdsbatch.writers.base import Share, Writer
from gdsbatch.writers.compressing import CompressingWriter
from gdsbatch.writers.plain import PlainWriter


def attach(
    places: SliceMap, device: Device, engine: str, staging: int, share: Share | None = None
) -> Writer:
    """A writer that holds at most `staging` bytes, if that is `least_staging` or more."""
    if places.is_compressed:
        return CompressingWriter(places, staging, share)
    return PlainWriter(places, device, engine, staging, share)
