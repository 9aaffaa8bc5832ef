"""Tries GPUDirect Storage on a path: `python -m gdsbatch.transport.probe PATH DEVICE`.

It runs as a child process, because each step can hang or crash, and cuFile's statistics (the only
proof of DMA) can crash a process at exit. It prints a JSON object after every step.
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch.runtime.device import Device, choose_device
from gdsbatch.runtime.errors import InputError, as_flags, cause
from gdsbatch.runtime.mounts import mount_of, nearest_existing
from gdsbatch.runtime.sizes import BLOCK, MIB, round_down
from gdsbatch.transport.engines.base import Buffer
from gdsbatch.transport.engines.cufile import load_cufile
from gdsbatch.transport.queue import Client, Transfer


def _report(**findings: Any) -> None:
    print(json.dumps(findings), flush=True)


@contextmanager
def _sample(path: Path) -> Iterator[Path]:
    """A file with written blocks on the path's mount: a new one, or failing that any there."""
    folder = path if path.is_dir() else path.parent
    if os.access(folder, os.W_OK):
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".gdsbatch-probe-") as file:
            file.write(os.urandom(MIB))
            file.flush()
            os.fsync(file.fileno())
            yield Path(file.name)
        return
    for each in folder.iterdir() if path.is_dir() else [path]:
        if each.is_file() and each.stat().st_size >= BLOCK:
            yield each
            return
    raise InputError(f"{folder} is read-only and holds no file to try; name a file instead")


def _dma_count(library: Any) -> int:
    statistics = library.StatsLevel3()
    library.get_stats_l3(statistics.ptr)
    basic, gpus = statistics.detailed.basic, statistics.per_gpu_stats
    batches = basic.batch_nvfs_submit_ops.ok + basic.batch_p2p_submit_ops.ok
    return int(batches + np.sum(gpus.n_nvfs_reads) + np.sum(gpus.n_p2p_reads))


def _try_reads(library: Any, device: Device, sample: Path) -> list[str]:
    """Read through a batch and through a plain call, and see which of them used DMA."""
    size = min(round_down(sample.stat().st_size), MIB)
    buffer = Buffer(device, size)
    engines = []
    with closing(Client("cufile", write=False)) as client:
        client.engine.register(buffer)
        handle = client.acquire(sample)
        client.run(buffer, [Transfer(sample, 0, size, size, 0)])
        with open(sample, "rb") as file:
            if buffer.array.get().tobytes() != file.read(size):
                raise InputError("a cuFile batch returned the wrong bytes")
        _report(step="reading cuFile's statistics", batch_works=True)
        if after_batch := _dma_count(library):
            engines.append("cufile")
        library.read(handle.registered, buffer.address, size, 0, 0)
        if _dma_count(library) > after_batch and find_spec("kvikio"):
            engines.append("kvikio")
    return engines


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
        _report(step="reading through cuFile", cufile=library.get_version())
        # Versions before 1.15 keep no statistics. Reads can still be tried there.
        with suppress(Exception):
            library.set_stats_level(3)
            library.stats_start()
        with _sample(path) as sample:
            _report(step="done", direct_engines=_try_reads(library, device, sample))


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), sys.argv[2])
    except Exception as error:
        _report(problem=as_flags(cause(error)))
    os._exit(0)
