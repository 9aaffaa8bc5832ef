"""Creating and renaming many files, with one release of the GIL for all instead of one for each.

Whatever fails is tried again through `os`, which says why.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from gdsbatch.runtime import calls
from gdsbatch.runtime.durable import reserve
from gdsbatch.runtime.mounts import is_in_memory

_FEW, _MANY, _OPEN_AT_ONCE = 4, 64, 32
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_CLOEXEC


def reserve_all(paths: Sequence[Path], size: int) -> None:
    """`reserve` new files that are on one file system."""
    if len(paths) <= _MANY and not (calls.is_loaded() and len(paths) > _FEW):
        left = list(paths)
    else:
        allocates = size > 0 and not is_in_memory(paths[0].parent)
        groups = (paths[n : n + _OPEN_AT_ONCE] for n in range(0, len(paths), _OPEN_AT_ONCE))
        left = [path for group in groups for path in _reserve(list(group), size, allocates)]
    for path in left:
        reserve(path, size)


def _reserve(paths: list[Path], size: int, allocates: bool) -> list[Path]:
    """Returns those for which it failed."""
    opened = calls.call_each("open64", paths, _CREATE, 0o666)
    if allocates:
        sized = calls.call_each("fallocate64", opened, 0, 0, size)
    else:
        sized = calls.call_each("ftruncate64", opened, size)
    calls.call_each("close", opened)
    return [path for path, result in zip(paths, sized, strict=True) if result]


def replace_all(sources: list[Path], targets: list[Path]) -> None:
    results = calls.call_each("rename", sources, targets) if len(sources) > _FEW else None
    for number, (source, target) in enumerate(zip(sources, targets, strict=True)):
        if not results or results[number]:
            os.replace(source, target)
