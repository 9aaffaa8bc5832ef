"""A volume's record in words, for `recon info` and notebooks."""

import json
import math
from typing import Any

import numpy as np

from gdsbatch.toolkit import format_size
from recon.settings.options import flag
from recon.settings.records import Record, changed


def describe(record: Record, shape: tuple[int, ...], dtype: np.dtype) -> list[tuple[str, str]]:
    """Rows of a name and a text. What the record does not say is left out."""
    *times, slices, height, width = shape
    first, voxel, span = (record.get(key) for key in ("first_slice", "voxel_size", "output_range"))
    origin, clipped = record.get("origin"), record.get("clipped_fraction")
    rows = {
        "time points": times[0] if times else None,
        "slices": f"{slices}, numbered from {first}" if first else slices,
        "slice size": f"{height} x {width}",
        "dtype": f"{dtype} ({format_size(math.prod(shape) * dtype.itemsize)})",
        "units": record.get("units"),
        "output range": span and f"{span[0]}:{span[1]}",
        "clipped": f"{100 * clipped:.2g}%" if clipped else None,
        "voxel size": f"{voxel:.7g} mm" if voxel else "unknown",
        "origin": origin and "z {:.7g}, y {:.7g}, x {:.7g} ".format(*origin) + _unit(voxel),
        "source": record.get("source"),
        "center": record.get("center"),
        "algorithm": record.get("algorithm"),
        "iterations": record.get("iterations"),
        "regularization": record.get("regularization"),
        "options": _as_flags(changed(record.get("options", {}))) or None,
        "converted": _conversions(record.get("converted")),
        "stitched": (parts := record.get("stitched")) and ", ".join(parts["sources"]),
        "date": record.get("date"),
        "written by": f"{record['program']} {record['version']}" if record else "another program",
    }
    return [(name, str(text)) for name, text in rows.items() if text is not None]


def _unit(voxel_size: float | None) -> str:
    return "mm" if voxel_size else "pixels"


def _as_flags(options: Record) -> str:
    return " ".join(flag(name) + _typed(value) for name, value in options.items())


def _typed(value: Any) -> str:
    if value is True:
        return ""
    return " " + (value if isinstance(value, str) else json.dumps(value, separators=(",", ":")))


def _conversions(last: Record | None) -> str | None:
    """The latest first."""
    texts = []
    while last:
        options = {name: last[name] for name in ("slices", "region", "bin")}
        texts.append(f"from {last['source']} with {_as_flags(changed(options))}")
        last = last["earlier"]
    return "; before that, ".join(texts) or None
