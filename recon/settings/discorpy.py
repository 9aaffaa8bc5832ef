"""The value of `distortion`: Discorpy's coefficients, from its text or JSON file, or as numbers.

The option holds the numbers, so that a job's identity and its record do not depend on the file.
"""

import json
import os
import re
import unicodedata
from pathlib import Path
from typing import Any

from gdsbatch import InputError
from gdsbatch.toolkit import user_path
from recon.settings.parsing import number
from recon.settings.text import read_text

_MOST_FACTORS = 16
_LINE = re.compile(r"\W*([xy])[\s_-]*cent(?:er|re)|\W*factor[\s_-]*(\d{1,9})")


def coefficients(value: Any) -> tuple[float, ...]:
    """xcenter, ycenter, factor0, factor1 and so on."""
    if isinstance(value, str | os.PathLike):
        path = user_path(value, "`distortion=`")
        text = read_text(path, "Discorpy's coefficients")
        value = _from_json(text, path) if text.lstrip().startswith("{") else _from_lines(text, path)
    try:
        if 3 <= len(value) <= 2 + _MOST_FACTORS:
            return tuple(map(number, value))
    except (TypeError, ValueError):
        pass
    raise ValueError(f"Discorpy's file, or xcenter, ycenter and 1 to {_MOST_FACTORS} factors")


def _from_json(text: str, path: Path) -> list[Any]:
    try:
        stored = json.loads(text)
        return [stored["xcenter"], stored["ycenter"], *list.copy(stored["list_fact"])]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(
            f"{path} is not Discorpy's JSON, which has xcenter, ycenter and list_fact"
        ) from None


def _from_lines(text: str, path: Path) -> list[float]:
    """Lines are known by their names, in any order. Others, such as a title, are passed over."""
    found: dict[str, float] = {}
    plain = re.sub("[\u2212\u2013]", "-", unicodedata.normalize("NFKC", text)).lower()
    for place, line in enumerate(plain.splitlines(), 1):
        line = line.split("#")[0].strip()
        if named := _LINE.match(line):
            name = f"{named[1]}center" if named[1] else f"factor{int(named[2])}"
            value = _value(line[named.end() :], f"{path}, line {place}: {name}")
            if found.setdefault(name, value) != value:
                raise InputError(f"{path} gives {name} twice, as {found[name]} and {value}")
        elif re.search(r"[=:]\s*[-+]?[\d.,]+(e[-+]?\d+)?$", line):
            # It may be a misspelt factor, without which the image would be wrong.
            raise InputError(
                f"{path}, line {place}: {line[:80]!r} is not one of Discorpy's radial "
                "coefficients; begin the line with # to leave it out"
            )
    count = max(sum(name.startswith("factor") for name in found), 1)
    names = ["xcenter", "ycenter", *(f"factor{power}" for power in range(count))]
    if missing := [name for name in names if name not in found]:
        raise InputError(
            f"{path} lacks {' and '.join(missing[:3])}; Discorpy's file has lines such as "
            "xcenter = 1280.5, ycenter = 1080.2, factor0 = 1.0 and factor1 = 2e-6"
        )
    return [found[name] for name in names]


def _value(text: str, origin: str) -> float:
    digits = text.strip(" \t=:;,\"'")
    try:
        return number(digits.replace(",", "."))
    except ValueError:
        raise InputError(f"{origin} is {digits[:80]!r}, not a number") from None
