"""What each subcommand of `recon` does and prints, given its parsed options."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gdsbatch import InputError
from gdsbatch.toolkit import as_flags, console, lazy_module, user_path
from recon.app.api import estimate_center, reconstruct_to_disk
from recon.scans.scan import open_scan
from recon.settings.config import record_as_toml
from recon.settings.messages import Messages, with_flags
from recon.volumes.describing import describe
from recon.volumes.volume import StoredVolume, is_volume

# These bring in Pillow, which `recon run` should not wait for.
if TYPE_CHECKING:
    from recon.app import exports, previews, volumes
    from recon.jobs.batch import lists, runner, watching
else:
    previews = lazy_module("recon.app.previews")
    lists, runner = lazy_module("recon.jobs.batch.lists"), lazy_module("recon.jobs.batch.runner")
    exports, volumes = lazy_module("recon.app.exports"), lazy_module("recon.app.volumes")
    watching = lazy_module("recon.jobs.batch.watching")


def _print_json(facts: dict[str, Any]) -> None:
    print(json.dumps(with_flags(facts)))


def _report(facts: Any, text: str, options: dict[str, Any], as_json: bool) -> None:
    if as_json:
        _print_json(facts)
    if not options.get("quiet"):
        print(as_flags(text), file=sys.stderr if as_json else sys.stdout)


def run(scan: str, output: str, options: dict[str, Any], as_json: bool) -> None:
    result = reconstruct_to_disk(scan, output, options, Messages(console.warn))
    _report(result.as_json(), result.summary(), options, as_json)


def batch(
    scans: Sequence[str],
    listed: Path | None,
    folder: Path,
    suffix: str,
    options: dict[str, Any],
    as_json: bool,
    share: str | None,
    is_watching: bool,
) -> None:
    folder, options = user_path(folder, "the output"), dict(options)
    if options.get("follow"):
        raise InputError("`follow=True` is for one scan; a batch takes --watch")
    items = lists.read_list(user_path(listed, "the list")) if listed else []
    waiting = {"idle": options.pop("idle", None)} if is_watching else {}
    jobs = runner.Batch(folder, suffix, options, lambda line: print(line, file=sys.stderr), share)
    if is_watching and (scans or items):
        jobs.watch(watching.watch(scans, items, folder, options, **waiting))
    else:
        jobs.run(lists.entries_named(scans) + items)
    _report(jobs.report(), jobs.table(), options, as_json)
    jobs.raise_if_failed()


def export(
    scan: str, output: str, stage: str | None, order: str, options: dict[str, Any], as_json: bool
) -> None:
    result = exports.export_to_disk(scan, output, stage, order, options, Messages(console.warn))
    _report(result.as_json(), result.summary(), options, as_json)


def convert(volume: str, output: str, options: dict[str, Any], as_json: bool) -> None:
    source = StoredVolume.at(volume, options.get("dataset"))
    result = volumes.convert_volume(source, output, options, Messages(console.warn))
    _report(result.as_json(), result.summary(), options, as_json)


def stitch(
    sources: Sequence[str], output: str, overlap: str, options: dict[str, Any], as_json: bool
) -> None:
    result = volumes.stitch_parsed(sources, output, overlap, options, Messages(console.warn))
    _report(result.as_json(), result.summary(), options, as_json)


def preview(
    scan: str, output: Path, sweep: Sequence[str], show: str, options: dict[str, Any], as_json: bool
) -> None:
    messages = Messages(console.warn)
    made = previews.make_preview(
        scan, output, sweep or None, show, options, messages, keeps_images=False
    )
    if as_json:
        facts = {key: getattr(made, key) for key in ("labels", "center", "bytes_read", "warnings")}
        _print_json({"output": str(output), **facts})
    elif not options.get("quiet"):
        print(f"{output}: {len(made.labels)} images, from {made.labels[0]} to {made.labels[-1]}")


def info(
    scan: str, options: dict[str, Any], origins: dict[str, str], as_json: bool, as_toml: bool
) -> None:
    """`origins` names the settings file for each flag whose value came from there."""
    if is_volume(scan):
        _volume_info(StoredVolume.at(scan, options.get("dataset")), as_json, as_toml)
        return
    if as_toml:
        raise InputError(f"--toml prints the settings of a volume, and {scan} is none of ours")
    opened = open_scan(scan, **options)
    said, facts = opened._messages, opened._facts()

    def shown(origin: str) -> str:
        return origins.get(as_flags(origin), as_flags(origin))

    for warning in said.warnings:
        console.warn(warning)
    if as_json:
        values = {name: value for name, (value, _) in facts.items()}
        places = {name: shown(at) for name, (_, at) in facts.items() if at}
        remarks = {"origins": places, "warnings": said.warnings, "notes": said.notes}
        _print_json(values | remarks)
        return
    for name, value, origin in opened._table():
        print(f"{name:<22}{value:<20}{shown(origin)}".rstrip())
    for note in said.notes:
        print(f"note: {as_flags(note)}")


def _volume_info(volume: StoredVolume, as_json: bool, as_toml: bool) -> None:
    if as_toml:
        print(record_as_toml(volume.record, volume.path), end="")
    elif as_json:
        _print_json(volume.record | {"shape": volume.shape, "dtype": volume.dtype.name})
    else:
        for name, text in describe(volume.record, volume.shape, volume.dtype):
            print(f"{name:<22}{text}")
        for warning in volume.record.get("warnings", ()):
            print(f"warning: {as_flags(warning)}")


def center(scan: str, options: dict[str, Any], as_json: bool) -> None:
    found = estimate_center(scan, options, messages := Messages(console.warn))
    if as_json:
        _print_json(found._asdict() | {"warnings": messages.warnings})
    else:
        print(found.center)
