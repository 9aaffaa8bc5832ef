"""The `gdsbatch` command. Heavy imports wait until a subcommand runs."""

import json
import time
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from gdsbatch.runtime import console
from gdsbatch.runtime.errors import InputError, StorageError
from gdsbatch.runtime.sizes import format_size, parse_size
from gdsbatch.version import __version__

_as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


@click.group(context_settings=console.HELP)
@click.version_option(__version__)
def command() -> None:
    """Check and measure the path between storage and the GPU, and look after the cache."""


@command.command()
@click.argument("path", type=Path, default=".")
@click.option("--device", default="cuda", metavar="cuda[:N]", help="The GPU to try.")
@click.option("--timeout", default=20.0, metavar="SECONDS", help="Give up after this long.")
@_as_json
def doctor(path: Path, device: str, timeout: float, as_json: bool) -> None:
    """Say whether GPUDirect Storage works for PATH, and if not, why."""
    from gdsbatch.cli.doctor import examine, report

    findings = examine(path, device, timeout)
    print(json.dumps(findings) if as_json else report(findings))


@command.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option("--size", default="512MiB", show_default=True, help="The bytes to read each time.")
@click.option("--device", default="auto", metavar="auto|cpu|cuda[:N]", help="Where to read to.")
@click.option(
    "--engine",
    "engines",
    multiple=True,
    type=click.Choice(["cufile", "kvikio", "posix"]),
    help="Measure only this engine (repeatable).",
)
@click.option("--plot", "picture", type=Path, metavar="FILE.png", help="Also draw the results.")
@_as_json
def bench(
    path: Path,
    size: str,
    device: str,
    engines: tuple[str, ...],
    picture: Path | None,
    as_json: bool,
) -> None:
    """Measure reads against request size, with and without coalescing.

    PATH is a file, which is only read, or a folder, in which a temporary file is made.
    """
    from gdsbatch.cli import bench
    from gdsbatch.runtime.device import choose_device
    from gdsbatch.transport.engines import ENGINES
    from gdsbatch.transport.gds import gds_mode

    if picture and picture.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot must name a .png, .svg or .pdf file, not {picture}")
    if picture and not find_spec("matplotlib"):
        raise InputError('--plot needs Matplotlib. In a clone, run: pip install ".[plot]"')
    chosen, nbytes = choose_device(device, console.warn), parse_size(size, "--size")
    measurements: list[bench.Measurement] = []
    with bench.sample_file(path, nbytes) as file:
        for engine in engines or (ENGINES if chosen.is_gpu else ["posix"]):
            try:
                measurements += bench.measure(file, chosen, engine, nbytes)
            except InputError as error:
                if engines or engine == "posix":
                    raise
                console.warn(f"not measured: {error}")
    modes = {each.engine: gds_mode(each.engine, chosen, path) for each in measurements}
    title = f"Reads to {chosen}; GDS: " + ", ".join(f"{e} {mode}" for e, mode in modes.items())
    if as_json:
        rows = [asdict(each) for each in measurements]
        print(json.dumps({"device": str(chosen), "gds": modes, "measurements": rows}))
    else:
        print(f"{title}\nengine  request  latency (ms)  not coalesced (GB/s)  coalesced (GB/s)")
        for each in measurements:
            print(
                f"{each.engine:<6}{format_size(each.request_bytes):>9}{each.latency * 1e3:>14.3f}"
                f"{each.uncoalesced / 1e9:>22.3f}{each.coalesced / 1e9:>18.3f}"
            )
    if picture:
        bench.plot(measurements, title, picture)


@command.command()
@click.option("--clear", is_flag=True, help="Remove all of it. Running jobs go on without it.")
@_as_json
def cache(clear: bool, as_json: bool) -> None:
    """Show or clear the decoded copies of compressed data.

    GDSBATCH_CACHE_DIR says where they are kept, and GDSBATCH_CACHE_SIZE how much (0 for none).
    """
    from gdsbatch.runtime.cache_folder import entries
    from gdsbatch.runtime.cache_settings import disk_folder, disk_limit, memory_limit

    limits = {"limit": disk_limit(), "memory_limit": memory_limit()}
    if clear:
        for entry in entries():
            entry.remove()
        if entries():
            raise StorageError(f"cannot remove {entries()[0].path}")
    listed: list[dict[str, Any]] = [
        {
            "source": entry.record().get("source", "unknown"),
            "bytes": entry.size(),
            "last_used": time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used())),
        }
        for entry in reversed(entries())
        if entry.size()
    ]
    held = sum(each["bytes"] for each in listed)
    if as_json:
        print(
            json.dumps({"folder": str(disk_folder()), "bytes": held, **limits, "entries": listed})
        )
        return
    disk, memory = map(format_size, limits.values())
    print(
        f"{disk_folder()}: {format_size(held)} of at most {disk}; {memory} in each process's memory"
    )
    for each in listed:
        print(f"{format_size(each['bytes']):>10}  {each['last_used']}  {each['source']}")


def main() -> None:
    console.run(command, "gdsbatch")
