"""The compute device: a CUDA GPU through CuPy, or the CPU through NumPy."""

import functools
import mmap
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gdsbatch.runtime.driver import DEVICE_NAME, gpu_count, install_advice
from gdsbatch.runtime.errors import InputError
from gdsbatch.runtime.foreign import adopt
from gdsbatch.runtime.lazy import lazy_module, load
from gdsbatch.runtime.sizes import BLOCK, parse_size, round_up
from gdsbatch.runtime.tracebacks import warn_user

cupy = lazy_module("cupy")

# A NumPy or a CuPy array. CuPy is optional, so its type cannot be named.
Array: TypeAlias = Any

# GPU memory is pinned for DMA in pages of this size.
_GPU_PAGE = 1 << 16
_SHARE_OF_FREE_MEMORY = 0.8


@dataclass(frozen=True)
class Device:
    """The CUDA device with this index, or the CPU for None."""

    index: int | None = None

    def __str__(self) -> str:
        return f"cuda:{self.index}" if self.is_gpu else "cpu"

    @property
    def is_gpu(self) -> bool:
        return self.index is not None

    @property
    def xp(self) -> Any:
        """The array module: `cupy` on a GPU, otherwise `numpy`."""
        return _cupy() if self.is_gpu else np

    def current(self) -> AbstractContextManager[Any]:
        """Make this the calling thread's CUDA device."""
        return self.xp.cuda.Device(self.index) if self.is_gpu else nullcontext()

    def start_thread(self) -> None:
        """Put a worker thread on this device, with a high-priority stream for I/O."""
        if self.is_gpu:
            self.xp.cuda.Device(self.index).use()
            _stream(self, priority=-1).use()

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Run a job on a non-default stream, because I/O libraries synchronise with the default
        one.
        """
        with self.current():
            if not self.is_gpu:
                yield
                return
            self.synchronize()
            try:
                with _stream(self, priority=0):
                    yield
            finally:
                _stream(self, priority=0).synchronize()
                self.trim()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Run the enclosed work on a new stream, alongside work already queued, and wait for it."""
        with self.xp.cuda.Stream(non_blocking=True):
            yield
            self.synchronize()

    @contextmanager
    def nvtx_range(self, name: str) -> Iterator[None]:
        """Label the enclosed work on Nsight's timeline. On the CPU it does nothing."""
        if not self.is_gpu:
            yield
            return
        self.xp.cuda.nvtx.RangePush(name)
        try:
            yield
        finally:
            self.xp.cuda.nvtx.RangePop()

    def mark(self) -> Callable[[], None]:
        """Return a function that waits for the work queued so far on the current stream."""
        if not self.is_gpu:
            return lambda: None
        event = self.xp.cuda.Event(block=True, disable_timing=True)
        event.record()
        return event.synchronize

    def synchronize(self) -> None:
        self.mark()()

    def put(self, array: Array) -> Array:
        """The array on this device. It is copied only if it is on another."""
        if not self.is_gpu:
            return to_numpy(array)
        if isinstance(array, np.ndarray) and not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        # Without blocking, a pinned source could change before the copy has run.
        return self.xp.asarray(array, blocking=True)

    def aligned_bytes(self, size: int) -> Array:
        """Allocate page-aligned bytes. CuPy's pool aligns to only 512 bytes, too little for DMA."""
        if not self.is_gpu:
            return np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), np.uint8)
        cuda = self.xp.cuda
        memory = cuda.Memory(size + _GPU_PAGE)
        start = cuda.MemoryPointer(memory, round_up(memory.ptr, _GPU_PAGE) - memory.ptr)
        return self.xp.ndarray(size, np.uint8, start)

    def shared_bytes(self, size: int) -> np.ndarray:
        """Allocate page-aligned host memory. With a GPU it is pinned, so kernels can use it."""
        if not self.is_gpu:
            return self.aligned_bytes(size)
        cuda = self.xp.cuda
        pinned = cuda.PinnedMemoryPointer(cuda.PinnedMemory(size + BLOCK), 0)
        return np.frombuffer(pinned, np.uint8, size, -pinned.ptr % BLOCK)

    def memory_limit(self, given: int | str | None) -> int:
        """The limit in bytes: `given`, capped at the free memory, or by default 80% of that."""
        if self.is_gpu:
            with self.current():
                free = self.xp.cuda.runtime.memGetInfo()[0]
                free += self.xp.get_default_memory_pool().free_bytes()
        else:
            free = _free_host_memory()
        return int(free * _SHARE_OF_FREE_MEMORY) if given is None else min(parse_size(given), free)

    def trim(self) -> None:
        """Return the unused blocks of CuPy's memory pool to the driver."""
        if self.is_gpu:
            self.xp.get_default_memory_pool().free_all_blocks()


CPU = Device()


@functools.cache
def _cupy() -> Any:
    return load(cupy)


@functools.cache
def _stream(device: Device, priority: int) -> Any:
    return device.xp.cuda.Stream(non_blocking=True, priority=priority)


def device_of(array: Array) -> Device:
    loaded = sys.modules.get("cupy")
    return Device(array.device.id) if loaded and isinstance(array, loaded.ndarray) else CPU


def address_of(array: Array) -> int:
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def to_numpy(array: Array) -> np.ndarray:
    """Get a result as a NumPy array, whichever device it is on.

    Parameters
    ----------
    array : array_like
        The values: a CuPy array, a PyTorch tensor, or anything else that offers DLPack.

    Returns
    -------
    numpy.ndarray
        A copy of a GPU array. An array in host memory is not copied.

    Examples
    --------
    >>> image = gdsbatch.to_numpy(scan[0])
    """
    array = adopt(array)
    if isinstance(array, np.ndarray):
        return array
    with array.device:
        return array.get()


def choose_device(name: object = "auto", warn: Callable[[str], None] = warn_user) -> Device:
    """The device for `auto`, `cpu`, `cuda` or `cuda:N`."""
    match = DEVICE_NAME.fullmatch(str(name))
    if not match:
        raise InputError(f"`device=` must be auto, cpu, cuda or cuda:N, not {name!r}")
    if name == "cpu" or (name == "auto" and not gpu_count()):
        return CPU
    try:
        return _open_gpu(int(match[1]) if match[1] else None)
    except InputError as error:
        if name != "auto":
            raise
        warn(f'{error}. Using the CPU, which is much slower; `device="cpu"` chooses it silently')
        return CPU


def _open_gpu(index: int | None) -> Device:
    if not gpu_count():
        raise InputError('`device="cuda"` needs an NVIDIA GPU and its driver, and none is visible')
    if index is not None and index >= gpu_count():
        raise InputError(f"there is no cuda:{index}: {gpu_count()} GPU(s) are visible")
    try:
        device = Device(cupy.cuda.runtime.getDevice() if index is None else index)
        _try_out(device)
    except (ImportError, OSError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"a GPU is visible but cannot be used ({reason}). {install_advice()}"
        ) from error
    return device


@functools.cache
def _try_out(device: Device) -> None:
    """Create the context and load the compiler, so that a broken installation shows at once."""
    with device.current():
        cupy.cuda.runtime.memGetInfo()
        is_before_turing = int(cupy.cuda.Device().compute_capability) < 75
        if cupy.cuda.nvrtc.getVersion()[0] >= 13 and is_before_turing:
            raise RuntimeError("CUDA 13 does not support it")


def cpu_count() -> int:
    return len(os.sched_getaffinity(0))


def _field(path: Path, name: str) -> int:
    match = re.search(rf"^{name}:?\s+(\d+)", path.read_text(), re.MULTILINE)
    return int(match[1]) if match else 0


def _free_host_memory(root: Path = Path("/")) -> int:
    """The available host memory, within the limits of this process's cgroup and its parents."""
    free = _field(root / "proc/meminfo", "MemAvailable") * 1024
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers == "":
            base, limit, used = "", "memory.max", "anon"
        elif "memory" in controllers.split(","):
            base, limit, used = "memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / base / level.relative_to("/")
            text = (folder / limit).read_text().strip() if (folder / limit).exists() else "max"
            if text != "max":
                free = min(free, int(text) - _field(folder / "memory.stat", used))
    return free
