"""CT reconstruction, from disk to disk, at the speed of the storage."""

from typing import TYPE_CHECKING

from gdsbatch.lazy import lazy_exports
from gdsbatch.version import __version__ as __version__

if TYPE_CHECKING:
    from recon.api import fbp, find_center, reconstruct
    from recon.previews import preview
    from recon.scans import Scan, open_scan
    from recon.stages import Step
    from recon.tuning import tune

__all__ = ["Scan", "Step", "fbp", "find_center", "open_scan", "preview", "reconstruct", "tune"]

__getattr__, __dir__ = lazy_exports(
    __name__,
    __all__,
    Scan="scans",
    Step="stages",
    fbp="api",
    find_center="api",
    open_scan="scans",
    preview="previews",
    reconstruct="api",
    tune="tuning",
)
