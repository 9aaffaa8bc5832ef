"""Engines: how bytes move between a file and a buffer, and the choice among them."""

import logging
from collections.abc import Callable
from pathlib import Path

from gdsbatch.runtime.device import Device
from gdsbatch.runtime.errors import InputError
from gdsbatch.transport.engines.base import Engine
from gdsbatch.transport.engines.cufile import CufileEngine, PlainCufileEngine
from gdsbatch.transport.engines.kvikio import KvikioEngine
from gdsbatch.transport.engines.posix import PosixEngine
from gdsbatch.transport.gds import dma_calls

log = logging.getLogger(__name__)

ENGINES: dict[str, Callable[[], Engine]] = {
    "cufile": CufileEngine,
    "kvikio": KvikioEngine,
    "posix": PosixEngine,
}
# A form of an engine that users do not name: `lane_name` chooses it.
INTERNAL_ENGINES: dict[str, Callable[[], Engine]] = {"cufile-plain": PlainCufileEngine}


def choose_engine(name: str, device: Device, path: Path, write: bool = False) -> str:
    """Resolve `auto`: cufile if the mount gives it DMA in this direction, else posix.

    Without DMA, the other engines are no faster than posix.
    """
    if name == "auto":
        is_direct = dma_calls(device, path, write)
        name, why = (
            ("cufile", "GDS is direct") if is_direct else ("posix", "no direct GDS was found")
        )
    elif name in ENGINES:
        why = "it was asked for"
    else:
        raise InputError(f"`engine=` must be auto, {', '.join(ENGINES)}, not {name!r}")
    log.info("%s engine for %s on %s, because %s", name, path, device, why)
    return name


def lane_name(name: str, device: Device, path: Path, write: bool) -> str:
    """As `choose_engine`, but cuFile uses plain calls where its batches get no DMA and they do."""
    name = choose_engine(name, device, path, write)
    is_plain = name == "cufile" and dma_calls(device, path, write) == ["plain"]
    return "cufile-plain" if is_plain else name
