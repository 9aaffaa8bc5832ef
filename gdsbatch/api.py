"""The public functions. Each checks its arguments and hands over to `read` or `write`."""

import math
import operator
import os
from collections.abc import Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch.formats.flat import Raw
from gdsbatch.formats.layout import MOST_BYTES, check_dtype
from gdsbatch.formats.opening import open_layout
from gdsbatch.formats.volumes.base import Description
from gdsbatch.read.array import DiskArray
from gdsbatch.read.fetcher import Fetcher, staging_for
from gdsbatch.read.origin import Origin
from gdsbatch.read.ranges import checked_requests, device_of_output, read_requests, regular_file
from gdsbatch.read.relay.board import Board
from gdsbatch.read.relay.serving import RequestQueue
from gdsbatch.runtime import foreign
from gdsbatch.runtime.device import Array, choose_device, device_of, to_numpy
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.paths import user_path
from gdsbatch.runtime.sizes import GIB, limit_too_small
from gdsbatch.write.array import WritableArray
from gdsbatch.write.publishing import PendingOutput
from gdsbatch.write.writers.base import least_staging

_MOST_CAPACITY, _LONGEST_TIMEOUT = 1 << 22, 3600


def _check_names(**names: Any) -> None:
    for keyword, name in names.items():
        if not isinstance(name, str | None) or "\0" in (name or ""):
            raise InputError(f"{name!r} is not a name, as `{keyword}=` must be")


def _millimetres(size: Any) -> float:
    if isinstance(size, bool) or not isinstance(size, Real) or not 1e-9 <= float(size) <= 1e9:
        raise InputError(f"`voxel_size=` must be one positive number of millimetres, not {size!r}")
    return float(size)


def open(
    path: str | os.PathLike[str],
    dataset: str | None = None,
    *,
    raw_shape: Sequence[int] | None = None,
    raw_dtype: Any = None,
    raw_offset: int = 0,
    device: str = "auto",
    engine: str = "auto",
    memory_limit: int | str | None = None,
) -> DiskArray:
    """Open an array on disk, to read it into GPU memory (or host memory on the CPU).

    Parameters
    ----------
    path : str or path
        An HDF5, TIFF, `.npy`, MRC or raw file, a Zarr store, or a folder or pattern of TIFFs.
    dataset : str, optional
        The array in an HDF5 file or Zarr store. By default `/exchange/data`, or the only one.
    raw_shape : sequence of int, optional
        The shape of a raw file. The first axis may be -1, for as many as the file holds.
    raw_dtype : dtype, optional
        The type of a raw file's values, such as "uint16" or ">f4".
    raw_offset : int
        The bytes to skip at the start of a raw file.
    device : str
        "auto" (a GPU if one can be used), "cpu", "cuda" or "cuda:N".
    engine : str
        "auto", "cufile", "kvikio" or "posix". "auto" uses GPUDirect Storage where it works.
    memory_limit : int or str, optional
        The most device memory to use, in bytes or as text such as "8GiB". By default, 80% of
        what is free. It covers the staging buffers and the results that are read ahead.

    Returns
    -------
    DiskArray
        An array to index or stream. Close it, or use it in a `with` block.

    Examples
    --------
    >>> with gdsbatch.open("scan.h5") as scan:
    ...     sinogram = scan[:, 100]
    """
    _check_names(dataset=dataset, engine=engine)
    path, raw = user_path(path, "the file"), Raw.of(raw_shape, raw_dtype, raw_offset)
    layout, chosen = open_layout(path, dataset, raw), choose_device(device)
    origin = Origin(path.absolute(), dataset, raw, str(device), engine, memory_limit)
    return DiskArray(layout, chosen, engine, chosen.memory_limit(memory_limit), origin=origin)


def create(
    path: str | os.PathLike[str],
    shape: Sequence[int],
    dtype: Any,
    *,
    dataset: str = "/exchange/data",
    voxel_size: float | None = None,
    overwrite: bool = False,
    compress: bool = False,
    device: str = "auto",
    engine: str = "auto",
    memory_limit: int | str | None = None,
) -> WritableArray:
    """Create a volume on disk, to write slice by slice.

    Parameters
    ----------
    path : str or path
        A name that ends in `.h5`, `.tif`, `.zarr` or `.npy`, or no suffix for a folder of TIFFs.
    shape : sequence of int
        The volume's shape. Slices are taken along the first axis.
    dtype : dtype
        The stored type. Assigned values are converted to it, and integers saturate.
    dataset : str
        The dataset's name in an HDF5 file.
    voxel_size : float, optional
        The voxel's edge in millimetres. It is recorded, and stored where viewers look for it.
    overwrite : bool
        Replace an existing output, once the new one is complete.
    compress : bool
        Compress with Blosc. Only for `.zarr`.
    device : str
        "auto" (a GPU if one can be used), "cpu", "cuda" or "cuda:N".
    engine : str
        "auto", "cufile", "kvikio" or "posix". "auto" uses GPUDirect Storage where it works.
    memory_limit : int or str, optional
        The most device memory to use, in bytes or as text such as "8GiB". By default, 80% of
        what is free.

    Returns
    -------
    WritableArray
        The volume. It appears at `path` when it is closed without an error.

    Examples
    --------
    >>> with gdsbatch.create("volume.h5", (8, 64, 64), "float32") as volume:
    ...     volume[0:8] = numpy.ones((8, 64, 64))
    """
    user_path(path, "the output")
    _check_names(dataset=dataset, engine=engine)
    if not all(isinstance(each, Integral | np.bool_ | None) for each in (overwrite, compress)):
        raise InputError("`overwrite=` and `compress=` must be True or False")
    # It stays text, because a trailing slash asks for a folder.
    path = os.path.expanduser(path)
    try:
        extents = tuple(operator.index(n) for n in np.atleast_1d(to_numpy(shape)))
        stored = np.dtype(dtype).newbyteorder("=")
    except (TypeError, ValueError, SyntaxError) as error:
        raise InputError(f"cannot create {path} as {shape!r} {dtype!r}: {error}") from error
    if not extents or min(extents) < 1:
        raise InputError(f"cannot create {path}: every axis of {extents} must be at least 1")
    if math.prod(extents) > MOST_BYTES:
        raise InputError(f"cannot create {path}: the limit is 2^50 elements")
    check_dtype(stored, str(path))
    details = {} if voxel_size is None else {"voxel_size": _millimetres(voxel_size)}
    output = PendingOutput(path, overwrite=overwrite, compress=compress)
    chosen = choose_device(device)
    limit = chosen.memory_limit(memory_limit)
    volume = Description(extents, stored, dataset, details=details)
    # Half is staging, and half is left for converting sources.
    if limit < (least := 2 * least_staging(volume.slice_bytes if compress else 0)):
        raise limit_too_small(limit, least, f"writing {path}")
    return WritableArray(output, volume, chosen, engine, limit // 2)


def read_ranges(
    path: str | os.PathLike[str],
    offsets: Any,
    sizes: Any,
    *,
    out: Array | None = None,
    device: str = "auto",
    engine: str = "auto",
    memory_limit: int | str | None = None,
) -> Array:
    """Read many byte ranges of any file, merging nearby ones into large transfers.

    The last few files stay set up between calls, so a loop of small calls is cheap.

    Parameters
    ----------
    path : str or path
        The file.
    offsets : array of int
        Where each range starts. Ranges may overlap and come in any order. An array in GPU memory
        is read after the work already queued on the current stream.
    sizes : int or array of int
        The bytes in each range, or one number for all.
    out : array, optional
        A contiguous uint8 array of the total size, to fill and return. It decides the device.
        Like `offsets` and `sizes`, it may be of any library that offers DLPack.
    device : str
        "auto" (a GPU if one can be used), "cpu", "cuda" or "cuda:N".
    engine : str
        "auto", "cufile", "kvikio" or "posix". "auto" uses GPUDirect Storage where it works.
    memory_limit : int or str, optional
        The most device memory to use, in bytes or as text such as "8GiB". By default, 80% of
        what is free.

    Returns
    -------
    cupy.ndarray or numpy.ndarray
        The ranges as uint8, end to end in the order given.

    Examples
    --------
    >>> gdsbatch.read_ranges("links.bin", [4096, 0], 16).shape
    (32,)
    """
    _check_names(engine=engine)
    file, offsets = regular_file(user_path(path, "the file")), foreign.adopt(offsets)
    requests, home = checked_requests(file, offsets, sizes), device_of(offsets)
    if out is None:
        chosen = home if home.is_gpu and device == "auto" else choose_device(device)
        return read_requests(file, requests, None, chosen, engine, memory_limit)
    target = foreign.shared(out)
    chosen = device_of_output(target, int(requests.size.sum()), device)
    read_requests(file, requests, target, chosen, engine, memory_limit)
    return out


def open_queue(
    path: str | os.PathLike[str],
    *,
    capacity: int = 1 << 16,
    timeout: float = 30.0,
    device: str = "auto",
    engine: str = "auto",
    memory_limit: int | str | None = None,
) -> RequestQueue:
    """Open any file so that running kernels can request reads from it.

    Kernels include `gdsbatch.cuh`, from the folder that `get_include` returns.

    Parameters
    ----------
    path : str or path
        The file.
    capacity : int
        The most requests that may be in flight at once.
    timeout : float
        The seconds that a kernel waits for one request before it gives up.
    device : str
        "auto" (a GPU if one can be used), "cpu", "cuda" or "cuda:N".
    engine : str
        "auto", "cufile", "kvikio" or "posix". "auto" uses GPUDirect Storage where it works.
    memory_limit : int or str, optional
        The most device memory to use, in bytes or as text such as "8GiB". By default, 80% of
        what is free.

    Returns
    -------
    RequestQueue
        The queue that runs the kernels. Close it, or use it in a `with` block.

    Examples
    --------
    >>> with gdsbatch.open_queue("links.bin") as queue:
    ...     queue.run(kernel, (4,), (256,), (nodes,))
    """
    _check_names(engine=engine)
    if not isinstance(capacity, Integral) or not 1 <= int(capacity) <= _MOST_CAPACITY:
        raise InputError(f"capacity must be from 1 to {_MOST_CAPACITY}, not {capacity!r}")
    if not isinstance(timeout, Real) or timeout <= 0 or not timeout <= _LONGEST_TIMEOUT:
        raise InputError(f"timeout must be over 0 and up to {_LONGEST_TIMEOUT} s, not {timeout!r}")
    file, chosen = regular_file(user_path(path, "the file")), choose_device(device)
    limit, slots = chosen.memory_limit(memory_limit), int(capacity) * Board.SLOT_BYTES
    size, count = staging_for(min(limit, GIB))
    if slots + size * count > limit:
        raise limit_too_small(limit, 1.1 * slots + size, f"a queue of {capacity} requests")
    with chosen.current():
        board = Board(chosen, int(capacity), float(timeout))
        return RequestQueue(file, board, Fetcher([file], chosen, engine, size, count))


def get_include() -> str:
    """Find the header for kernels that use `open_queue`.

    Returns
    -------
    str
        The folder of `gdsbatch.cuh`, for a compiler's `-I`.

    Examples
    --------
    >>> kernel = cupy.RawKernel(source, "chase", options=("-I" + gdsbatch.get_include(),))
    """
    return str(Path(__file__).parent / "read" / "relay" / "include")
