"""Imports that wait until they are used: to start quickly, or because a package is optional.

This is the only place where that is done. Everything else imports at the top of its file.
"""

import ast
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._module_name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(load(self), attribute)


def lazy_module(name: str) -> Any:
    """A stand-in that imports the module when an attribute is used, and may raise `ImportError`."""
    return _LazyModule(name)


def load(module: _LazyModule) -> Any:
    """Import a lazy module now and return the real one, whose attributes cost no import call."""
    return import_module(module._module_name)


def lazy_exports(module: str) -> Callable[[str], Any]:
    """A `__getattr__` that gives `module` the names it imports under `if TYPE_CHECKING:`."""
    source = ast.parse(Path(str(sys.modules[module].__file__)).read_bytes())
    homes = {
        alias.name: str(line.module)
        for block in source.body
        if isinstance(block, ast.If)
        for line in block.body
        if isinstance(line, ast.ImportFrom)
        for alias in line.names
    }

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(__import__(homes[name], fromlist=[name]), name)

    return find
