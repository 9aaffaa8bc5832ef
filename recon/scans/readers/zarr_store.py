"""A Zarr array, with its flats, darks and angles where Data Exchange would have them."""

from gdsbatch import toolkit
from recon.scans.contents import ScanContents, ScanLocation, StoredAngles
from recon.scans.readers.data_exchange import open_stacks, siblings
from recon.settings.options import MOST_VIEWS


def sniff(location: ScanLocation) -> bool:
    return location.container == "zarr"


def read(location: ScanLocation) -> ScanContents:
    path, name = location.path, toolkit.find_array(location.path, location.dataset)
    contents = open_stacks(path, name, lambda sibling: (path / sibling).is_dir())
    if (theta := path / siblings(name)[2]).is_dir():
        values, attributes = toolkit.read_small(theta, 2 * MOST_VIEWS)
        contents.angles = StoredAngles(values, str(attributes.get("units", "")), str(theta))
    return contents
