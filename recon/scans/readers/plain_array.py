"""A file that holds only an array: multi-page TIFF, `.npy`, MRC or headerless raw."""

from gdsbatch.toolkit import open_layout
from recon.scans.contents import ScanContents, ScanLocation
from recon.scans.stacks import Stack


def sniff(location: ScanLocation) -> bool:
    """This is the last reader. It accepts everything, and `open_layout` says what is wrong."""
    return True


def read(location: ScanLocation) -> ScanContents:
    layout = open_layout(location.path, location.dataset, location.raw)
    return ScanContents(Stack(layout), location.path)
