"""What makes two runs one job: their inputs, their options, and the revisions of their methods."""

import functools
import inspect
import json
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gdsbatch import to_numpy
from gdsbatch.toolkit import device_of
from recon.pipeline.request import JobRequest
from recon.prepare.revisions import revisions_of
from recon.prepare.steps import Step
from recon.scans.stacks import Stack
from recon.settings.options import Options, flag

# These are compared by the frames, angles or slices they select, which can be written in many ways.
_RESOLVED = ("flats", "flats_after", "darks", "angles", "endpoint", "angle_unit", "slices", "rows")
_REVISIONS = "revisions"


class Differences(NamedTuple):
    """How a stored job differs from the one that is asked for, in words."""

    # Options and inputs.
    changes: list[str]
    # The corrected methods and readers that only one of the two has.
    corrections: list[str]

    @property
    def corrected(self) -> str:
        return f"by a version that differs in a correction ({'; '.join(self.corrections)})"


def identity(request: JobRequest) -> dict[str, Any]:
    """The job's inputs and options, under the names that users know. Journals store it.

    Options at their default are left out, so that a later version with more options still matches.
    Likewise it has the revisions of only those corrected methods and readers that the job uses.
    """
    selection, defaults = request.selection, Options().record()
    parts = {
        flag(name): value
        for name, value in request.options.record().items()
        if name not in (*_RESOLVED, *request.tables) and value != defaults[name]
    }
    parts |= {
        "--slices": f"{request.slices.start}:{request.slices.stop}",
        "the angles": _numbers(selection.angles),
        "the input's projections": _frames([selection.projections]),
        "the input's flats": _frames(selection.flats),
        "the input's darks": _frames(selection.darks),
    }
    parts |= {f"the {name}": _numbers(values) for name, values in request.tables.items()}
    parts |= {"the export": " by ".join(request.export)} if request.export else {}
    parts |= {f"step {number}": _step(step) for number, step in enumerate(request.steps)}
    if revisions := selection.scan._revisions | revisions_of(selection):
        parts[_REVISIONS] = revisions
    return json.loads(json.dumps(parts))


def differences(
    old: Mapping[str, Any], new: Mapping[str, Any], center: float, request: JobRequest
) -> Differences:
    """`new` is the identity of `request`. Giving the `center` that `old` found is no difference."""
    defaults = {flag(name): value for name, value in Options().record().items()}
    keywords = {flag(name): f"`{name}=`" for name in Options().record()}

    def shown(parts: Mapping[str, Any], name: str) -> Any:
        value = parts.get(name, defaults.get(name))
        return "not given" if value is None else value

    changed = [
        name
        for name in _unequal(old, new)
        if name != _REVISIONS and (name, new.get(name)) != ("--center", center)
    ]
    before, now = old.get(_REVISIONS, {}), new.get(_REVISIONS, {})
    # With other options, a method may simply be no longer in use.
    corrections = [name for name in _unequal(before, now) if name in now or not changed]
    if request.selection.scan._revisions.keys() & corrections:
        # A corrected reader finds other frames or angles in the same files.
        changed = [name for name in changed if not name.startswith(("the angles", "the input"))]
    changes = [
        f"{keywords.get(name, name)} was {shown(old, name)}, and is now {shown(new, name)}"
        for name in changed
    ]
    return Differences(changes, corrections)


def _unequal(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]


def _digest(parts: Iterable[Any]) -> str:
    checksum = 0
    for part in parts:
        data = part.encode(errors="replace") if isinstance(part, str) else to_numpy(part).tobytes()
        checksum = zlib.crc32(data, checksum)
    return f"checksum {checksum:08x}"


def _numbers(values: np.ndarray) -> str:
    """Rounding, and adding 0 to make -0 positive, hide how the numbers were calculated."""
    return _digest([np.round(values, 9) + 0.0])


def _frames(stacks: Iterable[Stack]) -> str:
    """Files are identified by name, size and time, which are the same on every host."""
    described = []
    for stack in stacks:
        files = (f"{file.path.name} {file.size} {file.modified}" for file in stack.files)
        offsets = [stack.layout.extents.offset] if stack.layout else stack.array
        digest = _digest([*files, str(stack.position), stack.frames, *offsets])
        name = stack.files[0].path.name if stack.files else "an array"
        more = f" and {len(stack.files) - 1} more files" * (len(stack.files) > 1)
        described.append(f"{name}{more} {stack.shape}, {digest}")
    return "; ".join(described) or "none"


def _step(step: Step) -> str:
    """A step is identified by its source code, and the numbers and arrays that it refers to."""
    function: Any = step.function
    values: list[Any] = []
    while isinstance(function, functools.partial):
        values += [*function.args, *function.keywords.items()]
        function = function.func
    if not inspect.isfunction(function):
        owner = getattr(function, "__self__", function)
        values += [getattr(function, "__name__", ""), *getattr(owner, "__dict__", {}).items()]
        function = getattr(function, "__func__", type(function).__call__)
    if inspect.isfunction(function):
        named = inspect.getclosurevars(function)
        values += [function.__defaults__, *(function.__kwdefaults__ or {}).items()]
        values += [*named.nonlocals.items(), *sorted(named.globals.items())]
        code = function.__code__
        text = f"{code.co_code!r} {code.co_names}"
        with suppress(OSError):
            text = inspect.getsource(function)
        values += [text, tuple(value for value in code.co_consts if isinstance(value, int | float))]
    return f"{step.name} ({step.stage}, margin {step.margin}), {_digest(_plain(values))}"


def _plain(values: Iterable[Any]) -> Iterable[Any]:
    """Lists and dictionaries are left to `step_state`: steps often collect results in them."""
    for value in values:
        if isinstance(value, tuple):
            yield from _plain(value)
        elif isinstance(value, str | int | float | np.generic):
            yield str(value)
        elif is_array(value):
            yield value


def is_in_identity(value: Any) -> bool:
    """Whether a job's identity has all of this value, if a step refers to it."""
    if isinstance(value, tuple):
        return all(map(is_in_identity, value))
    return value is None or bool(list(_plain([value])))


def is_array(value: Any) -> bool:
    return device_of(value).is_gpu or (isinstance(value, np.ndarray) and value.dtype != object)
