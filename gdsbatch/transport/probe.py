"""Tries GPUDirect Storage on a path: `python -m gdsbatch.transport.probe PATH DEVICE`.

It runs as a child process, because each step can hang or crash, and cuFile's statistics (the best
proof of DMA) can crash a process at exit. It prints a JSON object after every step.
"""

import functools
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch.runtime.device import Device, choose_device, to_numpy
from gdsbatch.runtime.errors import Error, InputError, as_flags, cause
from gdsbatch.runtime.mounts import mount_of, nearest_existing
from gdsbatch.runtime.sizes import BLOCK, MIB, round_down
from gdsbatch.transport.client import Client
from gdsbatch.transport.engines.cufile import load_cufile
from gdsbatch.transport.staging import Staging
from gdsbatch.transport.transfers import Transfers

_LARGE = 4 * MIB
_LANES = {"batch": "cufile", "plain": "cufile-plain"}


def _report(**findings: Any) -> None:
    print(json.dumps(findings), flush=True)


@contextmanager
def _sample(path: Path) -> Iterator[tuple[Path, bool]]:
    """A file with written blocks on the path's mount, and whether it is a new one of our own."""
    folder = path if path.is_dir() else path.parent
    if os.access(folder, os.W_OK):
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".gdsbatch-probe-") as file:
            file.write(os.urandom(BLOCK + _LARGE))
            file.flush()
            os.fsync(file.fileno())
            yield Path(file.name), True
        return
    for each in folder.iterdir() if path.is_dir() else [path]:
        if each.is_file() and each.stat().st_size >= 2 * BLOCK:
            yield each, False
            return
    raise InputError(f"{folder} is read-only and holds no file to try; name a file instead")


def _transfers_by_dma(library: Any) -> int:
    statistics = library.StatsLevel3()
    library.get_stats_l3(statistics.ptr)
    basic, gpus = statistics.detailed.basic, statistics.per_gpu_stats
    batches = basic.batch_nvfs_submit_ops.ok + basic.batch_p2p_submit_ops.ok
    plain = gpus.n_nvfs_reads, gpus.n_p2p_reads, gpus.n_nvfs_writes, gpus.n_p2p_writes
    return int(batches + np.sum(plain))


def _bytes_through_the_host() -> int:
    """The bytes that this process has moved with `read` and `write` and their kin."""
    return sum(map(int, re.findall(r"[rw]char: (\d+)", Path("/proc/self/io").read_text())))


def _gets_dma(
    kind: str, write: bool, device: Device, sample: Path, count: Callable[[], int] | None
) -> bool:
    """Move a small and a large piece of the sample, and see whether the large one used DMA.

    `count` gives the transfers by DMA so far. Without it, compatibility mode must be off.
    """
    large = min(round_down(sample.stat().st_size) - BLOCK, _LARGE)
    # One block into the file, since some mounts need a coarser alignment than we give.
    expected = np.fromfile(sample, np.uint8, large, offset=BLOCK)
    with (
        closing(Client(_LANES[kind], write=write)) as client,
        closing(Staging(client.engine, device, large, 1)) as staging,
        staging.borrowed() as buffer,
    ):
        expected = ~expected if write else expected
        buffer.array[:] = device.put(expected if write else ~expected)
        device.synchronize()
        client.run(buffer, [sample], Transfers.of(BLOCK, BLOCK, 0))
        before = (count or _bytes_through_the_host)()
        client.run(buffer, [sample], Transfers.of(BLOCK, large, 0))
        change = (count or _bytes_through_the_host)() - before
        moved = np.fromfile(sample, np.uint8, large, offset=BLOCK), to_numpy(buffer.array)
    if not all(np.array_equal(each, expected) for each in moved):
        raise InputError(f"cuFile's {kind} calls moved the wrong bytes")
    return change > 0 if count else change < large


def try_transfers(library: Any, device: Device, path: Path) -> Iterator[dict[str, Any]]:
    """Try batches and plain calls, for reading and writing. Yields findings as they come."""
    count: Callable[[], int] | None = functools.partial(_transfers_by_dma, library)
    try:
        library.set_stats_level(3)
        library.stats_start()
        _transfers_by_dma(library)
    except Exception:
        count = None
    can_tell = count or os.environ.get("CUFILE_ALLOW_COMPAT_MODE") == "false"
    dma: dict[str, list[str]] = {}
    with _sample(path) as (sample, is_ours):
        for direction in ("read", "write")[: 1 + is_ours]:
            dma[direction] = []
            for kind in _LANES:
                yield {"step": f"trying to {direction} through cuFile's {kind} calls"}
                try:
                    if _gets_dma(kind, direction == "write", device, sample, count):
                        dma[direction].append(kind)
                except Error as error:
                    yield {"problem": as_flags(str(error))}
                else:
                    yield {"batch_works": True} if kind == "batch" else {}
    yield {"step": "done", "has_statistics": bool(count)} | ({"dma": dma} if can_tell else {})


def main(path: Path, device_name: str) -> None:
    _report(step=f"looking at {path}")
    exists, path = path.exists(), nearest_existing(path)
    mount = mount_of(path)
    _report(step="starting CUDA", exists=exists, mount=str(mount.point), file_system=mount.kind)
    device = choose_device(device_name)
    gpu = device.xp.cuda.runtime.getDeviceProperties(device.index)["name"].decode()
    _report(step="opening cuFile's driver", gpu=gpu, kvikio=find_spec("kvikio") is not None)
    with device.current():
        library = load_cufile()
        _report(cufile=library.get_version(), device=str(device))
        for findings in try_transfers(library, device, path):
            _report(**findings)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), sys.argv[2])
    except Exception as error:
        _report(problem=as_flags(cause(error)))
    os._exit(0)
