"""A look at a few slices, or at one slice under many values of an option."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from gdsbatch import InputError, StorageError, to_numpy
from gdsbatch.toolkit import (
    CPU,
    format_size,
    lazy_module,
    replacing,
    reported_as,
    user_path,
    write_whole,
)
from recon.app import pictures
from recon.app.entry_points import ScanOrPath, entry_point, parse_keywords
from recon.app.previewer import Previewer, Trial
from recon.app.sweeps import Sweep
from recon.pipeline.request import JobRequest
from recon.prepare.steps import Step
from recon.settings.keywords import ImageKeywords
from recon.settings.messages import Messages
from recon.settings.options import IMAGE_OPTIONS
from recon.settings.signatures import takes_options

tifffile = lazy_module("tifffile")

_SLICES_SHOWN = 4


@dataclass(frozen=True, repr=False)
class Preview:
    """The `images`, a label for each, and `png`: their contact sheet, which a notebook shows."""

    images: list[np.ndarray]
    labels: list[str]
    png: bytes
    center: float | None
    bytes_read: int
    warnings: list[str]

    def __repr__(self) -> str:
        return f"<Preview of {', '.join(self.labels)}>"

    def _repr_png_(self) -> bytes:
        return self.png


def make_preview(
    scan: ScanOrPath,
    output: Any,
    sweep: Any,
    options: dict[str, Any],
    messages: Messages,
    steps: Sequence[Step] = (),
    keeps_images: bool = True,
) -> Preview:
    """`options` are parsed; `output` and `sweep` are as the user gave them, or None."""
    path = None if output is None else user_path(output, "the output")
    swept = None if sweep is None else Sweep.of(sweep)
    messages.show = messages.show and _once_for_each_kind(messages.show)
    previewer = Previewer(scan, swept.added_to(options) if swept else options, messages, steps)
    request, context = previewer.request, previewer.context
    is_stack = path is not None and _check_output(path, request)
    keeps_images |= is_stack
    with context.device.computing():
        trials, labels = _trials(previewer, swept)
        size = sum(4 * math.prod(trial.job.shape) for trial in trials)
        if keeps_images and size > CPU.memory_limit(None):
            raise InputError(f"{len(trials)} images take {format_size(size)}; sweep fewer values")
        previewer.read_ahead(trials)
        layout, images, tiles, middle = pictures.SheetLayout.for_images(len(trials)), {}, {}, None
        # A sweep's details show one place. Its middle image is the likeliest to be right, so that
        # comes first and chooses the place.
        for n in np.roll(np.arange(len(trials)), -(len(trials) // 2)).tolist():
            image = previewer.image_of(trials[n])
            middle = middle if swept and middle else pictures.busiest_place(image)
            tiles[n] = pictures.tile_of(image, labels[n], middle, layout)
            if keeps_images:
                images[n] = to_numpy(image)
    center = None if swept and swept.name == "center" else previewer.center
    title = [Path(request.selection.name).name]
    title += [f"slice {trials[0].job.slices.start}"] * bool(swept)
    title += [f"center {center}"] * (center is not None)
    in_order = [tiles[n] for n in sorted(tiles)]
    png = pictures.contact_sheet(in_order, layout, ", ".join(title), request.units)
    said, read = context.messages.warnings, context.loader.counts.bytes_read
    result = Preview([images[n] for n in sorted(images)], labels, png, center, read, said)
    if path:
        with reported_as(StorageError, f"write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            _save_stack(path, result) if is_stack else write_whole(path, png)
    return result


def _once_for_each_kind(show: Callable[[str], None]) -> Callable[[str], None]:
    """Every image may give the same warning with other numbers. `Preview.warnings` has them all."""
    kinds = set()

    def show_if_new(message: str) -> None:
        if (kind := re.sub(r"[\d.]+", "", message)) not in kinds:
            kinds.add(kind)
            show(message)

    return show_if_new


def _trials(previewer: Previewer, sweep: Sweep | None) -> tuple[list[Trial], list[str]]:
    """The images to make, and their labels."""
    if sweep:
        trials = [previewer.trial(0.5, {sweep.name: value}) for value in sweep.values]
        return trials, [f"{sweep.name} {text}" for text in sweep.texts()]
    total = len(previewer.request.slices)
    count = total if total <= 3 * _SLICES_SHOWN else _SLICES_SHOWN
    trials = [previewer.trial((n + 0.5) / count, {}) for n in range(count)]
    return trials, [f"slice {trial.job.slices.start}" for trial in trials]


def _check_output(output: Path, request: JobRequest) -> bool:
    """Refuse an output that cannot be written. Returns whether it is a stack of images."""
    if output.suffix.lower() not in (".png", ".tif", ".tiff"):
        raise InputError(f"a preview is a .png sheet or a .tif stack, not {output}")
    if output.resolve() in {file.path for file in request.selection.files}:
        raise InputError(f"{output} would replace the input; choose another `output=`")
    if os.path.isdir(output):
        raise InputError(f"{output} is a folder; choose another `output=`")
    if os.path.exists(output) and not request.options.overwrite:
        raise InputError(
            f"{output} exists; replace it with `overwrite=True`, or choose another `output=`"
        )
    return output.suffix.lower() != ".png"


def _save_stack(path: Path, result: Preview) -> None:
    """In ImageJ's form, which shows each label. Smaller images are centred."""
    shape = np.max([image.shape for image in result.images], axis=0)
    # As bytes, since NumPy would write an array itself, and hide the cause of a failure.
    padded = (
        np.pad(image, [(n // 2, n - n // 2) for n in shape - image.shape]).tobytes()
        for image in result.images
    )
    with replacing(path) as draft:
        tifffile.imwrite(
            draft,
            padded,
            shape=(len(result.images), *shape.tolist()),
            dtype=np.float32,
            imagej=True,
            metadata={"axes": "ZYX", "Labels": result.labels},
        )


@entry_point
@takes_options()
def preview(
    scan: ScanOrPath,
    output: str | os.PathLike[str] | None = None,
    *,
    sweep: Any = None,
    steps: Sequence[Step] = (),
    overwrite: bool = False,
    **options: Unpack[ImageKeywords],
) -> Preview:
    """Look at a few of the selected slices, or at the middle one under many values of an option.

    Parameters
    ----------
    scan
        A `Scan`, or the path of one.
    output
        A `.png` for the contact sheet, or a `.tif` for the images as a stack.
    sweep
        The option to vary, as in "center=290:300:0.5" or `("filter", ["ramp", "hann"])`.
    steps
        Your own corrections.
    overwrite
        Replace an existing output.

    Returns
    -------
    Preview
        Its `images` and their `labels`. A notebook shows it as a contact sheet.

    Examples
    --------
    >>> recon.preview("scan.h5", sweep="center=290:300:0.5")
    """
    given = {**options, "overwrite": overwrite}
    parsed = parse_keywords(given, (*IMAGE_OPTIONS, "overwrite"), scan, steps)
    return make_preview(scan, output, sweep, parsed, Messages(), steps)
