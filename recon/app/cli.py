"""The `recon` command. Heavy imports wait until a subcommand runs."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from gdsbatch import __version__
from gdsbatch.toolkit import console, driver
from recon.settings import parsing
from recon.settings.options import (
    ALL_GROUPS,
    IMAGE_GROUPS,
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
_config = click.option("--config", metavar="FILE.toml", help="Options in a file, which flags beat.")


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
    """A command takes from a config file only the options that it has flags for.

    They say which GPU it will use, so that is started here too.
    """
    parsed = parse_options(
        {name: value for name, value in flags.items() if value != ()}, ALL_GROUPS
    )
    parsed = {name: value for name, value in parsed.items() if name in flags}
    if "device" in flags and not parsed.keys() & {"workers", "scheduler"}:
        driver.start_early(parsed.get("device", "auto"))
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
    help="FILE.h5, .tif, .zarr or .npy, or a folder for TIFFs.",
)
@_config
@_as_json
@_flags(*ALL_GROUPS)
def run(scan: str, output: str, as_json: bool, **flags: Any) -> None:
    """Reconstruct SCAN into a volume. If it was stopped, the same command continues it."""
    options = _parsed(flags)
    from recon.app.api import store
    from recon.settings.messages import Messages

    result = store(scan, output, options, Messages(console.warn))
    if as_json:
        print(json.dumps(result.as_json()))
    if not options.get("quiet"):
        print(result.summary(), file=sys.stderr if as_json else sys.stdout)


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
    help="The volumes' suffix, or folder for TIFF slices. [default: h5]",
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
    from recon.jobs.batch.lists import entries_named, read_list
    from recon.jobs.batch.runner import Batch

    entries = entries_named(scans) + (read_list(listed) if listed else [])
    suffix = "" if kind == "folder" else f".{kind}"
    jobs = Batch(entries, output, suffix, options, lambda line: print(line, file=sys.stderr))
    jobs.run()
    if as_json:
        print(json.dumps(jobs.report()))
    if not options.get("quiet"):
        print(jobs.table(), file=sys.stderr if as_json else sys.stdout)
    jobs.raise_if_failed()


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
@_flags("overwrite", "strict", "quiet", *IMAGE_GROUPS, RESOURCES)
def preview(scan: str, output: Path, sweep: str | None, as_json: bool, **flags: Any) -> None:
    """Show a few slices of SCAN, or its middle slice under many values of one option."""
    options = _parsed(flags)
    from recon.app.previews import Previewer, make_preview, with_swept
    from recon.settings.messages import Messages

    previewer = Previewer(scan, with_swept(options, sweep), Messages(console.warn))
    made = make_preview(previewer, output, sweep, options.get("overwrite", False), False)
    if as_json:
        facts = {key: getattr(made, key) for key in ("labels", "center", "bytes_read", "warnings")}
        print(json.dumps({"output": str(output), **facts}))
    elif not options.get("quiet"):
        print(f"{output}: {len(made.labels)} images, from {made.labels[0]} to {made.labels[-1]}")


@command.command(cls=_Grouped)
@_scan
@_config
@_as_json
@_flags(*SCAN_GROUPS)
def info(scan: str, as_json: bool, **flags: Any) -> None:
    """Show what SCAN holds, and where each value comes from. Only metadata is read."""
    from recon.scans.scan import open_scan

    parsed = _parsed(flags)
    opened = open_scan(scan, **parsed)
    said, facts = opened._messages, opened._facts()
    # The scan knows only that these were given.
    stored = {flag(name): flags["config"] for name in parsed if flags[name] in (None, ())}
    for warning in said.warnings:
        console.warn(warning)
    if as_json:
        values = {name: value for name, (value, _) in facts.items()}
        origins = {name: stored.get(at, at) for name, (_, at) in facts.items() if at}
        print(
            json.dumps(
                values | {"origins": origins, "warnings": said.warnings, "notes": said.notes}
            )
        )
        return
    for name, value, origin in opened._table():
        print(f"{name:<22}{value:<20}{stored.get(origin, origin)}".rstrip())
    for note in said.notes:
        print(f"note: {note}")


@command.command(cls=_Grouped)
@_scan
@_config
@_as_json
@_flags("strict", *SCAN_GROUPS, RESOURCES)
def center(scan: str, as_json: bool, **flags: Any) -> None:
    """Find the column that the rotation axis of SCAN projects onto."""
    from recon.pipeline.job import Job
    from recon.prepare.center import locate_center
    from recon.settings.messages import Messages

    messages = Messages(console.warn)
    job = Job.open(scan, _parsed(flags), messages)
    with job.device.computing():
        axis = locate_center(job.selection, job.loader, messages)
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

    from gdsbatch.toolkit import choose_device
    from recon.app.simulate import Simulation, simulate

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
