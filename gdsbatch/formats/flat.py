"""Arrays stored contiguously after a header: `.npy`, MRC and raw."""

import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gdsbatch.formats.layout import Extents, Layout
from gdsbatch.runtime.errors import InputError, unreadable
from gdsbatch.runtime.files import File
from gdsbatch.runtime.lazy import lazy_module

mrc = lazy_module("mrcfile.mrcfile")
mrc_utils = lazy_module("mrcfile.utils")


class Raw(NamedTuple):
    """What a headerless file holds. The first axis may be -1: as many as fit."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int

    @classmethod
    def of(cls, shape: Any, dtype: Any, offset: Any) -> "Raw | None":
        if offset is not None and (not isinstance(offset, int | np.integer) or offset < 0):
            raise InputError(f"`raw_offset=` must be a number of bytes, not {offset!r}")
        if shape is None and dtype is None and not offset:
            return None
        if shape is None or dtype is None:
            raise InputError("a raw file needs both `raw_shape=` and `raw_dtype=`")
        try:
            stored = np.dtype(dtype)
        except (TypeError, ValueError, SyntaxError):
            raise InputError(
                f"`raw_dtype=` must be a type such as uint16, float32 or >u2, not {dtype!r}"
            ) from None
        extents = np.atleast_1d(shape)
        is_whole = extents.ndim == 1 and extents.dtype.kind in "iu" and len(extents)
        if not is_whole or (extents[1:] < 1).any() or not (extents[0] > 0 or extents[0] == -1):
            raise InputError(f"`raw_shape=` must be positive whole numbers, not {shape!r}")
        return cls(tuple(extents.tolist()), stored, int(offset or 0))


def _contiguous(path: Path, shape: tuple[int, ...], stored: np.dtype, offset: int) -> Layout:
    if min(shape, default=0) < 0:
        raise InputError(f"{path} is damaged: its header gives the shape {shape}")
    file, size = File.at(path), math.prod(shape) * stored.itemsize
    if offset + size > file.size:
        raise InputError(
            f"{path} is cut short: {shape} of {stored} take {offset + size} bytes, "
            f"but it has {file.size}"
        )
    chunks = tuple(max(n, 1) for n in shape)
    return Layout(str(path), shape, stored, chunks, (file,), Extents.of([0], [offset], [size]))


def npy_layout(path: Path) -> Layout:
    npy = np.lib.format
    with unreadable(path, "a .npy file"), path.open("rb") as file:
        is_old = npy.read_magic(file) == (1, 0)
        header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        (shape, is_fortran, stored), offset = header(file), file.tell()
    layout = _contiguous(path, shape, stored, offset)
    return replace(layout, order=tuple(range(len(shape)))[::-1]) if is_fortran else layout


def mrc_layout(path: Path) -> Layout:
    with unreadable(path, "an MRC file"), warnings.catch_warnings(action="ignore"):
        # Be permissive, since many microscopes omit the format's identifying fields.
        with mrc.MrcFile(path, permissive=True, header_only=True) as file:
            header = file.header
        shape = tuple(map(int, mrc_utils.data_shape_from_header(header)))
        stored, offset = (
            mrc_utils.data_dtype_from_header(header),
            header.nbytes + int(header.nsymbt),
        )
        if offset < header.nbytes:
            raise ValueError("its extended header has a negative size")
    # IMOD marks in its own flags whether mode 0 is signed.
    stamp, flags = np.frombuffer(header.tobytes(), header.nx.dtype, 2, 152)
    is_unsigned = stored == np.int8 and stamp == 1146047817 and not flags & 1
    return _contiguous(path, shape, np.dtype(np.uint8) if is_unsigned else stored, offset)


def raw_layout(path: Path, raw: Raw | None) -> Layout:
    size = File.at(path).size
    if raw is None:
        raise InputError(
            f"{path} has no header: give `raw_shape=VIEWS,ROWS,COLUMNS` and `raw_dtype=`"
        )
    shape, plane = raw.shape, math.prod(raw.shape[1:]) * raw.dtype.itemsize
    if shape[0] == -1:
        shape = (max((size - raw.offset) // max(plane, 1), 1), *shape[1:])
    # Bytes left over mean that the shape or the type is wrong.
    if (needed := raw.offset + shape[0] * plane) != size:
        raise InputError(
            f"{path} has {size} bytes, but {shape} of {raw.dtype} after {raw.offset} bytes make "
            f"{needed}; check `raw_shape=`, `raw_dtype=` and `raw_offset=`"
        )
    return _contiguous(path, shape, raw.dtype, raw.offset)
