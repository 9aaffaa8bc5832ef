"""One option and the values to try for it, as `preview`'s sweep and `tune`'s sliders give them."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from gdsbatch import InputError
from recon.settings.config import option_name, parse_options
from recon.settings.options import IMAGE_GROUPS, Options, overridden, recorded, specs
from recon.settings.parsing import Automatic, number

MOST_VALUES = 256
_AUTO_BY_DEFAULT = ("center", "iterations", "regularization")


class Sweep(NamedTuple):
    name: str
    values: list[Any]

    @classmethod
    def of(cls, given: Any, keyword: str = "sweep") -> "Sweep":
        """From `NAME=START:STOP:STEP`, `NAME=A,B,C`, or a name and its values.

        `keyword` is the argument that gave it, for messages.
        """
        if isinstance(given, Mapping) and len(given) == 1:
            (given,) = given.items()
        parts = given.split("=", 1) if isinstance(given, str) else given
        if not isinstance(parts, list | tuple) or len(parts) != 2:
            raise InputError(
                f"`{keyword}=` must be like center=290:300:0.5 or filter=ramp,hann, not {given!r}"
            )
        name, values = option_name(str(parts[0])), parts[1]
        if name == "config":
            raise InputError(f"`{keyword}=` takes one option, not a file of them")
        if isinstance(values, str):
            values = _values_in(name, values, keyword)
        try:
            values = list(islice(values, MOST_VALUES + 1))
        except TypeError:
            values = []
        if not 1 <= len(values) <= MOST_VALUES:
            raise InputError(f"`{keyword}=` takes from 1 to {MOST_VALUES} values of `{name}=`")
        if name == "beam_hardening":
            values = [_with_first_coefficient(value) for value in values]
        parsed = [parse_options({name: value}, IMAGE_GROUPS) for value in values]
        # None stands for the default, as it does for a keyword.
        return cls(name, [each.get(name, getattr(Options, name)) for each in parsed])

    @classmethod
    def all_of(cls, given: Any) -> list["Sweep"]:
        """None, one as for `of`, or a list or dictionary of two, which make a grid."""
        several = [*given.items()] if isinstance(given, Mapping) else given
        is_list = isinstance(several, list | tuple) and all(map(_is_sweep, several))
        sweeps = [cls.of(each) for each in (several if is_list else [given] * (given is not None))]
        if len(sweeps) > 2 or len({each.name for each in sweeps}) < len(sweeps):
            raise InputError("`sweep=` takes one option, or two different ones for a grid")
        if math.prod(len(each.values) for each in sweeps) > MOST_VALUES:
            raise InputError(f"a grid has up to {MOST_VALUES} images; sweep fewer values")
        return sweeps

    def texts(self) -> list[str]:
        """Each value as it would be typed. Arrays are numbered from 1."""
        return [_text(self.name, value, place) for place, value in enumerate(self.values, 1)]

    def added_to(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Add one of the values, since other options may be invalid without this option."""
        # The centre is best found from all views, whichever are swept.
        if self.name == "views":
            return dict(options)
        return overridden({self.name: self.values[len(self.values) // 2]}, options)


def _is_sweep(given: Any) -> bool:
    if isinstance(given, str):
        return "=" in given
    return isinstance(given, list | tuple) and len(given) == 2 and isinstance(given[0], str)


def _values_in(name: str, text: str, keyword: str) -> Sequence[Any]:
    """Semicolons part values that hold commas themselves."""
    spec = specs(IMAGE_GROUPS).get(name)
    takes_ranges = spec is not None and ":" in spec.metavar
    if ";" in text or name == "region":
        return text.removesuffix(";").split(";")
    return _steps(name, text, keyword) if ":" in text and not takes_ranges else text.split(",")


def _with_first_coefficient(value: Any) -> Any:
    """One number is taken for C2, since C1 alone would only scale the image."""
    try:
        return 1, number(value)
    except ValueError:
        return value


def _steps(name: str, text: str, keyword: str) -> Sequence[float]:
    spec = specs(IMAGE_GROUPS).get(name)
    try:
        # A length may have a unit. Other ends need not be valid values, since STOP is excluded.
        parse = spec.parse if spec and spec.metavar == "LENGTH" else number
        start, stop, step = [*map(parse, text.split(":")), 1.0][: max(text.count(":") + 1, 3)]
        count = math.ceil((stop - start) / step - 1e-9)
    except (ValueError, ZeroDivisionError, OverflowError):
        raise InputError(
            f"`{keyword}=` gives {name}={text}, which must be START:STOP:STEP, with STOP excluded"
        ) from None
    return [float(f"{start + n * step:.12g}") for n in range(min(count, MOST_VALUES + 1))]


def _text(name: str, value: Any, place: int) -> str:
    if value is None or isinstance(value, Automatic):
        return "auto" if value is not None or name in _AUTO_BY_DEFAULT else "none"
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, tuple) and not any(isinstance(each, slice) for each in value):
        return ",".join(_text(name, each, place) for each in value)
    return (
        f"array {place}"
        if hasattr(value, "shape") or isinstance(value, list)
        else str(recorded(value))
    )
