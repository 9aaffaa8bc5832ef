"""What makes it safe to fork while other threads read, as PyTorch's DataLoader does.

A child has only the thread that forked. A lock that another thread held stays locked there for
ever, and a thread pool has no threads. So a child never uses, closes or frees what it inherits:
it sets that aside, and makes its own.
"""

import functools
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from gdsbatch.runtime.errors import InputError

_Item = TypeVar("_Item")

# The packages that a first read may import.
_PACKAGES = (
    "gdsbatch",
    "h5py",
    "imagecodecs",
    "llvmlite",
    "numba",
    "numcodecs",
    "numpy",
    "tifffile",
    "zarr",
)
_LONGEST_IMPORT = 30.0

_owners: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
_inherited: list[object] = []
_forking = threading.local()


def in_child(owner: _Item, renew: Callable[[_Item], None]) -> None:
    """Call `renew(owner)` in each child that is forked while `owner` is alive."""
    _owners[owner] = renew


def set_aside(inherited: object) -> None:
    """Keep something from being collected, since that would take its locks or call CUDA."""
    _inherited.append(inherited)


def in_this_process(items: Generator[_Item, None, None]) -> Generator[_Item, None, None]:
    """Yield `items`. In a forked child, raise an error instead of waiting for absent threads."""
    process = os.getpid()
    try:
        while os.getpid() == process:
            try:
                # Bind it to no variable, so that it is freed as soon as the caller drops it.
                yield next(items)
            except StopIteration:
                return
        raise InputError("a stream cannot go on in a forked process; begin a new one there")
    finally:
        if os.getpid() == process:
            items.close()
        else:
            set_aside(items)


def _is_importing() -> bool:
    return any(
        name.partition(".")[0] in _PACKAGES
        and getattr(getattr(module, "__spec__", None), "_initializing", False)
        for name, module in sys.modules.copy().items()
    )


def _before_fork() -> None:
    """Let other threads finish importing and compiling, which hold locks that we cannot renew."""
    _forking.compiler = None
    deadline = time.monotonic() + _LONGEST_IMPORT
    while _owners:
        module = sys.modules.get("numba.core.compiler_lock")
        if compiler := getattr(module, "global_compiler_lock", None):
            compiler.acquire()
        if not _is_importing() or time.monotonic() > deadline:
            _forking.compiler = compiler
            return
        # The import may itself need the compiler.
        if compiler:
            compiler.release()
        time.sleep(0.01)


def _after_fork() -> None:
    if compiler := getattr(_forking, "compiler", None):
        compiler.release()


def _after_fork_in_child() -> None:
    _after_fork()
    if sys.version_info < (3, 12):
        _renew_cached_properties()
    for owner, renew in list(_owners.items()):
        renew(owner)


def _renew_cached_properties() -> None:
    """In Python 3.11 each has one lock for all instances, which is held while it computes."""
    modules = [module for name, module in sys.modules.items() if name.startswith("gdsbatch.")]
    kinds = [each for module in modules for each in vars(module).values() if isinstance(each, type)]
    for member in (member for kind in kinds for member in vars(kind).values()):
        if isinstance(member, functools.cached_property):
            vars(member)["lock"] = threading.RLock()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
