"""Many small reads as few large ones, between files and GPU memory."""

from typing import TYPE_CHECKING

from gdsbatch.errors import Error, InputError, StorageError
from gdsbatch.lazy import lazy_exports
from gdsbatch.version import __version__ as __version__

if TYPE_CHECKING:
    from gdsbatch.array import open
    from gdsbatch.device import to_numpy
    from gdsbatch.ranges import read_ranges
    from gdsbatch.relay.board import Status
    from gdsbatch.relay.serving import get_include, open_queue
    from gdsbatch.volume import create

__all__ = [
    "Error",
    "InputError",
    "Status",
    "StorageError",
    "create",
    "get_include",
    "open",
    "open_queue",
    "read_ranges",
    "to_numpy",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    __all__,
    Status="relay.board",
    create="volume",
    get_include="relay.serving",
    open="array",
    open_queue="relay.serving",
    read_ranges="ranges",
    to_numpy="device",
)
