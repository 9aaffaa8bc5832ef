"""The `gdsbatch` command. Heavy imports wait until a subcommand runs."""

import json
from pathlib import Path
from typing import Any

import click

from gdsbatch.runtime import console
from gdsbatch.runtime.lazy import lazy_module
from gdsbatch.version import __version__

_bench = lazy_module("gdsbatch.cli.bench")
_cache = lazy_module("gdsbatch.cli.cache")
_doctor = lazy_module("gdsbatch.cli.doctor")

_ENGINES = click.Choice(["cufile", "kvikio", "posix"])
_as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_verbose = click.option(
    "--verbose",
    is_flag=True,
    expose_value=False,
    callback=lambda context, _, is_on: context.with_resource(console.verbose_log(is_on)),
    help="Log the engine, the plan and each window on standard error.",
)


@click.group(context_settings=console.HELP)
@click.version_option(__version__)
def command() -> None:
    """Check and measure the path between storage and the GPU, and manage the cache."""


@command.command()
@click.argument("path", type=Path, default=".")
@click.option("--device", default="cuda", metavar="cuda[:N]", help="The GPU to try.")
@click.option("--timeout", default=20.0, metavar="SECONDS", help="Give up after this long.")
@_as_json
@_verbose
def doctor(path: Path, device: str, timeout: float, as_json: bool) -> None:
    """Say whether GPUDirect Storage works for PATH, and if not, why."""
    findings = _doctor.examine(path, device, timeout)
    print(json.dumps(findings) if as_json else _doctor.report(findings))


@command.command()
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option("--size", default="512MiB", show_default=True, help="The bytes to read each time.")
@click.option("--device", default="auto", metavar="auto|cpu|cuda[:N]", help="Where to read to.")
@click.option(
    "--engine",
    "engines",
    multiple=True,
    type=_ENGINES,
    help="Measure only this engine (repeatable).",
)
@click.option("--plot", "picture", type=Path, metavar="FILE.png", help="Also draw the results.")
@_as_json
@_verbose
def bench(**options: Any) -> None:
    """Measure reads against request size, with and without coalescing.

    PATH is a file, which is only read, or a folder, in which a temporary file is made.
    """
    _bench.run(**options)


@command.command()
@click.option("--clear", is_flag=True, help="Remove all of it. Running jobs go on without it.")
@_as_json
@_verbose
def cache(clear: bool, as_json: bool) -> None:
    """Show or clear the decoded copies of compressed data.

    GDSBATCH_CACHE_DIR says where they are kept, and GDSBATCH_CACHE_SIZE how much (0 for none).
    """
    _cache.run(clear, as_json)


def main() -> None:
    console.run(command, "gdsbatch")
