"""What needs no GPU: the CPU twins against scikit-image, planning, and start-up."""

import functools
import subprocess
from pathlib import Path

import numpy as np
from skimage.transform import iradon

import recon
from benchmarks.common import ratios, recon_command, require, say, seconds
from gdsbatch.read.coalesce import Limits, Requests, coalesce
from gdsbatch.runtime.device import CPU
from gdsbatch.runtime.sizes import MIB
from recon.app.simulate import Simulation


def host(_: Path, rounds: int) -> None:
    scan = Simulation(np.arange(900) / 5, 16, 1024, 512, 7.5)
    frames = scan.attenuation(range(900), CPU)
    frames += np.random.default_rng(0).normal(0, 0.002, frames.shape)
    theirs = iradon(frames[:, 8].T, scan.angles)
    baseline = [16 * seconds(lambda: iradon(frames[:, 8].T, scan.angles)) for _ in range(rounds)]
    for algorithm in ("fourier", "direct"):
        options = {"center": 512, "algorithm": algorithm, "device": "cpu"}
        run = functools.partial(recon.fbp, frames, scan.angles, **options)
        inside = np.s_[200:-200, 200:-200]
        agreement = np.corrcoef(run()[8][inside].ravel(), theirs[inside].ravel())[0, 1]
        require(agreement > 0.95, f"{algorithm} correlates {agreement} with iradon")
        times = [seconds(run) for _ in range(rounds)]
        say(
            f"16 slices of 900 views of 1024, `{algorithm}`",
            seconds=times,
            times_as_fast_as_iradon=ratios(baseline, times),
        )

    offsets = np.random.default_rng(0).integers(0, 1 << 36, 10**6)
    requests = Requests(0 * offsets, offsets, np.full_like(offsets, 4096))
    limits = Limits(60_000, 4 * MIB, 16 * MIB)
    say(
        "Planning a million requests",
        seconds=[seconds(lambda: coalesce(requests, limits)) for _ in range(5)],
    )
    ask = functools.partial(
        subprocess.run, recon_command("--help"), capture_output=True, check=True
    )
    say("`recon --help`", seconds=[seconds(ask) for _ in range(5)])
