"""Bitshuffle chunks decoded on the host, against h5py with hdf5plugin. It needs no GPU."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import h5py
import hdf5plugin
import numpy as np

import gdsbatch
from benchmarks.common import ratios, remove, require, say, seconds
from gdsbatch.formats.codecs import decode
from gdsbatch.formats.opening import open_layout
from gdsbatch.runtime.device import cpu_count

_FRAME, _COUNTS = (1024, 2048), 100
# HDF5 takes long to encode frames, so the file has copies of one.
_FRAMES_A_CORE = 8


def host_decoding(folder: Path, rounds: int) -> None:
    """GB/s of output, with the file in the page cache. h5py decodes on one core."""
    frame = np.random.default_rng(0).poisson(_COUNTS, _FRAME).astype("u2")
    for name, inside in (("LZ4", "lz4"), ("Zstd", "zstd")):
        path = folder / "frames.h5"
        _compare(f"bitshuffle-{name}", path, frame, _store(path, frame, inside), rounds)
        remove(path)


def _store(path: Path, frame: np.ndarray, inside: str) -> list[np.ndarray]:
    """Write the file, and return its chunks."""
    count, codec = _FRAMES_A_CORE * cpu_count(), hdf5plugin.Bitshuffle(cname=inside)
    with h5py.File(path, "w") as file:
        data = file.create_dataset("data", (count, *_FRAME), "u2", chunks=(1, *_FRAME), **codec)
        data[0] = frame
        chunk = data.id.read_direct_chunk((0, 0, 0))[1]
        for number in range(1, count):
            data.id.write_direct_chunk((number, 0, 0), chunk)
    return [np.frombuffer(chunk, np.uint8).copy() for _ in range(count)]


def _compare(
    name: str, path: Path, frame: np.ndarray, chunks: list[np.ndarray], rounds: int
) -> None:
    filters, numbers = open_layout(path).filters, range(len(chunks))
    whole = functools.partial(decode, filters=filters, skipped=0, size=frame.nbytes)
    with (
        # Otherwise every round after the first would be served from memory, already decoded.
        mock.patch.dict(os.environ, GDSBATCH_CACHE_MEMORY="0"),
        h5py.File(path, rdcc_nbytes=0) as file,
        gdsbatch.open(path, device="cpu") as array,
        ThreadPoolExecutor(cpu_count()) as pool,
    ):
        forms = (
            lambda: map(file["data"].__getitem__, numbers),
            lambda: map(whole, chunks),
            lambda: pool.map(whole, chunks),
            lambda: array.stream(numbers),
        )
        for form in forms:
            require(deque(form(), 1)[0].tobytes() == frame.tobytes(), "a decoded frame")

        def rate(form: Callable[[], Iterable[np.ndarray]]) -> float:
            return len(chunks) * frame.nbytes / 1e9 / seconds(lambda: deque(form(), 0))

        rates = [[rate(form) for form in forms] for _ in range(rounds)]
    theirs, one_core, all_cores, streamed = map(list, zip(*rates, strict=True))
    say(
        name,
        h5py=theirs,
        on_one_core=one_core,
        on_all_cores=all_cores,
        streamed_from_the_file=streamed,
        one_core_against_h5py=ratios(one_core, theirs),
    )
