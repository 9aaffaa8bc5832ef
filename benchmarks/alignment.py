"""How long aligning takes and how well it does, and what the check in every run costs."""

import json
from pathlib import Path

import h5py
import numpy as np

from benchmarks.common import CENTERS, WORKLOADS, remove, require, run_recon, say, seconds, workload
from gdsbatch.cli.bench import drop_from_cache
from recon.pipeline.request import open_request
from recon.prepare.alignment.quick_check import check_views
from recon.settings.messages import Messages
from tests.recon.prepare.alignment.moving import knowable

_ROLL = 0.25


def aligning(folder: Path, rounds: int) -> None:
    """`recon align` on P with jitter, drift and a roll: the whole command, from a cold cache."""
    scan, table = folder / "shaken.h5", folder / "shifts.csv"
    faults = "--jitter", 1.5, "--drift", 4, "--detector-roll", _ROLL
    run_recon("simulate", "-o", scan, "--overwrite", *WORKLOADS["P"].split(), *faults)
    printed, times = [], []

    def align() -> None:
        printed.append(run_recon("align", scan, "-o", table, "--overwrite", "--json"))

    # The first round compiles the kernels.
    for _ in range(rounds + 1):
        drop_from_cache(scan)
        times.append(seconds(align))
    with h5py.File(scan) as file:
        error = np.loadtxt(table, delimiter=",", skiprows=1) - file["simulation/shifts"][:]
        columns, rows = knowable(error, file["exchange/theta"][:])
    found = json.loads(printed[-1])
    remove(scan)
    require(max(columns, rows) < 0.5, "the shifts")
    say(
        "Aligning P",
        seconds=times[1:],
        column_error=columns,
        row_error=rows,
        roll_error=abs(found["detector_roll"] - _ROLL),
        tilt_error=abs(found["axis_tilt"]),
    )


def checking(folder: Path, rounds: int) -> None:
    """The check that P's views fit its geometry, from a cold cache."""
    scan, times = workload("P", folder), []
    request, context = open_request(scan, {}, messages := Messages(show=None))
    with context.device.computing():
        for _ in range(rounds + 1):
            drop_from_cache(scan)
            times.append(
                seconds(
                    lambda: check_views(request.selection, CENTERS["P"], context.loader, messages)
                )
            )
    require(not messages.warnings, "a warning about a sound scan")
    say("Checking P's geometry", first_seconds=times[0], seconds=times[1:])
