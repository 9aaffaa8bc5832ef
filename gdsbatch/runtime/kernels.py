"""Running compute kernels: `name.cu` on the GPU through NVRTC, or `name_cpu.py` through Numba."""

import functools
import math
import operator
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from gdsbatch.runtime.device import cpu_count
from gdsbatch.runtime.lazy import lazy_module

cupy = lazy_module("cupy")

NVRTC_OPTIONS = ("--std=c++17",)


_POINTED_TO = {
    kind: np.dtype(code)
    for kind, code in (("float", "f4"), ("double", "f8"), ("int", "i4"), ("long long", "i8"))
}
_SCALARS: dict[str, Callable[[Any], Any]] = {
    "long long": operator.index,
    "int": np.int32,
    "float": np.float32,
    "double": float,
}


class Kernel:
    """A `__global__` function in a `.cu` file that lies beside the module `beside`.

        _PACK = Kernel(__file__, "pack.cu", "pack")
        _PACK.launch(grid, threads, block=block, rows=rows, ...)

    It is compiled at its first launch. Any other keywords are macros to compile it with.
    """

    # The bytes of shared memory that every card from a T4 on has for a thread block.
    MOST_SHARED = 64 << 10

    def __init__(self, beside: str, file: str, name: str, **macros: int) -> None:
        self.path, self.name = Path(beside).with_name(file), name
        self._options = (*NVRTC_OPTIONS, *(f"-D{key}={value}" for key, value in macros.items()))

    @functools.cached_property
    def _parameters(self) -> dict[str, str]:
        """Each parameter's C type, by name, in the order of the function's signature."""
        found = re.search(rf"__global__[^;{{]*?\b{self.name}\(([^)]*)\)", self.path.read_text())
        if not found:
            raise ValueError(f"{self.path} has no kernel {self.name}")
        declared = re.sub(r"\b(const|__restrict__)\s", "", found[1]).split(",")
        return {name: kind for kind, name in (each.strip().rsplit(" ", 1) for each in declared)}

    @functools.cached_property
    def _converters(self) -> list[tuple[str, Callable[[Any], Any]]]:
        def array_for(name: str, kind: str) -> Callable[[Any], Any]:
            dtype = _POINTED_TO.get(kind[:-1])

            def checked(array: Any) -> Any:
                if dtype is not None and array.dtype != dtype:
                    raise TypeError(f"{name} of {self.name} is a {kind}, not {array.dtype}")
                return _contiguous(array)

            return checked

        return [
            (name, array_for(name, kind) if kind.endswith("*") else _SCALARS[kind])
            for name, kind in self._parameters.items()
        ]

    def arguments(self, given: dict[str, Any]) -> tuple[Any, ...]:
        """The values in the signature's order and types. CUDA itself would check neither."""
        if given.keys() != self._parameters.keys():
            raise TypeError(f"{self.name} takes {list(self._parameters)}, not {list(given)}")
        return tuple([convert(given[name]) for name, convert in self._converters])

    @functools.cached_property
    def _function(self) -> Any:
        """It loads itself on each GPU that it is launched on."""
        return _compiled(self.path, self._options).get_function(self.name)

    def launch(
        self, grid: tuple[int, ...], threads: tuple[int, ...], /, shared: int = 0, **arguments: Any
    ) -> None:
        """Run it on the current stream, with `shared` bytes of dynamic shared memory."""
        assert shared <= self.MOST_SHARED
        function = self._function
        # The limit is only ever raised, since another thread may be about to launch with more.
        if shared and shared > function.max_dynamic_shared_size_bytes:
            function.max_dynamic_shared_size_bytes = shared
        function(grid, threads, self.arguments(arguments), shared_mem=shared)


@functools.cache
def _compiled(path: Path, options: tuple[str, ...]) -> Any:
    # The #line makes the compiler's messages name the real file.
    return cupy.RawModule(code=f'#line 1 "{path.name}"\n{path.read_text()}', options=options)


def _contiguous(array: Any) -> Any:
    """A kernel gets only an array's address, so it would silently misread a strided array."""
    if not array.flags.c_contiguous:
        raise ValueError(f"a kernel was given an array of {array.shape} that is not contiguous")
    return array


def blocks_for(count: int, per_block: int) -> int:
    return math.ceil(count / per_block)


def in_threads(function: Callable[..., None], count: int, *arguments: Any, most: int = 0) -> None:
    """Call `function(start, stop, *arguments)` over `range(count)`, on every core.

    The Numba functions release the GIL and run in Python's threads, because Numba's own thread pool
    aborts when two threads enter it at once. A call cannot be interrupted, so for a slow function
    set `most`, the number of indices in one call, to a few.
    """
    for each in arguments:
        if hasattr(each, "flags"):
            _contiguous(each)
    # More parts than cores evens out parts of unequal cost.
    parts = min(count, max(4 * cpu_count(), count // (most or count)))
    edges = [count * part // parts for part in range(parts + 1)]
    list(_threads().map(lambda a, b: function(a, b, *arguments), edges[:-1], edges[1:]))


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cpu_count(), "gdsbatch-compute")


os.register_at_fork(after_in_child=_threads.cache_clear)
