"""Each result is a line of JSON, in which a list is [median, least, greatest]."""

from pathlib import Path

import click

from benchmarks import host, jobs, kernels, transfers
from benchmarks.common import say
from gdsbatch.device import choose_device
from gdsbatch.support import gds_mode

IN_MEMORY = {"host": host.host, "P-kernel": kernels.p_kernel, "C-kernel": kernels.c_kernel}
ON_DISK = {
    "S": transfers.streaming,
    "W": transfers.writing,
    "P": jobs.parallel_on_disk,
    "P-tmpfs": jobs.parallel_in_memory,
    "C": jobs.cone_on_disk,
}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*IN_MEMORY, *ON_DISK]))
@click.option("--folder", type=Path, default="/tmp/gdsbatch-benchmark", help="Needs 55 GB free.")
@click.option("--rounds", default=3, help="How often each measurement and its baseline alternate.")
def main(names: tuple[str, ...], folder: Path, rounds: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if names != ("host",):
        device = choose_device("cuda")
        card = device.xp.cuda.runtime.getDeviceProperties(device.index)["name"].decode()
        say("machine", gpu=card, cufile_gds=gds_mode("cufile", device, folder))
    for name in names or (*IN_MEMORY, *ON_DISK):
        if name in IN_MEMORY:
            IN_MEMORY[name](rounds)
        else:
            ON_DISK[name](folder, rounds)
        choose_device("cpu" if name == "host" else "cuda").trim()


main()
