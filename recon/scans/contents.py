"""What a reader is given, and what it returns."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gdsbatch.toolkit import Raw, format_of, names
from recon.scans.exported import Exported
from recon.scans.growing import Samples
from recon.scans.stacks import Stack


class ScanLocation(NamedTuple):
    """A scan's file, folder or pattern, and the options that say which bytes are its frames."""

    path: Path
    dataset: str | None = None
    raw: Raw | None = None
    # What the user gave the path for: "view" for a scan, or else "flat" or "dark".
    wanted: str = "view"
    # Whether its last frames may be missing or half written, and should then be left out.
    is_growing: bool = False

    @property
    def container(self) -> str:
        """`zarr`, `series`, `raw`, `tiff`, `fits`, `edf`, `txrm`, `npy`, `mrc`, or else `hdf5`."""
        return format_of(self.path, self.raw)

    @property
    def listing(self) -> list[str]:
        """The names in a folder that may hold a scanner's files. Empty for anything else."""
        is_plain_folder = self.path.is_dir() and self.container == "series" and not self.raw
        return os.listdir(self.path) if is_plain_folder else []


@dataclass(frozen=True)
class StoredAngles:
    """Angles as a file holds them, the unit that it states, and where in it they were found."""

    values: np.ndarray
    unit: str | None
    origin: str
    # These hold only if the angles are used.
    warnings: list[str] = field(default_factory=list)
    revisions: dict[str, int] = field(default_factory=dict)


@dataclass
class ScanContents:
    """What a scan's own files say, before any option overrides it. Only its reader changes it."""

    projections: Stack
    path: Path | None = None
    flats: tuple[Stack, ...] = ()
    darks: tuple[Stack, ...] = ()
    angles: StoredAngles | None = None
    # If views, flats and darks are stored in one array: True for each frame that is a view.
    is_view: np.ndarray | None = None
    # Values of options, such as `pixel_size`, and where each was found.
    settings: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    # The centre that the scanner recorded. It is only a check on the automatic centre.
    stated_center: float | None = None
    # Whether that centre may as well lie on the other side of the detector's middle.
    is_center_side_assumed: bool = False
    # Whether the sense of rotation follows a convention that the data should confirm.
    is_sense_assumed: bool = False
    # Whether there is not even a convention, so that the data decides it.
    is_sense_open: bool = False
    # Geometry that the files state but that is not applied, by its name there. Lengths are in mm.
    unapplied: dict[str, Any] = field(default_factory=dict)
    # The files of the views, if each holds one. Their names may hold angles.
    series: names.Series | None = None
    # For "flat" and "dark": files beside the views that may be such frames, but were left out.
    left_out: dict[str, list[Path]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # An error message, if the scan can be described but not reconstructed.
    refusal: str | None = None
    # The corrections to the reader that change this scan's result, as in `Layout.revisions`.
    revisions: dict[str, int] = field(default_factory=dict)
    # Those that matter only if the option that they set is not overridden, by that option's name.
    setting_revisions: dict[str, dict[str, int]] = field(default_factory=dict)
    # Whether its HDF5 file is still open in SWMR mode.
    is_being_written: bool = False
    # If it is growing: whether its files list more frames than there are, and how many views.
    lacks_frames: bool = False
    listed_views: int | None = None
    # If it may be growing: some bytes of its views, which `open_scan` adds.
    samples: Samples = field(default_factory=Samples)
    # What `recon export` recorded, if it wrote this scan.
    exported: Exported | None = None

    def set(self, name: str, value: Any, origin: str) -> None:
        """Record the value of the option `name`, and where in the files it was found."""
        self.settings[name], self.origins[name] = value, origin

    def state_center_offset(self, offset: float) -> None:
        """Record a centre as its columns from the middle, where their sign is not confirmed."""
        self.stated_center = round((self.projections.shape[2] - 1) / 2 + offset, 2)
        self.is_center_side_assumed = True

    def stated_center_near(self, found: float) -> float | None:
        """The stated centre. If its side is only assumed, the centre in the views decides that."""
        if self.stated_center is None or not self.is_center_side_assumed:
            return self.stated_center
        mirrored = round(self.projections.shape[2] - 1 - self.stated_center, 2)
        return min(self.stated_center, mirrored, key=lambda center: abs(center - found))

    def is_for_views(self, message: str) -> str | None:
        """The stated movement that a message is about, if the views may yet confirm it."""
        tried = "ObjectTilt", "DetectorOffsetY"
        names = (name for name, value in self.unapplied.items() if name in tried or np.ndim(value))
        return next((name for name in names if name in message), None)

    def check_square(self, across: float, down: float, where: str) -> None:
        """Warn if treating the pixels as square moves the outer rows by over half a row."""
        if abs(down / across - 1) * self.projections.shape[1] / 2 > 0.5:
            self.warnings.append(
                f"{where}: the pixels are {across:g} mm wide and {down:g} mm high, but are taken "
                "as square, so heights in the volume are off by that ratio"
            )
