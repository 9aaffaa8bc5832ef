"""The rest of an experiment: following P, exporting it, converting its volume, and a series."""

import subprocess
import time
from pathlib import Path

import h5py
import numpy as np

from benchmarks.common import (
    CENTERS,
    direct_write_seconds,
    flags_of,
    in_memory,
    mapped_frames,
    ratios,
    recon_command,
    remove,
    require,
    run_recon,
    say,
    seconds,
    workload,
)
from benchmarks.jobs import _floor

_CENTER = "--center", CENTERS["P"], "--quiet"
_TIME_POINTS, _WINDOW, _COMMANDS_TIMED = 100, 200, 5


def _after_the_last_view(scan: Path, command: str, output: Path) -> float:
    """Copy the scan in SWMR mode while a command follows the copy, until its output appears.

    The copy is in memory, so that the disk does only the work that is timed.
    """
    live, frames = in_memory(scan.parent.parent) / "live.h5", mapped_frames(scan, "data")
    with h5py.File(scan) as source, h5py.File(live, "w", libver="latest") as file:
        for name in ("data_white", "data_dark", "theta"):
            source.copy(f"exchange/{name}", file, f"exchange/{name}")
        plane = frames.shape[1:]
        data = file.create_dataset(
            "exchange/data", (0, *plane), frames.dtype, maxshape=(None, *plane), chunks=(1, *plane)
        )
        file.swmr_mode = True
        job = subprocess.Popen(recon_command(command, live, "-o", output, "--follow", *_CENTER))
        for number, frame in enumerate(frames):
            data.resize(number + 1, axis=0)
            data[number] = frame
            data.flush()
            # A camera's pace, which leaves the follower time to start.
            time.sleep(0.002)
        last = time.perf_counter()
        while not output.exists() and job.poll() is None:
            time.sleep(0.005)
        waited = time.perf_counter() - last
    require(job.wait() == 0, f"recon {command} --follow failed")
    remove(live)
    return waited


def _preview(folder: Path, rounds: int) -> None:
    scan, sheet, waits = workload("P", folder), folder / "sheet.png", []
    # This compiles the kernels.
    run_recon("preview", scan, "-o", sheet, *_CENTER)
    for _ in range(rounds):
        remove(sheet)
        waits.append(_after_the_last_view(scan, "preview", sheet))
    remove(sheet)
    say("A preview, after the last view", seconds=waits)


def _series(folder: Path, rounds: int) -> None:
    scan, series, one = folder / "series.h5", folder / "series.npy", folder / "one.npy"
    shape = {
        "views": _TIME_POINTS * _WINDOW,
        "rows": 256,
        "columns": 512,
        "arc": 180 * _TIME_POINTS,
    }
    run_recon("simulate", "-o", scan, "--center", 255.5, *flags_of(shape))
    flags = "--center", 255.5, "--quiet", "--overwrite"
    whole = [
        seconds(lambda: run_recon("run", scan, "-o", series, "--series", _WINDOW, *flags))
        for _ in range(rounds)
    ]
    spans = [f"{n * _WINDOW}:{(n + 1) * _WINDOW}" for n in range(_COMMANDS_TIMED)]
    alone = seconds(
        lambda: [run_recon("run", scan, "-o", one, "--views", span, *flags) for span in spans]
    )
    last = np.load(series, mmap_mode="r")[_COMMANDS_TIMED - 1]
    require(np.allclose(last, np.load(one), atol=1e-4 * last.max()), "a time point differs")
    commands = [alone * _TIME_POINTS / _COMMANDS_TIMED] * rounds
    say("A series of 100", seconds=whole, times_as_fast_as_100_commands=ratios(commands, whole))
    for path in (scan, series, one):
        remove(path)


def experiment(folder: Path, rounds: int) -> None:
    scan, volume, other = workload("P", folder), folder / "out.h5", folder / "other.npy"
    for _ in range(rounds):
        waited = _after_the_last_view(scan, "run", volume)
        size = volume.stat().st_size
        say(
            "P, after its last view",
            seconds=waited,
            times_the_floor=waited / direct_write_seconds(folder, size),
        )
        floor = _floor(volume, size // 2)
        spent = seconds(lambda: run_recon("convert", volume, "-o", other, "--dtype", "float16"))
        say("Converting P's volume", seconds=spent, times_the_floor=spent / floor)
        remove(volume)
        remove(other)
        floor = _floor(scan, 2 * scan.stat().st_size)
        spent = seconds(lambda: run_recon("export", scan, "-o", other, "--order", "rows", *_CENTER))
        say("Exporting P", seconds=spent, times_the_floor=spent / floor)
        remove(other)
    _preview(folder, rounds)
    _series(folder, rounds)
