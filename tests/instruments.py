"""Simulated scans of an asymmetric object in instruments' formats, and their true volumes."""

import functools

import h5py
import numpy as np
import tifffile

from tests.truth import Cone, counts_scan, half_turn, image, relative_error, sinogram, write_scan
from tests.vendors import edf_block, write_fits, write_txrm

SPHERES = [(5, 2, 1, 3, 0.06), (-4, 6, -2, 2, 0.1), (0, 0, 0, 11, 0.01)]
TURN = 3.0 * np.arange(121)
SECRET = "hunter2"
PCA = f"""[General]
SystemName=v|tome|x m µCT {SECRET}
[Geometry]
FDD=201.0
FOD=100.5
VoxelSizeX=0.4
CalibValue=1.5
[CT]
NumberImages=120
RotationSector=360.0
[CalibValue]
NumberImages=18
[Image]
DimX=64
DimY=24
FreeRay=40000
[Detector]
PixelsizeX=0.4
[Net]
Password={SECRET}
"""
XRE = f"""[Scan info]
Operator = "{SECRET}"
[Camera settings]
Binned pixelsize (mm) = 0.800000
Columns = 64
Rows = 24
[Acquisition settings]
Vertical mode = "Cone beam"
File base name = "scan_"
projs_per_360 = 120
total projections = 121
[Data set settings]
import ROI = "0;0;64;24;"
[CT-parameters IN]
Start angle = "0.000000"
SOD = "100.500000"
SDD = "201.000000"
COR = "33.500000"
VC = "11.000000"
HC = "32.000000"
Pixel size = "0.800000"
"""
IMAT = "{t}   Projection:  {n}  angle: {a}   Monitor 3 before:  {b}   Monitor 3 after:  {c}"
INFO = f"""Energy=  19
Distance=  35
Operator= {SECRET}
TOMO_N=  90
ScanRange=  180
Dim_1=  65
Dim_2=  6
PixelSize=  500
"""


def cone(degrees, center=33.0, center_row=11.5):
    return Cone(degrees, 24, 64, 0.8, 100.5, 201, center, center_row)


@functools.cache
def transmission(sense=1, center_row=11.5):
    return np.exp(-cone(sense * TURN, center_row=center_row).project(SPHERES))


def cone_error(volume, sense=1, center_row=11.5):
    """The difference from a plain FDK of the true geometry, in the middle of the volume."""
    scan = cone(sense * TURN[:120], center_row=center_row)
    inside = np.s_[6:18:3, 8:-8, 8:-8]
    points = (each[inside] for each in scan.coordinates(volume.shape, scan.seen_pixel))
    frames = -np.log(transmission(sense, center_row)[:120])
    return relative_error(volume[inside], scan.plain_fdk(frames, *points))


def parallel_error(volume, pixel=1.0):
    truth = image(65, 0.45 * 65) * np.linspace(0.5, 1, 6)[:, None, None] / pixel
    return relative_error(volume[:, 8:-8, 8:-8], truth[:, 8:-8, 8:-8])


def zeiss(folder, sense=1, fields=None, views=120):
    shifts = np.random.default_rng(0).uniform(-2, 2, (views, 2))
    places = zip(sense * TURN, shifts + np.array([33, 11.5]), strict=False)
    attenuation = np.concatenate([cone([angle], *at).project(SPHERES) for angle, at in places])
    beam = np.random.default_rng(1).uniform(15000, 20000, (24, 64)).astype("f4")
    stated = {
        "ImageInfo/Angles": [*TURN, 0, 0],
        "ImageInfo/StoRADistance": [-100.5] * views,
        "ImageInfo/DtoRADistance": [100.5] * views,
        "ImageInfo/PixelSize": 400.0,
        "ImageInfo/XrayGeometry": 1,
        "ImageInfo/ExpTimes": [2.0] * views,
        "Alignment/X-Shifts": -shifts[:, 0],
        "Alignment/Y-Shifts": -shifts[:, 1],
        "Alignment/MetrologyXShifts": -shifts[:, 0],
        "ReconSettings/CenterShift": 1.5,
        "ReferenceData/Image": beam.tobytes(),
        "ReferenceData/DataType": 10,
        "ReferenceData/ExpTime": 1.0,
        "SampleInfo/Analyst": SECRET.encode(),
    }
    frames = (2 * beam * np.exp(-attenuation)).round().astype("u2")
    return write_txrm(folder / "a.txrm", frames, stated | (fields or {}), longest_run=3)


def ge(folder, sense=1, text=PCA):
    for number, frame in enumerate(transmission(sense), 1):
        tifffile.imwrite(folder / f"part7{number:05}.tif", (40000 * frame).round().astype("u2"))
    rows = "".join(f"{n}\t0.0\t5.0\t{a:.4f}\t0.2\t\n" for n, a in enumerate(TURN, 1))
    (folder / "part7.pcj").write_text(f"[Data]\n;ImgNr\tXS\t\tYS\t\tRS\t\tXD\n{rows}")
    (folder / "part7.pca").write_text(text, "cp1252")
    return folder


def tescan(folder, sense=1, text=XRE):
    beam = np.random.default_rng(1).uniform(30000, 40000, (24, 64))
    frames = {f"scan_{n:06}": beam * each for n, each in enumerate(transmission(sense, 10.5))}
    for name, frame in (frames | {"io000000": beam, "di000000": 0 * beam}).items():
        tifffile.imwrite(folder / f"{name}.tif", (frame + 900).round().astype("u2"))
    (folder / "Acquisition settings XRE.txt").write_text(text)
    return folder


def imat(folder):
    """A golden-ratio scan, in a beam whose strength the monitor follows."""
    degrees = (np.arange(144) * 111.246118 % 180).round(4)
    counts = np.random.default_rng(0).integers(700, 1000, 144)
    light = np.exp(
        -sinogram(degrees, 65, 33.25, 0.45 * 65)[:, None] * np.linspace(0.5, 1, 6)[:, None]
    )
    levels = {
        "Tomo": 50 * counts[:, None, None] * light,
        "Flat_Before": [50 * 800] * 2,
        "Dark_After": [0],
    }
    for name, frames in levels.items():
        (folder / name).mkdir()
        for n, frame in enumerate(frames):
            pixels = np.broadcast_to(frame + 500, (6, 65)).round().astype("u2")
            write_fits(folder / name / f"{name}_{n:03}.fits", pixels, OBSERVER=f"'{SECRET}'")
    when = "Mon Mar  4 09:00:00 2024"
    rows = [
        IMAT.format(t=when, n=n, a=a, b=5000 * n, c=5000 * n + counts[n])
        for n, a in enumerate(degrees)
    ]
    (folder / "Tomo_log.txt").write_text(
        "\n".join(["TIME STAMP  IMAGE TYPE  IMAGE COUNTER", "", *rows])
    )
    flat = when + ",Radiography,{},Monitor 3 before: 100,Monitor 3 after: 900\n"
    (folder / "Flat_Before_log.txt").write_text(flat.format(0) + flat.format(1))
    return folder


def both_ends():
    scan = counts_scan(dtype="u2")
    closing = scan["data_dark"][0] + (scan["data_white"][0] - scan["data_dark"][0]) * np.exp(
        -sinogram([180], 65, 33.25, 0.45 * 65) * np.linspace(0.5, 1, 6)[:, None]
    )
    return scan | {
        "data": np.concatenate([scan["data"], closing[None].astype("u2")]),
        "theta": None,
    }


def old_als(folder, views=91):
    scan = both_ends()
    with h5py.File(folder / "a.h5", "w") as file:
        group = file.create_group("oak_1")
        stated = {"nangles": 91, "arange": 180.0, "pxsize": 0.5, "senergy": 19e3, "owner": SECRET}
        group.attrs.update({key: np.bytes_(f"{value}\r") for key, value in stated.items()})
        for n, frame in enumerate(scan["data"][:views]):
            group[f"oak_1_0000_{n:04}.tif"] = frame[None]
        for n, (flat, dark) in enumerate(zip(scan["data_white"], scan["data_dark"], strict=True)):
            group[f"oak_1bak_{n:04}_0000.tif"] = group[f"oak_1bak_{n:04}_0090.tif"] = flat[None]
            group[f"oak_1drk_{n:04}_0090.tif"] = dark[None]
    return folder / "a.h5"


def new_als(folder, views=91):
    scan = both_ends()
    with h5py.File(
        write_scan(folder / "a.h5", **scan | {"data": scan["data"][:views]}), "a"
    ) as file:
        file["measurement/instrument/detector/pixel_size"] = [0.5]
        file["measurement/instrument/monochromator/energy"] = [0, 19e3, 19e3]
        file["measurement/sample/experimenter/name"] = SECRET
        file["process/acquisition/rotation/num_angles"] = [91.0]
        file["process/acquisition/rotation/range"] = [180.0]
    return folder / "a.h5"


def esrf(folder, is_continuous=False):
    scan = counts_scan(dtype="u2")
    frames = {"refHST0000": scan["data_white"][0].astype("f4"), "dark": scan["data_dark"][0]}
    frames |= {"ref0000_0090": 0 * scan["data"][0], "oak_1__slice_pag": np.ones((65, 65), "f4")}
    for name, frame in frames.items():
        (folder / f"{name}.edf").write_bytes(edf_block(frame))
    for n, angle in enumerate([*half_turn(90), 90, 0]):
        motors = {"motor_mne": "sx srot sy", "motor_pos": f"1 {0 if is_continuous else angle} 2"}
        block = edf_block(scan["data"][n % 90], user=SECRET, **motors)
        (folder / f"oak_1_{n:04}.edf").write_bytes(block)
    (folder / "oak_1_.info").write_text(INFO)
    return folder
