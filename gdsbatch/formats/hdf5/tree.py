"""The groups and datasets of an HDF5 file, by their paths."""

import math
import os
from collections import deque
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py

from gdsbatch.formats.hdf5.files import H5PY_ERRORS, explained, locate, open_file
from gdsbatch.runtime.errors import InputError

# How deep groups, links and virtual datasets are followed, and how many objects are searched.
MOST_DEPTH, MOST_NODES = 16, 1 << 16
# A group with more members holds data, such as a dataset for each frame, and no scan's metadata.
_LARGE_GROUP = 4096


class _OnDemand:
    """Stands for an h5py object, and opens it anew for each use.

    An open object keeps its file open. With thousands of external links the process would run out
    of descriptors, and HDF5 would then report the remaining links as broken.
    """

    def __init__(self, file: h5py.File, path: str, identity: Hashable) -> None:
        self._root, self._path, self._identity = file, path, identity

    def __getattr__(self, name: str) -> Any:
        return getattr(follow(self._root, self._path), name)

    def __getitem__(self, key: Any) -> Any:
        return follow(self._root, self._path)[key]

    def __hash__(self) -> int:
        return hash(self._identity)


class _Group(_OnDemand, h5py.Group):
    pass


class _Dataset(_OnDemand, h5py.Dataset):
    """Its shape is kept, since readers compare those of all the datasets."""

    shape: Any = None
    ndim = 0
    size: Any = None

    def __init__(self, file: h5py.File, path: str, identity: Hashable, shape: Any) -> None:
        super().__init__(file, path, identity)
        if shape is not None:
            self.shape, self.ndim, self.size = shape, len(shape), math.prod(shape)


def walk(file: h5py.File, near: str | None = None) -> dict[str, Any]:
    """Every group and dataset by its path, following links. A broken link maps to itself.

    None of them is held open, and they can be used for as long as `file` is. A file with too many
    is refused, unless `near` is a dataset's path: then the search starts in that part of the file,
    passes over large groups elsewhere, and stops at the limit.
    """
    nodes: dict[str, Any] = {}
    wanted = Path("/", near or "")
    # Each part is searched breadth first, so that an object is first met by its shortest path.
    first, later, seen = deque([""]), deque[str](), set()
    while first or later:
        parent = (first or later).popleft()
        group = follow(file, parent or "/")
        if near and len(group) > _LARGE_GROUP and not wanted.is_relative_to(parent or "/"):
            continue
        for name in _names(group):
            if len(nodes) == MOST_NODES:
                if near:
                    return nodes
                raise InputError(f"{file.filename} has over {MOST_NODES} objects; use `dataset=`")
            path = f"{parent}/{name.decode(errors='surrogateescape')}"
            nodes[path] = node = _node(file, group, name, path)
            is_new = isinstance(node, _Group) and node._identity not in seen
            if is_new and parent.count("/") < MOST_DEPTH:
                seen.add(node._identity)
                is_near = near and Path(path).parts[:2] == wanted.parts[:2]
                (first if is_near else later).append(path)
    return nodes


def _names(group: h5py.Group) -> list[bytes]:
    """A group's members in h5py's order, in one pass. Its iterator starts over for each name."""
    is_tracked = group.id.get_create_plist().get_link_creation_order()
    order = h5py.h5.INDEX_CRT_ORDER if is_tracked else h5py.h5.INDEX_NAME
    names: list[bytes] = []
    if len(group):
        group.id.links.iterate(names.append, idx_type=order)
    return names


def _node(file: h5py.File, group: h5py.Group, name: bytes, path: str) -> Any:
    try:
        opened = h5py.h5o.open(group.id, name)
    except H5PY_ERRORS:
        try:
            opened = follow(file, path).id
        except (*H5PY_ERRORS, InputError):
            return _last_link(group, name)
    # HDF5's number for a file changes when it is opened again, so take the system's.
    home = os.stat(h5py.h5f.get_name(opened))
    identity = home.st_dev, home.st_ino, h5py.h5g.get_objinfo(opened).objno
    if isinstance(opened, h5py.h5d.DatasetID):
        return _Dataset(file, path, identity, opened.shape)
    return _Group(file, path, identity) if isinstance(opened, h5py.h5g.GroupID) else None


def follow(group: h5py.Group, path: str, depth: int = 0) -> Any:
    """The object at `path`. Raises `KeyError` if there is none, or its file is missing.

    HDF5 does not say why it cannot follow an external link. So the linked file is then opened
    here, which works on a mount without locks, and otherwise gives an `InputError` with the cause.
    """
    try:
        return group[path.encode(errors="surrogateescape")]
    except H5PY_ERRORS as error:
        parent, slash, name = path.rstrip("/").rpartition("/")
        if depth > 2 * MOST_DEPTH or not name:
            raise KeyError(path) from error
        if slash:
            group = follow(group, parent or "/", depth + 1)
        if not isinstance(group, h5py.Group):
            raise KeyError(path) from error
    link = group.get(key := name.encode(errors="surrogateescape"), getlink=True)
    if isinstance(link, h5py.SoftLink):
        return follow(group, link.path, depth + 1)
    if not isinstance(link, h5py.ExternalLink):
        return group[key]
    if not (target := locate(link.filename, Path(group.file.filename), "HDF5_EXT_PREFIX")):
        raise KeyError(path)
    with explained(target):
        linked = open_file(target)
    return follow(linked, link.path, depth + 1)


def _last_link(group: h5py.Group, name: Any) -> Any:
    """Follow a chain of soft links, and return the link that is broken."""
    link = None
    with suppress(*H5PY_ERRORS):
        for _ in range(MOST_DEPTH):
            if not isinstance(link := group.get(name, getlink=True), h5py.SoftLink):
                break
            name = link.path
    return link
