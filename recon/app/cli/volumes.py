"""The flags of the subcommands that make one volume from others."""

from typing import TYPE_CHECKING, Any

import click

from gdsbatch.toolkit import lazy_module
from recon.app.cli.flags import Grouped, json_flag, option_flags, output_flag, parse_flags
from recon.settings.options import WRITING_OPTIONS

if TYPE_CHECKING:
    from recon.app import commands
else:
    commands = lazy_module("recon.app.commands")

_KEPT_TYPE = {"dtype": "The new type (default: the volume's own)."}


@click.command(cls=Grouped)
@click.argument("volume")
@output_flag
@json_flag
@option_flags(
    "dataset",
    "slices",
    "region",
    "bin",
    *WRITING_OPTIONS,
    bin="Average cubes of voxels.",
    **_KEPT_TYPE,
)
def convert(volume: str, output: str, as_json: bool, **flags: Any) -> None:
    """Copy VOLUME to another format or type, or a part of it, or with coarser voxels."""
    options = parse_flags(flags)
    commands.convert(volume, output, options, as_json)


@click.command(cls=Grouped)
@click.argument("volumes", nargs=-1, required=True, metavar="VOLUME...")
@output_flag
@click.option(
    "--overlap",
    default="auto",
    metavar="auto|SLICES[,...]",
    help="The slices that neighbours share. [default: auto]",
)
@json_flag
@option_flags("dataset", *WRITING_OPTIONS, **_KEPT_TYPE)
def stitch(
    volumes: tuple[str, ...], output: str, overlap: str, as_json: bool, **flags: Any
) -> None:
    """Join volumes that were scanned at several heights, the top one first."""
    options = parse_flags(flags)
    commands.stitch(volumes, output, overlap, options, as_json)
