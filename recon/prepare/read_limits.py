"""The memory that reading frames takes, and the refusal when the limit is lower."""

from gdsbatch import InputError
from gdsbatch.toolkit import Device, limit_to_read, limit_too_small
from recon.scans.loading import FrameLoader
from recon.scans.selection import ScanSelection
from recon.scans.stacks import Stack


def least_to_read(stack: Stack, device: Device, lines: int, selection: ScanSelection) -> int:
    """The limit that a stream needs, to read this many detector rows of a stack at once."""
    nbytes = lines * len(selection.read_columns) * stack.dtype.itemsize
    return limit_to_read(stack.layout, device, nbytes) if stack.layout else 0


def limit_to_calibrate(selection: ScanSelection, device: Device, rows: int) -> int:
    """Flats and darks are read a frame at a time, within a quarter of the limit."""
    stacks = *selection.flats, *selection.darks
    return 4 * max((least_to_read(each, device, rows, selection) for each in stacks), default=0)


def too_little_memory(
    selection: ScanSelection, loader: FrameLoader, needed: int, task: str, limit: int | None = None
) -> InputError:
    """The refusal in terms of the user's limit, of which the loader may have only a share."""
    scale = max((selection.options.memory_limit or 0) / loader.limit, 1)
    shown = round((limit or loader.limit) * scale)
    return limit_too_small(shown, needed * scale + 2, f"{task} {selection.name}")
