"""The flags of `recon simulate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gdsbatch import InputError
from gdsbatch.toolkit import lazy_module
from recon.app.cli.flags import checked, option_flags, parse_flags
from recon.settings import parsing
from recon.settings.options import LARGEST_SIZE, MOST_VIEWS

if TYPE_CHECKING:
    from recon.app import simulate as simulation
else:
    simulation = lazy_module("recon.app.simulate")

_SIMULATED = (
    *("beam", "center_row", "detector_roll", "pixel_size", "source_to_axis", "source_to_detector"),
    *("axis_tilt", "pitch", "heights", "shifts", "vectors"),
    *("overwrite", "verbose", "device", "engine"),
)
_pixels = checked(parsing.between(0, 1000))
_extent = click.IntRange(1, LARGEST_SIZE)


@click.command(context_settings={"show_default": True})
@click.option("-o", "--output", required=True, type=Path, metavar="SCAN", help="The .h5 to write.")
@click.option(
    "--views", type=click.IntRange(2, MOST_VIEWS), default=400, help="The number of views."
)
@click.option("--rows", type=_extent, default=64, help="The detector's height.")
@click.option("--columns", type=_extent, default=256, help="The detector's width.")
@click.option(
    "--arc",
    callback=checked(parsing.between(-1e6, 1e6)),
    metavar="DEG",
    help="[default: 180; 360 for cone beam or a tilt; 1080 for a helix]",
)
@click.option(
    "--center",
    callback=checked(parsing.number),
    metavar="COLUMN",
    help="[default: a little off the middle]",
)
@click.option(
    "--counts",
    callback=checked(parsing.between(1, 60000)),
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
@option_flags(*_SIMULATED)
def simulate(output: Path, **given: Any) -> None:
    """Write a scan of a phantom. Source distances and a pixel size make it cone beam."""
    own = {name: given.pop(name) for name in [*given] if name not in _SIMULATED}
    for name, value in (options := parse_flags(given)).items():
        if isinstance(value, parsing.Automatic):
            raise InputError(f'a simulation needs numbers, not `{name}="auto"`')
    simulation.simulate_command(output, options, **own)
