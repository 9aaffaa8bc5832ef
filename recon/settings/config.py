"""Reading options from keywords and from TOML files."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from gdsbatch import InputError
from recon.settings.options import ALL_GROUPS, overridden, recorded, specs
from recon.settings.text import read_text

# A later format will have a higher number. A file that gives none has this one.
FORMAT_VERSION = 1
_PATHS = ("flats", "flats_after", "darks", "angles", "config")


def parse_options(given: Mapping[str, Any], groups: tuple[str, ...]) -> dict[str, Any]:
    """Check and convert keywords. None counts as not given. They override the file `config`."""
    known, parsed, given = specs(groups), {}, dict(given)
    if (config := given.pop("config", None)) is not None:
        stored = {name: value for name, value in read_config(config).items() if name in known}
        return overridden(stored, parse_options(given, groups))
    for name, value in given.items():
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InputError(f"{name} is not an option here{hint}")
        try:
            if value is not None:
                parsed[name] = known[name].parse(value)
        except InputError:
            raise
        except (ValueError, TypeError) as error:
            raise InputError(f"`{name}=` must be {error}, not {value!r}") from None
    return parsed


def option_name(key: str) -> str:
    return re.sub(r"[-\s]+", "_", key.strip().lstrip("-").lower())


def load_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path, "settings"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text, ranges and lengths with units need "
            "plain quotes, and decimals a point"
        ) from None
    if (version := table.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"{path} has format version {version}, which needs a newer gdsbatch")
    return table


def read_config(path: Any) -> dict[str, Any]:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"config must be the path of a TOML file, not {path!r}")
    table = load_toml(Path(path))
    if "config" in map(option_name, (key for key, _ in _flattened(table))):
        raise InputError(f"{path} names another config file; put all the options in one")
    return stored_options(table, Path(path).parent, str(path))


def _flattened(table: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    """Tables such as [geometry] only group the options."""
    for key, value in table.items():
        yield from value.items() if isinstance(value, dict) else [(key, value)]


def stored_options(table: Mapping[str, Any], folder: Path, where: str) -> dict[str, Any]:
    """Parse the options of a file in `folder`. Their paths are relative to that folder."""
    given: dict[str, Any] = {}
    for key, value in _flattened(table):
        if (name := option_name(key)) in given:
            raise InputError(f"{where} gives {name} twice")
        given[name] = _relative_to(value, folder) if name in _PATHS else value
    try:
        return parse_options(given, ALL_GROUPS)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _relative_to(value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_relative_to(each, folder) if isinstance(each, str) else each for each in value]
    if not isinstance(value, str) or re.fullmatch(r"[-+\d.eE\s]+:[-+\d.eE\s]+", value):
        return value
    return os.path.join(folder, os.path.expanduser(value))


def as_toml(options: Mapping[str, Any]) -> str:
    """A config file that gives these parsed options."""
    lines = [f"format_version = {FORMAT_VERSION}"]
    for name, value in options.items():
        plain = value.tolist() if name == "angles" and hasattr(value, "tolist") else recorded(value)
        if name in _PATHS:
            plain = _relative_to(plain, Path.cwd())
        if plain is not None:
            lines.append(f"{name} = {json.dumps(plain, ensure_ascii=False)}")
    return "\n".join(lines) + "\n"
