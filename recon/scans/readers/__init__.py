"""The registry of readers: one module for each instrument or file format.

To support a new instrument, write a module in this folder with the two functions of `Reader`, and
add it to `READERS`, or to `SCANNERS` if it reads a settings file. `zarr_store.py` is a short
example.

Three modules here are not readers: `scanner.py` has what the readers of settings files share,
`nexus_fields.py` is a part of the NeXus reader, and `flats_and_darks.py` opens the flats and darks
that a user names.
"""

import logging
from typing import Protocol

from gdsbatch import InputError, toolkit
from gdsbatch.toolkit import reported_as
from recon.scans.contents import ScanContents, ScanLocation
from recon.scans.readers import (
    als,
    bruker,
    data_exchange,
    esrf,
    export,
    ge,
    images,
    imat,
    nexus,
    nikon,
    plain_array,
    tescan,
    zarr_store,
    zeiss,
)

_log = logging.getLogger(__name__)


class Reader(Protocol):
    """What a reader's module defines.

    Every reader is imported for every scan, so it loads its format's library with `lazy_module`.
    """

    __name__: str

    def sniff(self, location: ScanLocation) -> bool:
        """Whether the scan is in this reader's format. Test the name before opening the file."""

    def read(self, location: ScanLocation) -> ScanContents:
        """Read the metadata and locate the frames, without reading them. May raise `InputError`."""


# The readers of a settings file, which take the folder that holds it for their scan.
SCANNERS: list[Reader] = [nikon, bruker, ge, tescan, esrf]
# In order of priority. Put an instrument before the general formats: `nexus` and `data_exchange`
# take any file with an unknown suffix for HDF5, and `images` takes any folder.
READERS: list[Reader] = [
    export,
    imat,
    *SCANNERS,
    zeiss,
    als,
    nexus,
    data_exchange,
    zarr_store,
    images,
    plain_array,
]


def read_scan(location: ScanLocation) -> ScanContents:
    """Read a scan with the first reader that recognises it."""
    with reported_as(InputError, f"read {location.path}"):
        reader = next(reader for reader in READERS if reader.sniff(location))
        _log.info("opening %s with the reader %s", location.path, reader.__name__)
        contents = reader.read(location)
    if location.container == "hdf5":
        contents.is_being_written = toolkit.is_being_written(location.path)
    return contents
