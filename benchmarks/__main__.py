"""Each result is a line of JSON, in which a list of times is [median, least, greatest]."""

import functools
import os
from pathlib import Path

import click

from benchmarks import compressed, host, jobs, kernels, looking, queueing, sharing, transfers
from benchmarks.common import say
from gdsbatch.device import choose_device
from gdsbatch.support import gds_mode

IN_MEMORY = {
    "host": host.host,
    "P-kernel": kernels.p_kernel,
    "C-kernel": kernels.c_kernel,
    "corrections": looking.corrections,
}
ON_DISK = {
    "CPU-workers": sharing.cpu_workers,
    "adaptation": queueing.adaptation,
    "fairness": queueing.fairness,
    "decoding": compressed.decoding,
    "S-compressed": compressed.streaming,
    "batch": sharing.batch,
    "S": transfers.streaming,
    "W": transfers.writing,
    "P-tmpfs": jobs.parallel_in_memory,
    "P-compressed": compressed.parallel,
    "P-fairness": queueing.fairness_on_disk,
    "P-stop": functools.partial(sharing.stopping, "P"),
    "GPU-workers": sharing.gpu_workers,
    "previews": looking.previews,
    "C": jobs.cone_on_disk,
    "C-stop": functools.partial(sharing.stopping, "C"),
}
# These use the GPU if there is one, or never do.
WITHOUT_GPU = {
    "host",
    "CPU-workers",
    "adaptation",
    "fairness",
    "P-fairness",
    "decoding",
    "S-compressed",
    "P-compressed",
}
NAMES = [*IN_MEMORY, *jobs.P_CASES, *ON_DISK]


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--folder", type=Path, default="/tmp/gdsbatch-benchmark", help="Needs 60 GB free.")
@click.option("--rounds", default=3, help="How often each measurement and its baseline alternate.")
def main(names: tuple[str, ...], folder: Path, rounds: int) -> None:
    os.environ["GDSBATCH_CACHE_DIR"] = str(folder / "cache")
    folder.mkdir(parents=True, exist_ok=True)
    names = names or tuple(NAMES)
    device = choose_device("auto" if set(names) <= WITHOUT_GPU else "cuda")
    if device.is_gpu:
        card = device.xp.cuda.runtime.getDeviceProperties(device.index)["name"].decode()
        say("machine", gpu=card, cufile_gds=gds_mode("cufile", device, folder))
    together = [name for name in names if name in jobs.P_CASES]
    for name in names:
        if name in IN_MEMORY:
            IN_MEMORY[name](rounds)
        elif name in ON_DISK:
            ON_DISK[name](folder, rounds)
        elif name == together[0]:
            jobs.parallel_on_disk(folder, rounds, together)
        device.trim()


main()
