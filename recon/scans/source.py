"""What a scan's own files say, before any option overrides it."""

from dataclasses import dataclass
from pathlib import Path

from recon.angles import Stored
from recon.scans.stacks import Stack


@dataclass(frozen=True)
class Source:
    projections: Stack
    path: Path | None = None
    flats: tuple[Stack, ...] = ()
    darks: tuple[Stack, ...] = ()
    angles: Stored | None = None
    # Millimetres, or None where unknown.
    pixel_size: float | None = None
    source_to_axis: float | None = None
    source_to_detector: float | None = None
    notes: tuple[str, ...] = ()
