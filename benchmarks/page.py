"""Putting results into the tables of a page, and plotting its comparison with other programs.

The page chooses what it shows. A result fills the row with its name, in the columns with its keys.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gdsbatch.runtime.lazy import lazy_module

figures = lazy_module("matplotlib.figure")

_SPEED_UP = "times as fast"


def _cell(value: Any) -> str:
    if isinstance(value, list):
        median, least, greatest = map(_cell, value)
        return median if least == greatest else f"{median} ({least}\N{EN DASH}{greatest})"
    if isinstance(value, float):
        return "not run" if math.isnan(value) else f"{float(f'{value:.3g}'):g}"
    return str(value)


def _rows(lines: list[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """The number of each line that is a row of a table, and its cells by their headings."""
    headings: list[str] = []
    for number, line in enumerate(lines):
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if not line.startswith("|") or not headings:
            headings = cells * line.startswith("|")
        elif cells[0] != "---":
            yield number, dict(zip(headings, cells, strict=True))


def _heading(key: str) -> str:
    """Speed-ups share one column, whatever they are against."""
    return re.sub(f"(?<={_SPEED_UP}) as .*", "", key.replace("_", " "))


def fill_tables(page: Path, results: list[dict[str, Any]], card: str) -> None:
    lines = page.read_text().split("\n")
    by_name = {each["name"]: each | {"on": card} for each in results}
    for number, row in list(_rows(lines)):
        if result := by_name.get(row.get("Work")):
            cells = {_heading(key): _cell(value) for key, value in result.items()}
            lines[number] = f"| {' | '.join(cells.get(*each) for each in row.items())} |"
    page.write_text("\n".join(lines))


def plot_peers(page: Path, picture: Path) -> None:
    """A bar for each row that has been timed against a peer."""
    rows = [row for _, row in _rows(page.read_text().split("\n")) if "Peer" in row]
    rows = [row for row in rows if row[_SPEED_UP][:1].isdigit()]
    figure = figures.Figure(figsize=(8, 0.8 + 0.32 * len(rows)), layout="constrained")
    axes, ratios = figure.subplots(), [float(row[_SPEED_UP].split()[0]) for row in rows]
    labels = [f"{row['Work'].replace('`', '')}, against {row['Peer']}" for row in rows]
    bars = axes.barh(labels, [ratio - 1 for ratio in ratios], left=1)
    axes.bar_label(bars, [f"{ratio:g}" for ratio in ratios], padding=3)
    axes.set(xscale="log", xlim=(min(*ratios, 1), 3 * max(ratios)), xlabel=_SPEED_UP)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    figure.savefig(picture, dpi=110)
