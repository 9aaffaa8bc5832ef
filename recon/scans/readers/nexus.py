"""NeXus: NXtomo, and any file in which an `image_key` tells views, flats and darks apart."""

from __future__ import annotations

import math
import posixpath
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gdsbatch import InputError, toolkit
from gdsbatch.toolkit import lazy_module, open_layout
from recon.scans.contents import ScanContents, ScanLocation, StoredAngles
from recon.scans.growing import frames_so_far
from recon.scans.hdf5_metadata import (
    find_quantity,
    kiloelectronvolts_in,
    per_frame,
    stored_angles,
    text_of,
)
from recon.scans.readers import data_exchange, nexus_fields
from recon.scans.readers.data_exchange import VIEWS, siblings
from recon.scans.stacks import Stack

h5py: Any = lazy_module("h5py")

_VIEW, _FLAT, _DARK = 0, 1, 2
# Frames taken for alignment, and those marked invalid.
_UNUSED = (-1, 3)
_KEYS = {"view": _VIEW, "flat": _FLAT, "dark": _DARK}
_FLIPS = {"frames that NeXus states to be flipped are turned upright": 1}
# A synchrotron's source has a distance too. Up to this fan angle the beam is taken as parallel.
_PARALLEL_FAN = math.radians(0.25)

# Every group, dataset and broken link of a file, by its path.
Nodes = dict[str, Any]


class _Candidate(NamedTuple):
    """The paths of a dataset of frames and of the `image_key` that describes it."""

    frames: str
    key: str
    # The NXtomo entry that holds the key, or else its top group.
    entry: str


def sniff(location: ScanLocation) -> bool:
    """True for HDF5 without Data Exchange's flats or darks. `read` looks for the `image_key`."""
    if location.container != "hdf5":
        return False
    with toolkit.open_hdf5(location.path) as file:
        name = location.dataset or VIEWS
        return not (name in file and any(each in file for each in siblings(name)[:2]))


def read(location: ScanLocation) -> ScanContents:
    with toolkit.open_hdf5(location.path) as file:
        nodes = toolkit.walk(file, near=location.dataset)
        if found := _candidates(file, nodes, location.dataset):
            return _read_entry(file, location, nodes, found[0])
    return data_exchange.read(location)


def _read_entry(
    file: h5py.File, location: ScanLocation, nodes: Nodes, chosen: _Candidate
) -> ScanContents:
    path = location.path
    every = Stack(open_layout(path, chosen.frames))
    place = chosen.key + "_control" if _size(nodes.get(chosen.key + "_control")) else chosen.key
    key = per_frame(toolkit.find_dataset(file, place), f"{path}::{place}").ravel()
    listed = key
    if location.is_growing:
        key = key[: frames_so_far(every)]
    elif len(key) != len(every):
        raise InputError(
            f"{path}::{place} has {len(key)} entries, but there are {len(every)} frames; "
            "the scan may have been aborted. `allow_incomplete=True` uses the views so far"
        )
    if len(odd := key[~np.isin(key, (_VIEW, _FLAT, _DARK, *_UNUSED))]):
        raise InputError(f"{path}::{place} holds {odd[0]}; 0 is a view, 1 a flat and 2 a dark")
    is_view = key == _VIEW
    if not is_view.any() and _KEYS[location.wanted] not in key:
        raise InputError(
            f"{path}::{place} marks none of the {len(key)} frames as a {location.wanted}"
        )

    inside = {name: node for name, node in nodes.items() if name.startswith(chosen.entry + "/")}
    # The frames may be named by a link, but the fields that describe them lie beside their key.
    detector = posixpath.dirname(chosen.frames if "/instrument/" in chosen.frames else chosen.key)
    warnings: list[str] = []
    every.mirrored = nexus_fields.read_mirroring(
        inside, detector, nodes.get(chosen.entry), warnings
    )
    every.revisions |= _FLIPS if every.mirrored else {}
    every.lighting = nexus_fields.read_lighting(
        inside, detector, is_view | (key == _FLAT), warnings
    )
    views = every.part(np.flatnonzero(is_view))
    contents = ScanContents(views, path, is_view=is_view, warnings=warnings)
    if len(key) < len(listed):
        contents.lacks_frames, contents.listed_views = True, int((listed == _VIEW).sum())
    if every.mirrored:
        flipped = " and ".join(sorted(every.mirrored))
        contents.notes.append(f"the {flipped} are stored flipped, and are read in reverse")
    # Flats with no view between them form a group. At position 4.5, it lies between views 4 and 5.
    between = np.cumsum(is_view) - 0.5
    flats = np.flatnonzero(key == _FLAT)
    groups = np.split(flats, np.flatnonzero(np.diff(between[flats])) + 1) if len(flats) else []
    contents.flats = tuple(every.part(group, float(between[group[0]])) for group in groups)
    contents.darks = (every.part(np.flatnonzero(key == _DARK)),) if _DARK in key else ()
    if unused := int(np.isin(key, _UNUSED).sum()):
        contents.notes.append(f"{unused} frames marked as invalid or for alignment are left out")
    if location.wanted == "view":
        contents.angles = angles = _angles(inside, is_view, contents)
        if angles and location.is_growing and angles.values.size >= len(key):
            # There is one for each frame, unless their number is that of the listed views.
            is_of_views = angles.values.size == (listed == _VIEW).sum() != len(listed)
            values = np.ravel(angles.values)
            contents.angles = replace(
                angles, values=values if is_of_views else values[: len(key)][is_view]
            )
        contents.unapplied = nexus_fields.read_translations(inside, is_view)
        nexus_fields.read_stated_center(inside, detector, contents)
        _read_geometry(inside, posixpath.dirname(chosen.frames), contents)
    return contents


def _size(node: Any) -> int:
    return (node.size or 0) if isinstance(node, h5py.Dataset) else 0


def _is_stack(node: Any) -> bool:
    return _size(node) > 0 and node.ndim == 3


def _candidates(file: h5py.File, nodes: Nodes, dataset: str | None) -> list[_Candidate]:
    """The best pairs of frames and `image_key`. Several are only links to the same frames.

    An NXtomo entry ranks first, then frames that are not behind a broken link, then frames in the
    key's own group. A broken link is kept so that the error can name the missing file.
    """
    wanted = dataset and toolkit.find_dataset(file, dataset)
    stacks = [name for name, node in nodes.items() if _is_stack(node)]
    ranked: dict[tuple[bool, ...], list[_Candidate]] = {}
    for key in (name for name in nodes if name.endswith("/image_key")):
        parents = [str(parent).rstrip("/") for parent in Path(key).parents]
        tomo = [each for each in parents if text_of(nodes.get(f"{each}/definition")) == "NXtomo"]
        entry, beside = tomo[0] if tomo else parents[max(len(parents) - 2, 0)], f"{parents[0]}/data"
        is_broken = isinstance(nodes.get(beside), h5py.ExternalLink) and not dataset
        for name in [beside] if is_broken else stacks:
            fits = is_broken or len(nodes[name]) == _size(nodes[key])
            is_near = name == beside or (fits and name.startswith(entry + "/"))
            if is_near and (not dataset or nodes[name] == wanted):
                rank = bool(tomo), not is_broken, name == beside
                ranked.setdefault(rank, []).append(_Candidate(name, key, entry))
    best = ranked[max(ranked)] if ranked else []
    distinct = {nodes[each.frames]: each.frames for each in best if each.frames in stacks}
    if len(distinct) > 1:
        listed = ", ".join(f"{name} {node.shape}" for node, name in distinct.items())
        raise InputError(f"{file.filename} holds several scans. Choose with `dataset=`: {listed}")
    return best


def _angles(nodes: Nodes, is_view: np.ndarray, contents: ScanContents) -> StoredAngles | None:
    """`rotation_angle`, or else a dataset whose name and size suggest angles. None if unclear."""
    sizes = range(is_view.sum(), len(is_view) + 2)
    named = [name for name in nodes if name.endswith("/rotation_angle")]
    for name in named:
        if not isinstance(nodes[name], h5py.Dataset):
            contents.notes.append(f"{name} links to a file that is missing")
    guessed = [
        name
        for name, node in nodes.items()
        if re.search("theta|angle|omega|(?<![a-z])rot", name.lower()) and _size(node) in sizes
    ]
    found: dict[bytes, StoredAngles] = {}
    for name in [each for each in named if _size(nodes[each])] or guessed:
        if nodes[name].dtype.kind in "iuf":
            stored = stored_angles(nodes[name], f"{contents.path}::{name}")
            if name in named or np.ptp(stored.values):
                found.setdefault(stored.values.tobytes(), stored)
    if not found:
        return None
    first, *others = found.values()
    # A motor's set and measured positions differ by far less than their span.
    angles, tolerance = first.values, 1e-3 * np.ptp(first.values)
    rivals = [each.values for each in others]
    if all(v.shape == angles.shape and np.allclose(v, angles, 0, tolerance) for v in rivals):
        return first
    listed = ", ".join(each.origin for each in found.values())
    contents.notes.append(f"the angles could be any of {listed}; choose with `angles=`")
    return None


def _read_geometry(nodes: Nodes, detector: str, contents: ScanContents) -> None:
    def find(*endings: str, **settings: Any) -> tuple[float, str] | None:
        places = [name for ending in endings for name in nodes if name.endswith(ending)]
        return find_quantity(nodes, dict.fromkeys(places), contents, **settings)

    def of_detector(field: str) -> tuple[float, str] | None:
        return find(f"{detector}/{field}", f"/detector/{field}")

    # `source/energy` is left out: it is the energy of the storage ring's electrons.
    photons = "/incident_energy", "/monochromator/energy", "/beam/energy"
    if energy := find(*photons, scale_of=kiloelectronvolts_in):
        contents.set("energy", *energy)
    if behind := of_detector("distance"):
        contents.set("propagation_distance", *behind)
    if not (pixel := of_detector("x_pixel_size")):
        return
    if height := of_detector("y_pixel_size"):
        contents.check_square(pixel[0], height[0], height[1])
    before = find("/source/distance", is_signed=True)
    half_width = pixel[0] * contents.projections.shape[2] / 2
    if before and behind and half_width > _PARALLEL_FAN * (before[0] + behind[0]):
        contents.set("source_to_axis", *before)
        contents.set("source_to_detector", before[0] + behind[0], f"{before[1]} + {behind[1]}")
    else:
        # Some beamlines store the camera's pixel size here, and the effective one under `sample`.
        pixel = find("/sample/x_pixel_size") or pixel
    contents.set("pixel_size", *pixel)
