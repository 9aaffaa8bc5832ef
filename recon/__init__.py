"""CT reconstruction, from disk to disk, at the speed of the storage."""

from typing import TYPE_CHECKING

from gdsbatch import __version__ as __version__
from gdsbatch.toolkit import lazy_exports

if TYPE_CHECKING:
    from recon.app.align import align
    from recon.app.api import find_center, reconstruct
    from recon.app.exports import export
    from recon.app.fbp import fbp
    from recon.app.previews import preview
    from recon.app.projector import Projector
    from recon.app.tuning import tune
    from recon.app.viewer import view
    from recon.app.volumes import convert, stitch
    from recon.prepare.steps import Step
    from recon.scans.scan import Scan, open_scan
    from recon.volumes.volume import Volume, open_volume

__all__ = [
    "Projector",
    "Scan",
    "Step",
    "Volume",
    "align",
    "convert",
    "export",
    "fbp",
    "find_center",
    "open_scan",
    "open_volume",
    "preview",
    "reconstruct",
    "stitch",
    "tune",
    "view",
]

__getattr__, __dir__ = lazy_exports(__name__), __all__.copy
