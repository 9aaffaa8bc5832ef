"""NeXus: NXtomo, and any file in which an `image_key` tells views, flats and darks apart."""

import math
import posixpath
import re
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import find_dataset, hdf5_layout, walk
from recon.scans.angles import StoredAngles
from recon.scans.contents import ScanContents
from recon.scans.readers.metadata import (
    find_quantity,
    kiloelectronvolts_in,
    per_frame,
    stored_angles,
    text_of,
)
from recon.scans.stacks import Stack

_VIEW, _FLAT, _DARK = 0, 1, 2
# Frames taken for alignment, and those marked invalid.
_UNUSED = (-1, 3)
# A synchrotron's source has a distance too. Up to this fan angle the beam is taken as parallel.
_PARALLEL_FAN = math.radians(0.25)

Nodes = dict[str, Any]


class _Candidate(NamedTuple):
    frames: str
    key: str
    # The NXtomo entry that holds the key, or else its top group.
    entry: str


def read_nexus(file: h5py.File, path: Path, dataset: str | None) -> ScanContents | None:
    """None if the file has no `image_key` for its frames."""
    nodes = walk(file)
    if not (chosen := _choose(file, nodes, dataset)):
        return None
    every = Stack(hdf5_layout(path, chosen.frames))
    place = chosen.key + "_control" if _size(nodes.get(chosen.key + "_control")) else chosen.key
    key = per_frame(find_dataset(file, place), f"{path}::{place}").ravel()
    if len(key) != len(every):
        raise InputError(
            f"{path}::{place} has {len(key)} entries, but there are {len(every)} frames; "
            "the scan may have been aborted"
        )
    if len(odd := key[~np.isin(key, (_VIEW, _FLAT, _DARK, *_UNUSED))]):
        raise InputError(f"{path}::{place} holds {odd[0]}; 0 is a view, 1 a flat and 2 a dark")
    is_view = key == _VIEW
    if not is_view.any():
        raise InputError(f"{path}::{place} marks none of the {len(key)} frames as a view")

    source = ScanContents(every.part(np.flatnonzero(is_view)), path, is_view=is_view)
    # Flats with no view between them are one group, which lies between two views.
    between = np.cumsum(is_view) - 0.5
    source.flats = tuple(
        every.part(np.flatnonzero((key == _FLAT) & (between == position)), position)
        for position in np.unique(between[key == _FLAT]).tolist()
    )
    source.darks = (every.part(np.flatnonzero(key == _DARK)),) if _DARK in key else ()
    if unused := int(np.isin(key, _UNUSED).sum()):
        source.notes.append(f"{unused} frames marked as invalid or for alignment are left out")
    inside = {name: node for name, node in nodes.items() if name.startswith(chosen.entry + "/")}
    source.angles = _angles(inside, is_view, source)
    _read_geometry(inside, posixpath.dirname(chosen.frames), source)
    return source


def _size(node: Any) -> int:
    return (node.size or 0) if isinstance(node, h5py.Dataset) else 0


def _is_stack(node: Any) -> bool:
    return _size(node) > 0 and node.ndim == 3


def _choose(file: h5py.File, nodes: Nodes, dataset: str | None) -> _Candidate | None:
    wanted = dataset and find_dataset(file, dataset)
    stacks = [name for name, node in nodes.items() if _is_stack(node)]
    ranked: dict[tuple[bool, ...], list[_Candidate]] = {}
    for key in (name for name in nodes if name.endswith("/image_key")):
        parents = [str(parent).rstrip("/") for parent in Path(key).parents]
        tomo = [each for each in parents if text_of(nodes.get(f"{each}/definition")) == "NXtomo"]
        entry, beside = tomo[0] if tomo else parents[max(len(parents) - 2, 0)], f"{parents[0]}/data"
        is_lost = isinstance(nodes.get(beside), h5py.ExternalLink) and not dataset
        for name in [beside] if is_lost else stacks:
            fits = is_lost or len(nodes[name]) == _size(nodes[key])
            is_near = name == beside or (fits and name.startswith(entry + "/"))
            if is_near and (not dataset or nodes[name] == wanted):
                rank = bool(tomo), not is_lost, name == beside
                ranked.setdefault(rank, []).append(_Candidate(name, key, entry))
    if not ranked:
        return None
    best = ranked[max(ranked)]
    distinct = {nodes[each.frames]: each.frames for each in best if each.frames in stacks}
    if len(distinct) > 1:
        listed = ", ".join(f"{name} {node.shape}" for node, name in distinct.items())
        raise InputError(f"{file.filename} holds several scans. Choose with --dataset: {listed}")
    return best[0]


def _angles(nodes: Nodes, is_view: np.ndarray, source: ScanContents) -> StoredAngles | None:
    sizes = range(is_view.sum(), len(is_view) + 2)
    named = [name for name in nodes if name.endswith("/rotation_angle")]
    for name in named:
        if not isinstance(nodes[name], h5py.Dataset):
            source.notes.append(f"{name} links to a file that is missing")
    guessed = [
        name
        for name, node in nodes.items()
        if re.search("theta|angle|omega|(?<![a-z])rot", name.lower()) and _size(node) in sizes
    ]
    found: dict[bytes, StoredAngles] = {}
    for name in [each for each in named if _size(nodes[each])] or guessed:
        if nodes[name].dtype.kind in "iuf":
            stored = stored_angles(nodes[name], f"{source.path}::{name}")
            if name in named or np.ptp(stored.values):
                found.setdefault(stored.values.tobytes(), stored)
    if not found:
        return None
    first, *others = found.values()
    # A motor's set and measured positions differ by far less than their span.
    if any(
        other.values.shape != first.values.shape
        or not np.allclose(other.values, first.values, 0, 1e-3 * np.ptp(first.values))
        for other in others
    ):
        listed = ", ".join(each.origin for each in found.values())
        source.notes.append(f"the angles could be any of {listed}; choose with --angles")
        return None
    return first


def _read_geometry(nodes: Nodes, detector: str, source: ScanContents) -> None:
    def find(*endings: str, **settings: Any) -> tuple[float, str] | None:
        places = [name for ending in endings for name in nodes if name.endswith(ending)]
        return find_quantity(nodes, dict.fromkeys(places), source, **settings)

    def of_detector(field: str) -> tuple[float, str] | None:
        return find(f"{detector}/{field}", f"/detector/{field}")

    # `source/energy` is the storage ring's.
    photons = "/incident_energy", "/monochromator/energy", "/beam/energy"
    if energy := find(*photons, scale_of=kiloelectronvolts_in):
        source.set("energy", *energy)
    if behind := of_detector("distance"):
        source.set("propagation_distance", *behind)
    if not (pixel := of_detector("x_pixel_size")):
        return
    if height := of_detector("y_pixel_size"):
        source.check_square(pixel[0], height[0], height[1])
    before = find("/source/distance", is_signed=True)
    half_width = pixel[0] * source.projections.shape[2] / 2
    if before and behind and half_width > _PARALLEL_FAN * (before[0] + behind[0]):
        source.set("source_to_axis", *before)
        source.set("source_to_detector", before[0] + behind[0], f"{before[1]} + {behind[1]}")
    else:
        # Some beamlines give the camera's own pitch, and that at the sample beside it.
        pixel = find("/sample/x_pixel_size") or pixel
    source.set("pixel_size", *pixel)
