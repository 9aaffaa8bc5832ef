"""What a scan's own files say, before any option overrides it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from recon.scans.angles import StoredAngles
from recon.scans.stacks import Stack


@dataclass
class ScanContents:
    """A reader fills one in. After that it is not changed."""

    projections: Stack
    path: Path | None = None
    flats: tuple[Stack, ...] = ()
    darks: tuple[Stack, ...] = ()
    angles: StoredAngles | None = None
    # Where the views lie among flats and darks: which of all the frames they are.
    is_view: np.ndarray | None = None
    # Values of options, such as `pixel_size`, and where each was found.
    settings: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    # The scanner's own word on the centre, which the automatic one is checked against.
    stated_center: float | None = None
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Why it can be described but not reconstructed.
    refusal: str | None = None

    def set(self, name: str, value: Any, origin: str) -> None:
        self.settings[name], self.origins[name] = value, origin

    def check_square(self, across: float, down: float, where: str) -> None:
        """Pixels are taken as square, which may put the outer rows only so far out of place."""
        if abs(down / across - 1) * self.projections.shape[1] / 2 > 0.5:
            self.warnings.append(
                f"{where}: the pixels are {across:g} mm wide and {down:g} mm high, but are taken "
                "as square, so heights in the volume are off by that ratio"
            )
