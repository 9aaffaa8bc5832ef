"""Reading options from keywords and from TOML files."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from gdsbatch import InputError
from gdsbatch.toolkit import user_path
from recon.settings import parsing
from recon.settings.options import ALL_GROUPS, CORRECTIONS, overridden, recorded, specs
from recon.settings.text import read_text

# A later format will have a higher number. A file that gives none has this one.
FORMAT_VERSION = 1
_PATHS = (
    *("flats", "flats_after", "darks", "angles", "heights", "shifts", "vectors"),
    *("distortion", "scratch", "config"),
)
_NOT_A_PATH = re.compile(r"auto|[-+\d.eE\s]+:[-+\d.eE\s]+")


def parse_options(
    given: Mapping[str, Any], groups: tuple[str, ...], brought: Collection[str] = ()
) -> dict[str, Any]:
    """Check and convert keywords. None counts as not given. They override the file `config`.

    `brought` names what the caller has from elsewhere, in case that file needs it.
    """
    known, parsed, given = specs(groups), {}, dict(given)
    if (config := given.pop("config", None)) is not None:
        parsed = parse_options(given, groups)
        used = {*known, "steps"} if specs((CORRECTIONS,)).keys() & known else set(known)
        stored = read_config(config, lacking=used - {*parsed, *brought})
        return overridden({name: stored[name] for name in stored if name in known}, parsed)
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
    version = table.pop("format_version", FORMAT_VERSION)
    if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        raise InputError(f"{path} has format version {version}, which needs a newer gdsbatch")
    return table


def read_config(given: Any, lacking: Collection[str] = ()) -> dict[str, Any]:
    """The options in a settings file. It is refused if its `needs` name one of `lacking`."""
    path = user_path(given, "`config=`")
    table = load_toml(path)
    needs = table.pop("needs", [])
    if not isinstance(needs, list) or not all(isinstance(name, str) for name in needs):
        raise InputError(f'{path}: needs must be a list such as ["steps"], not {needs!r}')
    if missing := [name for name in needs if name in lacking]:
        raise InputError(
            f"{path} was made with {' and '.join(missing)} from Python, which a file cannot hold. "
            "Give the same again, or delete its line `needs` to go without"
        )
    if "config" in map(option_name, (key for key, _ in _flattened(table))):
        raise InputError(f"{path} names another config file; put all the options in one")
    return stored_options(table, path.parent, str(path))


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
    if not isinstance(value, str) or not value or _NOT_A_PATH.fullmatch(value):
        return value
    return os.path.join(folder, os.path.expanduser(value))


def as_toml(options: Mapping[str, Any]) -> str:
    """A settings file that gives these parsed options, and `needs` those that it cannot hold."""
    needs = [name for name, value in options.items() if not _fits_in_text(name, value)]
    lines = [f"format_version = {FORMAT_VERSION}"]
    if needs:
        lines += [
            "# Given in Python. Pass them again beside this file.",
            f"needs = {json.dumps(needs)}",
        ]
    for name, value in options.items():
        if name not in needs and value is not None:
            plain = _relative_to(_plain(value), Path.cwd()) if name in _PATHS else _plain(value)
            lines.append(f"{name} = {json.dumps(plain, ensure_ascii=False)}")
    return "\n".join(lines) + "\n"


def _fits_in_text(name: str, value: Any) -> bool:
    """Functions and arrays of frames do not."""
    if name == "steps":
        return False
    is_frames = specs(ALL_GROUPS)[name].parse is parsing.frames
    return not is_frames or all(isinstance(each, str | os.PathLike) for each in value or ())


def _plain(value: Any) -> Any:
    """A parsed value as JSON, with every number of an array such as the angles."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | range) and not any(isinstance(v, slice) for v in value):
        return [_plain(each) for each in value]
    return recorded(value)
