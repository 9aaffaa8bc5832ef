"""The options as typed keywords. Do not edit: .ci/write_keywords.py writes it."""

import os
from collections.abc import Sequence
from typing import Any, Literal, TypedDict

Span = slice | range | str

# fmt: off

class _Config(TypedDict, total=False):
    config: str | os.PathLike[str] | None
    """Options in a TOML file. Keywords override them."""


class ArrayScanKeywords(_Config, total=False):
    dataset: str | None
    """The projections' HDF5 or Zarr dataset."""
    axes: Sequence[str] | str | None
    """The stored order; two names for one sinogram."""
    values: Literal["counts", "transmission", "attenuation"] | None
    """What the projections hold."""
    raw_shape: Sequence[int] | str | None
    """A headerless file's shape; the first may be -1."""
    raw_dtype: Any
    """Its type, as in uint16, or >u2 for big-endian."""
    raw_offset: int | str | None
    """The bytes to skip at its start."""
    allow_incomplete: bool | None
    """Use the views that have been written so far."""
    flats: Any
    """A file, FILE::/dataset, folder or pattern (repeatable)."""
    flats_after: Any
    """Flats from after the scan, to interpolate towards."""
    darks: Any
    """Dark frames, in the same forms as flats (repeatable)."""
    flat_value: float | str | None
    """One flat level for all pixels."""
    dark_value: float | str | None
    """One dark level for all pixels."""
    air_columns: Span | None
    """Normalise each view by these columns, which see only air."""
    endpoint: bool | None
    """The last view is at STOP, not a step before it."""
    angle_unit: Literal["deg", "rad"] | None
    """The angles' unit."""
    reverse_angles: bool | None
    """The sample turned the other way: negate the angles."""
    angle_offset: float | str | None
    """Add this to every angle, which turns the image."""
    views: Sequence[Span] | Span | None
    """Use only these views."""
    columns: Span | None
    """Use only these columns; the rest is discarded."""
    bin: int | str | None
    """Average squares of detector pixels."""
    beam: Literal["auto", "parallel", "cone"] | None
    """auto is cone when a source distance is known."""
    center: float | str | None
    """The rotation axis's column (default: auto)."""
    offset_scan: str | bool | None
    """A 360 degree scan with the axis off to one side, for a wider field."""
    pixel_size: float | str | None
    """The stored pixels' pitch: mm, or as in 0.65um."""
    source_to_axis: float | str | None
    """From the source to the rotation axis."""
    source_to_detector: float | str | None
    """From the source to the detector."""
    center_row: float | str | None
    """The row that the central ray meets (default: the middle)."""
    detector_roll: float | str | None
    """The detector's turn about the central ray."""
    axis_tilt: float | str | None
    """Laminography: the axis's top leans this far from the source."""
    pitch: float | str | None
    """A helix: the sample's travel along the axis in one turn."""
    heights: Any
    """The sample's travel along the axis, for each view."""
    shifts: Any
    """The columns and rows by which each view is displaced."""
    vectors: Any
    """Any path: twelve numbers for each view, in ASTRA's order."""


class ScanKeywords(ArrayScanKeywords, total=False):
    angles: Any
    """A text file, FILE::/dataset, or even steps."""


class _ComputeKeywords(ArrayScanKeywords, total=False):
    verbose: bool | None
    """Log the route, the plan and each read to standard error."""
    distortion: Any
    """Discorpy's coefficients of a lens's distortion."""
    device: str | None
    """Where to compute."""
    engine: Literal["auto", "cufile", "kvikio", "posix"] | None
    """How bytes move to and from storage."""
    require_gds: bool | None
    """Refuse to run unless storage is reached by true DMA."""
    memory_limit: int | str | None
    """Bounds the device's buffers, as in 8GiB."""


class CenterKeywords(_ComputeKeywords, total=False):
    angles: Any
    """A text file, FILE::/dataset, or even steps."""


class ExportKeywords(CenterKeywords, total=False):
    overwrite: bool | None
    """Replace an existing output, once the new one is whole."""
    restart: bool | None
    """Discard an unfinished output instead of resuming it."""
    dry_run: bool | None
    """Check and plan the job, but reconstruct and write nothing."""
    strict: bool | None
    """Fail on any warning."""
    quiet: bool | None
    """Show no progress and no summary."""
    slices: Span | None
    """Only these slices."""
    rows: Span | None
    """Only the slices level with these rows of the file."""
    zingers: float | str | None
    """Replace pixels that are this far above the median around them."""
    phase: Literal["none", "paganin"] | None
    """Phase retrieval."""
    energy: float | str | None
    """The photons' energy."""
    propagation_distance: float | str | None
    """From the sample to the detector."""
    delta_beta: float | str | None
    """The material's delta / beta; larger is smoother."""
    rings: Literal["none", "sorting", "all", "wavelet"] | None
    """Remove stripes from the sinograms."""
    ring_size: int | str | None
    """The window; over twice a stripe's width."""
    ring_snr: float | str | None
    """With all: lower finds more dead and wide stripes."""
    beam_hardening: Sequence[float] | str | None
    """Replace attenuation p by C1 p + C2 p² + ...; auto is for one material."""
    compress: bool | None
    """Compress a .zarr output, without loss."""


class FbpKeywords(_ComputeKeywords, total=False):
    scratch: str | os.PathLike[str] | None
    """For an iterative method's state (default: beside OUT)."""
    slices: Span | None
    """Only these slices."""
    rows: Span | None
    """Only the slices level with these rows of the file."""
    region: Sequence[Span] | Span | None
    """Only this part of each slice."""
    size: int | str | None
    """Voxels across a whole slice."""
    voxel_size: float | str | None
    """The voxel's edge (cone beam)."""
    algorithm: Literal["auto", "fourier", "direct", "sirt", "cgls", "tv"] | None
    """auto is the fastest; direct back-projects in float32 throughout; the last three iterate."""
    iterations: int | str | None
    """Passes over the data (default: auto, until the image settles)."""
    regularization: float | str | None
    """With tv: larger is smoother, and 1 is typical (default: auto)."""
    nonnegative: bool | None
    """Keep voxels from falling below zero (default: only with tv)."""
    filter: Literal["ramp", "shepp-logan", "cosine", "hamming", "hann", "parzen"] | None
    """From sharpest to smoothest."""
    pad: float | str | None
    """Extend rows by this much of their width."""
    circle_mask: bool | None
    """Set voxels outside the inscribed circle to zero."""
    zingers: float | str | None
    """Replace pixels that are this far above the median around them."""
    phase: Literal["none", "paganin"] | None
    """Phase retrieval."""
    energy: float | str | None
    """The photons' energy."""
    propagation_distance: float | str | None
    """From the sample to the detector."""
    delta_beta: float | str | None
    """The material's delta / beta; larger is smoother."""
    rings: Literal["none", "sorting", "all", "wavelet"] | None
    """Remove stripes from the sinograms."""
    ring_size: int | str | None
    """The window; over twice a stripe's width."""
    ring_snr: float | str | None
    """With all: lower finds more dead and wide stripes."""
    beam_hardening: Sequence[float] | str | None
    """Replace attenuation p by C1 p + C2 p² + ...; auto is for one material."""


class ImageKeywords(FbpKeywords, total=False):
    angles: Any
    """A text file, FILE::/dataset, or even steps."""


class ReconstructKeywords(ImageKeywords, total=False):
    overwrite: bool | None
    """Replace an existing output, once the new one is whole."""
    restart: bool | None
    """Discard an unfinished output instead of resuming it."""
    dry_run: bool | None
    """Check and plan the job, but reconstruct and write nothing."""
    strict: bool | None
    """Fail on any warning."""
    quiet: bool | None
    """Show no progress and no summary."""
    follow: bool | None
    """Read a scan while it is written, and finish when it ends."""
    idle: float | str | None
    """Stop waiting after so long with no change (follow: 60)."""
    dtype: Literal["float32", "float16", "uint16", "uint8"] | None
    """The volume's type."""
    output_range: Sequence[float] | str | None
    """What the integers span (default: from sample slices)."""
    series: Sequence[int] | int | str | None
    """A volume for each window of this many views."""
    compress: bool | None
    """Compress a .zarr output, without loss."""
    workers: int | str | None
    """Share the job among this many local processes."""
    scheduler: str | None
    """Share it on this Dask cluster."""
