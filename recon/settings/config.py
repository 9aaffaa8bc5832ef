"""Reading options from keywords, from TOML files and from the records of volumes."""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from gdsbatch import InputError
from gdsbatch.toolkit import lazy_module, user_path, warn_user
from recon.settings import parsing
from recon.settings.options import ALL_GROUPS, CORRECTIONS, GEOMETRY, overridden, recorded, specs
from recon.settings.records import Record, changed, passed_on, read_record, settings_of
from recon.settings.text import read_text

difflib, tomllib = lazy_module("difflib"), lazy_module("tomllib")

# A later format will have a higher number. A file that gives none has this one.
FORMAT_VERSION = 1
_PATHS = (
    *("flats", "flats_after", "darks", "angles", "heights", "shifts", "vectors"),
    *("distortion", "scratch", "config"),
)
_NOT_A_PATH = re.compile(r"auto|[-+\d.eE\s]+:[-+\d.eE\s]+")
# What a record has in place of an array.
_AN_ARRAY = recorded([])
_VOLUME_SUFFIXES = (".h5", ".hdf5", ".hdf", ".tif", ".tiff", ".npy")
# What a scan's files may state. Release 0.1.0 recorded these as if they had been given.
_STATED = (GEOMETRY, "energy", "propagation_distance")


def parse_options(
    given: Mapping[str, Any],
    groups: tuple[str, ...],
    brought: Collection[str] = (),
    settled: Callable[[], Collection[str]] = set,
) -> dict[str, Any]:
    """Check and convert keywords. None counts as not given. They override the file `config`.

    `brought` names what the caller has from elsewhere, in case that file needs it. `settled` gives
    the options that an exported scan must not take from a volume's record.
    """
    known, parsed, given = specs(groups), {}, dict(given)
    if (config := given.pop("config", None)) is not None:
        parsed = parse_options(given, groups)
        used = {*known, "steps"} if specs((CORRECTIONS,)).keys() & known else set(known)
        stored = read_config(config, lacking=used - {*parsed, *brought})
        if _is_volume(config):
            # A line of a file can be deleted, but nothing could take these out of a record.
            idle = ["output_range"] * parsed.get("dtype", "").startswith("float")
            stored = {name: stored[name] for name in stored.keys() - {*idle, *settled()}}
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
    """The options in a settings file or a volume. It is refused if it needs one of `lacking`."""
    path = user_path(given, "`config=`")
    if _is_volume(path):
        return _volume_options(path, lacking)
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


def _is_volume(config: Any) -> bool:
    path = user_path(config, "`config=`")
    return os.path.isdir(path) or path.suffix.lower() in _VOLUME_SUFFIXES


def _volume_options(path: Path, lacking: Collection[str]) -> dict[str, Any]:
    if not os.path.exists(path):
        raise InputError(f"cannot read {path} as settings: there is no such file")
    record = read_record(path) or {}
    settings, needs = _split_settings(record, path)
    if missing := [name for name in needs if name in lacking]:
        raise InputError(
            f"{path} was made with {' and '.join(missing)} from Python, which its record cannot "
            "hold. Give the same again, or to go without, edit what `recon info --toml` prints"
        )
    stated = [f"`{name}=`" for name in (settings.keys() & specs(_STATED)) - {"center"}]
    if stated and "settings" not in record:
        warn_user(
            f"{path} does not record whether its scan's files gave {', '.join(sorted(stated))}. "
            "Its values now override those of the new scan"
        )
    return stored_options(settings, Path.cwd(), str(path))


def _split_settings(record: Record, path: Path) -> tuple[Record, list[str]]:
    """A volume's settings, and apart from them the names of those that came from Python."""
    if "options" not in record or "origin" not in record:
        raise InputError(f"{path} is not a volume that recon reconstructed, so it has no settings")
    settings = dict(settings_of(record))
    needs = [name for name, value in settings.items() if name == "steps" or value == _AN_ARRAY]
    # These are refused without the option that they adjust, which was at its default.
    idle = {"ring_size": "rings", "ring_snr": "rings", "delta_beta": "phase"}
    left_out = [*needs, *(name for name, main in idle.items() if main not in settings)]
    return {name: value for name, value in settings.items() if name not in left_out}, needs


def settings_to_record(options: Record, stated: Collection[str], steps: list[str]) -> Record:
    """What `config=` will take from a volume. The scan's own files gave the `stated` options."""
    settings = {
        name: _relative_to(value, Path.cwd()) if name in _PATHS and value != _AN_ARRAY else value
        for name, value in passed_on(options).items()
        if name not in stated
    }
    return settings | ({"steps": steps} if steps else {})


def record_as_toml(record: Record, path: Path) -> str:
    """The settings that `config=` takes from a volume. Its other options follow as comments."""
    settings, needs = _split_settings(record, path)
    options = changed(record["options"]) | {"center": record["center"]}
    others = [
        f"# {name} = {json.dumps(value)}\n"
        for name, value in options.items()
        if name not in (*needs, "steps") and settings.get(name) != value
    ]
    heading = ["\n# Found, or particular to that scan or that output:\n"] * bool(others)
    return "".join([_toml(settings, needs), *heading, *others])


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
    plain = {
        name: _relative_to(_plain(value), Path.cwd()) if name in _PATHS else _plain(value)
        for name, value in options.items()
        if name not in needs and value is not None
    }
    return _toml(plain, needs)


def _toml(values: Mapping[str, Any], needs: list[str]) -> str:
    lines = [f"format_version = {FORMAT_VERSION}"]
    if needs:
        lines += [
            "# Given in Python. Pass them again beside this file.",
            f"needs = {json.dumps(needs)}",
        ]
    lines += [f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in values.items()]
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
