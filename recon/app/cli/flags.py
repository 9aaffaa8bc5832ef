"""What the subcommands share: flags made from the options, and their parsing."""

import functools
from collections.abc import Callable
from typing import Any

import click

from gdsbatch import InputError
from gdsbatch.toolkit import console, driver, lazy_module
from recon.settings import parsing
from recon.settings.config import parse_options
from recon.settings.options import ALL_GROUPS, JOB, Options, flag, specs

_entry_points = lazy_module("recon.app.entry_points")

scan_argument = click.argument("scan")
output_flag = click.option(
    "-o",
    "--output",
    required=True,
    metavar="OUT",
    help="FILE.h5, .tif, .zarr or .npy, or a folder for TIFFs. Fiji opens .tif and folders.",
)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
config_flag = click.option(
    "--config",
    metavar="FILE.toml|VOLUME",
    help="Options in a file or a volume; flags override them.",
)


class Grouped(click.Command):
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


def option_flags(*names: str, **helps: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the options with these names or in these groups. A flag not given arrives as None.

    `helps` are the texts of those that mean something else to this command.
    """

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        # This is where click's own decorators leave their options, from the last to the first.
        vars(function).setdefault("__click_params__", []).extend(
            _option(name, helps.get(name)) for name in reversed([*specs(names)])
        )
        return function

    return decorate


@functools.cache
def _option(name: str, text: str | None) -> click.Option:
    """Subcommands share their flags, since making hundreds would slow every start."""
    spec, default = specs(ALL_GROUPS)[name], getattr(Options, name)
    settings: dict[str, Any] = {"is_flag": True}
    if spec.metavar:
        settings = {"metavar": spec.metavar, "multiple": spec.parse is parsing.frames}
    text = text or spec.help + (f" [default: {default}]" if spec.metavar and default else "")
    # A switch whose default depends on other options can be turned either way.
    off = f"/{flag('no_' + name)}" if default is None and not spec.metavar else ""
    return click.Option([flag(name) + off], default=None, help=text, **settings)


def parse_flags(flags: dict[str, Any], scan: str | None = None) -> dict[str, Any]:
    """Parse the flags, start the GPU that they name, and turn the log on if they ask for it.

    A command takes from a config file only the options that it has flags for.
    """
    given = {name: value for name, value in flags.items() if value != ()}
    parsed = parse_options(given, ALL_GROUPS, settled=lambda: _entry_points.settled_for(scan))
    parsed = {name: value for name, value in parsed.items() if name in flags}
    if "device" in flags and not parsed.keys() & {"workers", "scheduler"}:
        driver.start_early(parsed.get("device", "auto"))
    click.get_current_context().with_resource(console.verbose_log(parsed.get("verbose", False)))
    return parsed


def checked(parse: Callable[[Any], Any]) -> Callable[..., Any]:
    """A callback that parses a flag. Unlike click's own types, the parsers refuse nan and inf."""

    def check(_: click.Context, parameter: click.Parameter, value: Any) -> Any:
        try:
            return None if value is None else parse(value)
        except ValueError as error:
            raise InputError(f"`{parameter.name}=` must be {error}, not {value!r}") from None

    return check
