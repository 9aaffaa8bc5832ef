"""The corrections beside httomolibgpu's, and how quickly settings can be tried.

The two programs' methods correspond, but are not identical. Previews are bound by Python's start
and its set-up of each image, so they vary most between hosts.
"""

import functools
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import recon
from benchmarks.common import CENTERS, remove, require, run_recon, say, seconds, workload
from benchmarks.kernels import gpu_seconds
from benchmarks.peers import peer
from gdsbatch.cli.bench import drop_from_cache
from gdsbatch.runtime.device import Array, choose_device
from recon.app.simulate import Simulation
from recon.prepare.corrections import rings
from recon.prepare.corrections.paganin import Paganin, filter_length
from recon.prepare.corrections.zingers import remove_zingers
from recon.prepare.row_stream import Stage, cut, flow

_ROWS, _BLOCK = 1024, 16


def corrections(_: Path, rounds: int) -> None:
    """On P's frames. Ours take blocks of rows, as in a job; theirs take what suits them."""
    device, theirs = choose_device("cuda"), peer("httomolibgpu")
    xp = device.xp
    block = Simulation(np.arange(1800) / 10, _BLOCK, 2048, 1030, 7.5).attenuation(
        range(1800), device
    )
    block += np.float32(0.01) * xp.random.default_rng(0).standard_normal(block.shape, "f4")
    light = xp.exp(-block)

    def streamed(source: Array, *stages: Stage) -> Callable[[], Any]:
        def run() -> None:
            blocks = (source.copy() for _ in cut(range(_ROWS), _BLOCK))
            (last,) = deque(flow(blocks, stages, range(_ROWS), _BLOCK, _ROWS), 1)
            require(abs(float(last.mean() / source.mean()) - 1) < 0.02, "a corrected block")

        return run

    def by_row(function: Callable[..., Array], *arguments: Any) -> Callable[[], Any]:
        return streamed(block, Stage(lambda each, *_: function(each, *arguments)))

    paganin = Paganin(device, 2048, filter_length(25, 100, 100) / 1.3e-3)
    # Theirs mix rows of whole frames, so they are given as many bytes in that shape.
    frames = xp.ascontiguousarray(xp.tile(light[:225], (1, _ROWS // _BLOCK, 1)))
    sinograms = xp.tile(block, (1, 2, 1))
    pairs = {
        "Zingers": (
            streamed(light, Stage(functools.partial(remove_zingers, fraction=0.2), 1)),
            ("remove_outlier", frames, 3, 0.2),
        ),
        "Paganin": (
            streamed(light, Stage(paganin.transform), Stage(paganin.retrieve, paganin.margin)),
            ("paganin_filter", frames, 1.3, 0.1, 25, 100),
        ),
        "Rings, `sorting`": (
            by_row(rings.remove_by_sorting, 21),
            ("remove_stripe_based_sorting", sinograms, 21),
        ),
        "Rings, `all`": (
            by_row(rings.remove_all, 21, 3),
            ("remove_all_stripe", sinograms, 3, 61, 21),
        ),
        "Rings, `wavelet`": (by_row(rings.remove_by_wavelet, 21), ("remove_stripe_fw", sinograms)),
    }
    for name, (ours, (function, data, *arguments)) in pairs.items():
        times = {"ms_a_slice": _per_slice(ours, _ROWS, rounds)}
        if theirs:
            call = functools.partial(getattr(theirs, function), data.copy(), *arguments)
            times["httomolibgpu"] = _per_slice(call, data.size / (1800 * 2048), rounds)
        say(name, **times)
        device.trim()


def _per_slice(work: Callable[[], Any], slices: float, rounds: int) -> list[float]:
    work()
    return [gpu_seconds(work) / slices * 1e3 for _ in range(rounds)]


def previews(folder: Path, rounds: int) -> None:
    scan, sheet = workload("P", folder), folder / "sheet.png"
    arguments = "preview", scan, "-o", sheet, "--overwrite", "--sweep", "center=1020:1040:0.5"
    require("40 images" in run_recon(*arguments), "the sweep")
    times = []
    for _ in range(rounds):
        drop_from_cache(scan)
        times.append(seconds(lambda: run_recon(*arguments)))
    remove(sheet)
    say("A sweep of 40 centres, as a command", seconds=times)
    flags = "--center", CENTERS["P"], "--slices", "700:701", "--overwrite"
    arguments = "run", scan, "-o", folder / "one.h5", *flags
    run_recon(*arguments)
    times.clear()
    for _ in range(rounds):
        drop_from_cache(scan)
        times.append(seconds(lambda: run_recon(*arguments)))
    remove(folder / "one.h5")
    say("One slice, as a command", seconds=times)

    tuner = recon.tune(scan, center=CENTERS["P"])
    move = functools.partial(setattr, tuner.controls["center"], "value")
    steps = [seconds(functools.partial(move, 1020.0 + n)) for n in range(20)]
    alone = recon.reconstruct(scan, center=1039, slices="512:513").volume[0]
    require(np.allclose(tuner.image.get(), alone, atol=1e-4 * alone.max()), "the slider's image")
    say("A slider step, without the browser", seconds=steps)
