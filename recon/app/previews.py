"""A look at a few slices, or at one slice under many values of an option."""

import functools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from gdsbatch import InputError, StorageError, to_numpy
from gdsbatch.toolkit import CPU, Array, format_size, lazy_module, reported_as, write_whole
from recon.app import pictures
from recon.app.entry_points import ScanOrPath, entry_point
from recon.pipeline.checks import check_finished
from recon.pipeline.job import Job
from recon.pipeline.request import JobRequest, open_request
from recon.pipeline.resolving import resolve
from recon.pipeline.streaming import to_device_array
from recon.prepare.center import locate_center
from recon.prepare.damage import DamageLog
from recon.prepare.steps import Step
from recon.scans.loading import CachingLoader
from recon.scans.selection import select
from recon.settings.config import option_name, parse_options
from recon.settings.keywords import ImageKeywords
from recon.settings.messages import Messages
from recon.settings.options import (
    IMAGE_GROUPS,
    IMAGE_OPTIONS,
    overridden,
    specs,
)
from recon.settings.parsing import length, number
from recon.settings.signatures import takes_options

tifffile = lazy_module("tifffile")

MOST_IMAGES = 256
_SLICES_SHOWN = 4


class Previewer:
    """Reconstructs single slices of one scan under changing options, reading each row once."""

    def __init__(
        self,
        scan: ScanOrPath,
        options: Mapping[str, Any],
        messages: Messages,
        steps: Sequence[Step] = (),
    ) -> None:
        self.request, self.context = open_request(
            scan, options, messages, steps, None, CachingLoader
        )
        # The scan now holds its own options. Giving them again would reopen the files they name.
        own = self.request.selection.scan._given
        self._options = {name: value for name, value in options.items() if name not in own}

    @functools.cached_property
    def center(self) -> float:
        if (given := self.request.options.center) is not None:
            return given
        return locate_center(
            self.request.selection, self.context.loader, self.context.messages
        ).center

    def slice_job(self, place: float, changes: Mapping[str, Any]) -> Job:
        """The job for the slice at this fraction of those selected, with some options changed."""
        options = overridden(self._options, changes)
        selection = select(self.request.selection.scan, options, self.context.messages)
        center = self.center if changes.get("center") is None else changes["center"]
        job = resolve(JobRequest.of(selection, self.request.steps), self.context, center)
        first = min(int(place * len(job.slices)), len(job.slices) - 1)
        return job.for_slices(job.slices[first : first + 1])

    def read_ahead(self, jobs: Sequence[Job]) -> None:
        """Read all their rows in one pass, so that a compressed scan is decoded only once."""
        rows = {row for job in jobs for row in job.rows_read(self.context.device, job.slices)}
        assert isinstance(self.context.loader, CachingLoader)
        self.context.loader.keep(self.request.selection.projections, rows)

    def image_of(self, job: Job) -> Array:
        context = replace(self.context, damage=DamageLog())
        image = to_device_array(job, context)[0]
        check_finished(job, context)
        return image


def sweep_values(sweep: Any) -> tuple[str, list[Any]]:
    """From `NAME=START:STOP:STEP`, `NAME=A,B,C`, or a name and its values."""
    if isinstance(sweep, Mapping) and len(sweep) == 1:
        (sweep,) = sweep.items()
    parts = sweep.split("=", 1) if isinstance(sweep, str) else sweep
    if not isinstance(parts, list | tuple) or len(parts) != 2:
        raise InputError(
            f"`sweep=` must be like center=290:300:0.5 or filter=ramp,hann, not {sweep!r}"
        )
    name, values = option_name(str(parts[0])), parts[1]
    if isinstance(values, str):
        values = _steps(name, values) if ":" in values else values.split(",")
    if not hasattr(values, "__len__") or not 1 <= len(values) <= MOST_IMAGES:
        raise InputError(f"`sweep=` takes from 1 to {MOST_IMAGES} values of `{name}=`")
    return name, [parse_options({name: value}, IMAGE_GROUPS).get(name) for value in values]


def _steps(name: str, text: str) -> Sequence[float]:
    spec = specs(IMAGE_GROUPS).get(name)
    try:
        parse = length if spec and spec.parse is length else number
        start, stop, step = [*map(parse, text.split(":")), 1.0][: max(text.count(":") + 1, 3)]
        count = math.ceil((stop - start) / step - 1e-9)
    except (ValueError, ZeroDivisionError, OverflowError):
        raise InputError(
            f'`sweep="{name}={text}"` must be START:STOP:STEP, with STOP excluded'
        ) from None
    return [float(f"{start + n * step:.12g}") for n in range(min(count, MOST_IMAGES + 1))]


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
    previewer: Previewer, output: Path | None, sweep: Any, overwrite: bool, keeps_images: bool
) -> Preview:
    request, context = previewer.request, previewer.context
    swept = sweep_values(sweep) if sweep is not None else None
    is_stack = output is not None and _check_output(output, request, overwrite)
    with context.device.computing():
        if swept:
            name, values = swept
            jobs = [previewer.slice_job(0.5, {name: value}) for value in values]
            labels = [f"{name} {v:.12g}" if isinstance(v, Real) else f"{name} {v}" for v in values]
        else:
            total = len(request.slices)
            count = total if total <= 3 * _SLICES_SHOWN else _SLICES_SHOWN
            jobs = [previewer.slice_job((n + 0.5) / count, {}) for n in range(count)]
            labels = [f"slice {job.slices.start}" for job in jobs]
        keeps_images |= is_stack
        size = sum(4 * math.prod(job.shape) for job in jobs)
        if keeps_images and size > CPU.memory_limit(None):
            raise InputError(f"{len(jobs)} images take {format_size(size)}; sweep fewer values")
        previewer.read_ahead(jobs)
        images, tiles, middle = {}, {}, None
        # The middle one comes first: it is the likeliest to be right, so it places the detail.
        for n in np.roll(np.arange(len(jobs)), -(len(jobs) // 2)).tolist():
            image = previewer.image_of(jobs[n])
            middle = middle or pictures.busiest_place(image)
            tiles[n] = pictures.tile_of(image, labels[n], middle)
            if keeps_images:
                images[n] = to_numpy(image)
    center = None if swept and swept[0] == "center" else previewer.center
    title = [Path(request.selection.name).name, *[f"slice {jobs[0].slices.start}"] * bool(swept)]
    title += [f"center {center}"] * (center is not None)
    png = pictures.contact_sheet([tiles[n] for n in sorted(tiles)], ", ".join(title), request.units)
    said, read = context.messages.warnings, context.loader.counts.bytes_read
    result = Preview([images[n] for n in sorted(images)], labels, png, center, read, said)
    if output:
        with reported_as(StorageError, f"write {output}"):
            output.parent.mkdir(parents=True, exist_ok=True)
            _save_stack(output, result) if is_stack else write_whole(output, png)
    return result


def _check_output(output: Path, request: JobRequest, overwrite: bool) -> bool:
    """Refuse an output that cannot be written. Returns whether it is a stack of images."""
    if output.suffix.lower() not in (".png", ".tif", ".tiff"):
        raise InputError(f"a preview is a .png sheet or a .tif stack, not {output}")
    if output.resolve() in {file.path for file in request.selection.files}:
        raise InputError(f"{output} would replace the input; choose another `output=`")
    if output.exists() and not overwrite:
        raise InputError(
            f"{output} exists; replace it with `overwrite=True`, or choose another `output=`"
        )
    return output.suffix.lower() != ".png"


def _save_stack(path: Path, result: Preview) -> None:
    """In ImageJ's form, which shows each label. Smaller images are centred."""
    shape = np.max([image.shape for image in result.images], axis=0)
    padded = (
        np.pad(image, [(n // 2, n - n // 2) for n in shape - image.shape])
        for image in result.images
    )
    partial = path.with_name(path.name + ".partial")
    tifffile.imwrite(
        partial,
        padded,
        shape=(len(result.images), *shape.tolist()),
        dtype=np.float32,
        imagej=True,
        metadata={"axes": "ZYX", "Labels": result.labels},
    )
    partial.replace(path)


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
    parsed = parse_options(options, IMAGE_OPTIONS)
    previewer = Previewer(scan, with_swept(parsed, sweep), Messages(), steps)
    return make_preview(previewer, Path(output) if output else None, sweep, overwrite, True)


def with_swept(options: dict[str, Any], sweep: Any) -> dict[str, Any]:
    """Add one of the swept values, since other options may be invalid without that option."""
    if sweep is None:
        return options
    name, values = sweep_values(sweep)
    return overridden({name: values[len(values) // 2]}, options)
