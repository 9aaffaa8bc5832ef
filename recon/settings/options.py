"""Every option, once. The Python keywords, the flags, the help and the record come from here."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from gdsbatch.toolkit import parse_size
from recon.settings import discorpy, parsing

FILTERS = ("ramp", "shepp-logan", "cosine", "hamming", "hann", "parzen")
ITERATIVE = ("sirt", "cgls", "tv")
# The options of iterative methods, and the methods that take each.
ITERATING = {"iterations": ITERATIVE, "regularization": ("tv",), "nonnegative": ("sirt", "tv")}
# The most rows or columns of a detector or a slice, and the most views.
LARGEST_SIZE, MOST_VIEWS = 1 << 15, 1 << 20

JOB, INPUT, FLATS, ANGLES = "Job", "Input", "Flats", "Angles"
INPUT_SELECTION, OUTPUT_SELECTION = "Input selection", "Output selection"
GEOMETRY, METHOD, CORRECTIONS, OUTPUT = "Geometry", "Method", "Corrections", "Output"
RESOURCES, WORKERS = "Resources", "Workers"

SCAN_GROUPS = (INPUT, FLATS, ANGLES, INPUT_SELECTION, GEOMETRY)
IMAGE_GROUPS = (*SCAN_GROUPS, OUTPUT_SELECTION, METHOD, CORRECTIONS)
ALL_GROUPS = (JOB, *IMAGE_GROUPS, OUTPUT, RESOURCES, WORKERS)
# What is taken for finding the centre, and for images that are not stored as a volume.
CENTER_OPTIONS = (*SCAN_GROUPS, "distortion", RESOURCES, "verbose")
IMAGE_OPTIONS = (*IMAGE_GROUPS, RESOURCES, "verbose", "scratch")
PREVIEW_OPTIONS = (*IMAGE_OPTIONS, "overwrite", "output_range", "follow", "idle")
EXPORT_OPTIONS = (
    *("overwrite", "restart", "dry_run", "strict", "quiet", "verbose"),
    *(*SCAN_GROUPS, "slices", "rows", CORRECTIONS, "compress", RESOURCES),
)
# What is taken for writing a volume that is made from others.
WRITING_OPTIONS = (
    *("overwrite", "strict", "quiet", "verbose", "dtype", "output_range", "compress"),
    *("device", "engine", "memory_limit"),
)

# Giving one of these drops the options that it contradicts from any source of lower priority.
_DISPLACES = {
    "flats": ("flat_value", "flats_after"),
    "flat_value": ("flats", "flats_after"),
    "darks": ("dark_value",),
    "dark_value": ("darks",),
    "angles": ("endpoint", "angle_unit"),
    "pitch": ("heights",),
    "heights": ("pitch",),
    "vectors": (
        "center",
        "detector_roll",
        "axis_tilt",
        "pitch",
        "heights",
        "reverse_angles",
        "angle_offset",
    ),
    "slices": ("rows",),
    "rows": ("slices",),
    "workers": ("scheduler",),
    "scheduler": ("workers",),
}


class Spec(NamedTuple):
    group: str
    parse: Callable[[Any], Any]
    # Empty for a switch, which takes no value.
    metavar: str
    help: str
    choices: tuple[str, ...] = ()


def _option(
    group: str, parse: Callable[[Any], Any], metavar: str, help: str, default: Any = None
) -> Any:
    return field(default=default, metadata={"spec": Spec(group, parse, metavar, help)})


def _switch(group: str, help: str) -> Any:
    return _option(group, parsing.switch, "", help, False)


def _choice(group: str, names: tuple[str, ...], help: str, *, defaults: bool = True) -> Any:
    spec = Spec(group, parsing.choice(*names), "|".join(names), help, names)
    return field(default=names[0] if defaults else None, metadata={"spec": spec})


# Comparing and printing are not needed, and would take a twentieth of the time of `recon --help`.
@dataclass(frozen=True, eq=False, repr=False)
class Options:
    """Parsed values. After changing an option here, run `python .ci/write_keywords.py`."""

    overwrite: bool = _switch(JOB, "Replace an existing output, once the new one is whole.")
    restart: bool = _switch(JOB, "Discard an unfinished output instead of resuming it.")
    dry_run: bool = _switch(JOB, "Check and plan the job, but reconstruct and write nothing.")
    strict: bool = _switch(JOB, "Fail on any warning.")
    quiet: bool = _switch(JOB, "Show no progress and no summary.")
    verbose: bool = _switch(JOB, "Log the route, the plan and each read to standard error.")
    follow: bool = _switch(JOB, "Read a scan while it is written, and finish when it ends.")
    idle: float | None = _option(
        JOB, parsing.positive, "SECONDS", "Stop waiting after so long with no change (follow: 60)."
    )
    scratch: Path | None = _option(
        JOB, parsing.folder, "FOLDER", "For an iterative method's state (default: beside OUT)."
    )

    dataset: str | None = _option(
        INPUT, parsing.dataset, "PATH", "The projections' HDF5 or Zarr dataset."
    )
    axes: tuple[str, ...] | None = _option(
        INPUT, parsing.axes, "views,rows,columns", "The stored order; two names for one sinogram."
    )
    values: str = _choice(
        INPUT, ("counts", "transmission", "attenuation"), "What the projections hold."
    )
    raw_shape: tuple[int, ...] | None = _option(
        INPUT, parsing.shape, "A,B,C", "A headerless file's shape; the first may be -1."
    )
    raw_dtype: str | None = _option(
        INPUT, parsing.type_name, "TYPE", "Its type, as in uint16, or >u2 for big-endian."
    )
    raw_offset: int | None = _option(
        INPUT, parsing.count(1 << 50, 0), "BYTES", "The bytes to skip at its start."
    )
    allow_incomplete: bool = _switch(INPUT, "Use the views that have been written so far.")

    flats: tuple[Any, ...] | None = _option(
        FLATS, parsing.frames, "PATH", "A file, FILE::/dataset, folder or pattern (repeatable)."
    )
    flats_after: tuple[Any, ...] | None = _option(
        FLATS, parsing.frames, "PATH", "Flats from after the scan, to interpolate towards."
    )
    darks: tuple[Any, ...] | None = _option(
        FLATS, parsing.frames, "PATH", "Dark frames, in the same forms as flats (repeatable)."
    )
    flat_value: float | None = _option(FLATS, parsing.number, "N", "One flat level for all pixels.")
    dark_value: float | None = _option(FLATS, parsing.number, "N", "One dark level for all pixels.")
    air_columns: slice | None = _option(
        FLATS, parsing.span, "A:B", "Normalise each view by these columns, which see only air."
    )

    angles: Any = _option(
        ANGLES,
        lambda value: value,
        "FILE|START:STOP",
        "A text file, FILE::/dataset, or even steps.",
    )
    endpoint: bool = _switch(ANGLES, "The last view is at STOP, not a step before it.")
    angle_unit: str | None = _choice(ANGLES, ("deg", "rad"), "The angles' unit.", defaults=False)
    reverse_angles: bool = _switch(ANGLES, "The sample turned the other way: negate the angles.")
    angle_offset: float = _option(
        ANGLES, parsing.number, "DEG", "Add this to every angle, which turns the image.", 0.0
    )

    views: tuple[slice, ...] | None = _option(
        INPUT_SELECTION, parsing.stepped_spans, "A:B[:STEP][,...]", "Use only these views."
    )
    columns: slice | None = _option(
        INPUT_SELECTION, parsing.span, "A:B", "Use only these columns; the rest is discarded."
    )
    bin: int = _option(
        INPUT_SELECTION, parsing.count(1024), "FACTOR", "Average squares of detector pixels.", 1
    )

    slices: slice | None = _option(OUTPUT_SELECTION, parsing.span, "A:B", "Only these slices.")
    rows: slice | None = _option(
        OUTPUT_SELECTION, parsing.span, "A:B", "Only the slices level with these rows of the file."
    )
    region: tuple[slice, slice] | None = _option(
        OUTPUT_SELECTION, parsing.region, "Y0:Y1,X0:X1", "Only this part of each slice."
    )
    size: int | None = _option(
        OUTPUT_SELECTION, parsing.count(LARGEST_SIZE), "N", "Voxels across a whole slice."
    )
    voxel_size: float | None = _option(
        OUTPUT_SELECTION, parsing.length, "LENGTH", "The voxel's edge (cone beam)."
    )

    beam: str = _choice(
        GEOMETRY, ("auto", "parallel", "cone"), "auto is cone when a source distance is known."
    )
    center: float | None = _option(
        GEOMETRY, parsing.center, "auto|COLUMN", "The rotation axis's column (default: auto)."
    )
    offset_scan: str = _option(
        GEOMETRY,
        parsing.automatic_switch,
        "auto|on|off",
        "A 360 degree scan with the axis off to one side, for a wider field.",
        "auto",
    )
    pixel_size: float | None = _option(
        GEOMETRY, parsing.length, "LENGTH", "The stored pixels' pitch: mm, or as in 0.65um."
    )
    source_to_axis: float | None = _option(
        GEOMETRY, parsing.length, "LENGTH", "From the source to the rotation axis."
    )
    source_to_detector: float | None = _option(
        GEOMETRY, parsing.length, "LENGTH", "From the source to the detector."
    )
    center_row: float | None = _option(
        GEOMETRY,
        parsing.between(-1e6, 1e6),
        "ROW",
        "The row that the central ray meets (default: the middle).",
    )
    detector_roll: float = _option(
        GEOMETRY,
        parsing.or_automatic(parsing.between(-45, 45)),
        "DEG|auto",
        "The detector's turn about the central ray.",
        0.0,
    )
    axis_tilt: float = _option(
        GEOMETRY,
        parsing.or_automatic(parsing.between(-89, 89)),
        "DEG|auto",
        "Laminography: the axis's top leans this far from the source.",
        0.0,
    )
    pitch: float | None = _option(
        GEOMETRY,
        parsing.signed_length,
        "LENGTH",
        "A helix: the sample's travel along the axis in one turn.",
    )
    heights: Any = _option(
        GEOMETRY,
        parsing.table_or_range,
        "FILE|START:STOP",
        "The sample's travel along the axis, for each view.",
    )
    shifts: Any = _option(
        GEOMETRY,
        parsing.or_automatic(parsing.table),
        "FILE|auto",
        "The columns and rows by which each view is displaced.",
    )
    vectors: Any = _option(
        GEOMETRY, parsing.table, "FILE", "Any path: twelve numbers for each view, in ASTRA's order."
    )

    algorithm: str = _choice(
        METHOD,
        ("auto", "fourier", "direct", *ITERATIVE),
        "auto is the fastest; direct back-projects in float32 throughout; the last three iterate.",
    )
    iterations: int | None = _option(
        METHOD,
        parsing.or_none_for_auto(parsing.count(100_000)),
        "N|auto",
        "Passes over the data (default: auto, until the image settles).",
    )
    regularization: float | None = _option(
        METHOD,
        parsing.or_none_for_auto(parsing.between(0, 1e6)),
        "W|auto",
        "With tv: larger is smoother, and 1 is typical (default: auto).",
    )
    nonnegative: bool | None = _option(
        METHOD, parsing.switch, "", "Keep voxels from falling below zero (default: only with tv)."
    )
    filter: str = _choice(METHOD, FILTERS, "From sharpest to smoothest.")
    pad: float = _option(
        METHOD, parsing.between(0, 8), "FRACTION", "Extend rows by this much of their width.", 0.5
    )
    circle_mask: bool = _switch(METHOD, "Set voxels outside the inscribed circle to zero.")

    zingers: float | None = _option(
        CORRECTIONS,
        parsing.positive,
        "FRACTION",
        "Replace pixels that are this far above the median around them.",
    )
    distortion: Any = _option(
        CORRECTIONS,
        discorpy.coefficients,
        "FILE",
        "Discorpy's coefficients of a lens's distortion.",
    )
    phase: str = _choice(CORRECTIONS, ("none", "paganin"), "Phase retrieval.")
    energy: float | None = _option(CORRECTIONS, parsing.energy, "KEV", "The photons' energy.")
    propagation_distance: float | None = _option(
        CORRECTIONS, parsing.length, "LENGTH", "From the sample to the detector."
    )
    delta_beta: float | None = _option(
        CORRECTIONS, parsing.positive, "RATIO", "The material's delta / beta; larger is smoother."
    )
    rings: str = _choice(
        CORRECTIONS, ("none", "sorting", "all", "wavelet"), "Remove stripes from the sinograms."
    )
    ring_size: int = _option(
        CORRECTIONS, parsing.count(255, 3), "PIXELS", "The window; over twice a stripe's width.", 21
    )
    ring_snr: float = _option(
        CORRECTIONS,
        parsing.positive,
        "RATIO",
        "With all: lower finds more dead and wide stripes.",
        3.0,
    )
    beam_hardening: tuple[float, ...] | None = _option(
        CORRECTIONS,
        parsing.or_automatic(parsing.coefficients),
        "C1,C2,...|auto",
        "Replace attenuation p by C1 p + C2 p² + ...; auto is for one material.",
    )

    dtype: str = _choice(OUTPUT, ("float32", "float16", "uint16", "uint8"), "The volume's type.")
    output_range: tuple[float, float] | None = _option(
        OUTPUT, parsing.interval, "MIN:MAX", "What the integers span (default: from sample slices)."
    )
    series: tuple[int, int] | None = _option(
        OUTPUT, parsing.windows, "VIEWS[:STEP]", "A volume for each window of this many views."
    )
    compress: bool = _switch(OUTPUT, "Compress a .zarr output, without loss.")

    device: str = _option(RESOURCES, str, "auto|cpu|cuda[:N]", "Where to compute.", "auto")
    engine: str = _choice(
        RESOURCES, ("auto", "cufile", "kvikio", "posix"), "How bytes move to and from storage."
    )
    require_gds: bool = _switch(RESOURCES, "Refuse to run unless storage is reached by true DMA.")
    memory_limit: int | None = _option(
        RESOURCES, parse_size, "SIZE", "Bounds the device's buffers, as in 8GiB."
    )

    workers: int | None = _option(
        WORKERS, parsing.count(1024), "N", "Share the job among this many local processes."
    )
    scheduler: str | None = _option(WORKERS, str, "ADDRESS", "Share it on this Dask cluster.")

    @property
    def iterates(self) -> bool:
        return self.algorithm in ITERATIVE

    def record(self) -> dict[str, Any]:
        """The options that shape the image, as JSON values."""
        return {name: recorded(getattr(self, name)) for name in specs((*IMAGE_GROUPS, OUTPUT))}


def recorded(value: Any) -> Any:
    """A parsed value as JSON."""
    if isinstance(value, parsing.Automatic):
        return "auto"
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, slice) or (isinstance(value, tuple) and value and type(value[0]) is slice):
        return parsing.text_of(value)
    if isinstance(value, tuple):
        return [recorded(each) for each in value]
    return "(an array)"


@functools.cache
def specs(wanted: tuple[str, ...]) -> Mapping[str, Spec]:
    """The options that have one of these names, or are in one of these groups."""
    every = {each.name: each.metadata["spec"] for each in fields(Options)}
    return {name: spec for name, spec in every.items() if spec.group in wanted or name in wanted}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def idle_with(algorithm: str) -> list[str]:
    """The options of iterative methods that this algorithm has no use for."""
    return [name for name, users in ITERATING.items() if algorithm not in users]


def overridden(weak: Mapping[str, Any], strong: Mapping[str, Any]) -> dict[str, Any]:
    """The options of both, where `strong` wins any conflict."""
    displaced = {old for name in strong for old in _DISPLACES.get(name, ())}
    displaced |= set(idle_with(strong["algorithm"])) if "algorithm" in strong else set()
    return {name: value for name, value in weak.items() if name not in displaced} | dict(strong)
