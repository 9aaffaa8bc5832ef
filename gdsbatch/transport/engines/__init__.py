"""Engines: how bytes move between a file and a buffer, and the choice among them."""

import logging
from collections.abc import Callable
from pathlib import Path

from gdsbatch.runtime.device import Device
from gdsbatch.runtime.errors import InputError
from gdsbatch.transport.engines.base import Engine
from gdsbatch.transport.engines.cufile import CufileEngine
from gdsbatch.transport.engines.kvikio import KvikioEngine
from gdsbatch.transport.engines.posix import PosixEngine
from gdsbatch.transport.gds import direct_engines

log = logging.getLogger(__name__)

ENGINES: dict[str, Callable[[], Engine]] = {
    "cufile": CufileEngine,
    "kvikio": KvikioEngine,
    "posix": PosixEngine,
}


def choose_engine(name: str, device: Device, path: Path) -> str:
    """Resolve `auto`: an engine with direct GDS if the mount has it, else posix.

    Without direct GDS, the other engines are no faster than posix.
    """
    if name == "auto":
        direct = direct_engines(device, path)
        name, why = (direct[0], "GDS is direct") if direct else ("posix", "no direct GDS was found")
    elif name in ENGINES:
        why = "it was asked for"
    else:
        raise InputError(f"`engine=` must be auto, {', '.join(ENGINES)}, not {name!r}")
    log.info("%s engine for %s on %s, because %s", name, path, device, why)
    return name
