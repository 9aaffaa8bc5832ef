"""The `recon` command. Heavy imports wait until a subcommand runs."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from gdsbatch import console
from gdsbatch.version import __version__
from recon import parsing
from recon.options import (
    ALL_GROUPS,
    JOB,
    LARGEST_SIZE,
    MOST_VIEWS,
    RESOURCES,
    SCAN_GROUPS,
    Options,
    flag,
    parse_options,
    specs,
)

_scan = click.argument("scan")
_as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


class _Grouped(click.Command):
    """Lists its options under the headings that `options` gives them."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        known = specs(ALL_GROUPS)
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                group = known[parameter.name].group if parameter.name in known else JOB
                sections.setdefault(group, []).append(record)
        for group, records in sections.items():
            with formatter.section(group):
                formatter.write_dl(records)


def _flags(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the options with these names or in these groups. A flag not given arrives as None."""

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        for name, spec in reversed(specs(ALL_GROUPS).items()):
            if name not in names and spec.group not in names:
                continue
            default = getattr(Options, name)
            settings: dict[str, Any] = {"is_flag": True}
            if spec.metavar:
                settings = {"metavar": spec.metavar, "multiple": spec.parse is parsing.frames}
            text = spec.help + (f" [default: {default}]" if spec.metavar and default else "")
            function = click.option(flag(name), default=None, help=text, **settings)(function)
        return function

    return decorate


def _parsed(flags: dict[str, Any]) -> dict[str, Any]:
    return parse_options({name: value for name, value in flags.items() if value != ()}, ALL_GROUPS)


@click.group(context_settings=console.HELP)
@click.version_option(__version__)
def command() -> None:
    """Reconstruct CT scans at the speed of the storage."""


@command.command(cls=_Grouped)
@_scan
@click.option(
    "-o", "--output", required=True, metavar="OUT", help="FILE.h5, or a folder for TIFFs."
)
@_as_json
@_flags(*ALL_GROUPS)
def run(scan: str, output: str, as_json: bool, **flags: Any) -> None:
    """Reconstruct SCAN into a volume."""
    options = _parsed(flags)
    from recon.job import Job
    from recon.report import Messages

    result = Job(scan, options, Messages(console.warn)).to_disk(output)
    if as_json:
        print(json.dumps(result.as_json()))
    if not options.get("quiet"):
        print(result.summary(), file=sys.stderr if as_json else sys.stdout)


@command.command(cls=_Grouped)
@_scan
@_as_json
@_flags(*SCAN_GROUPS)
def info(scan: str, as_json: bool, **flags: Any) -> None:
    """Show what SCAN holds, from its metadata alone."""
    from recon.scans import open_scan

    opened = open_scan(scan, **_parsed(flags))
    angles = opened.angles
    facts = {
        "views": opened.views,
        "rows": opened.rows,
        "columns": opened.columns,
        "dtype": str(opened.dtype),
        "flats": opened.flats,
        "darks": opened.darks,
        "first_angle": None if angles is None else float(angles[0]),
        "last_angle": None if angles is None else float(angles[-1]),
        "pixel_size": opened.pixel_size,
        "source_to_axis": opened.source_to_axis,
        "source_to_detector": opened.source_to_detector,
    }
    said = opened._messages
    for warning in said.warnings:
        console.warn(warning)
    if as_json:
        print(json.dumps(facts | {"warnings": said.warnings, "notes": said.notes}))
        return
    for name, value in facts.items():
        unit = "degrees" if name.endswith("angle") else "mm"
        text = f"{value:g} {unit}" if isinstance(value, float) else value
        print(f"{name.replace('_', ' '):<20}{'unknown' if value is None else text}")
    for note in said.notes:
        print(f"note: {note}")


@command.command(cls=_Grouped)
@_scan
@_as_json
@_flags("strict", *SCAN_GROUPS, RESOURCES)
def center(scan: str, as_json: bool, **flags: Any) -> None:
    """Find the column that the rotation axis of SCAN projects onto."""
    from recon.center import locate_center
    from recon.job import Job
    from recon.report import Messages

    messages = Messages(console.warn)
    job = Job(scan, _parsed(flags), messages)
    with job.device.computing():
        axis = locate_center(job.selection, job.reader, messages)
    print(json.dumps(axis._asdict() | {"warnings": messages.warnings}) if as_json else axis.center)


_SIMULATED = ("center_row", "detector_roll", "pixel_size", "source_to_axis", "source_to_detector")
_extent = click.IntRange(1, LARGEST_SIZE)


@command.command(context_settings={"show_default": True})
@click.option("-o", "--output", required=True, type=Path, metavar="SCAN", help="The .h5 to write.")
@click.option(
    "--views", type=click.IntRange(2, MOST_VIEWS), default=400, help="The number of views."
)
@click.option("--rows", type=_extent, default=64, help="The detector's height.")
@click.option("--columns", type=_extent, default=256, help="The detector's width.")
@click.option("--arc", type=float, metavar="DEG", help="[default: 180; 360 for cone beam]")
@click.option("--center", type=float, metavar="COLUMN", help="[default: a little off the middle]")
@click.option("--counts", type=click.FloatRange(1, 60000), default=20000, help="Photons a pixel.")
@click.option("--noise/--no-noise", default=True, help="Draw photon noise.")
@click.option("--seed", type=click.IntRange(0), default=0, help="The noise's seed.")
@_flags(*_SIMULATED, "overwrite", "device", "engine")
def simulate(
    output: Path,
    views: int,
    rows: int,
    columns: int,
    arc: float | None,
    center: float | None,
    counts: float,
    noise: bool,
    seed: int,
    **flags: Any,
) -> None:
    """Write a scan of a phantom. Source distances and a pixel size make it cone beam."""
    import numpy as np

    from gdsbatch.device import choose_device
    from recon.simulate import Simulation, simulate

    options = Options(**_parsed(flags))
    geometry = {name: getattr(options, name) for name in _SIMULATED}
    if options.center_row is None:
        geometry["center_row"] = (rows - 1) / 2
    arc = arc or (360 if options.source_to_axis else 180)
    center = round((columns - 1) * 0.512, 2) if center is None else center
    angles = np.linspace(0, arc, views, endpoint=False)
    scan = Simulation(
        angles, rows, columns, center, counts=counts, noise=noise, seed=seed, **geometry
    )
    device = choose_device(options.device, console.warn)
    simulate(scan, output, device, options.engine, options.overwrite)
    print(f"{output}: {views} views of {rows} x {columns} over {arc:g} degrees, center {center}")


def main() -> None:
    console.run(command, "recon")
