"""Which file system a path is on."""

import functools
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple


class Mount(NamedTuple):
    point: Path
    kind: str
    source: str
    options: str


def nearest_existing(path: Path) -> Path:
    path = path.resolve()
    return next(place for place in (path, *path.parents) if place.exists())


def free_space(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def mount_of(path: Path) -> Mount:
    """The mount that holds `path`, or that would hold it."""
    path = nearest_existing(path)
    best = Mount(Path("/"), "unknown", "unknown", "")
    for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines():
        source, point, kind, options = line.split(" ")[:4]
        place = Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point))
        if path.is_relative_to(place) and len(place.parts) >= len(best.point.parts):
            best = Mount(place, kind, source, options)
    return best


def kind_of(path: Path) -> str:
    """The type of the path's file system, such as `ext4`. It is cached for each folder."""
    return _kind_of(path.parent if path.is_file() else path)


@functools.lru_cache(maxsize=64)
def _kind_of(folder: Path) -> str:
    return mount_of(folder).kind


def is_in_memory(path: Path) -> bool:
    return kind_of(path) in ("tmpfs", "ramfs")
