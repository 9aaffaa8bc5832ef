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
    output_flag,
    parse_flags,
    scan_argument,
)
from recon.settings.options import (
    ALL_GROUPS,
    CENTER_OPTIONS,
    EXPORT_OPTIONS,
    PREVIEW_OPTIONS,
    SCAN_GROUPS,
    flag,
)

if TYPE_CHECKING:
    from recon.app import align as alignment
    from recon.app import commands
else:
    alignment, commands = lazy_module("recon.app.align"), lazy_module("recon.app.commands")


@click.command(cls=Grouped)
@scan_argument
@output_flag
@config_flag
@json_flag
@option_flags(*ALL_GROUPS)
def run(scan: str, output: str, as_json: bool, **flags: Any) -> None:
    """Reconstruct SCAN into a volume. If it was stopped, the same command continues it."""
    options = parse_flags(flags, scan)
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
@click.option("--share", metavar="center,output-range", help="Find one value for all the scans.")
@click.option("--watch", is_flag=True, help="Take up scans as they appear, until --idle.")
@config_flag
@json_flag
@option_flags(*ALL_GROUPS)
def batch(
    scans: tuple[str, ...],
    output: Path,
    listed: Path | None,
    kind: str,
    share: str | None,
    watch: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Reconstruct many scans. A bad one does not stop the rest; a rerun skips those finished."""
    options = parse_flags(flags)
    suffix = "" if kind == "folder" else f".{kind}"
    commands.batch(scans, listed, output, suffix, options, as_json, share, watch)


@click.command(cls=Grouped)
@scan_argument
@click.option(
    "-o", "--output", required=True, metavar="OUT", help="FILE.nxs for NXtomo, or as for run."
)
@click.option(
    "--stage",
    type=click.Choice(["attenuation", "transmission"]),
    help="What the values are. [default: attenuation; for NXtomo, transmission]",
)
@click.option(
    "--order",
    type=click.Choice(["views", "rows"]),
    default="views",
    help="rows stores sinograms. [default: views]",
)
@config_flag
@json_flag
@option_flags(*EXPORT_OPTIONS)
def export(
    scan: str, output: str, stage: str | None, order: str, as_json: bool, **flags: Any
) -> None:
    """Write the corrected views of SCAN, with their geometry, for other programs or later runs."""
    options = parse_flags(flags, scan)
    commands.export(scan, output, stage, order, options, as_json)


@click.command(cls=Grouped)
@scan_argument
@click.option(
    "-o", "--output", required=True, type=Path, metavar="FILE", help="A .png sheet or .tif stack."
)
@click.option(
    "--sweep",
    multiple=True,
    metavar="NAME=START:STOP:STEP",
    help="One image for each value; or NAME=A,B,C. Two make a grid.",
)
@click.option(
    "--show",
    type=click.Choice(["slice", "view", "sinogram", "flat"]),
    default="slice",
    help="What to look at. [default: slice]",
)
@config_flag
@json_flag
@option_flags(
    "strict", "quiet", *PREVIEW_OPTIONS, output_range="The values that are black and white."
)
def preview(
    scan: str, output: Path, sweep: tuple[str, ...], show: str, as_json: bool, **flags: Any
) -> None:
    """Show a few slices of SCAN, or its middle slice under many settings; or a volume."""
    options = parse_flags(flags, scan)
    commands.preview(scan, output, sweep, show, options, as_json)


@click.command(cls=Grouped)
@scan_argument
@config_flag
@json_flag
@click.option("--toml", "as_toml", is_flag=True, help="Print a volume's settings, for --config.")
@option_flags("verbose", *SCAN_GROUPS)
def info(scan: str, as_json: bool, as_toml: bool, **flags: Any) -> None:
    """Show what SCAN holds, and where each value comes from; or the record of a volume."""
    options = parse_flags(flags)
    origins = {flag(name): flags["config"] for name in options if flags[name] in (None, ())}
    options.pop("verbose", None)
    commands.info(scan, options, origins, as_json, as_toml)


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
