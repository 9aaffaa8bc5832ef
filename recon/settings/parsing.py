"""Option values, from text or from Python objects. A parser accepts what it returns.

Each raises `ValueError` with what it expected, and `options` adds the flag's name.
"""

import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gdsbatch import InputError
from gdsbatch.toolkit import user_path

_MILLIMETRES = {
    "nm": 1e-6, "nanometre": 1e-6, "um": 1e-3, "µm": 1e-3, "μm": 1e-3, "micron": 1e-3,
    "micrometre": 1e-3, "mm": 1.0, "millimetre": 1.0, "cm": 10.0, "centimetre": 10.0,
    "m": 1e3, "metre": 1e3,
}  # fmt: skip
# Millimetres. Beyond this and its inverse, the geometry's arithmetic would overflow.
_LONGEST = 1e9


def millimetres_in(unit: str) -> float | None:
    return _MILLIMETRES.get(unit.strip().lower().removesuffix("s").replace("meter", "metre"))


def number(value: Any) -> float:
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if isinstance(value, bool) or not math.isfinite(result):
        raise ValueError("a number")
    return result


def between(low: float, high: float) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        if not low <= number(value) <= high:
            raise ValueError(f"a number from {low:g} to {high:g}")
        return number(value)

    return parse


def positive(value: Any) -> float:
    if number(value) <= 0:
        raise ValueError("a positive number")
    return number(value)


def energy(value: Any) -> float:
    """Kiloelectronvolts."""
    result = number(str(value).strip().lower().removesuffix("kev"))
    if not 0.1 <= result <= 1000:
        raise ValueError("from 0.1 to 1000 keV")
    return result


def count(most: int, least: int = 1) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if not (least <= number(value) <= most and number(value).is_integer()):
            raise ValueError(f"a whole number from {least} to {most}")
        return int(number(value))

    return parse


class LengthWithUnit(float):
    """Millimetres that were written with a unit, so that they cannot be taken for pixels."""


def signed_length(value: Any) -> float:
    """Millimetres."""
    text = str(value).strip()
    unit = re.findall(r"[^\W\d]*$", text)[0]
    try:
        result = number(text.removesuffix(unit)) * (millimetres_in(unit or "mm") or math.nan)
    except ValueError:
        result = math.nan
    if not abs(result) <= _LONGEST:
        raise ValueError("a length, in mm or with a unit (nm, um, mm, cm, m)")
    return LengthWithUnit(result) if unit or isinstance(value, LengthWithUnit) else result


def length(value: Any) -> float:
    """Millimetres."""
    with suppress(ValueError):
        if (result := float(signed_length(value))) >= 1 / _LONGEST:
            return result
    raise ValueError("a positive length, in mm or with a unit (nm, um, mm, cm, m)")


def center(value: Any) -> float | None:
    """None stands for `auto`."""
    try:
        return None if str(value) == "auto" else number(value)
    except ValueError:
        raise ValueError("auto or a column number") from None


def or_none_for_auto(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a value that is found from the data by default."""

    def parse_either(value: Any) -> Any:
        parsed = or_automatic(parse)(value)
        return None if isinstance(parsed, Automatic) else parsed

    return parse_either


def folder(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a folder")
    return user_path(value, "`scratch=`").absolute()


class Automatic(float):
    """`auto`, for a part of the geometry. It counts as zero until the views have been searched."""


def or_automatic(parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def parse_either(value: Any) -> Any:
        if isinstance(value, Automatic) or (isinstance(value, str) and value == "auto"):
            return Automatic()
        try:
            return parse(value)
        except ValueError as error:
            raise ValueError(f"{error}, or auto") from None

    return parse_either


def choice(*names: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if str(value).lower() not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return str(value).lower()

    return parse


def automatic_switch(value: Any) -> str:
    text = {"True": "on", "1": "on", "False": "off", "0": "off"}.get(str(value), value)
    return choice("auto", "on", "off")(text)


def switch(value: Any) -> bool:
    if isinstance(value, str) or getattr(value, "ndim", 0) > 0 or value not in (True, False):
        raise ValueError("True or False")
    return bool(value)


def stepped_span(value: Any) -> slice:
    parts = value.split(":") if isinstance(value, str) else []
    if isinstance(value, slice | range):
        parts = ["" if end is None else str(end) for end in (value.start, value.stop, value.step)]
    try:
        ends = [int(part) if part.strip() else None for part in parts]
    except ValueError:
        ends = []
    if len(ends) not in (2, 3) or (len(ends) == 3 and ends[2] is not None and ends[2] < 1):
        raise ValueError("a range A:B of whole numbers, with B excluded")
    return slice(*ends)


def span(value: Any) -> slice:
    result = stepped_span(value)
    if result.step not in (None, 1):
        raise ValueError("a range A:B without a step")
    return slice(result.start, result.stop)


def listed(value: Any) -> list[Any]:
    if isinstance(value, str):
        return value.split(",")
    return list(value) if isinstance(value, list | tuple) else [value]


def stepped_spans(value: Any) -> tuple[slice, ...]:
    if not listed(value):
        raise ValueError("at least one range A:B")
    return tuple(stepped_span(part) for part in listed(value))


def region(value: Any) -> tuple[slice, ...]:
    if len(listed(value)) != 2:
        raise ValueError("two ranges, Y0:Y1,X0:X1")
    return tuple(span(part) for part in listed(value))


AXES = ("views", "rows", "columns")


def axes(value: Any) -> tuple[str, ...]:
    names = tuple(str(name).strip().lower() for name in listed(value))
    if sorted(names) not in (sorted(AXES), ["columns", "views"]):
        raise ValueError("views, rows and columns in any order, or only views and columns")
    return names


def shape(value: Any) -> tuple[int, ...]:
    parts = listed(re.sub("[x\u00d7]", ",", value) if isinstance(value, str) else value)
    try:
        if 1 <= len(parts) <= 3:
            return tuple(count(1 << 40, -1)(part) for part in parts)
    except ValueError:
        pass
    raise ValueError("up to three whole numbers, as in 1800,1024,2048")


def type_name(value: Any) -> str:
    return getattr(value, "__name__", None) or str(value)


def coefficients(value: Any) -> tuple[float, ...]:
    parts = listed(value.tolist() if hasattr(value, "tolist") else value)
    try:
        if 1 <= len(parts) <= 16 and any(map(number, parts)):
            return tuple(map(number, parts))
    except ValueError:
        pass
    raise ValueError("1 to 16 numbers, not all zero, as in 1,0.05")


def windows(value: Any) -> tuple[int, int]:
    """The views in a window, and from the start of one to that of the next."""
    parts = value.split(":") if isinstance(value, str) else listed(value)
    with suppress(ValueError):
        if len(parts) in (1, 2):
            return count(1 << 20, 2)(parts[0]), count(1 << 20)(parts[-1])
    raise ValueError("VIEWS or VIEWS:STEP, whole numbers with at least 2 views")


def interval(value: Any) -> tuple[float, ...]:
    ends = (value.start, value.stop) if isinstance(value, slice) else value
    try:
        low, high = map(number, ends.split(":") if isinstance(ends, str) else ends)
    except (TypeError, ValueError):
        low = high = 0
    if low >= high:
        raise ValueError("MIN:MAX, two numbers with the lower first")
    return low, high


def frames(value: Any) -> tuple[Any, ...]:
    """Paths and arrays."""
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(item, str | os.PathLike) or hasattr(item, "shape") for item in items):
        raise ValueError("a path or an array, or a list of them")
    return items


def table(value: Any) -> Any:
    """A path, or numbers for each view."""
    if isinstance(value, list | tuple):
        return list(value)
    if not (isinstance(value, str | os.PathLike) or hasattr(value, "shape")):
        raise ValueError("a file or an array")
    return value


def table_or_range(value: Any) -> Any:
    """As `table`, but START:STOP becomes a slice of two numbers."""
    ends = [value.start, value.stop] if isinstance(value, slice) else []
    if isinstance(value, str) and not os.path.exists(value):
        ends = value.split(":")
    with suppress(ValueError):
        if len(ends) == 2:
            return slice(*map(number, ends))
    return table(value)


def dataset(value: Any) -> str:
    try:
        return str(value).encode().decode()
    except UnicodeError:
        raise ValueError("a name in UTF-8") from None


def text_of(ranges: slice | tuple[slice, ...]) -> str:
    """Ranges as they are typed."""
    if isinstance(ranges, tuple):
        return ",".join(map(text_of, ranges))
    ends = ranges.start, ranges.stop, *([ranges.step] if ranges.step else [])
    return ":".join("" if end is None else str(end) for end in ends)


def within(wanted: slice | None, extent: int, flag: str, things: str) -> range:
    """A range of `range(extent)`. Unlike in Python, one that reaches outside is an error."""
    if wanted is None:
        return range(extent)
    result = range(extent)[wanted]
    if not result or any(abs(end or 0) > extent for end in (wanted.start, wanted.stop)):
        raise InputError(
            f"{flag} {text_of(wanted)} is {'outside' if result else 'none of'} the {extent} "
            f"{things}, which are 0:{extent}; a range excludes its end"
        )
    return result
