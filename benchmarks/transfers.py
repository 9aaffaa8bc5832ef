"""S and W: streaming small reads to the GPU, and writing from it."""

import functools
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import h5py
import numpy as np

import gdsbatch
from benchmarks.common import direct_write_seconds, ratios, remove, require, say, seconds, workload
from gdsbatch.cli.bench import drop_from_cache, measure, plot
from gdsbatch.runtime.device import choose_device
from gdsbatch.runtime.sizes import BLOCK, GIB, MIB, round_down
from gdsbatch.transport.client import Client
from gdsbatch.transport.engines import ENGINES
from gdsbatch.transport.engines.cufile import load_cufile
from gdsbatch.transport.gds import gds_mode
from gdsbatch.transport.staging import Staging
from gdsbatch.transport.transfers import Transfers

PLOT = "throughput.png"


def _plain_rate(path: Path, engine: str, one_by_one: bool = False) -> float:
    """GB/s for the whole file in 16 MiB reads, or for 4 KiB rows with one `cuFileRead` each."""
    drop_from_cache(path)
    with (
        closing(Client(engine, write=False)) as client,
        closing(Staging(client.engine, choose_device("cuda"), GIB, 1)) as staging,
    ):
        buffer, size = staging.acquire(), round_down(path.stat().st_size, 16 * MIB)
        if one_by_one:
            read, handle = load_cufile().read, client.acquire(path).own
            offsets = [view * 4 * MIB + row * 4096 for row in range(3) for view in range(1800)]
            elapsed = seconds(lambda: [read(handle, buffer.address, 4096, at, 0) for at in offsets])
            size = 4096 * len(offsets)
            client.release(path)
        else:
            starts = np.arange(0, size, 16 * MIB)
            pieces = Transfers.of(starts, 16 * MIB, starts % GIB)
            elapsed = seconds(lambda: client.run(buffer, [path], pieces))
        staging.release(buffer)
    return size / elapsed / 1e9


def _streaming_rate(path: Path, engine: str, limit: str, expected: np.ndarray) -> float:
    drop_from_cache(path)
    choose_device("cuda").trim()
    with gdsbatch.open(path, engine=engine, memory_limit=limit) as frames:
        keys = [np.s_[:, row : row + 1] for row in range(frames.shape[1])]
        kept = []
        elapsed = seconds(
            lambda: kept.extend(slab for row, slab in enumerate(frames.stream(keys)) if row == 777)
        )
        require((kept[0].get() == expected).all(), "a streamed row differs from h5py's")
        return frames.nbytes / elapsed / 1e9


def streaming(folder: Path, rounds: int) -> None:
    path, rates = workload("P", folder), defaultdict(list)
    with h5py.File(path) as file:
        expected = file["exchange/data"][:, 777:778]
    engines = {}
    for engine in ("cufile", "auto"):
        with gdsbatch.open(path, engine=engine) as frames:
            frames[:20]
            engines[engine] = frames.engine
    for _ in range(rounds):
        rates["each"].append(_plain_rate(path, "cufile", one_by_one=True))
        for engine, actual in engines.items():
            rates[f"{engine} 2GiB"].append(_streaming_rate(path, engine, "2GiB", expected))
            rates[engine].append(_plain_rate(path, actual))
            rates[f"{engine} 8GiB"].append(_streaming_rate(path, engine, "8GiB", expected))
    for engine in engines:
        small = rates[f"{engine} 2GiB"]
        say(
            f"S, 2 GiB, `{engine}`",
            GB_a_second=small,
            times_one_read_a_request=ratios(small, rates["each"]),
        )
    for engine in engines:
        large = rates[f"{engine} 8GiB"]
        say(
            f"S, 8 GiB, `{engine}`",
            GB_a_second=large,
            against_its_16_MiB_reads=ratios(large, rates[engine]),
        )


def request_sizes(folder: Path, _: int) -> None:
    """What `gdsbatch bench` measures."""
    path, device = workload("P", folder), choose_device("cuda")
    measured = [each for name in ENGINES for each in measure(path, device, name, 256 * MIB)]
    plot(measured, f"Reading to the GPU; GDS {gds_mode('cufile', device, path)}", folder / PLOT)
    for each in (each for each in measured if each.request_bytes == BLOCK):
        say(
            f"4 KiB requests, `{each.engine}`",
            GB_a_second=each.uncoalesced / 1e9,
            coalesced=each.coalesced / 1e9,
        )


def writing(folder: Path, rounds: int) -> None:
    path, times = folder / "W.h5", defaultdict(list)
    source = choose_device("cuda").xp.random.default_rng(0).random((512, 2048, 2048), np.float32)

    def write(engine: str, count: int) -> None:
        with gdsbatch.create(path, source[:count].shape, "float32", engine=engine) as volume:
            for first in range(0, count, 8):
                volume[first : first + 8] = source[first : first + 8]

    engines = list(ENGINES)
    for engine in engines:
        write(engine, 16)
        remove(path)
    for _ in range(rounds):
        times["disk"].append(direct_write_seconds(folder, source.nbytes))
        for engine in engines:
            times[engine].append(seconds(functools.partial(write, engine, len(source))))
            with h5py.File(path) as file:
                require((file["exchange/data"][345] == source[345].get()).all(), "a written slice")
            remove(path)
    disk = [source.nbytes / each / 1e9 for each in times["disk"]]
    for engine in engines:
        rates = [source.nbytes / each / 1e9 for each in times[engine]]
        say(f"W, `{engine}`", GB_a_second=rates, against_direct_writes=ratios(rates, disk))
