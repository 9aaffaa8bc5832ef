"""Scans: frames, flats, darks, angles and geometry, from files or from arrays."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch.errors import InputError
from recon.angles import resolve_angles
from recon.options import SCAN_GROUPS, Options, parse_options, takes_options
from recon.report import Messages
from recon.scans.source import Source
from recon.scans.stacks import Stack, open_frames


class Scan:
    """A scan from arrays of (views, rows, columns), NumPy or CuPy; `open_scan` opens one on disk.

    The options are kept, and those given later to `reconstruct` or `find_center` override them.
    The attributes describe the whole scan, before any selection.
    """

    @takes_options(*SCAN_GROUPS)
    def __init__(self, projections: Any, angles: Any = None, **options: Any) -> None:
        if isinstance(projections, str | os.PathLike):
            raise InputError(f"Scan takes arrays; open a file with open_scan({projections!r})")
        if not isinstance(projections, Source):
            projections = Source(Stack(projections, "the projections"))
        self._source: Source = projections
        self._given = parse_options({**options, "angles": angles}, SCAN_GROUPS)
        chosen, stack = Options(**self._given), self._source.projections
        if stack.ndim != 3 or not all(stack.shape):
            raise InputError(
                f"{stack.name} must be (views, rows, columns), not {stack.shape[-stack.ndim :]}"
            )
        self.views, self.rows, self.columns = stack.shape
        self.dtype = stack.dtype
        self._flats = self._frames(chosen.flats, chosen.flat_value, "flat", self._source.flats)
        self._darks = self._frames(chosen.darks, chosen.dark_value, "dark", self._source.darks)
        self._messages = Messages(show=lambda _: None, notes=list(self._source.notes))
        self.angles: np.ndarray | None = resolve_angles(
            self._source.angles, chosen, self.views, self._messages
        )
        self.pixel_size = chosen.pixel_size or self._source.pixel_size
        self.source_to_axis = chosen.source_to_axis or self._source.source_to_axis
        self.source_to_detector = chosen.source_to_detector or self._source.source_to_detector

    def _frames(
        self, given: tuple[Any, ...] | None, level: float | None, kind: str, own: tuple[Stack, ...]
    ) -> tuple[Stack, ...]:
        if given and level is not None:
            raise InputError(f"give --{kind}s or --{kind}-value, not both")
        if level is not None:
            return ()
        dataset = "/exchange/data_white" if kind == "flat" else "/exchange/data_dark"
        stacks = (
            own if given is None else tuple(open_frames(g, f"--{kind}s", dataset) for g in given)
        )
        for stack in stacks:
            if stack.shape[1:] != (self.rows, self.columns):
                raise InputError(
                    f"{stack.name} has frames of {stack.shape[1]} x {stack.shape[2]}, but the "
                    f"views are {self.rows} x {self.columns}; give others with --{kind}s"
                )
        return stacks

    @property
    def flats(self) -> int:
        """The number of flat frames."""
        return sum(map(len, self._flats))

    @property
    def darks(self) -> int:
        """The number of dark frames."""
        return sum(map(len, self._darks))

    def __repr__(self) -> str:
        return (
            f"<Scan of {self._source.projections.name}: {self.views} views of {self.rows} x "
            f"{self.columns} {self.dtype}, {self.flats} flats, {self.darks} darks>"
        )


@takes_options(*SCAN_GROUPS)
def open_scan(path: str | os.PathLike[str], **options: Any) -> Scan:
    """Open a Data Exchange file. Only its metadata is read."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected a path or a Scan, not {type(path).__name__}; try Scan(array)")
    from recon.scans.data_exchange import read_data_exchange

    dataset = parse_options(options, SCAN_GROUPS).get("dataset")
    return Scan(read_data_exchange(Path(path), dataset), **options)


# Later options replace the earlier ones that they contradict.
_DISPLACES = {
    "flats": ("flat_value",),
    "flat_value": ("flats",),
    "darks": ("dark_value",),
    "dark_value": ("darks",),
    "angles": ("endpoint", "angle_unit"),
}


def with_options(scan: Scan | str | os.PathLike[str], options: dict[str, Any]) -> Scan:
    """The scan, opened if it is a path, with these parsed options over its own."""
    if not isinstance(scan, Scan):
        return open_scan(scan, **options)
    displaced = {old for name in options for old in _DISPLACES.get(name, ())}
    merged = {name: value for name, value in scan._given.items() if name not in displaced} | options
    if "dataset" in options and scan._source.path:
        return open_scan(scan._source.path, **merged)
    return Scan(scan._source, **merged)
