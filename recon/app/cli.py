"""The flags of the `recon` command. commands.py has what each subcommand does."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gdsbatch import InputError, __version__
from gdsbatch.toolkit import console, driver, lazy_module
from recon.settings import parsing
from recon.settings.config import parse_options
from recon.settings.options import (
    ALL_GROUPS,
    CENTER_OPTIONS,
    IMAGE_OPTIONS,
    JOB,
    LARGEST_SIZE,
    MOST_VIEWS,
    SCAN_GROUPS,
    Options,
    flag,
    specs,
)

# `--help` should not wait for NumPy, and the GPU starts while these are imported.
if TYPE_CHECKING:
    from recon.app import align as alignment
    from recon.app import commands
    from recon.app import simulate as simulation
else:
    alignment = lazy_module("recon.app.align")
    commands, simulation = lazy_module("recon.app.commands"), lazy_module("recon.app.simulate")

_scan = click.argument("scan")
_as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
_config = click.option(
    "--config", metavar="FILE.toml", help="Options in a file, which flags override."
)


class _Grouped(click.Command):
    """Lists its options under the headings that `options` gives them."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        known = specs(ALL_GROUPS)
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                group = known[parameter.name].group if parameter.name in known else JOB
                sections.setdefault(group, []).append(record)
        for group, records in sections.items():
            with formatter.section(group):
                formatter.write_dl(records)


def _flags(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the options with these names or in these groups. A flag not given arrives as None."""

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        for name, spec in reversed(specs(names).items()):
            default = getattr(Options, name)
            settings: dict[str, Any] = {"is_flag": True}
            if spec.metavar:
                settings = {"metavar": spec.metavar, "multiple": spec.parse is parsing.frames}
            text = spec.help + (f" [default: {default}]" if spec.metavar and default else "")
            function = click.option(flag(name), default=None, help=text, **settings)(function)
        return function

    return decorate


def _parsed(flags: dict[str, Any]) -> dict[str, Any]:
    """Parse the flags, start the GPU that they name, and turn the log on if they ask for it.

    A command takes from a config file only the options that it has flags for.
    """
    parsed = parse_options(
        {name: value for name, value in flags.items() if value != ()}, ALL_GROUPS
    )
    parsed = {name: value for name, value in parsed.items() if name in flags}
    if "device" in flags and not parsed.keys() & {"workers", "scheduler"}:
        driver.start_early(parsed.get("device", "auto"))
    click.get_current_context().with_resource(console.verbose_log(parsed.get("verbose", False)))
    return parsed


@click.group(context_settings=console.HELP)
@click.version_option(__version__)
def command() -> None:
    """Reconstruct CT scans at the speed of the storage."""


@command.command(cls=_Grouped)
@_scan
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="OUT",
    help="FILE.h5, .tif, .zarr or .npy, or a folder for TIFFs. Fiji opens .tif and folders.",
)
@_config
@_as_json
@_flags(*ALL_GROUPS)
def run(scan: str, output: str, as_json: bool, **flags: Any) -> None:
    """Reconstruct SCAN into a volume. If it was stopped, the same command continues it."""
    options = _parsed(flags)
    commands.run(scan, output, options, as_json)


@command.command(cls=_Grouped)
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
@_config
@_as_json
@_flags(*ALL_GROUPS)
def batch(
    scans: tuple[str, ...],
    output: Path,
    listed: Path | None,
    kind: str,
    as_json: bool,
    **flags: Any,
) -> None:
    """Reconstruct many scans. A bad one does not stop the rest; a rerun skips those finished."""
    options = _parsed(flags)
    commands.batch(scans, listed, output, "" if kind == "folder" else f".{kind}", options, as_json)


@command.command(cls=_Grouped)
@_scan
@click.option(
    "-o", "--output", required=True, type=Path, metavar="FILE", help="A .png sheet or .tif stack."
)
@click.option(
    "--sweep", metavar="NAME=START:STOP:STEP", help="One slice for each value; or NAME=A,B,C."
)
@_config
@_as_json
@_flags("overwrite", "strict", "quiet", *IMAGE_OPTIONS)
def preview(scan: str, output: Path, sweep: str | None, as_json: bool, **flags: Any) -> None:
    """Show a few slices of SCAN, or its middle slice under many values of one option."""
    options = _parsed(flags)
    commands.preview(scan, output, sweep, options, as_json)


@command.command(cls=_Grouped)
@_scan
@_config
@_as_json
@_flags("verbose", *SCAN_GROUPS)
def info(scan: str, as_json: bool, **flags: Any) -> None:
    """Show what SCAN holds, and where each value comes from. Only metadata is read."""
    options = _parsed(flags)
    origins = {flag(name): flags["config"] for name in options if flags[name] in (None, ())}
    options.pop("verbose", None)
    commands.info(scan, options, origins, as_json)


@command.command(cls=_Grouped)
@_scan
@_config
@_as_json
@_flags("strict", *CENTER_OPTIONS)
def center(scan: str, as_json: bool, **flags: Any) -> None:
    """Find the column that the rotation axis of SCAN projects onto."""
    options = _parsed(flags)
    commands.center(scan, options, as_json)


@command.command(cls=_Grouped)
@_scan
@click.option("-o", "--output", metavar="FILE.csv", help="For the shifts, as --shifts takes them.")
@_config
@_as_json
@_flags("overwrite", "strict", "quiet", *CENTER_OPTIONS)
def align(scan: str, output: str | None, as_json: bool, **flags: Any) -> None:
    """Find the centre, roll, tilt and shifts of SCAN. Any that is given is held fixed."""
    options = _parsed(flags)
    alignment.align_command(scan, output, options, as_json)


def _checked(parse: Callable[[Any], Any]) -> Callable[..., Any]:
    """A callback that parses a flag. Unlike click's own types, the parsers refuse nan and inf."""

    def check(_: click.Context, parameter: click.Parameter, value: Any) -> Any:
        try:
            return None if value is None else parse(value)
        except ValueError as error:
            raise InputError(f"`{parameter.name}=` must be {error}, not {value!r}") from None

    return check


_SIMULATED = (
    *("beam", "center_row", "detector_roll", "pixel_size", "source_to_axis", "source_to_detector"),
    *("axis_tilt", "pitch", "heights", "shifts", "vectors"),
    *("overwrite", "verbose", "device", "engine"),
)
_pixels = _checked(parsing.between(0, 1000))
_extent = click.IntRange(1, LARGEST_SIZE)


@command.command(context_settings={"show_default": True})
@click.option("-o", "--output", required=True, type=Path, metavar="SCAN", help="The .h5 to write.")
@click.option(
    "--views", type=click.IntRange(2, MOST_VIEWS), default=400, help="The number of views."
)
@click.option("--rows", type=_extent, default=64, help="The detector's height.")
@click.option("--columns", type=_extent, default=256, help="The detector's width.")
@click.option(
    "--arc",
    callback=_checked(parsing.between(-1e6, 1e6)),
    metavar="DEG",
    help="[default: 180; 360 for cone beam or a tilt; 1080 for a helix]",
)
@click.option(
    "--center",
    callback=_checked(parsing.number),
    metavar="COLUMN",
    help="[default: a little off the middle]",
)
@click.option(
    "--counts",
    callback=_checked(parsing.between(1, 60000)),
    metavar="N",
    default="20000",
    help="Photons a pixel.",
)
@click.option("--noise/--no-noise", default=True, help="Draw photon noise.")
@click.option("--seed", type=click.IntRange(0), default=0, help="The noise's seed.")
@click.option(
    "--jitter", callback=_pixels, metavar="PIXELS", default="0", help="Random shifts, rms."
)
@click.option(
    "--drift",
    callback=_pixels,
    metavar="PIXELS",
    default="0",
    help="A steady shift, from first view to last.",
)
@_flags(*_SIMULATED)
def simulate(output: Path, **given: Any) -> None:
    """Write a scan of a phantom. Source distances and a pixel size make it cone beam."""
    own = {name: given.pop(name) for name in [*given] if name not in _SIMULATED}
    for name, value in (options := _parsed(given)).items():
        if isinstance(value, parsing.Automatic):
            raise InputError(f'a simulation needs numbers, not `{name}="auto"`')
    simulation.simulate_command(output, options, **own)


def main() -> None:
    console.run(command, "recon")
