"""Writing results into a page, between its `<!-- NAME -->` and `<!-- end -->` lines."""

import itertools
import re
from pathlib import Path
from typing import Any


def _cell(value: Any) -> str:
    if isinstance(value, list):
        median, least, greatest = map(_cell, value)
        return median if least == greatest else f"{median} ({least}\N{EN DASH}{greatest})"
    return f"{float(f'{value:.3g}'):g}" if isinstance(value, float) else str(value)


def _tables(results: list[dict[str, Any]]) -> list[str]:
    """Neighbours with the same figures share a table."""
    tables = []
    for (_, *keys), alike in itertools.groupby(results, tuple):
        heads = ["Work", *(key.replace("_", " ") for key in keys)]
        rows = [heads, ["---"] * len(heads), *(map(_cell, each.values()) for each in alike)]
        tables.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return tables


def write_section(page: Path, name: str, results: list[dict[str, Any]], caption: str) -> None:
    section = re.compile(rf"(?<=<!-- {re.escape(name)} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    parts = [*_tables(results), f"`{name}`: {caption}."]
    body = "".join(f"\n{part}\n" for part in parts) + "\n"
    text, found = section.subn(lambda _: body, page.read_text(), count=1)
    if not found:
        raise SystemExit(f"{page} has no section for {name}")
    page.write_text(text)
