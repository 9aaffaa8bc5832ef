"""P stored a frame to a chunk: decoding alone, streaming, whole jobs, and later previews.

Gzip and LZ4 use one multiprocessor for each chunk, so their rates grow with the chunks in flight:
32 under a 2 GiB limit, and 64 from 4 GiB. Bitshuffle's time includes the host's tables of blocks.
The slower the disk, the nearer a stream's gain comes to the compression, since every window of rows
must be decoded before the next is asked for. A whole job mostly waits for its writes, so it gains
little. The floor of a gzip job includes writing the decoded scan and reading it again.
"""

import functools
import io
import multiprocessing
import os
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np

import gdsbatch
from benchmarks.common import (
    CENTERS,
    START_UP,
    direct_read_seconds,
    direct_write_seconds,
    mapped_frames,
    ratios,
    remove,
    require,
    run_recon,
    say,
    seconds,
    workload,
)
from benchmarks.runs import Runs
from gdsbatch.cli.bench import drop_from_cache
from gdsbatch.formats.codecs import decode
from gdsbatch.formats.codecs.bitshuffle import HEADER, LENGTH
from gdsbatch.formats.codecs.blockwise import decode_blocks, walk_blocks
from gdsbatch.formats.codecs.chunkwise import ChunkKernel
from gdsbatch.formats.codecs.framing import Framing
from gdsbatch.formats.opening import open_layout
from gdsbatch.read.decoder import decoder_of
from gdsbatch.runtime.cache_settings import disk_folder
from gdsbatch.runtime.device import choose_device, cpu_count, to_numpy
from gdsbatch.runtime.sizes import round_up
from gdsbatch.transport.engines.base import Buffer
from recon.app.simulate import DARK_LEVEL, Simulation

_CODECS = {
    "bitshuffle-LZ4": hdf5plugin.Bitshuffle(),
    "LZ4": hdf5plugin.LZ4(),
    "gzip": {"compression": 1},
    "gzip, shuffled": {"compression": 1, "shuffle": True},
    "Zstd": hdf5plugin.Zstd(),
    "Blosc": hdf5plugin.Blosc(),
}
_COUNTS, _LIMIT = (100, 20000), "2GiB"
# Frames that are decoded together. HDF5 takes long to encode them, so they are copies of a few.
_FRAMES, _DIFFERENT = 32, 4


def decoding(folder: Path, rounds: int) -> None:
    """GB/s of output, from memory to memory."""
    device, path = choose_device("cuda"), folder / "frames.h5"
    scan = Simulation(np.arange(_DIFFERENT) * 45.0, 1024, 2048, CENTERS["P"], 511.5)
    light = np.exp(-to_numpy(scan.attenuation(range(_DIFFERENT), device)))
    for counts in _COUNTS:
        frames = (np.random.default_rng(0).poisson(counts * light) + DARK_LEVEL).astype("u2")
        frames = np.tile(frames, (_FRAMES // _DIFFERENT, 1, 1))
        for name, codec in _CODECS.items():
            with h5py.File(path, "w") as file:
                data = file.create_dataset(
                    "data", data=frames[:_DIFFERENT], chunks=(1, 1024, 2048), **codec
                )
                stored = [data.id.read_direct_chunk((n % _DIFFERENT, 0, 0)) for n in range(_FRAMES)]
            layout = open_layout(path, None, None)
            chunks, on_gpu = [chunk for _, chunk in stored], "not done"
            if framing := decoder_of(layout).framing:
                on_gpu = _by_blocks(framing, chunks, frames, rounds)
            elif kernel := decoder_of(layout).kernel_on(device):
                on_gpu = _by_chunks(kernel, chunks, frames, rounds)
            say(
                f"{name}, {counts} counts",
                compression=frames.nbytes / sum(map(len, chunks)),
                on_the_GPU=on_gpu,
                on_host_threads=_on_host(layout.filters, stored, frames, rounds),
            )
    remove(path)


def _on_host(filters: Any, stored: list[Any], frames: np.ndarray, rounds: int) -> list[float]:
    def one(skipped: int, chunk: bytes) -> np.ndarray:
        return decode(np.frombuffer(chunk, np.uint8), filters, skipped, frames[0].nbytes)

    require(one(*stored[-1]).tobytes() == frames[-1].tobytes(), "a decoded frame")
    with ThreadPoolExecutor(cpu_count()) as pool:
        times = [
            seconds(lambda: deque(pool.map(one, *zip(*stored, strict=True)), 0))
            for _ in range(rounds)
        ]
    return [frames.nbytes / each / 1e9 for each in times]


def _by_blocks(
    framing: Framing, chunks: list[bytes], frames: np.ndarray, rounds: int
) -> list[float]:
    """Finding the blocks and decoding them, with the tables that the host makes in between."""
    buffer = Buffer(choose_device("cuda"), round_up(frames.nbytes))
    staged = np.frombuffer(b"".join(chunks), np.uint8)
    buffer.array[: len(staged)] = buffer.device.put(staged)
    edges, count = np.cumsum([0, *map(len, chunks)]), framing.blocks
    ones, numbers = np.ones(len(chunks), np.int64), np.arange(len(chunks))
    columns = edges[:-1] + HEADER.size, edges[1:], count * ones, (count + 1) * numbers, ones
    targets = np.arange(0, frames.nbytes, framing.block)

    def work() -> None:
        places = walk_blocks(framing, buffer, np.column_stack(columns), (count + 1) * len(chunks))
        places = places.reshape(len(chunks), -1)
        sources, lengths = places[:, :-1].ravel() + LENGTH, np.diff(places).ravel() - LENGTH
        table = np.column_stack([sources, lengths, targets, np.full_like(targets, framing.block)])
        require(decode_blocks(framing, buffer, table), "a sound block was refused")

    work()
    require(to_numpy(buffer.scratch)[: frames.nbytes].tobytes() == frames.tobytes(), "the frames")
    return [frames.nbytes / seconds(work) / 1e9 for _ in range(rounds)]


def _by_chunks(
    kernel: ChunkKernel, chunks: list[bytes], frames: np.ndarray, rounds: int
) -> list[float]:
    """As under a 2 GiB limit: four threads, each with eight frames in its buffer."""
    device = choose_device("cuda")
    groups = [chunks[first : first + 8] for first in range(0, len(chunks), 8)]
    buffers = [Buffer(device, 9 * kernel.size) for _ in groups]
    for buffer, group in zip(buffers, groups, strict=True):
        buffer.array[: sum(map(len, group))].set(np.frombuffer(b"".join(group), np.uint8))

    def work(buffer: Buffer, group: list[bytes]) -> None:
        lengths = np.array([*map(len, group)])
        places = np.cumsum(lengths) - lengths
        require(kernel.decode(buffer, places, lengths).all(), "a sound chunk was refused")

    with ThreadPoolExecutor(len(groups), initializer=device.start_thread) as pool:
        times = [seconds(lambda: list(pool.map(work, buffers, groups))) for _ in range(rounds + 1)]
    decoded = b"".join(each.scratch[: 8 * kernel.size].get().tobytes() for each in buffers)
    require(decoded == frames.tobytes(), "the frames")
    return [frames.nbytes / each / 1e9 for each in times[1:]]


def _encoded(scan: Path, codec: str, number: int) -> tuple[int, bytes]:
    frame = mapped_frames(scan, "data")[number : number + 1]
    with h5py.File(io.BytesIO(), "w") as file:
        data = file.create_dataset("data", data=frame, chunks=frame.shape, **_CODECS[codec])
        return data.id.read_direct_chunk((0, 0, 0))


def as_chunks(scan: Path, codec: str) -> Path:
    frames, path = mapped_frames(scan, "data"), scan.with_name(f"{scan.stem}-{codec}.h5")
    with h5py.File(scan) as plain, h5py.File(path, "w") as file:
        shapes = {"shape": frames.shape, "dtype": frames.dtype, "chunks": (1, *frames.shape[1:])}
        data = file.create_dataset("exchange/data", **shapes, **_CODECS[codec])
        for name in ("data_white", "data_dark", "theta"):
            plain.copy(f"exchange/{name}", file["exchange"])
        # HDF5's filters have one thread in a process, and would take minutes.
        with multiprocessing.get_context("spawn").Pool(cpu_count()) as pool:
            chunks = pool.imap(functools.partial(_encoded, scan, codec), range(len(frames)))
            for number, (skipped, chunk) in enumerate(chunks):
                data.id.write_direct_chunk((number, 0, 0), chunk, skipped)
    return path


def _streaming_seconds(path: Path, last: np.ndarray) -> float:
    drop_from_cache(path)
    choose_device("cuda").trim()
    with gdsbatch.open(path, memory_limit=_LIMIT) as frames:
        kept: deque[Any] = deque(maxlen=1)
        keys = [np.s_[:, row : row + 8] for row in range(0, frames.shape[1], 8)]
        elapsed = seconds(lambda: kept.extend(frames.stream(keys)))
    require((to_numpy(kept[0]) == last).all(), "the last streamed rows")
    return elapsed


def streaming(folder: Path, rounds: int) -> None:
    plain = workload("P at 100 counts", folder)
    packed, last = as_chunks(plain, "bitshuffle-LZ4"), mapped_frames(plain, "data")[:, -8:].copy()
    os.sync()
    _streaming_seconds(packed, last)
    times = [[_streaming_seconds(path, last) for path in (packed, plain)] for _ in range(rounds)]
    ours, theirs = map(list, zip(*times, strict=True))
    shrunk = plain.stat().st_size / packed.stat().st_size
    say(
        "Streaming bitshuffle-LZ4 at 100 counts",
        compression=shrunk,
        seconds=ours,
        times_as_fast_as_plain=ratios(theirs, ours),
    )


def _preview_seconds(scan: Path, sheet: Path) -> float:
    for file in filter(Path.is_file, [scan, *disk_folder().rglob("*")]):
        drop_from_cache(file)
    before = {file: file.stat().st_ino for file in disk_folder().rglob("*.raw")}
    flags = "--center", CENTERS["P"], "--slices", "300:301", "--overwrite"
    elapsed = seconds(lambda: run_recon("preview", scan, "-o", sheet, *flags))
    after = {file: file.stat().st_ino for file in disk_folder().rglob("*.raw")}
    require(before and before == after, "the preview filled the cache again")
    remove(sheet)
    return elapsed


def parallel(folder: Path, rounds: int) -> None:
    runs, output = Runs(workload("P", folder), CENTERS["P"]), folder / "out.h5"
    scans = {"plain": runs.scan} | {c: as_chunks(runs.scan, c) for c in ("bitshuffle-LZ4", "gzip")}
    size, times = runs.scan.stat().st_size, defaultdict(list)
    for _ in range(rounds):
        remove(disk_folder())
        reading = direct_read_seconds(scans["gzip"]) + direct_read_seconds(runs.scan)
        writing = direct_write_seconds(folder, size + 4 * 1024 * 2048**2)
        times["floor"].append(reading + writing + START_UP)
        for name, scan in scans.items():
            runs.run(f"P, {name}", scan, output, "--memory-limit", _LIMIT, stored=scan)
        for name in ("gzip", "plain"):
            times[name].append(_preview_seconds(scans[name], folder / "sheet.png"))
    for label in runs.figures:
        baselines = {"plain_P": runs.seconds("P, plain"), "the_gzip_floor": times["floor"]}
        runs.report(label, "reads", "decodes", "caches", **baselines)
    later = ratios(times["gzip"], times["plain"])
    say("A later preview, gzip", seconds=times["gzip"], times_plain_P=later)
    for path in (disk_folder(), scans["bitshuffle-LZ4"], scans["gzip"]):
        remove(path)
