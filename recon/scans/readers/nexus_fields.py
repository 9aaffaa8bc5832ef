"""The fields of a NeXus entry that change the image: flips, exposures, movements and the axis.

`nodes` has the entry's groups and datasets by their paths, and `detector` is the frames' group.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gdsbatch.toolkit import lazy_module
from recon.scans.contents import ScanContents
from recon.scans.hdf5_metadata import numbers_of, seconds_in, text_of, unit_of
from recon.scans.lighting import CURRENT, MONITOR, TIME
from recon.settings.parsing import millimetres_in

h5py: Any = lazy_module("h5py")

_MILLIAMPERES = {"a": 1e3, "ampere": 1e3, "ma": 1.0, "milliampere": 1.0, "ua": 1e-3, "µa": 1e-3}
# What a half turn of the detector about x, y or z reverses. In NeXus, y is up and z is the beam.
_HALF_TURNS = ({"rows"}, {"columns"}, {"rows", "columns"})
# In older files from the ESRF, x is the beam and z is up.
_OLD_ESRF_HALF_TURNS = ({"rows", "columns"}, {"rows"}, {"columns"})
_LONGEST_CHAIN = 64


def _ending(nodes: Mapping[str, Any], *endings: str) -> Iterator[tuple[str, Any]]:
    """The datasets whose paths have these endings, in the order of the endings."""
    for ending in endings:
        for name, node in nodes.items():
            if name.endswith(ending) and isinstance(node, h5py.Dataset):
                yield name, node


def _of_detector(nodes: Mapping[str, Any], detector: str, field: str) -> tuple[str, Any]:
    return next(_ending(nodes, f"{detector}/{field}", f"/detector/{field}"), ("", None))


def read_mirroring(
    nodes: Mapping[str, Any], detector: str, entry: Any, warnings: list[str]
) -> frozenset[str] | None:
    """Which of "rows" and "columns" are stored in reverse, or None if the entry does not say."""
    flags = {
        axis: _of_detector(nodes, detector, f"{letter}_flipped")[1]
        for axis, letter in (("columns", "x"), ("rows", "y"))
    }
    flagged = {
        axis for axis, flag in flags.items() if text_of(flag).lower() in ("true", "1", "1.0")
    }
    transformations = _transformations(nodes, detector)
    half_turns = _OLD_ESRF_HALF_TURNS if _is_old_esrf(entry, transformations) else _HALF_TURNS
    turned: set[str] = set()
    for name, node in transformations.items():
        kind, values = text_of(node.attrs.get("transformation_type")), numbers_of(node)
        if values is None or not np.isfinite(values).all():
            continue
        if kind == "translation" and np.ptp(values) * (millimetres_in(unit_of(node)) or 1) > 1e-3:
            warnings.append(
                f"the detector moves during the scan, as {name} says; that is not applied"
            )
        if kind != "rotation":
            continue
        degrees = np.degrees(values) if unit_of(node).lower().startswith("rad") else values
        turn, axes = np.abs((degrees + 180) % 360 - 180), np.flatnonzero(_vector(node))
        if (turn > 179.99).all() and len(axes) == 1:
            turned ^= half_turns[axes[0]]
        elif (turn > 0.01).any():
            warnings.append(
                f"the detector's transformation {name}, a turn of {degrees[turn.argmax()]:g} "
                "degrees, is not applied; `detector_roll=` sets a turn about the beam"
            )
    is_stated = transformations or any(flag is not None for flag in flags.values())
    # A file may state one flip in both ways.
    return frozenset(flagged | turned) if is_stated else None


def _vector(transformation: Any) -> np.ndarray:
    vector = np.ravel(transformation.attrs.get("vector", ()))
    is_valid = vector.shape == (3,) and vector.dtype.kind in "iuf"
    return np.round(vector, 4) if is_valid else np.zeros(3)


def _transformations(nodes: Mapping[str, Any], detector: str) -> dict[str, Any]:
    """The detector's own transformations, and those that its `depends_on` leads through."""
    groups = f"{detector}/transformations", "/detector/transformations"
    found = {
        name: node
        for name, node in nodes.items()
        if posixpath.dirname(name).endswith(groups)
        and isinstance(node, h5py.Dataset)
        and not name.endswith(("_end", "_increment_set"))
    }
    name, link = _of_detector(nodes, detector, "depends_on")
    for _ in range(_LONGEST_CHAIN):
        name = posixpath.normpath(posixpath.join(posixpath.dirname(name), text_of(link)))
        if link is None or not isinstance(node := nodes.get(name), h5py.Dataset):
            break
        found[name], link = node, node.attrs.get("depends_on")
    # One dataset may be linked under two names.
    return {name: node for node, name in {node: name for name, node in found.items()}.items()}


def _is_old_esrf(entry: Any, transformations: Mapping[str, Any]) -> bool:
    attributes = entry.attrs if isinstance(entry, h5py.Group) else {}
    if system := text_of(attributes.get("NeXus_Coordinate_System")):
        return system.lower() == "esrf"
    has_z_up = any(
        name.endswith("/gravity") and _vector(node)[2] for name, node in transformations.items()
    )
    return has_z_up or text_of(attributes.get("version")).startswith("1.")


def read_lighting(
    nodes: Mapping[str, Any], detector: str, is_lit: np.ndarray, warnings: list[str]
) -> dict[str, np.ndarray]:
    """The `Stack.lighting` of all the frames. `is_lit` is True for the views and flats."""

    def usable(name: str, node: Any) -> np.ndarray | None:
        values = numbers_of(node)
        if values is None or len(values) not in (1, len(is_lit)):
            return None
        values = np.broadcast_to(values, is_lit.shape)
        is_bad = is_lit & ~(np.isfinite(values) & (values > 0))
        good = values[is_lit & ~is_bad]
        if is_bad.any() and len(good) and np.ptp(good) > 0.01 * good.max():
            warnings.append(
                f"{name} changes from frame to frame, but is {values[is_bad][0]:g} for frame "
                f"{is_bad.argmax()}, so the frames are not scaled by it"
            )
        return None if is_bad.any() else values

    lighting = {}
    name, node = _of_detector(nodes, detector, "count_time")
    if (times := usable(name, node)) is not None and (scale := seconds_in(unit_of(node))):
        lighting[TIME] = times * scale
    # A single reading was taken at no particular time, so it says nothing about any frame.
    for name, node in _ending(nodes, "/control/data", "/source/current"):
        if node.size == len(is_lit) and (values := usable(name, node)) is not None:
            scale = _MILLIAMPERES.get(unit_of(node).strip().lower())
            is_current = scale or name.endswith("current")
            lighting[CURRENT if is_current else MONITOR] = values * (scale or 1)
            break
    return lighting


def read_translations(nodes: Mapping[str, Any], is_view: np.ndarray) -> dict[str, np.ndarray]:
    """The sample's position in each view, in mm, along each axis that the entry records."""
    found = {}
    for name, node in nodes.items():
        if "/sample/" not in name or not isinstance(node, h5py.Dataset):
            continue
        field = posixpath.basename(name)
        is_named = field in ("x_translation", "y_translation", "z_translation")
        if node.size not in (len(is_view), is_view.sum()):
            continue
        is_translation = is_named or text_of(node.attrs.get("transformation_type")) == "translation"
        if is_translation and (values := numbers_of(node)) is not None:
            values = values[is_view] if len(values) == len(is_view) else values
            found[field] = values * (millimetres_in(unit_of(node)) or 1)
    return found


def read_stated_center(nodes: Mapping[str, Any], detector: str, contents: ScanContents) -> None:
    name, node = _of_detector(nodes, detector, "x_rotation_axis_pixel_position")
    values = numbers_of(node)
    # Zero and NaN stand for a position that is not known.
    if values is None or not np.isfinite(column := values[0]) or not column:
        return
    stack = contents.projections
    last = stack.shape[2] - 1
    # Some programs write the offset from the middle. No scan has its axis so near the edge.
    if column < last / 50:
        column += last / 2
    if 0 <= column <= last:
        is_mirrored = "columns" in (stack.mirrored or ())
        contents.stated_center = round(float(last - column if is_mirrored else column), 2)
    else:
        contents.warnings.append(
            f"{name} is {values[0]:g}, which is off the detector; it is not used"
        )
