"""Reading strings, angles and numbers with units from HDF5 files."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import lazy_module
from recon.scans.contents import ScanContents, StoredAngles
from recon.settings.options import MOST_VIEWS
from recon.settings.parsing import millimetres_in

h5py: Any = lazy_module("h5py")

# Units of time, without their last "s".
_SECONDS = {
    "": 1.0, "sec": 1.0, "second": 1.0, "m": 1e-3, "msec": 1e-3, "millisecond": 1e-3,
    "u": 1e-6, "µ": 1e-6, "μ": 1e-6, "microsecond": 1e-6,
}  # fmt: skip


def text_of(stored: Any) -> str:
    """An attribute's or a small dataset's first string."""
    if isinstance(stored, h5py.Dataset):
        stored = stored[()] if stored.size == 1 else ""
    first = next(iter(np.ravel(stored)), "") if stored is not None else ""
    return first.decode(errors="replace") if isinstance(first, bytes) else str(first)


def unit_of(dataset: h5py.Dataset) -> str:
    return text_of(dataset.attrs.get("units", dataset.attrs.get("unit")))


def per_frame(dataset: h5py.Dataset, origin: str) -> np.ndarray:
    """Read a dataset that should hold one number for each frame, after checking its size."""
    if dataset.dtype.kind not in "iuf" or not 0 < (dataset.size or 0) <= 2 * MOST_VIEWS:
        raise InputError(
            f"{origin} must be a number for each frame, not {dataset.shape} of {dataset.dtype}"
        )
    return np.asarray(dataset[()])


def numbers_of(node: Any) -> np.ndarray | None:
    """The values of an optional field, flattened. None unless it is a small dataset of numbers."""
    is_small = isinstance(node, h5py.Dataset) and 0 < (node.size or 0) <= 2 * MOST_VIEWS
    return np.ravel(node[()]).astype(np.float64) if is_small and node.dtype.kind in "iuf" else None


def stored_angles(dataset: h5py.Dataset, origin: str) -> StoredAngles:
    return StoredAngles(per_frame(dataset, origin), unit_of(dataset) or None, origin)


def seconds_in(unit: str) -> float | None:
    """The number of seconds in one `unit`, which is seconds if empty. None for an unknown unit."""
    return _SECONDS.get(unit.strip().lower().removesuffix("s"))


def kiloelectronvolts_in(unit: str) -> float | None:
    """The number of keV in one `unit`, or None for an unknown unit."""
    return {"kev": 1.0, "ev": 1e-3}.get(unit.strip().lower())


def find_quantity(
    nodes: Mapping[str, Any],
    places: Iterable[str],
    contents: ScanContents,
    scale_of: Callable[[str], float | None] = millimetres_in,
    is_signed: bool = False,
) -> tuple[float, str] | None:
    """The first positive, constant value among the datasets at `places`, and its path.

    `scale_of` gives the factor for the dataset's unit. A value without a known unit is often a
    placeholder, so it is skipped, with a note in `contents`. With `is_signed`, the sign is dropped.
    """
    for place in places:
        dataset = nodes.get(place)
        if (values := numbers_of(dataset)) is None:
            continue
        value = float(abs(values[0]) if is_signed else values[0])
        if not 0 < value < np.inf or not np.allclose(values, values[0], 1e-3):
            continue
        if scale := scale_of(unit_of(dataset)):
            return value * scale, place
        contents.notes.append(f"{place} is {value:g} with no known unit, so it is not used")
    return None
