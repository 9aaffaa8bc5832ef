"""The functions and commands that take a volume."""

import os
from collections.abc import Sequence
from typing import Any, Literal

from gdsbatch import InputError
from recon.app.entry_points import entry_point
from recon.settings import parsing
from recon.settings.config import parse_options
from recon.settings.keywords import Span
from recon.settings.messages import Messages
from recon.volumes.converting import CONVERT_OPTIONS, convert_volume
from recon.volumes.stitching import STITCH_OPTIONS, Stitched, stitch_volumes
from recon.volumes.volume import StoredVolume, VolumeOrPath
from recon.volumes.writing import Written


@entry_point
def convert(
    volume: VolumeOrPath,
    output: str | os.PathLike[str],
    *,
    slices: Span | None = None,
    region: Sequence[Span] | str | None = None,
    bin: int | None = None,
    dtype: Literal["float32", "float16", "uint16", "uint8"] | None = None,
    output_range: Sequence[float] | str | None = None,
    compress: bool = False,
    dataset: str | None = None,
    overwrite: bool = False,
    strict: bool = False,
    quiet: bool = False,
    verbose: bool = False,
    device: str = "auto",
    engine: str = "auto",
    memory_limit: int | str | None = None,
) -> Written:
    """Copy a volume to another format or type, or only a part of it, or with coarser voxels.

    Parameters
    ----------
    volume
        A `Volume`, or the path of one. Every time point of a series is copied.
    output
        A `.h5`, `.tif`, `.zarr` or `.npy`, or a folder for TIFF slices.
    slices
        Only these slices, as "A:B". They index the volume as it is stored, before any binning.
    region
        Only this part of each, as "Y0:Y1,X0:X1".
    bin
        Average cubes with this many voxels along an edge.
    dtype
        The new type. By default, the volume's own.
    output_range
        What the integers span. By default the volume's own range, or that of sample slices.
    compress
        Compress a `.zarr` output, without loss.
    dataset
        The array, in an HDF5 file or Zarr store that has several.
    overwrite
        Replace an existing output, once the new one is whole.
    strict
        Fail on any warning.
    quiet
        Show no progress.
    verbose
        Log each read to standard error.
    device
        "auto" (a GPU if one can be used), "cpu", "cuda" or "cuda:N".
    engine
        "auto", "cufile", "kvikio" or "posix".
    memory_limit
        The most device memory to use, in bytes or as text such as "8GiB".

    Returns
    -------
    Written
        What was done. Its attributes are the keys of `recon convert --json`.

    Examples
    --------
    >>> recon.convert("volume.h5", "small.tif", bin=2, dtype="uint8").voxel_size
    0.0026
    """
    given = {name: value for name, value in locals().items() if name in CONVERT_OPTIONS}
    options = parse_options(given, CONVERT_OPTIONS)
    source = StoredVolume.at(volume, options.get("dataset"))
    return convert_volume(source, output, options, Messages())


@entry_point
def stitch(
    volumes: Sequence[VolumeOrPath],
    output: str | os.PathLike[str],
    *,
    overlap: int | Sequence[int] | str = "auto",
    dtype: Literal["float32", "float16", "uint16", "uint8"] | None = None,
    output_range: Sequence[float] | str | None = None,
    compress: bool = False,
    dataset: str | None = None,
    overwrite: bool = False,
    strict: bool = False,
    quiet: bool = False,
    verbose: bool = False,
    device: str = "auto",
    engine: str = "auto",
    memory_limit: int | str | None = None,
) -> Stitched:
    """Join volumes that were scanned at several heights. Those that do not match are refused.

    Parameters
    ----------
    volumes
        Each a `Volume` or the path of one, from the top down.
    output
        A `.h5`, `.tif`, `.zarr` or `.npy`, or a folder for TIFF slices.
    overlap
        The slices that neighbours share: "auto", one number, or one for each pair.
    dtype
        The new type. By default, that of the first volume.
    output_range
        What the integers span. By default, the ranges of all the volumes.
    compress
        Compress a `.zarr` output, without loss.
    dataset
        The array, in HDF5 files or Zarr stores that have several.
    overwrite
        Replace an existing output, once the new one is whole.
    strict
        Fail on any warning.
    quiet
        Show no progress.
    verbose
        Log each read to standard error.
    device
        "auto" (a GPU if one can be used), "cpu", "cuda" or "cuda:N".
    engine
        "auto", "cufile", "kvikio" or "posix".
    memory_limit
        The most device memory to use, in bytes or as text such as "8GiB".

    Returns
    -------
    Stitched
        What was done, with the `overlaps` and the sideways `shifts`.

    Examples
    --------
    >>> recon.stitch(["top.h5", "middle.h5", "bottom.h5"], "whole.zarr").overlaps
    [212, 209]
    """
    given = {name: value for name, value in locals().items() if name in STITCH_OPTIONS}
    return stitch_parsed(volumes, output, overlap, parse_options(given, STITCH_OPTIONS), Messages())


def stitch_parsed(
    volumes: Sequence[VolumeOrPath],
    output: str | os.PathLike[str],
    overlap: Any,
    options: dict[str, Any],
    messages: Messages,
) -> Stitched:
    if not isinstance(volumes, list | tuple):
        raise InputError("stitching takes a list of volumes, the top one first")
    parse, pairs = parsing.or_none_for_auto(parsing.count(1 << 30, 0)), max(len(volumes) - 1, 1)
    try:
        overlaps = [parse(each) for each in parsing.listed(overlap)]
    except ValueError:
        overlaps = []
    if len(overlaps) not in (1, pairs):
        raise InputError(
            f"`overlap=` must be auto, a number of slices, or {pairs} of those, not {overlap!r}"
        )
    sources = [StoredVolume.at(each, options.get("dataset")) for each in volumes]
    return stitch_volumes(sources, output, overlaps * (pairs // len(overlaps)), options, messages)
