"""A picture of a volume: three planes on one grey scale, and a histogram of its values."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from recon.jobs.thumbnails import as_png, grey_picture, grey_window
from recon.volumes.sections import Plane

_SIDE, _LINE, _GAP, _FONT_SIZE = 440, 22, 8, 16
_BINS, _LEAST_HEIGHT = _SIDE // 2, 160


def automatic_window(sample: np.ndarray) -> tuple[float, float]:
    """The values to show as black and as white."""
    low, high = grey_window([sample[None]]) if len(sample) else (0.0, 1.0)
    # A few grains in air lie beyond both quantiles.
    return (low, high) if low < high else value_range(sample)


def value_range(sample: np.ndarray) -> tuple[float, float]:
    low, high = (float(sample.min()), float(sample.max())) if len(sample) else (0.0, 0.0)
    return low, high if low < high else low + max(abs(low), 1)


def volume_sheet(
    planes: Sequence[Plane],
    place: Sequence[float],
    sample: np.ndarray,
    window: tuple[float, float],
    title: str,
    units: str | None,
) -> bytes:
    """A PNG of the planes across the slices, y and x, which meet at `place`, as fractions.

    All are drawn at one scale, with ticks on their edges where the other two cut them.
    """
    scale = _SIDE / max(max(plane.extent) for plane in planes)
    sizes = [[max(round(n * scale), 1) for n in reversed(plane.extent)] for plane in planes]
    upper, left, right = max(sizes[0][1], _LEAST_HEIGHT), _GAP, 2 * _GAP + _SIDE
    top, bottom = 3 * _LINE + _GAP, 4 * _LINE + 3 * _GAP + upper
    sheet = Image.new("L", (right + _SIDE + _GAP, bottom + sizes[1][1] + _GAP), 32)
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(_FONT_SIZE)
    greys = f"black {window[0]:.4g}, white {window[1]:.4g}" + (f" ({units})" if units else "")
    for line, text in enumerate([" ".join(title.split())[-90:], greys]):
        draw.text((_GAP, 3 + line * _LINE), text, 190, font)

    corners = (left, top), (left, bottom), (right, bottom)
    for axis, (plane, (x, y), (width, height)) in enumerate(
        zip(planes, corners, sizes, strict=True)
    ):
        draw.text((x, y - _LINE - 2), plane.label, 255, font)
        picture = grey_picture(np.nan_to_num(plane.values.clip(*window), nan=window[0]), *window)
        how = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX
        sheet.paste(picture.resize((width, height), how), (x, y))
        down, across = (at for n, at in enumerate(place) if n != axis)
        draw.line((x - 5, y + down * height, x - 2, y + down * height), 255)
        draw.line((x + across * width, y - 5, x + across * width, y - 2), 255)
    draw.text((right, top - _LINE - 2), "histogram of a sample, on a log scale", 255, font)
    sheet.paste(_histogram(sample, window, upper, font), (right, top))
    return as_png(sheet)


def _histogram(
    sample: np.ndarray,
    window: tuple[float, float],
    height: int,
    font: ImageFont.FreeTypeFont | ImageFont.ImageFont,
) -> Image.Image:
    """Each bar has its values' grey beneath it, and is brighter if they lie inside the window."""
    low, high = value_range(sample)
    # Integers and float16 have few values, which would leave regular gaps between narrow bins.
    gaps = np.diff(np.unique(sample[:: len(sample) // 50_000 + 1]).astype(float))
    bins = _BINS if len(gaps) > 4 * _BINS else max(min(_BINS, len(gaps) // 3), 32)
    counts, edges = np.histogram(sample.astype(float), bins, (low, high))
    picture, floor = Image.new("L", (_SIDE, height), 32), height - _LINE - 14
    draw, middles = ImageDraw.Draw(picture), (edges[1:] + edges[:-1]) / 2
    heights = floor * np.log1p(counts) / max(np.log1p(counts.max()), 1)
    for number in np.flatnonzero(counts).tolist():
        bar = (
            number * _SIDE // bins,
            floor - heights[number],
            (number + 1) * _SIDE // bins - 1,
            floor,
        )
        draw.rectangle(bar, 200 if window[0] <= middles[number] <= window[1] else 100)
    picture.paste(
        grey_picture(np.linspace([low] * 10, [high] * 10, _SIDE).T, *window), (0, floor + 3)
    )
    for at, anchor in ((0, "ld"), (0.5, "md"), (1, "rd")):
        draw.text((at * _SIDE, height), f"{low + at * (high - low):.4g}", 190, font, anchor)
    return picture
