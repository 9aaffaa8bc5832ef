"""Contact sheets: labelled slices, each with an enlarged detail."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gdsbatch import to_numpy
from gdsbatch.toolkit import Array
from recon.jobs.thumbnails import TILE, as_png, grey_picture, grey_window, shrink

_LABEL, _GAP = 22, 6


class Tile(NamedTuple):
    """A slice made small, and a detail of it at full resolution, from `corner` (y, x) on."""

    label: str
    overview: np.ndarray
    detail: np.ndarray
    corner: tuple[int, int]
    shape: tuple[int, int]


def busiest_place(image: Array) -> tuple[float, float]:
    """The strongest edge away from the rim, as fractions of the height and the width."""
    small = shrink(image, 64)
    edges = np.abs(np.diff(small, axis=0, append=small[-1:]))
    edges += np.abs(np.diff(small, axis=1, append=small[:, -1:]))
    y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in small.shape), indexing="ij")
    place = np.unravel_index(np.argmax(edges * np.maximum(0.9 - np.hypot(x, y), 0)), small.shape)
    return float(place[0] + 0.5) / small.shape[0], float(place[1] + 0.5) / small.shape[1]


def tile_of(image: Array, label: str, middle: tuple[float, float]) -> Tile:
    """`middle` is the detail's, as fractions of the height and the width."""
    size = min(*image.shape, TILE // 2, max(max(image.shape) // 4, 16))
    top, left = (
        int(np.clip(f * n - size / 2, 0, n - size))
        for f, n in zip(middle, image.shape, strict=True)
    )
    detail = to_numpy(image[top : top + size, left : left + size]).copy()
    return Tile(label, shrink(image, TILE), detail, (top, left), image.shape)


def contact_sheet(tiles: Sequence[Tile], title: str, units: str) -> bytes:
    """A PNG. All tiles have one grey scale, so that they can be compared."""
    low, high = grey_window([tile.overview for tile in tiles])
    across = min(len(tiles), math.ceil(math.sqrt(len(tiles) / 1.5)))
    width, height = 2 * TILE + 3 * _GAP, TILE + _LABEL + _GAP
    sheet = Image.new("L", (across * width, _LABEL + math.ceil(len(tiles) / across) * height), 32)
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    draw.text((_GAP, 3), f"black {low:.3g}, white {high:.3g} ({units})   {title}", 190, font)
    for number, tile in enumerate(tiles):
        x, y = number % across * width + _GAP, 2 * _LABEL + number // across * height
        draw.text((x, y - _LABEL + 3), tile.label, 255, font)
        scale = TILE / max(tile.shape)
        size = max(round(tile.shape[1] * scale), 1), max(round(tile.shape[0] * scale), 1)
        sheet.paste(
            grey_picture(tile.overview, low, high).resize(size, Image.Resampling.BILINEAR), (x, y)
        )
        detail = grey_picture(tile.detail, low, high).resize((TILE, TILE), Image.Resampling.NEAREST)
        sheet.paste(detail, (x + TILE + _GAP // 2, y))
        top, left, side = (n * scale for n in (*tile.corner, len(tile.detail)))
        draw.rectangle((x + left, y + top, x + left + side, y + top + side), outline=255)
    return as_png(sheet)
