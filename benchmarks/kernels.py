"""P-kernel, C-kernel and a small job: the public `fbp`, from GPU memory to GPU memory."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import recon
from benchmarks.common import ratios, require, say, seconds
from benchmarks.peers import astra_fdk, nabu_fbp, peer
from gdsbatch.runtime.device import Array, choose_device
from recon.app.simulate import Simulation


def gpu_seconds(work: Callable[[], Any], device_name: str = "cuda") -> float:
    """Until every stream has ended. "cpu" is for trying a benchmark without a GPU."""
    device = choose_device(device_name)
    device.synchronize()
    return seconds(lambda: (work(), device.is_gpu and device.xp.cuda.Device().synchronize()))


def _alternating(
    ours: Callable[[], Any], theirs: Callable[[], Any] | None, rounds: int
) -> tuple[list[float], ...]:
    """A peer that is absent takes NaN seconds."""
    pairs = [(gpu_seconds(ours), gpu_seconds(theirs) if theirs else np.nan) for _ in range(rounds)]
    return tuple(map(list, zip(*pairs, strict=True)))


def _noisy(scan: Simulation) -> Array:
    device = choose_device("cuda")
    frames = scan.attenuation(range(len(scan.angles)), device)
    frames += np.float32(0.01) * device.xp.random.default_rng(0).standard_normal(frames.shape, "f4")
    return frames


def _difference(values: Array, expected: Array) -> float:
    return float((((values - expected) ** 2).sum() / (expected**2).sum()) ** 0.5)


def p_kernel(_: Path, rounds: int) -> None:
    slices, center = 128, 1030.25
    scan = Simulation(np.arange(1800) / 10, slices, 2048, center, (slices - 1) / 2)
    frames, xp = _noisy(scan), choose_device("cuda").xp
    x, y = xp.meshgrid(xp.arange(2048) - 1023.5, 1023.5 - xp.arange(2048))
    middle = xp.stack([x, y, xp.full_like(x, 0.5)], axis=-1)
    truth = sum(
        shape[12]
        * (
            (((middle - shape[:3])[..., None, :] * shape[3:12].reshape(3, 3)).sum(-1) ** 2).sum(-1)
            < 1
        )
        for shape in xp.asarray(scan.shapes())
    )
    radius, errors, theirs = xp.hypot(x, y), {}, None
    uniform = xp.hypot(x - 450, y + 330) < 60
    if nabu := peer("nabu.reconstruction.fbp"):
        theirs = nabu_fbp(nabu, frames, scan.angles, center)
        level = float(theirs()[slices // 2][uniform].mean() / truth[uniform].mean())
        require(abs(level - 1) < 0.02, f"nabu gives a uniform region {level} of its value")
    for algorithm in ("direct", "fourier"):
        run = functools.partial(recon.fbp, frames, scan.angles, center=center, algorithm=algorithm)
        image = run()[slices // 2]
        errors[algorithm] = [
            float(((image - truth)[part] ** 2).mean() ** 0.5)
            for part in (radius < 1015, (radius > 950) & (radius < 1015))
        ]
        level = float(image[uniform].mean() / truth[uniform].mean())
        require(abs(level - 1) < 0.005, f"a uniform region is {level} of its value")
        # Direct back-projection is what scikit-image's iradon computes.
        against = ratios(errors[algorithm], errors["direct"])
        require(max(against) <= 1.1, f"the errors are {against} of direct back-projection's")
        # A call like an earlier one reuses its set-up, and the 2nd and 4th check the geometry.
        anew = [gpu_seconds(functools.partial(run, angle_offset=n + 1)) for n in range(rounds)]
        for _ in range(3):
            run()
        own, other = _alternating(run, theirs, rounds)
        say(
            f"P-kernel, `{algorithm}`",
            seconds=own,
            ms_a_slice=[each / slices * 1e3 for each in own],
            times_as_fast_as_nabu=ratios(other, own),
            RMSE_against_direct=against[0],
            near_the_edge=against[1],
        )
        say(f"P-kernel, `{algorithm}`, with new angles", seconds=anew)


def c_kernel(_: Path, rounds: int) -> None:
    lengths: dict[str, Any] = {"pixel_size": 2, "source_to_axis": 4096, "source_to_detector": 8192}
    scan = Simulation(np.arange(1024) * 360 / 1024, 1024, 1024, 511.5, 511.5, **lengths)
    frames = _noisy(scan)
    run = functools.partial(recon.fbp, frames, scan.angles, center=511.5, **lengths)
    ours = run()
    error = _difference(ours, run(algorithm="direct"))
    require(error < 1e-3, f"half precision is {error} from float32")
    astra, inside = peer("astra"), np.s_[128:-128, 150:-150, 150:-150]
    theirs = astra and astra_fdk(astra, frames, scan.angles, 4096, 2)
    apart = _difference(ours[inside], theirs()[inside]) if theirs else np.nan
    del ours
    own, other = _alternating(run, theirs, rounds)
    say(
        "C-kernel",
        seconds=own,
        times_as_fast_as_ASTRA=ratios(other, own),
        differs_from_ASTRA_by=apart,
        from_float32_by=error,
    )


def small_fbp(_: Path, rounds: int) -> None:
    """As a training loop calls it: many times, with the same geometry."""
    calls = 200
    scan = Simulation(np.arange(180.0), 8, 256, 127.5, 3.5)
    frames = _noisy(scan)
    run = functools.partial(recon.fbp, frames, scan.angles, center=127.5)
    first = run()

    def loop() -> None:
        for _ in range(calls):
            run()

    spent = [gpu_seconds(loop) for _ in range(rounds)]
    say("A small `fbp` in a loop", seconds=[each / calls for each in spent])
    require(_difference(run(), first) < 1e-5, "a later call differs from the first")
