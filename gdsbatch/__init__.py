"""Many small reads as few large ones, between files and GPU memory."""

from typing import TYPE_CHECKING

from gdsbatch.runtime.errors import Error, InputError, StorageError
from gdsbatch.runtime.lazy import lazy_exports
from gdsbatch.version import __version__ as __version__

if TYPE_CHECKING:
    from gdsbatch.api import create, get_include, open, open_queue, read_ranges
    from gdsbatch.read.relay.board import Status
    from gdsbatch.runtime.device import to_numpy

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

__getattr__, __dir__ = lazy_exports(__name__), __all__.copy
