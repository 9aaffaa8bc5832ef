"""Engines: how bytes move between a file and a buffer, and the choice among them."""

from collections.abc import Callable
from pathlib import Path

from gdsbatch.runtime.device import Device
from gdsbatch.runtime.errors import InputError
from gdsbatch.transport.engines.base import Engine
from gdsbatch.transport.engines.cufile import CufileEngine
from gdsbatch.transport.engines.kvikio import KvikioEngine
from gdsbatch.transport.engines.posix import PosixEngine
from gdsbatch.transport.gds import direct_engines

ENGINES: dict[str, Callable[[], Engine]] = {
    "cufile": CufileEngine,
    "kvikio": KvikioEngine,
    "posix": PosixEngine,
}


def choose_engine(name: str, device: Device, path: Path) -> str:
    """`auto` is true GDS where the mount has it. Elsewhere the others gain nothing on posix."""
    if name == "auto":
        return next(iter(direct_engines(device, path) or ()), "posix")
    if name not in ENGINES:
        raise InputError(f"`engine=` must be auto, {', '.join(ENGINES)}, not {name!r}")
    return name
