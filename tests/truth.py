"""Independent truth, in float64, straight from docs/conventions.md. It uses nothing of recon's."""

import subprocess
import sys
from dataclasses import dataclass

import h5py
import numpy as np
import tifffile
from scipy import ndimage, signal

# Centre x and y, semi-axes, turn in degrees and added value, in units of half the width.
ELLIPSES = (
    (0.0, 0.02, 0.80, 0.68, 15, 1.0),
    (0.30, 0.25, 0.20, 0.10, 50, 0.8),
    (-0.38, 0.10, 0.09, 0.22, -10, -0.6),
    (0.10, 0.52, 0.04, 0.04, 0, 2.0),
)
# A disc inside the first ellipse alone.
UNIFORM = (0.05, -0.33, 0.17)


def relative_error(values, expected):
    return np.linalg.norm(values - np.asarray(expected, float)) / np.linalg.norm(expected)


def half_turn(views):
    return np.arange(views) * 180 / views


def sinogram(degrees, columns, center=None, radius=None, ellipses=ELLIPSES):
    """Line integrals of the ellipses, whose first has the value 1 / radius, over each pixel."""
    center, radius = (columns - 1) / 2 if center is None else center, radius or columns / 2
    theta = np.radians(degrees)[:, None, None]
    u = (np.arange(columns)[:, None] + np.array([-0.375, -0.125, 0.125, 0.375]) - center) / radius
    total = 0
    for x, y, a, b, turn, value in ellipses:
        own = theta - np.radians(turn)
        reach = (a * np.cos(own)) ** 2 + (b * np.sin(own)) ** 2
        inside = reach - (u - x * np.cos(theta) - y * np.sin(theta)) ** 2
        total = total + value * 2 * a * b * np.sqrt(np.maximum(inside, 0)) / reach
    return total.mean(axis=2)


def grid(size):
    """The x and y of every voxel of a slice, in voxels."""
    offsets = np.arange(size) - (size - 1) / 2
    return np.meshgrid(offsets, -offsets)


def image(size, radius=None, ellipses=ELLIPSES, fine=4):
    """The ellipses, averaged over each voxel."""
    radius = radius or size / 2
    x, y = (each / fine / radius for each in grid(size * fine))
    total = np.zeros_like(x)
    for x0, y0, a, b, turn, value in ellipses:
        cos, sin = np.cos(np.radians(turn)), np.sin(np.radians(turn))
        along, across = (x - x0) * cos + (y - y0) * sin, (y - y0) * cos - (x - x0) * sin
        total += value * ((along / a) ** 2 + (across / b) ** 2 <= 1)
    return total.reshape(size, fine, size, fine).mean(axis=(1, 3)) / radius


def uniform_mean(picture, radius=None):
    """The mean of the uniform region, as a multiple of its true value for this radius in voxels."""
    radius = radius or len(picture) / 2
    x, y = (each / radius for each in grid(len(picture)))
    return picture[np.hypot(x - UNIFORM[0], y - UNIFORM[1]) < UNIFORM[2]].mean() * radius


def ramp_filtered(rows, pad=0):
    """A linear convolution, of rows padded with their edge values. The padding is kept."""
    rows = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(pad, pad)], mode="edge")
    lags = np.arange(1 - rows.shape[-1], rows.shape[-1])
    taps = np.where(lags % 2, -1 / (np.pi * np.maximum(abs(lags), 1)) ** 2, 0.25 * (lags == 0))
    return signal.fftconvolve(rows, taps.reshape([1] * (rows.ndim - 1) + [-1]), "same", axes=-1)


def plain_fbp(rows, degrees, center, size, pad):
    extra = 2 * size + rows.shape[1]
    padded = np.pad(np.pad(rows, ((0, 0), (pad, pad)), mode="edge"), ((0, 0), (extra, extra)))
    (x, y), total = grid(size), 0
    for row, theta in zip(ramp_filtered(padded), np.radians(degrees), strict=True):
        at = x * np.cos(theta) + y * np.sin(theta) + center + pad + extra
        total = total + np.interp(at, np.arange(len(row)), row)
    return total * np.pi / len(degrees)


@dataclass
class Cone:
    """A cone-beam scan of spheres (x, y, z, radius, value), in millimetres."""

    degrees: np.ndarray
    rows: int
    columns: int
    pixel: float
    to_axis: float
    to_detector: float
    center: float
    center_row: float
    roll: float = 0.0

    @property
    def seen_pixel(self):
        return self.pixel * self.to_axis / self.to_detector

    def keywords(self):
        return {
            "pixel_size": self.pixel,
            "source_to_axis": self.to_axis,
            "source_to_detector": self.to_detector,
            "center": self.center,
            "center_row": self.center_row,
            "detector_roll": self.roll,
        }

    def _detector(self, du=0.0, dv=0.0):
        u, v = np.meshgrid(
            (np.arange(self.columns) + du - self.center) * self.pixel,
            (np.arange(self.rows) + dv - self.center_row) * self.pixel,
        )
        cos, sin = np.cos(np.radians(self.roll)), np.sin(np.radians(self.roll))
        return u * cos + v * sin, v * cos - u * sin

    def project(self, spheres, smooth=False):
        """With `smooth`, a sphere's value falls off as (1 - r^2 / radius^2)^2."""
        total = np.zeros((len(self.degrees), self.rows, self.columns))
        for du, dv in ((-0.25, -0.25), (0.25, 0.25), (-0.25, 0.25), (0.25, -0.25)):
            u, v = self._detector(du, dv)
            length = np.sqrt(u**2 + v**2 + self.to_detector**2)
            for frame, theta in zip(total, np.radians(self.degrees), strict=True):
                for x, y, z, radius, value in spheres:
                    across = x * np.cos(theta) + y * np.sin(theta)
                    depth = self.to_axis - x * np.sin(theta) + y * np.cos(theta)
                    along = (across * u + z * v + depth * self.to_detector) / length
                    half = np.sqrt(
                        np.maximum(radius**2 - across**2 - z**2 - depth**2 + along**2, 0)
                    )
                    frame += value / 4 * (16 / 15 * half**5 / radius**4 if smooth else 2 * half)
        return total.astype(np.float32)

    def coordinates(self, shape, voxel):
        """The x, y and z of every voxel."""
        x, y = (each * voxel for each in grid(shape[1]))
        z = (np.arange(shape[0]) + 0.5) * voxel - (self.center_row + 0.5) * self.seen_pixel
        return np.broadcast_arrays(x, y, z[:, None, None])

    def plain_fdk(self, frames, x, y, z, kind="full"):
        """FDK at these points. The views are evenly spaced, and `kind` says how rays are shared."""
        u, v = self._detector()
        theta, fan = np.radians(self.degrees), np.arctan(u[0] / self.to_detector)
        step = theta[1] - theta[0]
        share = np.full((len(theta), self.columns), 0.5)
        if kind == "short":
            beta, g = (np.arange(len(theta))[:, None] + 0.5) * abs(step), -np.sign(step) * fan
            delta = (len(theta) * abs(step) - np.pi) / 2
            share = np.where(beta < 2 * (delta - g), np.sin(np.pi / 4 * beta / (delta - g)) ** 2, 1)
            late = np.sin(np.pi / 4 * (np.pi + 2 * delta - beta) / (delta + g)) ** 2
            share = np.where(beta > np.pi - 2 * g, late, share)
        elif kind == "offset":
            side = u[0] / min(-u[0, 0], u[0, -1]) * np.sign(u[0].sum())
            share = share * (1 + np.sin(np.pi / 2 * np.clip(side, -1, 1)))
        weighted = (
            frames * share[:, None] * self.to_detector / np.hypot(np.hypot(u, v), self.to_detector)
        )
        total, pad = np.zeros(x.shape), self.columns
        for frame, angle in zip(weighted, theta, strict=True):
            depth = self.to_axis - x * np.sin(angle) + y * np.cos(angle)
            scale = self.to_detector / depth / self.pixel
            column = self.center + pad + scale * (x * np.cos(angle) + y * np.sin(angle))
            at = self.center_row + scale * z, column
            values = ndimage.map_coordinates(ramp_filtered(frame, pad), at, order=1)
            total += values * (self.to_axis / depth) ** 2
        return total * abs(step) / self.seen_pixel


def counts_scan(views=90, rows=6, columns=65, center=33.25, dtype="f4"):
    """Keywords for `write_scan`: an uneven beam, and an object that grows denser row by row."""
    degrees = half_turn(views)
    density = np.linspace(0.5, 1, rows)[:, None]
    attenuation = sinogram(degrees, columns, center, 0.45 * columns)[:, None] * density
    top = 100 if np.dtype(dtype).itemsize == 1 else 20000
    dark = np.full((3, rows, columns), 0.05 * top)
    beam = top * np.random.default_rng(0).uniform(0.8, 1, (rows, columns)).round(2)
    frames = {
        "data": dark[0] + beam * np.exp(-attenuation),
        "data_white": dark + beam,
        "data_dark": dark,
    }
    return {name: each.round(3).astype(dtype) for name, each in frames.items()} | {"theta": degrees}


def write_scan(path, *, units="degrees", storage=None, file=None, **datasets):
    with h5py.File(path, "w", **(file or {})) as scan:
        for name, values in datasets.items():
            if values is not None:
                options = storage if storage and name == "data" else {}
                scan.create_dataset(f"exchange/{name}", data=values, **options)
        if units and "exchange/theta" in scan:
            scan["exchange/theta"].attrs["units"] = units
    return path


OUTPUTS = ["out.h5", "out", "out.tif", "out.zarr", "out.npy"]


def read_volume(path):
    """An output, by its format's own library."""
    if path.suffix == ".zarr":
        import zarr

        return zarr.open_group(path, mode="r")["0"][...]
    if path.suffix == ".tif":
        with tifffile.TiffFile(path) as file:
            return file.asarray().reshape(-1, *file.pages.first.shaped[2:4])
    if path.suffix == ".npy":
        return np.load(path)
    if path.is_dir():
        return np.stack([tifffile.imread(file) for file in sorted(path.glob("*.tif"))])
    with h5py.File(path) as file:
        return file["exchange/data"][...]


def run(program, *arguments, **settings):
    command = [sys.executable, "-m", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **settings)
