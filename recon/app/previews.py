"""A look at a few slices, or at one slice under many values of an option."""

import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Unpack, cast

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
from recon.app.viewer import LOOKING_OPTIONS, Look
from recon.jobs.following import Follower
from recon.prepare.steps import Step
from recon.settings.keywords import ImageKeywords
from recon.settings.messages import Messages
from recon.settings.options import PREVIEW_OPTIONS
from recon.settings.signatures import takes_options
from recon.volumes.volume import Volume, VolumeOrPath, is_volume

tifffile = lazy_module("tifffile")

_SLICES_SHOWN = 4
# What can be shown, and its units if they are not the volume's.
SHOWN = {"slice": None, "view": "attenuation", "sinogram": "attenuation", "flat": "counts"}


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
    scan: ScanOrPath | Volume,
    output: Any,
    sweep: Any,
    show: str,
    options: dict[str, Any],
    messages: Messages,
    steps: Sequence[Step] = (),
    keeps_images: bool = True,
) -> Preview:
    """`options` are parsed; `output` and `sweep` are as the user gave them, or None."""
    path, sweeps = None if output is None else user_path(output, "the output"), Sweep.all_of(sweep)
    if not isinstance(show, str) or show not in SHOWN:
        raise InputError(f"`show=` must be one of {', '.join(SHOWN)}, not {show!r}")
    if isinstance(scan, Volume) or is_volume(scan):
        if sweeps or steps or show != "slice":
            raise InputError("this is a volume; `sweep=`, `show=` and steps are for a scan")
        result = _of_volume(cast(VolumeOrPath, scan), path, options)
    else:
        messages.show = messages.show and _once_for_each_kind(messages.show)
        options, window = dict(options), options.get("output_range")
        options.pop("output_range", None)
        if options.pop("follow", False):
            follower = Follower(scan, options | {"follow": True}, False, pictures.sheet_of_one)
            scan = follower.wait(messages)
            options.pop("idle", None)
        for each in sweeps:
            options = each.added_to(options)
        previewer = Previewer(scan, options, messages, steps)
        inputs = {file.path for file in previewer.request.selection.files}
        keeps_images |= path is not None and _check_output(path, inputs, options)
        result = _of_scan(previewer, sweeps, show, window, keeps_images)
    if path:
        with reported_as(StorageError, f"write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, result.png) if path.suffix.lower() == ".png" else _save_stack(
                path, result
            )
    return result


def _of_volume(volume: VolumeOrPath, path: Path | None, options: dict[str, Any]) -> Preview:
    if unused := options.keys() - {*LOOKING_OPTIONS, "overwrite", "quiet", "strict", "verbose"}:
        raise InputError(f"this is a volume, and `{min(unused)}=` is for a scan")
    look = Look(volume, options)
    with look.array as array:
        if path:
            _check_output(path, {file.path for file in look.stored.layout.files}, options)
        png = look.sheet(look.middle_time, look.middle, look.window)
        images, labels, _ = zip(*look.planes(look.middle_time, look.middle), strict=True)
        center = look.stored.record.get("center")
        return Preview([*images], [*labels], png, center, array.stats.bytes_read, [])


def _of_scan(
    previewer: Previewer,
    sweeps: list[Sweep],
    show: str,
    window: tuple[float, float] | None,
    keeps_images: bool,
) -> Preview:
    request, context = previewer.request, previewer.context
    with context.device.computing():
        trials, labels = _trials(previewer, sweeps, show)
        size = sum(4 * math.prod(trial.job.shape) for trial in trials)
        if keeps_images and size > CPU.memory_limit(None):
            raise InputError(f"{len(trials)} images take {format_size(size)}; sweep fewer values")
        if show == "slice":
            previewer.read_ahead(trials)
        columns = len(sweeps[1].values) if len(sweeps) > 1 else 0
        layout, images, tiles = pictures.SheetLayout.for_images(len(trials), columns), {}, {}
        # A sweep's details show one place. Its middle image is the likeliest to be right, so that
        # comes first and chooses the place.
        middle = None
        for n in np.roll(np.arange(len(trials)), -(len(trials) // 2)).tolist():
            trial = trials[n]
            image = (
                previewer.image_of(trial)
                if show == "slice"
                else previewer.raw_image_of(trial, show)
            )
            middle = middle if sweeps and middle else pictures.busiest_place(image)
            tiles[n] = pictures.tile_of(image, labels[n], middle, layout)
            if keeps_images:
                images[n] = to_numpy(image)
    has_center = show == "slice" and all(each.name != "center" for each in sweeps)
    center = previewer.center if has_center else None
    title = [Path(request.selection.name).name]
    title += [_label(trials[0], show)] * bool(sweeps)
    title += [f"center {center}"] * (center is not None)
    in_order, units = [tiles[n] for n in sorted(tiles)], SHOWN[show] or request.units
    png = pictures.contact_sheet(in_order, layout, ", ".join(title), units, window)
    said, read = context.messages.warnings, context.loader.counts.bytes_read
    return Preview([images[n] for n in sorted(images)], labels, png, center, read, said)


def _once_for_each_kind(show: Callable[[str], None]) -> Callable[[str], None]:
    """Every image may give the same warning with other numbers. `Preview.warnings` has them all."""
    kinds = set()

    def show_if_new(message: str) -> None:
        if (kind := re.sub(r"[\d.]+", "", message)) not in kinds:
            kinds.add(kind)
            show(message)

    return show_if_new


def _trials(previewer: Previewer, sweeps: list[Sweep], show: str) -> tuple[list[Trial], list[str]]:
    """The images to make, and their labels. In a grid, the second sweep runs along each row."""
    make = previewer.trial if show == "slice" else functools.partial(previewer.raw_trial, show)
    if sweeps:
        names = [each.name for each in sweeps]
        values = itertools.product(*(each.values for each in sweeps))
        texts = itertools.product(
            *([f"{each.name} {text}" for text in each.texts()] for each in sweeps)
        )
        trials = [make(0.5, dict(zip(names, each, strict=True))) for each in values]
        return trials, [", ".join(each) for each in texts]
    request = previewer.request
    total = {"view": len(request.selection.views), "flat": 1}.get(show, len(request.slices))
    count = total if total <= 3 * _SLICES_SHOWN else _SLICES_SHOWN
    trials = [make((n + 0.5) / count, {}) for n in range(count)]
    return trials, [_label(trial, show) for trial in trials]


def _label(trial: Trial, show: str) -> str:
    number, views = trial.job.slices.start, trial.job.request.selection.views
    if show == "flat":
        return "the flat, less the dark"
    return f"view {views[number]}" if show == "view" else f"{show} {number}"


def _check_output(output: Path, inputs: set[Path], options: dict[str, Any]) -> bool:
    """Refuse an output that cannot be written. Returns whether it is a stack of images."""
    if output.suffix.lower() not in (".png", ".tif", ".tiff"):
        raise InputError(f"a preview is a .png sheet or a .tif stack, not {output}")
    if output.resolve() in inputs:
        raise InputError(f"{output} would replace the input; choose another `output=`")
    if os.path.isdir(output):
        raise InputError(f"{output} is a folder; choose another `output=`")
    if os.path.exists(output) and not options.get("overwrite"):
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
    scan: ScanOrPath | Volume,
    output: str | os.PathLike[str] | None = None,
    *,
    sweep: Any = None,
    show: Literal["slice", "view", "sinogram", "flat"] = "slice",
    output_range: Sequence[float] | str | None = None,
    follow: bool = False,
    idle: float | None = None,
    steps: Sequence[Step] = (),
    overwrite: bool = False,
    **options: Unpack[ImageKeywords],
) -> Preview:
    """Look at a few of the selected slices, or at the middle one under many values of an option.

    Parameters
    ----------
    scan
        A `Scan`, or the path of one. A volume is shown as three planes and a histogram.
    output
        A `.png` for the contact sheet, or a `.tif` for the images as a stack.
    sweep
        The option to vary, as in "center=290:300:0.5" or `("filter", ["ramp", "hann"])`.
        A list of two makes a grid.
    show
        Slices, or the corrected views, the sinograms or the flat that they are made from.
    output_range
        The values that are black and white.
    follow
        Wait for a scan that is being written, as `reconstruct` does.
    idle
        The seconds without a change after which that wait ends.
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
    given = {
        **options,
        "overwrite": overwrite,
        "output_range": output_range,
        "follow": follow or None,
        "idle": idle,
    }
    parsed = parse_keywords(given, PREVIEW_OPTIONS, scan, steps)
    return make_preview(scan, output, sweep, show, parsed, Messages(), steps)
