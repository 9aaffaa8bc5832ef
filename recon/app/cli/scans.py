"""The flags of the subcommands that take a scan. app/commands.py has what they do."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gdsbatch.toolkit import lazy_module
from recon.app.cli.flags import (
    Grouped,
    config_flag,
    json_flag,
    option_flags,
    parse_flags,
    scan_argument,
)
from recon.settings.options import ALL_GROUPS, CENTER_OPTIONS, IMAGE_OPTIONS, SCAN_GROUPS, flag

if TYPE_CHECKING:
    from recon.app import align as alignment
    from recon.app import commands
else:
    alignment, commands = lazy_module("recon.app.align"), lazy_module("recon.app.commands")


@click.command(cls=Grouped)
@scan_argument
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="OUT",
    help="FILE.h5, .tif, .zarr or .npy, or a folder for TIFFs. Fiji opens .tif and folders.",
)
@config_flag
@json_flag
@option_flags(*ALL_GROUPS)
def run(scan: str, output: str, as_json: bool, **flags: Any) -> None:
    """Reconstruct SCAN into a volume. If it was stopped, the same command continues it."""
    options = parse_flags(flags)
    commands.run(scan, output, options, as_json)


@click.command(cls=Grouped)
@click.argument("scans", nargs=-1, metavar="SCAN...")
@click.option("-o", "--output", required=True, type=Path, metavar="FOLDER", help="For the volumes.")
@click.option(
    "--list", "listed", type=Path, metavar="FILE", help="Scans and their options: CSV or TOML."
)
@click.option(
    "--format",
    "kind",
    type=click.Choice(["h5", "hdf5", "hdf", "tif", "tiff", "zarr", "npy", "folder"]),
    default="h5",
    help="The volumes' suffix, or folder for TIFF slices. Fiji opens tif and folder. [default: h5]",
)
@config_flag
@json_flag
@option_flags(*ALL_GROUPS)
def batch(
    scans: tuple[str, ...],
    output: Path,
    listed: Path | None,
    kind: str,
    as_json: bool,
    **flags: Any,
) -> None:
    """Reconstruct many scans. A bad one does not stop the rest; a rerun skips those finished."""
    options = parse_flags(flags)
    commands.batch(scans, listed, output, "" if kind == "folder" else f".{kind}", options, as_json)


@click.command(cls=Grouped)
@scan_argument
@click.option(
    "-o", "--output", required=True, type=Path, metavar="FILE", help="A .png sheet or .tif stack."
)
@click.option(
    "--sweep", metavar="NAME=START:STOP:STEP", help="One slice for each value; or NAME=A,B,C."
)
@config_flag
@json_flag
@option_flags("overwrite", "strict", "quiet", *IMAGE_OPTIONS)
def preview(scan: str, output: Path, sweep: str | None, as_json: bool, **flags: Any) -> None:
    """Show a few slices of SCAN, or its middle slice under many values of one option."""
    options = parse_flags(flags)
    commands.preview(scan, output, sweep, options, as_json)


@click.command(cls=Grouped)
@scan_argument
@config_flag
@json_flag
@option_flags("verbose", *SCAN_GROUPS)
def info(scan: str, as_json: bool, **flags: Any) -> None:
    """Show what SCAN holds, and where each value comes from. Only metadata is read."""
    options = parse_flags(flags)
    origins = {flag(name): flags["config"] for name in options if flags[name] in (None, ())}
    options.pop("verbose", None)
    commands.info(scan, options, origins, as_json)


@click.command(cls=Grouped)
@scan_argument
@config_flag
@json_flag
@option_flags("strict", *CENTER_OPTIONS)
def center(scan: str, as_json: bool, **flags: Any) -> None:
    """Find the column that the rotation axis of SCAN projects onto."""
    options = parse_flags(flags)
    commands.center(scan, options, as_json)


@click.command(cls=Grouped)
@scan_argument
@click.option("-o", "--output", metavar="FILE.csv", help="For the shifts, as --shifts takes them.")
@config_flag
@json_flag
@option_flags("overwrite", "strict", "quiet", *CENTER_OPTIONS)
def align(scan: str, output: str | None, as_json: bool, **flags: Any) -> None:
    """Find the centre, roll, tilt and shifts of SCAN. Any that is given is held fixed."""
    options = parse_flags(flags)
    alignment.align_command(scan, output, options, as_json)
