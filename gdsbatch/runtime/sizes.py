"""Byte counts: rounding to an alignment, parsing and formatting."""

import math
import re
from typing import Any, TypeVar

from gdsbatch.runtime.errors import InputError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

# The alignment that DMA and O_DIRECT require of file offsets, sizes and addresses.
BLOCK = 4096

_Count = TypeVar("_Count", bound=Any)
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?(b?)", re.IGNORECASE)


def round_up(count: _Count, multiple: int = BLOCK) -> _Count:
    return -(-count // multiple) * multiple


def round_down(count: _Count, multiple: int = BLOCK) -> _Count:
    return count // multiple * multiple


def parse_size(value: object, name: str = "`memory_limit=`") -> int:
    """Bytes from a number or from text. `8GiB` and `8G` are binary; `8GB` is decimal."""
    match = _SIZE.fullmatch(f"{value:.0f}" if isinstance(value, float) else str(value).strip())
    if match:
        number, prefix, binary, byte = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = float(number) * (1000 if byte and not binary else 1024) ** power
        if 1 <= size < 2**63:
            return int(size)
    raise InputError(f"{name} must be a positive size such as 512MiB or 8GiB, not {value!r}")


def format_size(size: float) -> str:
    """A size as text that `parse_size` accepts. It rounds up, so a suggested limit is enough."""
    for unit, name in ((1 << 40, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{math.ceil(size / unit * 10) / 10:g}{name}"
    return f"{math.ceil(size)}B"


def limit_too_small(limit: int, needed: float, purpose: str) -> InputError:
    return InputError(
        f"a memory limit of {format_size(limit)} is too small for {purpose}: "
        f'it needs `memory_limit="{format_size(needed)}"` or more'
    )
