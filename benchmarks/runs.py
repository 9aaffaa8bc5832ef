"""Timing whole `recon run` commands, from a cold page cache until the output is flushed."""

import json
import re
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import tifffile
import zarr

import recon
from benchmarks.common import flags_of, log, ratios, recon_command, remove, require, say
from gdsbatch.cli.bench import drop_from_cache
from gdsbatch.runtime.device import choose_device
from gdsbatch.runtime.sizes import GIB

_CHECKED_SLICE = 700
_BARE_CONTEXT = "import cupy, time; cupy.zeros(1).get(); time.sleep(0.3)"


def _watched(command: list[str]) -> tuple[str, dict[str, float]]:
    """Run a command, sampling its memory every 20 ms."""
    device = choose_device("auto")
    free = device.xp.cuda.runtime.memGetInfo if device.is_gpu else lambda: (0, 0)
    peaks, before, ended = {"host_GiB": 0.0, "GPU_GiB": 0.0}, free()[0], threading.Event()

    def watch(status: Path) -> None:
        while not ended.wait(0.02):
            with suppress(OSError):
                # Pinned memory counts as shared.
                held = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status.read_text())
                peaks["host_GiB"] = max(peaks["host_GiB"], sum(map(int, held)) * 1024 / GIB)
                peaks["GPU_GiB"] = max(peaks["GPU_GiB"], (before - free()[0]) / GIB)

    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        watcher = threading.Thread(target=watch, args=(Path(f"/proc/{child.pid}/status"),))
        watcher.start()
        printed = child.communicate()[0]
    elapsed = time.perf_counter() - start
    ended.set()
    watcher.join()
    require(child.returncode == 0, f"{command} failed")
    return printed, {"seconds": elapsed, **peaks}


class Runs:
    """Runs forms of one scan, checks each volume, and gathers the figures under a label."""

    def __init__(self, scan: Path, center: float) -> None:
        self.scan, self.center = scan, center
        self.figures: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        self._expected: dict[str, np.ndarray] = {}
        self._context = 0.0
        if choose_device("auto").is_gpu:
            self._context = _watched([sys.executable, "-c", _BARE_CONTEXT])[1]["GPU_GiB"]

    def _slice_alone(self, options: Mapping[str, Any]) -> np.ndarray:
        """This compiles the kernels too."""
        if str(options) not in self._expected:
            slices = slice(_CHECKED_SLICE, _CHECKED_SLICE + 1)
            result = recon.reconstruct(self.scan, center=self.center, slices=slices, **options)
            self._expected[str(options)] = result.volume[0]
        return self._expected[str(options)]

    def run(
        self,
        label: str,
        scan: Path,
        output: Path,
        *flags: str,
        corrections: Mapping[str, Any] | None = None,
        stored: Path | None = None,
    ) -> None:
        """`stored` is the file that holds the frames, if they are compressed."""
        expected = self._slice_alone(corrections or {})
        for file in filter(Path.is_file, self.scan.parent.rglob("*")):
            drop_from_cache(file)
        given = "--center", self.center, "--json", "--quiet", *flags, *flags_of(corrections or {})
        printed, figures = _watched(recon_command("run", scan, "-o", output, *given))
        if output.suffix == ".zarr":
            image = zarr.open_group(output, mode="r")["0"][_CHECKED_SLICE]
        elif output.is_dir():
            image = tifffile.imread(output / f"slice_{_CHECKED_SLICE:05d}.tif")
        else:
            with h5py.File(output) as file:
                image = file["exchange/data"][_CHECKED_SLICE]
        remove(output)
        result, plain = json.loads(printed), self.scan.stat().st_size
        if span := result["output_range"]:
            step = (span[1] - span[0]) / np.iinfo(image.dtype).max
            image, expected = span[0] + step * image, np.clip(expected, *span)
            # Rounding to a step is no error.
            image = np.where(np.abs(image - expected) < 0.6 * step, expected, image)
        error = np.linalg.norm(image - expected) / np.linalg.norm(image)
        figures["GPU_GiB"] -= self._context
        figures |= result["time_spent"]
        figures["reads"] = result["bytes_read"] / (stored or self.scan).stat().st_size
        figures["decodes"] = (result["decoded_on_host"] + result["decoded_on_gpu"]) / plain
        figures["caches"] = result["bytes_cached"] / plain
        log(label, **figures, error=float(error))
        is_exact = not corrections and result["algorithm"] != "fdk-half"
        require(error < (1e-5 if is_exact else 1e-3), f"{label} differs from that slice alone")
        for key, value in figures.items():
            self.figures[label][key].append(value)

    def seconds(self, label: str) -> list[float]:
        return self.figures[label]["seconds"]

    def report(self, label: str, *others: str, **baselines: list[float]) -> None:
        """Its times, against the baselines' too, and the greatest of its memory and of `others`."""
        times, figures = self.seconds(label), self.figures[label]
        against = {f"times_{name}": ratios(times, each) for name, each in baselines.items()}
        greatest = {key: max(figures[key]) for key in ("host_GiB", "GPU_GiB", *others)}
        say(label, seconds=times, **against, **greatest)
