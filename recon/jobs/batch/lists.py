"""The scans of a batch: from names and patterns, or from a CSV or TOML list."""

import csv
import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gdsbatch import InputError
from gdsbatch.toolkit import names
from recon.settings.config import load_toml, option_name, stored_options
from recon.settings.options import ALL_GROUPS, WORKERS, overridden, specs
from recon.settings.text import read_text

_SCAN_KEYS = ("scan", "path", "file")
_REMARKS = ("note", "notes", "remark", "remarks", "comment", "comments", "description")
_SWITCHES = dict.fromkeys(("true", "yes", "1"), True) | dict.fromkeys(("false", "no", "0"), False)


class BatchItem(NamedTuple):
    scan: Path
    # The output's name, without its suffix.
    name: str
    # These override the command's options.
    options: dict[str, Any]


def entries_named(given: Sequence[str], folder: Path = Path()) -> list[BatchItem]:
    """A pattern is many scans, unless it is for a series of images."""
    entries = []
    for path in (folder / os.path.expanduser(name) for name in given):
        if os.path.isdir(path) or not names.is_series(path):
            whole = Path(os.path.abspath(path))
            is_plain_folder = os.path.isdir(path) and path.suffix != ".zarr"
            entries.append(BatchItem(path, whole.name if is_plain_folder else whole.stem, {}))
        elif names.image_format(path):
            stem = re.sub(r"[*?]|\[.*?\]", "", path.stem).strip("_-. ")
            entries.append(BatchItem(path, stem or path.absolute().parent.name, {}))
        elif found := names.matches(path):
            entries += entries_named(list(map(str, found)))
        else:
            raise InputError(f"{path} matches no scans")
    return entries


def read_list(path: Path) -> list[BatchItem]:
    rows = _toml_rows(path) if path.suffix.lower() == ".toml" else _csv_rows(path)
    entries = []
    for where, row in rows:
        scans = [row.pop(key) for key in _SCAN_KEYS if key in row]
        name = row.pop("output", None)
        if len(scans) != 1 or not isinstance(scans[0], str):
            raise InputError(f"{where} must name one scan, under `scan`")
        if name is not None and (
            not isinstance(name, str) or not re.fullmatch(r"[^/\0.][^/\0]*", name)
        ):
            raise InputError(f"{where}: output must be a plain name, not {name!r}")
        row = {key: value for key, value in row.items() if key not in _REMARKS}
        options = stored_options(row, path.parent, where)
        if shared := options.keys() & {"dry_run", "follow", "idle", *specs((WORKERS,))}:
            raise InputError(f"{where}: {shared.pop()} is for the whole batch; give it as a flag")
        found = entries_named(scans, path.parent)
        entries += [BatchItem(each.scan, name or each.name, options) for each in found]
    return entries


def _toml_rows(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """Each `[[scan]]` table, with the options at the top of the file as its defaults."""
    common = _keyed(load_toml(path))
    tables = common.pop("scan", None) or common.pop("scans", None)
    if not isinstance(tables, list) or not all(isinstance(each, dict) for each in tables):
        raise InputError(f"{path} lists no scans: each needs a [[scan]] table with a path")
    return [
        (f"{path}, scan {number}", overridden(common, _keyed(table)))
        for number, table in enumerate(tables, 1)
    ]


def _keyed(table: Mapping[str, Any]) -> dict[str, Any]:
    return {option_name(key): value for key, value in table.items()}


def _csv_rows(path: Path) -> list[tuple[str, dict[str, Any]]]:
    lines = io.StringIO(read_text(path, "a list of scans")).readlines()
    # The heading is the first line with a column of scans, and shows what separates the columns.
    heading = rf"(^|[,;\t])[\s\"]*({'|'.join(_SCAN_KEYS)})[\s\"]*([,;\t]|$)"
    first = next((n for n, line in enumerate(lines) if re.search(heading, line.lower())), None)
    if first is None:
        raise InputError(f"{path} has no heading: its first line should be like scan,center")
    delimiter = max(",;\t", key=lines[first].count)
    table = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    try:
        keys = [option_name(name) for name in next(table)]
        if len(set(filter(None, keys))) < len(list(filter(None, keys))):
            raise InputError(f"{path} has two columns of one name")
        for cells in table:
            where = f"{path}, line {first + table.line_num}"
            filled = [(n, cell.strip()) for n, cell in enumerate(cells) if cell.strip()]
            if not filled or filled[0][1].startswith("#") or list(map(option_name, cells)) == keys:
                continue
            if any(n >= len(keys) or not keys[n] for n, _ in filled):
                raise InputError(f"{where} has a value in a column with no heading")
            rows.append((where, {keys[n]: _value(keys[n], cell, delimiter) for n, cell in filled}))
    except csv.Error as error:
        raise InputError(f"{path}, line {first + table.line_num}: {error}") from None
    return rows


def _value(name: str, cell: str, delimiter: str) -> Any:
    if not (spec := specs(ALL_GROUPS).get(name)):
        return cell
    if not spec.metavar:
        return _SWITCHES.get(cell.lower(), cell)
    # Where commas do not separate the columns, one in a single number is its decimal mark.
    is_number = "," not in spec.metavar and re.fullmatch(r"[-+]?\d+,\d+\s*\w*", cell)
    return cell.replace(",", ".") if is_number and delimiter != "," else cell
