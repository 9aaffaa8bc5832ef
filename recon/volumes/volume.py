"""`Volume` and `open_volume`: a volume on disk, with its record."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch import InputError
from gdsbatch.toolkit import (
    Array,
    Device,
    DiskArray,
    Layout,
    Origin,
    choose_device,
    fingerprint,
    format_of,
    html_table,
    limit_to_read,
    open_layout,
    series_layout,
    slice_names,
    time_point_names,
    user_path,
)
from recon.scans.scan import open_scan
from recon.settings.config import parse_options
from recon.settings.records import Record, is_of_volume, read_record
from recon.volumes.describing import describe

_OPENING = ("dataset", "device", "engine", "memory_limit")


@dataclass(frozen=True)
class StoredVolume:
    """Where a volume's values lie, and what they mean. No file is open."""

    path: Path
    dataset: str | None
    layout: Layout
    # Empty if another program wrote the volume.
    record: Record

    @classmethod
    def at(cls, volume: "VolumeOrPath", dataset: str | None = None) -> "StoredVolume":
        if isinstance(volume, Volume):
            return cls.at(volume.path, dataset or volume._dataset)
        if not isinstance(volume, str | os.PathLike):
            raise InputError(f"expected the path of a volume, not {type(volume).__name__}")
        path = user_path(volume, "the volume").absolute()
        if path.suffix == ".partial":
            raise InputError(f"{path} is not finished; run its job again to finish it")
        record = read_record(path) or {}
        if not is_of_volume(record):
            _refuse_scan(path, dataset)
        if dataset:
            # The record is of one array. Another, such as a coarser level, has other voxels.
            layout = open_layout(path, dataset)
            is_recorded = list(layout.shape) == record.get("shape")
            return cls(path, dataset, _checked(layout), record if is_recorded else {})
        layout = _recorded_layout(path, record) if record else open_layout(path)
        return cls(path, None, _checked(layout), record)

    @property
    def shape(self) -> tuple[int, ...]:
        """(slices, y, x), or for a series (time, slices, y, x)."""
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype:
        return self.layout.dtype

    @property
    def span(self) -> tuple[float, float] | None:
        """What an integer volume's 0 and largest number stand for."""
        span = self.record.get("output_range")
        return (span[0], span[1]) if span else None

    @property
    def voxel(self) -> float:
        """The voxel's edge in the unit of the origin: millimetres, or else the scan's pixels."""
        record, options = self.record, self.record.get("options") or {}
        in_pixels = record.get("voxel_pixels") or options.get("voxel_size") or options.get("bin", 1)
        return record.get("voxel_size") or in_pixels

    def origin_at(self, z: float, y: float, x: float) -> list[float] | None:
        """The (z, y, x) of the voxel with these indices, if the origin is known. Rows run down."""
        if not (origin := self.record.get("origin")):
            return None
        return [start + n * self.voxel for start, n in zip(origin, (z, -y, x), strict=True)]

    def limit_to_read(self, device: Device, voxels: int) -> int:
        """A memory limit under which this many voxels can be read at once."""
        return limit_to_read(self.layout, device, voxels * self.dtype.itemsize)

    def open(self, device: Device, engine: str, limit: int) -> DiskArray:
        return DiskArray(self.layout, device, engine, limit)

    def values_of(self, stored: Array) -> Array:
        """Stored numbers, or means of them, as float32 in the record's units; maybe in place."""
        return _values_of(stored, self.dtype, self.span)


def is_volume(path: object) -> bool:
    """Whether it is the path of a volume that this program wrote."""
    is_path = isinstance(path, str | os.PathLike)
    return is_path and is_of_volume(read_record(user_path(path, "the scan")))


def _values_of(stored: Array, dtype: np.dtype, span: Any) -> Array:
    with np.errstate(over="ignore"):
        values = stored.astype(np.float32, order="C", copy=False)
    if span:
        values *= (span[1] - span[0]) / np.iinfo(dtype).max
        values += span[0]
    return values


def _refuse_scan(path: Path, dataset: str | None) -> None:
    """Only its angles or flats tell a scan from the volume of another program."""
    scan = None
    with suppress(InputError):
        scan = open_scan(path, dataset=dataset)
    if scan and (scan.angles is not None or scan.flats):
        raise InputError(
            f"{path} is a scan, with {'flats' if scan.flats else 'angles'}, and not a volume; "
            "`recon run` makes a volume of it"
        )


def _recorded_layout(path: Path, record: Record) -> Layout:
    """The layout of a volume that this program wrote, which must still be whole."""
    shape, kind = tuple(record["shape"]), format_of(path)
    if kind not in ("series", "tiff"):
        layout = open_layout(path)
    else:
        # Unlike `open_layout`, this keeps the first axis of a volume of one slice.
        files = [path] if kind == "tiff" else _slice_files(path, record)
        layout = series_layout(files, str(path))
        if len(shape) == 4 and layout.shape[0] == shape[0] * shape[1]:
            layout = replace(
                layout, shape=(*shape[:2], *layout.shape[1:]), chunks=(1, *layout.chunks)
            )
    if layout.shape != shape:
        raise InputError(f"{path} holds {layout.shape} voxels, but was written with {shape}")
    # Zarr would read a chunk whose file is lost as zeros.
    if is_of_volume(record) and len(layout.some_holes(1)):
        raise InputError(f"{path} has lost some of its slices; was it copied whole?")
    return layout


def _slice_files(folder: Path, record: Record) -> list[Path]:
    *times, slices, _, _ = record["shape"]
    folders = [folder / name for name in time_point_names(times[0])] if times else [folder]
    names = slice_names(record["first_slice"], slices)
    return [each / name for each in folders for name in names]


def _checked(layout: Layout) -> Layout:
    is_real = layout.dtype.kind in "iuf"
    if len(layout.shape) not in (3, 4) or not is_real or not math.prod(layout.shape):
        raise InputError(
            f"{layout.name} is {layout.shape} {layout.dtype}, but a volume has real numbers as "
            "(slices, y, x) or (time, slices, y, x)"
        )
    return layout


class _VolumeOrigin(Origin):
    """Opens a pickled volume again."""

    def layout(self, expected: str) -> Layout:
        layout = StoredVolume.at(self.path, self.dataset).layout
        if fingerprint(layout) != expected:
            raise InputError(f"{self.path} has changed since it was opened; open it again")
        return layout


class Volume(DiskArray):
    """A volume on disk, as `open_volume` returns it: an array of `gdsbatch.open`, with a record.

    Indexing gives the numbers as they are stored, and `values` turns those into physical values.

    Parameters
    ----------
    stored
        Where its values lie. Call `open_volume`, which finds that, and not this class.
    options
        Those of `open_volume`, parsed.

    Attributes
    ----------
    record : dict
        How it was made, and what its values mean. It is empty if another program wrote it.
    path : Path
        Where it is.

    Examples
    --------
    >>> with recon.open_volume("volume.h5") as volume:
    ...     image, millimetres = volume[500], volume.record["voxel_size"]
    """

    def __init__(self, stored: StoredVolume, options: dict[str, Any]) -> None:
        name, engine = options.get("device", "auto"), options.get("engine", "auto")
        device, limit = choose_device(name), options.get("memory_limit")
        origin = _VolumeOrigin(stored.path, stored.dataset, None, name, engine, limit)
        super().__init__(stored.layout, device, engine, device.memory_limit(limit), origin=origin)
        self.path, self._dataset, self.record = stored.path, stored.dataset, stored.record

    def __getstate__(self) -> tuple[Any, ...]:
        return super().__getstate__(), self.path, self._dataset, self.record

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        array, self.path, self._dataset, self.record = state
        super().__setstate__(array)

    def values(self, key: Any = ...) -> Array:
        """Read a selection as physical values, whatever type they are stored in.

        Parameters
        ----------
        key : index
            As for indexing. By default, the whole volume.

        Returns
        -------
        cupy.ndarray or numpy.ndarray
            Float32, in the record's `units`. Integers are scaled to its `output_range`.

        Examples
        --------
        >>> attenuation = volume.values(numpy.s_[500, 100:200])
        """
        with self._source.target.current():
            return _values_of(self[key], self.dtype, self.record.get("output_range"))

    def __repr__(self) -> str:
        return f"<Volume {self.path}: {self.shape} {self.dtype}>"

    def _repr_html_(self) -> str:
        rows = describe(self.record, self.shape, self.dtype)
        return html_table(f"Volume {self.path}", rows, warnings=self.record.get("warnings", ()))


VolumeOrPath = Volume | str | os.PathLike[str]


def open_volume(
    path: str | os.PathLike[str],
    *,
    dataset: str | None = None,
    device: str = "auto",
    engine: str = "auto",
    memory_limit: int | str | None = None,
) -> Volume:
    """Open a volume on disk, with its record. Only its metadata is read.

    Parameters
    ----------
    path : str or path
        A volume or a series of them, in any output format. Those of other programs open too.
    dataset : str, optional
        The array, in an HDF5 file or Zarr store that has several.
    device : str
        "auto" (a GPU if one can be used), "cpu", "cuda" or "cuda:N".
    engine : str
        "auto", "cufile", "kvikio" or "posix".
    memory_limit : int or str, optional
        The most device memory to use, in bytes or as text such as "8GiB".

    Returns
    -------
    Volume
        An array of (slices, y, x), or of (time, slices, y, x), with `.record`.

    Examples
    --------
    >>> volume = recon.open_volume("volume.zarr")
    >>> volume.record["center"], volume[500].shape
    (1023.5, (2048, 2048))
    """
    given = dict(zip(_OPENING, (dataset, device, engine, memory_limit), strict=True))
    options = parse_options(given, _OPENING)
    return Volume(StoredVolume.at(path, options.get("dataset")), options)
