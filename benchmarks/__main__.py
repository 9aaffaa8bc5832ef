"""Each result is a line of JSON, in which a list of samples is [median, least, greatest]."""

import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import click

from benchmarks import (
    accuracy,
    alignment,
    chasing,
    cliffs,
    compressed,
    experiment,
    fits,
    host,
    host_decoding,
    iterating,
    jobs,
    kernels,
    looking,
    memory,
    paths,
    projecting,
    queueing,
    sharing,
    transfers,
)
from benchmarks.common import log, results
from benchmarks.page import fill_tables, plot_peers
from gdsbatch.runtime.device import choose_device, cpu_count
from gdsbatch.transport.gds import gds_mode

Benchmark = Callable[[Path, int], None]
PAGE = Path(__file__).parent.parent / "docs" / "performance.md"

ON_THE_CPU: dict[str, Benchmark] = {
    "host": host.host,
    "host-decoding": host_decoding.host_decoding,
    "M-queue": memory.transfers_a_second,
    "CPU-workers": sharing.cpu_workers,
    "adaptation": queueing.adaptation,
    "fairness": queueing.fairness,
    "alignment-accuracy": accuracy.alignment,
    "tv-accuracy": accuracy.tv,
}
# In an order that makes each workload's file once.
ON_THE_GPU: dict[str, Benchmark] = {
    "P-kernel": kernels.p_kernel,
    "C-kernel": kernels.c_kernel,
    "cliffs": cliffs.cliffs,
    "small-fbp": kernels.small_fbp,
    "L-kernel": paths.l_kernel,
    "H-kernel": paths.h_kernel,
    "projecting": projecting.projecting,
    "iterating": iterating.iterating,
    "corrections": looking.corrections,
    "decoding": compressed.decoding,
    "batch": sharing.batch,
    "M-streams": memory.streams,
    "M-patches": memory.patches,
    "M-fairness": memory.fairness,
    "M-job": jobs.parallel_in_memory,
    "M-compressed": memory.bitshuffle,
    "W": transfers.writing,
    "S-compressed": compressed.streaming,
    "sizes": transfers.request_sizes,
    "S": transfers.streaming,
    "chasing": chasing.chasing,
    "geometry-check": alignment.checking,
    "P": jobs.parallel_on_disk,
    "experiment": experiment.experiment,
    "P-forms": jobs.parallel_forms,
    "P-FITS": fits.parallel_from_fits,
    "P-compressed": compressed.parallel,
    "P-fairness": queueing.fairness_on_disk,
    "P-stop": functools.partial(sharing.stopping, "P"),
    "GPU-workers": sharing.gpu_workers,
    "previews": looking.previews,
    "aligning": alignment.aligning,
    "L": paths.laminography_on_disk,
    "H": paths.helix_on_disk,
    "I-large": iterating.beyond_memory,
    "C": jobs.cone_on_disk,
    "C-stop": functools.partial(sharing.stopping, "C"),
}
BENCHMARKS = ON_THE_CPU | ON_THE_GPU


def _machine(name: str, folder: Path) -> str:
    if name in ON_THE_CPU:
        return f"{cpu_count()} CPU cores"
    device = choose_device("cuda")
    card = device.xp.cuda.runtime.getDeviceProperties(device.index)["name"].decode()
    return f"{card}, {cpu_count()} cores, GDS {gds_mode('cufile', device, folder)}"


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--folder", type=Path, default="/tmp/gdsbatch-benchmark", help="Needs 60 GB free.")
@click.option("--rounds", default=3, help="How often each measurement and its baseline alternate.")
@click.option("--write", is_flag=True, help="Put the results that it shows in docs/performance.md.")
def main(names: tuple[str, ...], folder: Path, rounds: int, write: bool) -> None:
    os.environ["GDSBATCH_CACHE_DIR"] = str(folder / "cache")
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or BENCHMARKS:
        machine = _machine(name, folder)
        log(name, machine=machine, rounds=rounds)
        results.clear()
        BENCHMARKS[name](folder, rounds)
        if write:
            fill_tables(PAGE, results, machine.removeprefix("NVIDIA ").partition(",")[0])
            plot_peers(PAGE, PAGE.with_name("peers.png"))
        if write and name == "sizes":
            shutil.copy(folder / transfers.PLOT, PAGE.parent)
        if name in ON_THE_GPU:
            choose_device("cuda").trim()


main()
