"""Simulated scans: exact projections of an asymmetric phantom of ellipsoids, with photon noise."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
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
from recon.geometry.orbit import Orbit
from recon.geometry.paths import ScanPath
from recon.prepare.row_stream import cut
from recon.scans.readers.data_exchange import ANGLES, DARKS, FLATS, LENGTHS
from recon.scans.scan import Scan
from recon.scans.selection import select
from recon.scans.trajectory import given_path, trajectory_of
from recon.settings.messages import Messages
from recon.settings.options import GEOMETRY, Options, specs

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
# The dataset that holds the true shifts, if there are any.
SHIFTS = "simulation/shifts"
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
    axis_tilt: float = 0.0
    # These three are in pixels as seen at the axis. `vectors` replaces the angles and the geometry.
    heights: np.ndarray | None = None
    shifts: np.ndarray | None = None
    vectors: ScanPath | None = None

    @property
    def source(self) -> float | None:
        """The source's distance from the axis, in pixels as seen at the axis."""
        if self.vectors:
            distances = np.hypot(*self.vectors.beam[:, :2].T)
            return None if self.vectors.is_parallel else float(np.median(distances))
        if self.source_to_axis is None and self.source_to_detector is None:
            return None
        if not (self.source_to_axis and self.source_to_detector and self.pixel_size):
            raise InputError(
                "cone beam needs `source_to_axis=`, `source_to_detector=` and `pixel_size=`"
            )
        if self.source_to_detector < self.source_to_axis:
            raise InputError("`source_to_detector=` must be at least `source_to_axis=`")
        return self.source_to_detector / self.pixel_size

    def shapes(self) -> np.ndarray:
        """The phantom in pixels, filling the field of view, as phantom.cu takes it."""
        sides = self.center + 0.5, self.columns - 0.5 - self.center
        is_offset = np.ptp(self.angles) > 350 and abs(sides[0] - sides[1]) > self.columns / 5
        reach = max(sides) if is_offset else min(sides)
        radius = reach / math.hypot(1, reach / (self.source or math.inf))
        half_height, level = self.rows / 2, np.zeros(3)
        if self.axis_tilt:
            # A flat sample, which stays between the detector's top and bottom.
            lean = abs(math.sin(math.radians(self.axis_tilt)))
            radius, half_height = min(radius, 0.9 * half_height / (lean or 1e-9)), 0.3 * half_height
        if self.heights is not None:
            half_height = max(half_height, np.ptp(self.heights) / 2)
            level[2] = -(self.heights.min() + self.heights.max()) / 2
        scale = np.array([radius, radius, half_height])
        rows = []
        for middle, axes, turn, density in PHANTOM:
            cos, sin = math.cos(math.radians(turn)), math.sin(math.radians(turn))
            to_ball = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]]) / (scale * axes)[:, None]
            rows.append([*(scale * middle + level), *to_ball.ravel(), density / radius])
        return np.array(rows)

    @cached_property
    def rays(self) -> np.ndarray:
        """Each view's rays, as phantom.cu takes them."""
        if not (path := self.vectors):
            angles, tilt, pivot = (
                np.radians(self.angles),
                math.radians(self.axis_tilt),
                (self.center, self.center_row),
            )
            path = Orbit(angles, *pivot, self.source, tilt, self.heights).path()
            path = path.unrolled(pivot, -math.radians(self.detector_roll))
        path = path if self.shifts is None else path.shifted(self.shifts)
        pixels = np.stack([path.across, path.down, path.corner], axis=2)
        beam = path.beam[:, :, None] * (0, 0, 1)
        return np.stack([pixels, beam if path.is_parallel else pixels - beam], axis=1)

    def attenuation(self, views: range, device: Device) -> Array:
        out = device.xp.empty((len(views), self.rows, self.columns), np.float32)
        rays, shapes = device.put(self.rays[views.start : views.stop]), device.put(self.shapes())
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
        raise InputError(f"`center={scan.center:g}` is outside the {scan.columns} columns")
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
            if not scan.vectors:
                file.create_dataset(f"exchange/{ANGLES}", data=scan.angles).attrs["units"] = (
                    "degrees"
                )
            if scan.shifts is not None:
                file.create_dataset(SHIFTS, data=scan.shifts).attrs["units"] = "pixel"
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


def simulate_command(output: Path, given: dict[str, Any], views: int, **own: Any) -> None:
    """`recon simulate`. `given` are parsed options, and `own` the command's other flags."""
    options, rows, columns = Options(**given), own["rows"], own["columns"]
    arc, jitter, drift = map(own.pop, ("arc", "jitter", "drift"))
    if not arc:
        is_helix = options.pitch or options.heights is not None
        arc = 1080 if is_helix else 360 if options.source_to_axis or options.axis_tilt else 180
    if own["center"] is None:
        own["center"] = round((columns - 1) * 0.512, 2)
    own |= {name: getattr(options, name) for name in (*LENGTHS, "detector_roll", "axis_tilt")}
    own["center_row"] = given.get("center_row", (rows - 1) / 2)
    simulation = _on_path(Simulation(np.linspace(0, arc, views, endpoint=False), **own), given)
    if jitter or drift:
        shifts = np.random.default_rng([own["seed"], 1]).normal(0, jitter, (views, 2))
        shifts += drift * np.linspace(-0.5, 0.5, views)[:, None] - shifts.mean(axis=0)
        earlier = 0 if simulation.shifts is None else simulation.shifts
        simulation = replace(simulation, shifts=(earlier + shifts) * (1, rows > 1))
    simulate(simulation, output, options)
    path = "" if simulation.vectors else f" over {arc:g} degrees, center {simulation.center}"
    print(f"{output}: {views} views of {rows} x {columns}{path}")
    if simulation.shifts is not None:
        print(f"its shifts are in {output}::/{SHIFTS}")


def _on_path(scan: Simulation, given: dict[str, Any]) -> Simulation:
    """Read the options of the path as a reconstruction of this scan would."""
    blank = np.broadcast_to(np.float32(0), (len(scan.angles), scan.rows, scan.columns))
    options = {name: given[name] for name in specs((GEOMETRY,)) if name in given}
    options |= {"angles": scan.angles, "angle_unit": "deg", "values": "attenuation"}
    selection = select(Scan(blank), options, Messages(show=None))
    if "vectors" not in given:
        trajectory = trajectory_of(selection)
        return replace(
            scan, heights=trajectory.orbit.heights, shifts=trajectory.tables.get("shifts")
        )
    path = given_path(selection)
    columns, rows, depths = np.median(path.landing(np.zeros(3)), axis=1).tolist()
    pixel = float(np.median(np.linalg.norm(path.across, axis=1))) * depths
    return replace(scan, vectors=path.in_units_of(pixel), center=columns, center_row=rows)
