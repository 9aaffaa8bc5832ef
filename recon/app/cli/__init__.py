"""The `recon` command.

This folder holds only flags. It imports the code that does the work lazily, so that `--help` does
not wait for NumPy, and so that the GPU starts while that code is imported.
"""

import click

from gdsbatch import __version__
from gdsbatch.toolkit import console
from recon.app.cli import scans, simulate, volumes

_SUBCOMMANDS = (
    scans.run,
    scans.batch,
    scans.preview,
    scans.info,
    scans.center,
    scans.align,
    scans.export,
    volumes.convert,
    volumes.stitch,
    simulate.simulate,
)


@click.group(commands=_SUBCOMMANDS, context_settings=console.HELP)
@click.version_option(__version__)
def command() -> None:
    """Reconstruct CT scans at the speed of the storage."""


def main() -> None:
    console.run(command, "recon")
