"""Hot loops. Each has two forms side by side: `name.cu` for NVRTC and `name.py` for Numba."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module, resources
from typing import Any

import numpy as np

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
    file, name = kernel.split(":")
    function = _module(package, file).get_function(name)
    if shared:
        function.max_dynamic_shared_size_bytes = shared
    function(grid, block, arguments, shared_mem=shared)


def blocks_for(count: int, per_block: int) -> int:
    return math.ceil(count / per_block)


def in_threads(function: Callable[..., None], count: int, *arguments: Any) -> None:
    """Call `function(start, stop, *arguments)` over `range(count)`, on every core.

    The twins release the GIL and run in Python's threads, because Numba's own thread pool aborts
    when two threads enter it at once.
    """
    # More parts than cores evens out parts of unequal cost.
    edges = np.linspace(0, count, min(count, 8 * cpu_count()) + 1).astype(int).tolist()
    with ThreadPoolExecutor(cpu_count()) as pool:
        list(pool.map(lambda a, b: function(a, b, *arguments), edges[:-1], edges[1:]))
