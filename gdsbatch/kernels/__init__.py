"""Hot loops. Each has two forms side by side: `name.cu` for NVRTC and `name.py` for Numba."""

import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module, resources
from typing import Any

from gdsbatch.device import cpu_count

NVRTC_OPTIONS = ("--std=c++17",)


@functools.cache
def _module(package: str, file: str) -> Any:
    # The #line makes the compiler's messages name the real file.
    source = f'#line 1 "{file}"\n' + resources.files(package).joinpath(file).read_text()
    return import_module("cupy").RawModule(code=source, options=NVRTC_OPTIONS)


def launch(
    package: str,
    kernel: str,
    grid: tuple[int, ...],
    block: tuple[int, ...],
    *arguments: Any,
    shared: int = 0,
) -> None:
    """Run `file.cu:function` on the current stream.

    A Python int is passed as `long long` and a float as `double`; other types need a NumPy scalar.
    """
    _check_contiguous(arguments)
    file, name = kernel.split(":")
    function = _module(package, file).get_function(name)
    # It is only ever raised, since another thread may be about to launch with more.
    if shared and shared > function.max_dynamic_shared_size_bytes:
        function.max_dynamic_shared_size_bytes = shared
    function(grid, block, arguments, shared_mem=shared)


def _check_contiguous(arguments: tuple[Any, ...]) -> None:
    """A CUDA kernel gets only an array's address, so it would misread any other silently."""
    for each in arguments:
        if hasattr(each, "flags") and not each.flags.c_contiguous:
            raise ValueError(f"a kernel was given an array of {each.shape} that is not contiguous")


def blocks_for(count: int, per_block: int) -> int:
    return math.ceil(count / per_block)


def in_threads(function: Callable[..., None], count: int, *arguments: Any, most: int = 0) -> None:
    """Call `function(start, stop, *arguments)` over `range(count)`, on every core.

    The twins release the GIL and run in Python's threads, because Numba's own thread pool aborts
    when two threads enter it at once. A call cannot be interrupted, so a slow function should
    get at `most` a few indices.
    """
    _check_contiguous(arguments)
    # More parts than cores evens out parts of unequal cost.
    parts = min(count, max(4 * cpu_count(), count // (most or count)))
    edges = [count * part // parts for part in range(parts + 1)]
    list(_threads().map(lambda a, b: function(a, b, *arguments), edges[:-1], edges[1:]))


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cpu_count(), "gdsbatch-compute")


os.register_at_fork(after_in_child=_threads.cache_clear)
