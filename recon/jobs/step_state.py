"""The lists, objects and other functions that a user's step refers to.

A job's identity has only the step's own code, numbers and arrays. The rest may be settings, or
results that the step collects, and nothing tells which. So a change there is a warning, and does
not make it another job.
"""

import dis
import inspect
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import numpy as np

from gdsbatch import to_numpy
from gdsbatch.toolkit import MIB
from recon.jobs.identity import is_array, is_in_identity
from recon.prepare.steps import Step

# For each name that a step refers to, a checksum of its value, or None if none can be made.
State = dict[str, int | None]

# A step that refers to more than this is not worth the wait.
_MOST_VALUES, _MOST_BYTES = 200_000, 1024 * MIB


def state_of(step: Step) -> State:
    function = step.function
    if not inspect.isfunction(function):
        return {"what it holds": _checksum(function)}
    named = inspect.getclosurevars(function)
    direct = {*named.nonlocals, *named.globals, *inspect.signature(function).parameters}
    return {
        f"'{name}'": _checksum(value)
        for name, value in _referents(function)
        if not (_is_library(value) or (name in direct and is_in_identity(value)))
    }


def doubt_about(step: Step, old: Mapping[str, int | None], new: State) -> str | None:
    """The warning for resuming with this step, unless its state is known to be the same."""
    unsure = [name for name in {**old, **new} if old.get(name, -1) != new.get(name, -2)]
    unsure += [name for name in new if new[name] is None and name not in unsure]
    if not unsure:
        return None
    return (
        f"the step {step.name} may not compute what it did before the job was stopped: "
        f"{', '.join(unsure)} has changed or cannot be compared. If that affects the image, old "
        "and new slices differ; run the job again with `restart=True` and `overwrite=True`"
    )


def _checksum(root: Any) -> int | None:
    """Of everything that can be reached from `root`, whichever process it is in."""
    checksum, size, pending = 0, 0, [root]
    # The values are kept, so that no other gets the same `id`.
    seen: dict[int, tuple[int, Any]] = {}
    for number in range(_MOST_VALUES):
        if not pending:
            return checksum
        value = pending.pop()
        if id(value) in seen:
            value = f"value {seen[id(value)][0]}"
        if (size := size + (value.nbytes if is_array(value) else 0)) > _MOST_BYTES:
            break
        try:
            data, parts = _taken_apart(value)
        except Exception:  # Open files, locks and the like, each in its own way.
            break
        if parts and not isinstance(value, tuple | frozenset):
            seen[id(value)] = number, value
        checksum = zlib.crc32(data, zlib.crc32(f"{type(value)} {len(parts)}".encode(), checksum))
        pending += parts
    return None


def _taken_apart(value: Any) -> tuple[bytes, list[Any]]:
    """A value's own bytes, and the values that it holds."""
    if value is None or type(value) in (bool, int, float, complex, str):
        return ascii(value).encode(), []
    if type(value) in (bytes, bytearray):
        return value, []
    if is_array(value):
        return to_numpy(value).tobytes(), [str(value.dtype), value.shape]
    if type(value) in (list, tuple):
        return b"", list(value)
    if type(value) is dict:
        return b"", list(value.items())
    if type(value) in (set, frozenset):
        return b"", sorted(value, key=repr)
    if _is_library(value):
        return value.__name__.encode(), []
    if isinstance(value, CodeType):
        return value.co_code, [value.co_names, value.co_consts]
    if isinstance(value, FunctionType):
        return b"", [value.__code__, *_referents(value)]
    if isinstance(value, type):
        own = [(k, v) for k, v in vars(value).items() if k == "__call__" or not k.startswith("__")]
        return b"", [value.__bases__, *(each for each in own if each[0] != "_abc_impl")]
    if isinstance(value, property):
        return b"", [value.fget]
    # Compiled and cached functions, whose pickles differ from run to run or hold only a name.
    if inspect.isfunction(wrapped := getattr(value, "__wrapped__", None)):
        return b"", [wrapped]
    # Any other object is what a pickle of it would hold.
    if isinstance(reduced := value.__reduce_ex__(4), str):
        return reduced.encode(), []
    return b"", [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _referents(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The defaults, attributes and outer variables of a function, with their names."""
    code, found = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        # A variable may not have been assigned yet.
        with suppress(ValueError):
            found[name] = cell.cell_contents
    if _is_installed(function.__globals__.get("__name__")):
        yield from found.items()
        return
    defaults = function.__defaults__ or ()
    found |= zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False)
    found |= (function.__kwdefaults__ or {}) | vars(function)
    used = list(_instructions(code))
    names = [each.argval for each in used if each.opname == "LOAD_GLOBAL"]
    found |= {name: function.__globals__[name] for name in names if name in function.__globals__}
    attributes = [each.argval for each in used if each.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    for name, value in found.items():
        if inspect.ismodule(value) and not _is_library(value):
            held = vars(value)
            yield from ((f"{name}.{each}", held[each]) for each in attributes if each in held)
        else:
            yield name, value


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of inner functions and comprehensions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_library(value: Any) -> bool:
    """Whether it is an installed module, class or function, which its name is enough to know."""
    if inspect.ismodule(value):
        return _is_installed(value.__name__)
    if isinstance(value, FunctionType):
        return not value.__closure__ and _is_installed(value.__globals__.get("__name__"))
    if isinstance(value, BuiltinFunctionType):
        return inspect.ismodule(value.__self__)
    if isinstance(value, np.ufunc | type(np.clip)):
        return True
    return isinstance(value, type) and _is_installed(value.__module__)


def _is_installed(module: str | None) -> bool:
    package = (module or "__main__").partition(".")[0]
    if package in sys.stdlib_module_names or package in ("gdsbatch", "recon"):
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and ("/site-packages/" in file or "/dist-packages/" in file)
