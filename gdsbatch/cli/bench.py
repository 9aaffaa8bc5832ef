"""`gdsbatch bench`: latency and throughput against request size, with and without coalescing."""

import functools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from gdsbatch.read.coalesce import Requests
from gdsbatch.read.fetcher import Fetcher, staging_for
from gdsbatch.read.ranges import fetch_ranges
from gdsbatch.runtime import console
from gdsbatch.runtime.device import Device, choose_device, to_numpy
from gdsbatch.runtime.errors import InputError, StorageError, reported_as
from gdsbatch.runtime.files import File
from gdsbatch.runtime.lazy import lazy_module
from gdsbatch.runtime.sizes import GIB, KIB, MIB, format_size, parse_size
from gdsbatch.transport.client import Client
from gdsbatch.transport.engines import ENGINES, lane_name
from gdsbatch.transport.gds import gds_mode
from gdsbatch.transport.staging import Staging
from gdsbatch.transport.transfers import Transfers

figures = lazy_module("matplotlib.figure")

SIZES = tuple(4 * KIB << shift for shift in range(0, 13, 2))
_LATENCY_SAMPLES = 21
_UNMERGED_REQUESTS = 4096
_UNMERGED_BUFFER = 256 * MIB


@dataclass(frozen=True)
class Measurement:
    """Seconds for one request alone, and bytes per second for many, unmerged and coalesced."""

    engine: str
    request_bytes: int
    latency: float
    uncoalesced: float
    coalesced: float


def drop_from_cache(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def sample_file(path: Path, size: int) -> Iterator[Path]:
    """The file itself, or a temporary one of random bytes in a folder."""
    if not path.is_dir():
        yield path
        return
    with (
        reported_as(InputError, f"write a test file in {path}"),
        tempfile.NamedTemporaryFile(dir=path, prefix=".gdsbatch-bench-") as file,
    ):
        random = np.random.default_rng(0)
        for start in range(0, size, 16 * MIB):
            file.write(random.bytes(min(16 * MIB, size - start)))
        file.flush()
        yield Path(file.name)


def measure(path: Path, device: Device, engine: str, size: int) -> Iterator[Measurement]:
    """Read a file's first `size` bytes as shuffled requests of each size, from a cold cache."""
    file = File.at(path)
    size = min(size, file.size)
    if size < SIZES[0]:
        raise InputError(f"{path} is too small to measure: give at least {format_size(SIZES[0])}")
    for request in (each for each in SIZES if each <= size):
        offsets = np.random.default_rng(0).permutation(size // request) * request
        with device.current():
            latency, unmerged = _without_coalescing(file, device, engine, offsets, request)
            merged = _with_coalescing(file, device, engine, offsets, request)
        yield Measurement(engine, request, latency, unmerged, merged)


def _cold_seconds(file: File, work: Callable[..., None], *arguments: object) -> float:
    drop_from_cache(file.path)
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def _without_coalescing(
    file: File, device: Device, engine: str, offsets: np.ndarray, request: int
) -> tuple[float, float]:
    offsets = offsets[:_UNMERGED_REQUESTS]
    room = min(_UNMERGED_BUFFER, len(offsets) * request)
    transfers = Transfers.of(offsets, request, np.arange(len(offsets)) * request % room)
    drop_from_cache(file.path)
    with (
        closing(Client(lane_name(engine, device, file.path, False), write=False)) as client,
        closing(Staging(client.engine, device, room, 1)) as staging,
    ):
        client.check(file.path)
        with staging.borrowed() as buffer:
            read = functools.partial(client.run, buffer, [file.path])
            read(transfers.rows(slice(4 * client.engine.depth)))
            singles = np.arange(len(offsets))[-_LATENCY_SAMPLES:, None]
            latency = statistics.median(
                _cold_seconds(file, read, transfers.rows(n)) for n in singles
            )
            seconds = _cold_seconds(file, read, transfers)
    return latency, len(offsets) * request / seconds


def _with_coalescing(
    file: File, device: Device, engine: str, offsets: np.ndarray, request: int
) -> float:
    requests = Requests(np.zeros_like(offsets), offsets, np.full_like(offsets, request))
    out = device.xp.empty(len(offsets) * request, np.uint8)
    drop_from_cache(file.path)
    with closing(Fetcher([file], device, engine, *staging_for(4 * GIB))) as fetcher:
        # The first pass compiles the scatter and sets up the staging.
        fetch_ranges(fetcher, requests, out)
        out.fill(0)
        seconds = _cold_seconds(file, fetch_ranges, fetcher, requests, out)
    expected = np.fromfile(file.path, np.uint8, request, offset=offsets[0])
    if not np.array_equal(to_numpy(out[:request]), expected):
        raise StorageError(f"the {engine} engine returned the wrong bytes from {file.path}")
    return out.nbytes / seconds


def plot(measurements: Sequence[Measurement], title: str, path: Path) -> None:
    figure = figures.Figure(figsize=(10, 4), layout="constrained")
    rate, latency = figure.subplots(1, 2)
    for number, engine in enumerate(dict.fromkeys(each.engine for each in measurements)):
        own = [each for each in measurements if each.engine == engine]
        sizes, colour = [each.request_bytes for each in own], f"C{number}"
        merged = [each.coalesced / 1e9 for each in own]
        unmerged = [each.uncoalesced / 1e9 for each in own]
        rate.plot(sizes, merged, "o-", color=colour, label=f"{engine}, coalesced")
        rate.plot(sizes, unmerged, "o--", color=colour, label=f"{engine}, not coalesced")
        latency.plot(sizes, [each.latency * 1e3 for each in own], "o-", color=colour, label=engine)
    for axes, label in ((rate, "throughput (GB/s)"), (latency, "latency of one request (ms)")):
        axes.set(xscale="log", yscale="log", xlabel="request size", ylabel=label)
        axes.set_xticks(SIZES, [format_size(size) for size in SIZES])
        axes.tick_params(axis="x", which="minor", bottom=False)
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.suptitle(title, parse_math=False)
    with reported_as(InputError, f"write {path}"):
        figure.savefig(path, dpi=110)


def run(
    path: Path, size: str, device: str, engines: Sequence[str], picture: Path | None, as_json: bool
) -> None:
    """Measure each engine and print the results. The arguments are the command's options."""
    if picture and picture.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot must name a .png, .svg or .pdf file, not {picture}")
    if picture and not find_spec("matplotlib"):
        raise InputError('--plot needs Matplotlib. In a clone, run: pip install ".[plot]"')
    chosen, nbytes = choose_device(device, console.warn), parse_size(size, "--size")
    measurements: list[Measurement] = []
    with sample_file(path, nbytes) as file:
        for engine in engines or (ENGINES if chosen.is_gpu else ["posix"]):
            try:
                measurements += measure(file, chosen, engine, nbytes)
            except InputError as error:
                if engines or engine == "posix":
                    raise
                console.warn(f"not measured: {error}")
    modes = {each.engine: gds_mode(each.engine, chosen, path) for each in measurements}
    title = f"Reads to {chosen}; GDS: " + ", ".join(f"{e} {mode}" for e, mode in modes.items())
    if as_json:
        rows = [asdict(each) for each in measurements]
        print(json.dumps({"device": str(chosen), "gds": modes, "measurements": rows}))
    else:
        print(f"{title}\nengine  request  latency (ms)  not coalesced (GB/s)  coalesced (GB/s)")
        for each in measurements:
            print(
                f"{each.engine:<6}{format_size(each.request_bytes):>9}{each.latency * 1e3:>14.3f}"
                f"{each.uncoalesced / 1e9:>22.3f}{each.coalesced / 1e9:>18.3f}"
            )
    if picture:
        plot(measurements, title, picture)
