"""Exact views of balls on a stage that wobbles, from the formulas of docs/conventions.md."""

import math

import numpy as np


def foam(seed, radius, height, count=60, sizes=(2.5, 8.0)):
    """Balls as (x, y, z, radius, attenuation), scattered through a cylinder."""
    random = np.random.default_rng(seed)
    r = random.uniform(*sizes, count)
    out, turn = (radius - r) * np.sqrt(random.random(count)), random.uniform(0, 2 * np.pi, count)
    z, mu = random.uniform(-height / 2, height / 2, count), random.uniform(0.02, 0.1, count)
    return np.stack([out * np.cos(turn), out * np.sin(turn), z, r, mu / sizes[1] * 3], axis=1)


def wobble(seed, views, jitter=1.5, drift=4.0):
    """Columns and rows for each view: jitter, a steady drift across, and a settling along."""
    time = np.linspace(0, 1, views)
    slow = np.stack([time, (1 - np.exp(-3 * time)) / 0.95], axis=1)
    return np.random.default_rng(seed).normal(0, jitter, (views, 2)) + drift * (slow - 0.5)


def project(
    balls, angles, shape, center=None, source=math.inf, roll=0, tilt=0, shifts=0, heights=0
):
    """Line integrals as (views, rows, columns). Angles are degrees, and lengths pixels."""
    (rows, columns), count = shape, len(angles)
    center = (columns - 1) / 2 if center is None else center
    theta, rho, tau = np.radians(angles), math.radians(roll), math.radians(tilt)
    shifts = np.broadcast_to(shifts, (count, 2))
    origin = np.array([center, (rows - 1) / 2]) + shifts
    total, views = np.zeros((count, rows, columns), np.float32), np.arange(count)[:, None, None]
    for x, y, z, r, mu in balls:
        t, d = x * np.cos(theta) + y * np.sin(theta), y * np.cos(theta) - x * np.sin(theta)
        depth = d * math.cos(tau) - (z + heights) * math.sin(tau)
        w = (z + heights) * math.cos(tau) + d * math.sin(tau)
        scale = 1 / (1 + depth / source)
        middle = origin.T + scale * np.array(
            [t * math.cos(rho) - w * math.sin(rho), t * math.sin(rho) + w * math.cos(rho)]
        )
        # Only a box around the ball's shadow is computed.
        box = []
        for at, extent in zip(middle, (columns, rows), strict=True):
            size = min(math.ceil(2.2 * r * scale.max()) + 3, extent)
            box.append(
                np.clip(at - size / 2 + 1, 0, extent - size).astype(int)[:, None] + np.arange(size)
            )
        column, row = box[0][:, None, :], box[1][:, :, None]
        across, down = column - origin[:, :1, None], row - origin[:, 1:, None]
        u = across * math.cos(rho) + down * math.sin(rho)
        v = down * math.cos(rho) - across * math.sin(rho)
        # From where the ray passes the ball's depth, to the ball's middle; less the part along it.
        du, dv = (
            t[:, None, None] - u / scale[:, None, None],
            w[:, None, None] - v / scale[:, None, None],
        )
        miss = du**2 + dv**2 - (du * u + dv * v) ** 2 / (source**2 + u**2 + v**2)
        total[views, row, column] += 2 * mu * np.sqrt(np.maximum(r * r - miss, 0))
    return total


def noisy(attenuation, photons=5000, seed=0):
    spread = np.exp(attenuation / 2) / math.sqrt(photons)
    return attenuation + spread * np.random.default_rng(seed).standard_normal(spread.shape, "f4")


def knowable(error, angles):
    """The rms of an error in the shifts, in columns and rows, without what cannot be known."""
    theta = np.radians(angles)
    basis = np.stack([np.ones_like(theta), np.cos(theta), np.sin(theta)], axis=1)
    across = error[:, 0] - basis @ np.linalg.lstsq(basis, error[:, 0])[0]
    return float(across.std()), float(error[:, 1].std())


def cone(source):
    """The options for a source at this many pixels from the axis."""
    return {"pixel_size": 1, "source_to_axis": source, "source_to_detector": source}
