"""Exports that are imported on first use, so that `--help` does not wait for NumPy."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_exports(
    package: str, public: list[str], **modules: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return a package's `__getattr__` and `__dir__`, given the module that holds each name."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{modules[name]}"), name)

    return find, public.copy
