"""Warnings about a scan's files and metadata that depend on the options given with it."""

from collections.abc import Iterator, Sequence

import numpy as np

from gdsbatch.toolkit import names
from recon.scans.contents import ScanContents
from recon.scans.stacks import Stack
from recon.settings.options import Options

# A sample that moves less than this many pixels, or mm if their size is unknown, stands still.
_STILL_PIXELS, _STILL_MM = 0.5, 1e-3
# An exposure that changes by less than this fraction is steady.
_STEADY = 0.02
# With one of these options, the user describes the sample's path.
_PATH_OPTIONS = ("shifts", "heights", "pitch", "vectors")


def metadata_warnings(
    contents: ScanContents, options: Options, flats: Sequence[Stack], darks: Sequence[Stack]
) -> Iterator[str]:
    for kind, stacks in (("flat", flats), ("dark", darks)):
        is_settled = stacks or any(
            getattr(options, kind + end) is not None for end in ("s", "_value")
        )
        if contents.left_out.get(kind) and options.values == "counts" and not is_settled:
            yield (
                f"no {kind}s are used, but {names.some(contents.left_out[kind])} beside the views "
                f"may be {kind}s; if so, give them with `{kind}s=`"
            )
    exposure = contents.projections.exposure
    is_unscaled = options.flat_value is not None and not flats and options.air_columns is None
    if is_unscaled and exposure is not None and exposure.min() < (1 - _STEADY) * exposure.max():
        yield (
            f"the views' stated exposure changes by {1 - exposure.min() / exposure.max():.0%}, "
            "but `flat_value=` is one level for all; `flats=` or `air_columns=` allows for that"
        )
    yield from _moving_sample(contents, options)
    yield from _mirrored_positions(contents.projections, options)


def _moving_sample(contents: ScanContents, options: Options) -> Iterator[str]:
    if any(getattr(options, name, None) is not None for name in _PATH_OPTIONS):
        return
    pixel = options.pixel_size
    if pixel and options.source_to_axis and options.source_to_detector:
        pixel *= options.source_to_axis / options.source_to_detector
    for name, positions in contents.unapplied.items():
        if not np.ndim(positions):
            continue
        used = np.concatenate([positions[span] for span in options.views or [slice(None)]])
        travel = np.ptp(used) if len(used := used[np.isfinite(used)]) else 0
        if travel > (_STILL_PIXELS * pixel if pixel else _STILL_MM):
            yield (
                f"the sample moves by {travel:.4g} mm"
                + (f" ({travel / pixel:.1f} pixels)" if pixel else "")
                + f" between views, as its {name} records. That movement is not applied, so the "
                "image is blurred unless the frames were already shifted back"
            )


def _mirrored_positions(stack: Stack, options: Options) -> Iterator[str]:
    """A position that the user read from the stored frames is wrong for the upright ones."""
    for axis, name, size in zip(
        ("rows", "columns"), ("center_row", "center"), stack.shape[1:], strict=True
    ):
        given = getattr(options, name)
        if axis in (stack.mirrored or ()) and given is not None and abs(2 * given - size + 1) > 0.5:
            yield (
                f"the {axis} of {stack.name} are stored flipped, and `{name}=` counts them after "
                f"that is undone. If {given:g} is from the stored frames, give {size - 1 - given:g}"
            )
