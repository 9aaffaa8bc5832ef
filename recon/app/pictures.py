"""Contact sheets: labelled slices, each with an enlarged detail."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageDraw, ImageFont

from gdsbatch import to_numpy
from gdsbatch.toolkit import Array
from recon.jobs.thumbnails import as_png, grey_picture, grey_window, shrink

_LINE, _GAP, _FONT_SIZE = 22, 6, 16
# The detail is chosen on a copy of the slice this wide, from squares of this many of its pixels.
_SEARCH_SIZE, _SEARCH_SQUARE = 96, 11
# Beyond this fraction of the radius, a sample wider than the detector leaves a false bright rim.
_RIM = 0.85


class SheetLayout(NamedTuple):
    """The images in a row, and the pixels across each overview and each detail."""

    across: int
    side: int

    @classmethod
    def for_images(cls, count: int, columns: int = 0) -> "SheetLayout":
        """About 1000 pixels wide at most. A notebook would shrink a wider sheet, text and all.

        Only a grid of many `columns` is wider.
        """
        if columns:
            return cls(columns, 240 if columns <= 2 else 160)
        return cls(1, 320) if count == 1 else cls(2, 240) if count <= 12 else cls(3, 160)


class Tile(NamedTuple):
    """A slice made small, and a detail of it at full resolution, from `corner` (y, x) on."""

    label: str
    overview: np.ndarray
    detail: np.ndarray
    corner: tuple[int, int]
    shape: tuple[int, int]


def busiest_place(image: Array) -> tuple[float, float]:
    """Where the sample has the most edges, as fractions of the height and the width."""
    small = shrink(image, _SEARCH_SIZE)
    # Noise, streaks and rings have edges too, but in air they average to nothing.
    noise = np.median(np.abs(np.diff(small.ravel(), append=0)))
    matter = np.maximum(np.abs(_local_mean(small, 5)) - 0.7 * noise, 0)
    smooth = np.pad(_local_mean(small, 3), 1, "edge")
    edges = np.hypot(smooth[2:, 1:-1] - smooth[:-2, 1:-1], smooth[1:-1, 2:] - smooth[1:-1, :-2])
    y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in small.shape), indexing="ij")
    radius = np.hypot(x, y)
    is_inside = radius < _RIM
    if not is_inside.any() or matter[is_inside].max() < 0.2 * matter.max():
        is_inside = radius < 2
    # Capped, so that an edge within the sample counts as much as one of a dense grain's.
    interest = edges * np.minimum(matter, 0.3 * matter[is_inside].max()) * is_inside
    # Averaging twice gives a peak, so the place is the middle of the structure.
    score = _local_mean(_local_mean(interest, _SEARCH_SQUARE), _SEARCH_SQUARE // 2)
    if not score.max() > 0:
        return 0.5, 0.5
    place = np.unravel_index(np.argmax(score), small.shape)
    return float(place[0] + 0.5) / small.shape[0], float(place[1] + 0.5) / small.shape[1]


def _local_mean(values: np.ndarray, size: int) -> np.ndarray:
    """The mean of the square around each value. `size` is odd."""
    values = np.pad(values, size // 2, "edge")
    for axis in (0, 1):
        values = sliding_window_view(values, size, axis).mean(axis=-1)
    return values


def tile_of(image: Array, label: str, middle: tuple[float, float], layout: SheetLayout) -> Tile:
    """`middle` is the detail's, as fractions of the height and the width."""
    # A whole number, so that all voxels of the detail are drawn equally large.
    zoom = max(layout.side // max(max(image.shape) // 4, 16), 2)
    size = min(*image.shape, layout.side // zoom)
    top, left = (
        int(np.clip(f * n - size / 2, 0, n - size))
        for f, n in zip(middle, image.shape, strict=True)
    )
    detail = to_numpy(image[top : top + size, left : left + size]).copy()
    return Tile(label, shrink(image, layout.side * 3 // 2), detail, (top, left), image.shape)


def contact_sheet(
    tiles: Sequence[Tile],
    layout: SheetLayout,
    title: str,
    units: str,
    window: tuple[float, float] | None = None,
) -> bytes:
    """A PNG. All tiles have one grey scale, so that they can be compared."""
    low, high = window or grey_window([tile.overview for tile in tiles])
    across, side = layout
    width, height = 2 * side + 2 * _GAP, side + _LINE + _GAP
    rows = math.ceil(len(tiles) / across)
    sheet = Image.new("L", (across * width + _GAP // 2, 2 * _LINE + rows * height), 32)
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(_FONT_SIZE)
    for line, text in enumerate([title, f"black {low:.3g}, white {high:.3g} ({units})"]):
        draw.text((_GAP, 3 + line * _LINE), _fitted(text, font, sheet.width - 2 * _GAP), 190, font)
    for number, tile in enumerate(tiles):
        x, y = number % across * width + _GAP, 3 * _LINE + number // across * height
        draw.text((x, y - _LINE + 2), _fitted(tile.label, font, 2 * side), 255, font)
        scale = side / max(tile.shape)
        size = max(round(tile.shape[1] * scale), 1), max(round(tile.shape[0] * scale), 1)
        sheet.paste(
            grey_picture(tile.overview, low, high).resize(size, Image.Resampling.BILINEAR), (x, y)
        )
        detail = grey_picture(tile.detail, low, high).resize((side, side), Image.Resampling.NEAREST)
        sheet.paste(detail, (x + side + _GAP // 2, y))
        top, left, extent = (n * scale for n in (*tile.corner, len(tile.detail)))
        draw.rectangle((x + left, y + top, x + left + extent, y + top + extent), outline=255)
    return as_png(sheet)


def sheet_of_one(image: Array) -> bytes:
    """A contact sheet with no words."""
    layout = SheetLayout.for_images(1)
    return contact_sheet([tile_of(image, "", busiest_place(image), layout)], layout, "", "")


def _fitted(text: str, font: Any, width: int) -> str:
    """One line, cut at its start if it is too long: the ends of paths are what tell them apart."""
    text = " ".join(text.split())[-width // 4 :]
    while font.getlength(text) > width:
        text = "..." + text[4:]
    return text
