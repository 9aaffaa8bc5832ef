"""Seeded simulations of scans that have nothing wrong with them, to count false alarms."""

import re
import warnings
from typing import NamedTuple

import numpy as np

import recon
from tests.truth import Cone


class SoundScan(NamedTuple):
    scan: recon.Scan
    options: dict
    # The warnings that are true of it: of its edges, or of a beam too weak for the camera.
    true_warnings: list[str]


def sound_scan(seed):
    """Spheres under a dose, truncation, drift of the beam, offset and cone angle of their own."""
    random = np.random.default_rng(seed)
    is_truncated, drifts, is_offset, is_cone = random.random(4) < (0.3, 0.5, 0.25, 0.5)
    rows, columns = int(random.choice([1, 4, 9])), int(random.integers(40, 130))
    degrees = np.arange(48) * (7.5 if is_offset or is_cone else 3.75)
    center = columns * random.choice([0.2, 0.8]) if is_offset else columns / 2 - random.random()
    # A source that is very far away gives a parallel beam.
    to_axis = columns / np.tan(np.radians(random.uniform(2, 25))) if is_cone else 1e7
    cone = Cone(degrees, rows, columns, 1.0, to_axis, to_axis, center, (rows - 1) / 2)
    reach = max(center, columns - center) * (random.uniform(1.05, 3) if is_truncated else 0.8)
    thickest = 10 ** random.uniform(-1.3, 0.5)
    spheres = [(0.03 * reach, 0, 0, 0.95 * reach, 1)] * int(is_truncated or random.random() < 0.7)
    if spheres and random.random() < 0.25:
        spheres.append((0.03 * reach, 0, 0, 0.8 * reach, -1))
    for _ in range(random.integers(1, 5)):
        x, y, z = random.uniform(-0.45, 0.45, 3) * (reach, reach, rows)
        spheres.append((x, y, z, random.uniform(0.08, 0.3) * reach, random.uniform(0.3, 3)))
    attenuation = cone.project(spheres)
    attenuation *= thickest / attenuation.max()

    across = np.linspace(-1, 1, columns)
    beam = 10 ** random.uniform(1.7, 4.6) * np.exp(-random.uniform(0, 0.7) * across**2)
    beam = beam * random.normal(1, 0.03, (rows, columns))
    time = np.linspace(0, 1, len(degrees))[:, None, None]
    drift = 1 + drifts * (random.uniform(-0.15, 0.15) * time + 0.03 * np.sin(9 * time))
    light = random.poisson(beam * drift * np.exp(-attenuation))
    frames = int(random.choice([1, 3, 10]))

    def flat(_):
        # The beam also moves a little between flats.
        return random.poisson(beam * (1 + drifts * random.normal(0, 0.02) * across))

    flats = np.array([flat(n) for n in range(frames)])
    views, flats, darks = ((each + 100).astype("u2") for each in (light, flats, 0 * flats))
    options = {"center": center, "size": 8, "quiet": True}
    if is_cone:
        options |= {"pixel_size": 1, "source_to_axis": to_axis, "source_to_detector": to_axis}
    true_warnings = ["^the detector's edges are not air"] * int(is_truncated or drifts)
    true_warnings += ["over half as bright as the flats"] * int(np.median(flats) < 200)
    true_warnings += ["not above the dark"] * int(light.min() == 0)
    return SoundScan(recon.Scan(views, degrees, flats=flats, darks=darks), options, true_warnings)


def false_alarms(seed, **options):
    sound = sound_scan(seed)
    with warnings.catch_warnings(action="ignore"):
        said = recon.reconstruct(sound.scan, **sound.options, **options).warnings
    return [each for each in said if not any(re.search(p, each) for p in sound.true_warnings)]
