"""Simulated scans: exact projections of an asymmetric phantom of ellipsoids, with photon noise."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch import InputError, to_numpy
from gdsbatch.toolkit import (
    MOST_STAGING,
    Array,
    Description,
    Device,
    Kernel,
    PendingOutput,
    WritableArray,
    blocks_for,
    choose_device,
    console,
    in_threads,
    lazy_module,
)
from recon.prepare.row_stream import cut
from recon.scans.readers.data_exchange import ANGLES, DARKS, FLATS, LENGTHS
from recon.settings.options import Options

_PROJECT = Kernel(__file__, "phantom.cu", "project")
_cpu = lazy_module("recon.app.phantom_cpu")

# Centre (x, y, z), semi-axes, turn about z in degrees, and added density. Lengths are fractions of
# the field's radius, and along z of its half-height. No mirror or rotation leaves it unchanged.
PHANTOM = (
    ((0.02, -0.01, 0.0), (0.80, 0.70, 1.60), 20, 1.0),
    ((0.02, -0.01, 0.0), (0.74, 0.64, 1.50), 20, -0.5),
    ((0.32, 0.22, 0.10), (0.20, 0.11, 0.90), 55, 0.6),
    ((-0.34, 0.12, -0.25), (0.13, 0.24, 0.55), -15, -0.4),
    ((0.08, -0.36, 0.35), (0.12, 0.12, 0.50), 0, 0.9),
    ((-0.10, 0.44, -0.05), (0.05, 0.05, 1.00), 0, 1.5),
    ((-0.22, -0.28, 0.0), (0.03, 0.07, 0.70), 35, 0.8),
    ((0.44, -0.16, -0.55), (0.06, 0.04, 0.30), 80, 0.4),
)
DARK_LEVEL = 100
_FLAT_FRAMES, _DARK_FRAMES = 20, 10
_PIXELS_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Simulation:
    """Angles are degrees, and lengths millimetres. `counts` is the open beam's photons a pixel."""

    angles: np.ndarray
    rows: int
    columns: int
    center: float
    center_row: float
    detector_roll: float = 0.0
    pixel_size: float | None = None
    source_to_axis: float | None = None
    source_to_detector: float | None = None
    counts: float = 20000
    noise: bool = True
    seed: int = 0

    @property
    def source(self) -> float | None:
        """The source's distance from the axis, in pixels as seen at the axis."""
        if self.source_to_axis is None and self.source_to_detector is None:
            return None
        if not (self.source_to_axis and self.source_to_detector and self.pixel_size):
            raise InputError(
                "cone beam needs --source-to-axis, --source-to-detector and --pixel-size"
            )
        if self.source_to_detector < self.source_to_axis:
            raise InputError("--source-to-detector must be at least --source-to-axis")
        return self.source_to_detector / self.pixel_size

    def shapes(self) -> np.ndarray:
        """The phantom in pixels, filling the field of view, as phantom.cu takes it."""
        sides = self.center + 0.5, self.columns - 0.5 - self.center
        is_offset = np.ptp(self.angles) > 350 and abs(sides[0] - sides[1]) > self.columns / 5
        reach = max(sides) if is_offset else min(sides)
        radius = reach / math.hypot(1, reach / (self.source or math.inf))
        scale = np.array([radius, radius, self.rows / 2])
        rows = []
        for middle, axes, turn, density in PHANTOM:
            cos, sin = math.cos(math.radians(turn)), math.sin(math.radians(turn))
            to_ball = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]) / (scale * axes)[:, None]
            rows.append([*(scale * middle), *to_ball.ravel(), density / radius])
        return np.array(rows)

    def rays(self) -> np.ndarray:
        """Each view's rays, as phantom.cu takes them."""
        cos, sin = (f(np.radians(self.detector_roll)) for f in (np.cos, np.sin))
        column, row = np.array([1, 0, -self.center]), np.array([0, 1, -self.center_row])
        u, v, one = cos * column + sin * row, cos * row - sin * column, np.array([0, 0, 1])
        cos, sin = (f(np.radians(self.angles)) for f in (np.cos, np.sin))
        across = np.stack([cos, sin, 0 * cos], axis=1)[:, :, None]
        beam = np.stack([-sin, cos, 0 * cos], axis=1)[:, :, None]
        at_axis = across * u + one[:, None] * v
        return np.stack([at_axis, beam * one + at_axis / (self.source or math.inf)], axis=1)

    def attenuation(self, views: range, device: Device) -> Array:
        out = device.xp.empty((len(views), self.rows, self.columns), np.float32)
        rays, shapes = device.put(self.rays()[views.start : views.stop]), device.put(self.shapes())
        if device.is_gpu:
            grid = blocks_for(self.columns, 128), self.rows, len(views)
            _PROJECT.launch(
                grid,
                (128,),
                out=out,
                rays=rays,
                shapes=shapes,
                count=len(shapes),
                columns=self.columns,
            )
        else:
            in_threads(_cpu.project, len(views), out, rays, shapes)
        return out


def simulate(scan: Simulation, path: Path, options: Options) -> None:
    """Write a Data Exchange file of uint16 counts, with flats and darks."""
    device = choose_device(options.device, console.warn)
    if path.suffix.lower() not in (".h5", ".hdf5", ".hdf"):
        raise InputError(f"a simulated scan is an HDF5 file, so {path} should end in .h5")
    if not 0 <= scan.center <= scan.columns - 1:
        raise InputError(f"--center {scan.center:g} is outside the {scan.columns} columns")
    xp = device.xp
    with device.computing():
        random = xp.random.default_rng(scan.seed)
        # An uneven beam, which only flat correction takes out.
        beam = (scan.counts * (1 - 0.1 * xp.linspace(-0.7, 1, scan.columns) ** 2)).astype(
            np.float32
        )

        def detect(expected: Array) -> Array:
            photons = random.poisson(expected) if scan.noise else xp.rint(expected)
            return xp.minimum(photons + DARK_LEVEL, 65535).astype(np.uint16)

        def add_metadata(file: Any) -> None:
            frame = scan.rows, scan.columns
            flats = file.create_dataset(f"exchange/{FLATS}", (_FLAT_FRAMES, *frame), np.uint16)
            darks = file.create_dataset(f"exchange/{DARKS}", (_DARK_FRAMES, *frame), np.uint16)
            for number in range(_FLAT_FRAMES):
                flats[number] = to_numpy(detect(beam * xp.ones(frame, np.float32)))
            darks[...] = np.full(frame, DARK_LEVEL, np.uint16)
            file.create_dataset(f"exchange/{ANGLES}", data=scan.angles).attrs["units"] = "degrees"
            for name, places in LENGTHS.items():
                if getattr(scan, name):
                    file.create_dataset(places[0], data=getattr(scan, name)).attrs["units"] = "mm"

        details = {"simulated": {"center": scan.center, "center_row": scan.center_row}}
        shape = len(scan.angles), scan.rows, scan.columns
        description = Description(
            shape, np.dtype(np.uint16), details=details, decorate=add_metadata
        )
        output = PendingOutput(path, overwrite=options.overwrite)
        with WritableArray(output, description, device, options.engine, MOST_STAGING) as volume:
            together = min(max(_PIXELS_AT_ONCE // (scan.rows * scan.columns), 1), 4096)
            for views in cut(range(len(scan.angles)), together):
                volume[views.start : views.stop] = detect(
                    beam * xp.exp(-scan.attenuation(views, device))
                )


def simulate_command(
    output: Path, options: Options, views: int, arc: float | None, center: float | None, **scan: Any
) -> None:
    """`recon simulate`. `scan` holds the other fields of `Simulation`."""
    rows, columns = scan["rows"], scan["columns"]
    if scan["center_row"] is None:
        scan["center_row"] = (rows - 1) / 2
    arc = arc or (360 if options.source_to_axis else 180)
    center = round((columns - 1) * 0.512, 2) if center is None else center
    simulation = Simulation(np.linspace(0, arc, views, endpoint=False), center=center, **scan)
    simulate(simulation, output, options)
    print(f"{output}: {views} views of {rows} x {columns} over {arc:g} degrees, center {center}")
